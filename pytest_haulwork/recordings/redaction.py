"""Stand-ins for the fields of `live.redact`, for fields named like a credential, and for their echoes elsewhere."""

import re
from decimal import Decimal
from functools import lru_cache
from typing import Any
from urllib.parse import unquote_plus

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Fault, Finding, Position, nearest
from pytest_haulwork.core.masking import names_a_secret
from pytest_haulwork.samples.values import of_kind

Keys = tuple[str, ...]

_WORD = re.compile(r"""[^\s/?&=,;:<>"'()]+""")
_CREDENTIAL_HINTS = (b"passw", b"secret", b"token", b"api_key", b"apikey", b"api-key")
_SHORTEST_ECHO = 4
_SMALLEST_ECHO = 100_000  # a smaller number is likely to be equal by chance


def stand_in_like(value: Any, number: int) -> Any:
    """Of the same type and form, and no longer, so that the column which took the value takes this too."""
    if isinstance(value, bool):
        return False
    if not isinstance(value, str):
        return number if isinstance(value, int) else Decimal(number) + Decimal("0.5")
    if moment := re.fullmatch(r"\d{4}-\d\d-\d\d(?:([T ])\d\d:\d\d.*)?", value):
        return of_kind("date", number) + (f"{moment[1]}12:00:00" if moment[1] else "")
    if re.fullmatch(r"\d\d:\d\d(:\d\d)?", value):
        return of_kind("time", number)
    if re.fullmatch(r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}", value):
        return of_kind("uuid", number)
    if re.fullmatch(r"\d+(\.\d+){3}", value):
        return f"198.18.{number // 256 % 256}.{number % 256}"
    if value.isdecimal():
        return str(number).zfill(len(value))
    if re.fullmatch(r"[-+]?\d+([.,]\d+)?", value):
        return str(number)
    if "@" in value:
        return next((text for text in (f"user{number}@example.com",) if len(text) <= len(value)), f"{number}@x.test")
    return (
        f"redacted-{number}"
        if len(value) >= len(f"redacted-{number}")
        else f"x{number}"[-max(len(value), len(str(number))) :]
    )


@lru_cache(maxsize=4096)
def _is_credential(key: str) -> bool:
    return names_a_secret(key) and may_hold_credentials(key.encode())


def may_hold_credentials(data: bytes) -> bool:
    lowered = data.lower()
    return any(hint in lowered for hint in _CREDENTIAL_HINTS)


class Redactor:
    """Every reply is learnt first, so that an echo is found even where it comes before its field."""

    def __init__(self, paths: dict[Keys, Position]) -> None:
        self.paths = paths
        self.stand_ins: dict[Any, Any] = {}
        self._last_keys = {keys[-1] for keys in paths}
        self._matched: set[Keys] = set()
        self._keys_seen: set[str] = set()
        self._phrases: dict[str, list[str]] = {}  # by their first word

    def hides(self, keys: Keys, value: Any) -> bool:
        if keys[-1] not in self._last_keys:
            return isinstance(value, str) and _is_credential(keys[-1])
        matching = [path for path in self.paths if keys[-len(path) :] == path]
        self._matched.update(matching)
        return bool(matching)

    def learn(self, value: Any, keys: Keys = (), hidden: bool = False) -> None:
        if isinstance(value, dict):
            self._keys_seen.update(value)
            for key, item in value.items():
                self.learn(key, keys, hidden and not key.isidentifier())  # a key such as an address is data
                self.learn(item, (*keys, key), hidden or self.hides((*keys, key), item))
        elif isinstance(value, list):
            for item in value:
                self.learn(item, keys, hidden)
        elif hidden and value not in (None, "") and jsontext.frozen(value) not in self.stand_ins:
            self.stand_ins[jsontext.frozen(value)] = stand_in_like(value, len(self.stand_ins) + 1)
            if isinstance(value, str) and len(words := _WORD.findall(value)) > 1:
                self._phrases.setdefault(words[0], []).append(value)

    def number(self, value: int) -> Any:
        return self.stand_ins.get(value, value) if abs(value) >= _SMALLEST_ECHO else value

    def text(self, text: str) -> str:
        if not self.stand_ins:
            return text
        for word in _WORD.findall(text) if self._phrases else ():
            for phrase in self._phrases.get(word, ()):
                text = text.replace(phrase, self.stand_ins[phrase])
        return _WORD.sub(self._word, text)

    def check(self) -> list[Finding]:
        """A mistyped name would store the very field that it was meant to hide."""
        warnings = []
        for keys in self.paths.keys() - self._matched:
            where, message = self.paths[keys], f"`live.redact` names `{'.'.join(keys)}`, which no reply holds"
            if match := nearest(keys[-1], self._keys_seen, 0.75):
                raise Fault(where, f"{message}, so nothing was recorded", f"did you mean a path to `{match}`?")
            warnings.append(Finding(where, message, "check the name", warning=True))
        return sorted(warnings, key=lambda finding: finding.message)

    def _word(self, match: re.Match[str]) -> str:
        word = match[0]
        for text in (word, word.rstrip(".!"), unquote_plus(word)):
            if len(text) >= _SHORTEST_ECHO and text in self.stand_ins:
                return str(self.stand_ins[text])
        return str(self.number(int(word))) if word.isdecimal() and len(word) < 40 and word[0] != "0" else word

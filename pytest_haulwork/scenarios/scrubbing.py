"""Stand-ins for secrets and redacted fields. The same value gets the same stand-in, so a recording still replays."""

import re
from decimal import Decimal
from typing import Any
from urllib.parse import unquote, urlsplit

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.contracts.samples import of_kind
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Fault, Finding, nearest
from pytest_haulwork.http.variables import stand_in_for

_WORD = re.compile(r"""[^\s/?&=,;:<>"'()]+""")
_SHORTEST_ECHO = 4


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
    if re.fullmatch(r"[-+]?\d+([.,]\d+)?", value):
        return str(number)
    if "@" in value:
        return next((text for text in (f"user{number}@example.com",) if len(text) <= len(value)), f"{number}@x.test")
    return (
        f"redacted-{number}"
        if len(value) >= len(f"redacted-{number}")
        else f"x{number}"[-max(len(value), len(str(number))) :]
    )


class Scrubber:
    def __init__(self, context: ActionContext, follows_urls: bool, kept_keys: set[str]) -> None:
        self._context, self._kept_keys = context, kept_keys
        self._paths = {
            tuple(re.sub(r"\[\*?\]|\"", "", path).strip(".").split(".")): (path, where)
            for path, where in context.files.tests.live.source.entries("redact")
        }
        self._last_keys = {keys[-1] for keys in self._paths}
        self._matched: set[tuple[str, ...]] = set()
        self._keys_seen: set[str] = set()
        self._redacted: dict[Any, Any] = {}
        self._stand_ins: dict[str, str] = {}
        self.env = {name: self._variable(name, follows_urls) for name in context.variables.values}

    def _variable(self, name: str, follows_urls: bool) -> str:
        variables, secrets = self._context.variables, self._context.secrets
        value, use = variables.values[name], variables.uses[name]
        if not variables.is_masked(name):
            return value
        stand_in = use.stand_in
        if use.is_url:
            parts, value = urlsplit(value), value.rstrip("/")
            origin = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
            secrets.add(origin, f"%{name}%")
            self._stand_ins.setdefault(origin, stand_in)
            # A next URL that is relative to the host makes sense only under the same path.
            stand_in += parts.path.rstrip("/") * (follows_urls and not use.is_secret)
        elif stand_in == stand_in_for(name) and (
            not re.search(r"[g-zG-Z]", value) or (len(value) < len(stand_in) and not use.is_secret)
        ):
            stand_in = stand_in_like(value, 90_000_001 + len(self._stand_ins))
        return self._stand_ins.setdefault(value.strip(), stand_in)

    def text(self, text: str) -> str:
        scrubbed = self._context.secrets.substitute(text, self._stand_in)
        if not self._redacted:
            return scrubbed
        if len(text) >= _SHORTEST_ECHO and text in self._redacted:
            return str(self._redacted[text])
        return _WORD.sub(self._without_echo, scrubbed)

    def replays(self, text: str) -> bool:
        """Whether a replay sends the scrubbed text. It does for a variable, but not for a secret in the definition."""
        secrets, labels = self._context.secrets, []

        def note(secret: str) -> str:
            labels.append(secrets.label_of(secret))
            return self._stand_in(secret)

        return secrets.substitute(text, note) == self.text(text) and all(label.startswith("%") for label in labels)

    def learn(self, value: Any, keys: tuple[str, ...] = (), inside: bool = False) -> None:
        """Note every redacted value first, so that its echo is found even where that comes earlier."""
        if isinstance(value, dict):
            self._keys_seen.update(value)
            for key, item in value.items():
                self.learn(item, (*keys, key), inside or self._is_redacted((*keys, key)))
        elif isinstance(value, list):
            for item in value:
                self.learn(item, keys, inside)
        elif inside and value not in (None, "") and (key := jsontext.frozen(value)) not in self._redacted:
            number = len(self._redacted) + 1
            self._redacted[key] = stand_in_like(value, number)

    def reply(self, value: Any) -> Any:
        text = jsontext.dumps(value).decode()
        return self._value(value) if self._paths or self.text(text) != text or "\\" in text else value

    def _value(self, value: Any, keys: tuple[str, ...] = (), inside: bool = False) -> Any:
        if isinstance(value, dict):
            return {
                key if key in self._kept_keys else self.text(key): self._value(
                    item, (*keys, key), inside or self._is_redacted((*keys, key))
                )
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [self._value(item, keys, inside) for item in value]
        if inside:
            return self._redacted.get(jsontext.frozen(value), value)
        if type(value) is int and (digits := self._context.secrets.substitute(str(value), self._stand_in)) != str(
            value
        ):
            return int(digits) if digits.isdecimal() else 0
        return self.text(value) if isinstance(value, str) else value

    @property
    def redacts(self) -> bool:
        return bool(self._paths)

    def check_redactions(self) -> None:
        """A mistyped name would store the very field that it was meant to hide."""
        for keys, (path, where) in self._paths.items():
            if keys not in self._matched:
                message = f"`live.redact` names `{path}`, which no reply holds"
                if match := nearest(keys[-1], self._keys_seen, 0.75):
                    raise Fault(where, f"{message}, so nothing was recorded", f"did you mean a path to `{match}`?")
                self._context.outcome.add(Finding(where, message, "check the name", warning=True))

    def _is_redacted(self, keys: tuple[str, ...]) -> bool:
        if keys[-1] not in self._last_keys:
            return False
        matching = [path for path in self._paths if keys[-len(path) :] == path]
        self._matched.update(matching)
        return bool(matching)

    def _stand_in(self, secret: str) -> str:
        return self._stand_ins.setdefault(secret, f"masked-{len(self._stand_ins) + 1}")

    def _without_echo(self, word: re.Match[str]) -> str:
        text = unquote(word[0]).rstrip(".")
        return str(self._redacted[text]) if len(text) >= _SHORTEST_ECHO and text in self._redacted else word[0]

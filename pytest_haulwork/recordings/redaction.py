"""What a recording hides: the fields of `live.redact`, and unasked what is a credential or personal."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.escapes import Edit, rewritten
from pytest_haulwork.core.findings import Fault, Finding, Position, nearest
from pytest_haulwork.core.masking import LONG_ENOUGH, without_scheme
from pytest_haulwork.core.secretnames import Holds, held_by
from pytest_haulwork.core.sensitive import Span, addresses_in, credentials_in, is_credential
from pytest_haulwork.recordings.echoes import Echoes
from pytest_haulwork.recordings.fields import Field, Keys, fields_in

SMALLEST_ECHO = 100_000  # a smaller number is likely to be equal by chance
SMALLEST_PIN = 1000
SEPARATOR = "\0"

_BATCH = 2000
_DIGIT = re.compile(r"\d")


class Redactor:
    """Every reply is learnt first, so that an echo is found even where it comes before its field."""

    def __init__(self, listed: dict[Keys, Position], kept: Collection[Keys]) -> None:
        self._listed = listed
        self._kept = kept
        self._echoes = Echoes()
        self._matched: set[Keys] = set()
        self._keys_seen: set[str] = set()

    def is_listed(self, keys: Keys) -> bool:
        return any(_passes_through(keys, path) for path in self._listed)

    def is_kept(self, keys: Keys) -> bool:
        return any(_passes_through(keys, path) for path in self._kept) and not self.is_listed(keys)

    def matters(self, key: str) -> bool:
        """Whether what is under this key may be treated otherwise than its neighbours."""
        return any(key in path for path in (*self._listed, *self._kept)) or held_by(key) is not Holds.DATA

    def test_for(self, keys: Keys) -> Callable[[Any], bool] | None:
        """Which values of this field are hidden whole; None for none."""
        if self.is_listed(keys):
            return _is_filled
        if not keys or self.is_kept(keys):
            return None
        # Together with the key above, so that `phone.number` reads as `phone_number`.
        for name in (keys[-1], "_".join(keys[-2:])):
            holds = held_by(name)
            if holds is Holds.CREDENTIAL:
                return _may_be_a_credential
            if holds is Holds.PERSONAL_NUMBER:
                return _may_be_a_number
            if holds is Holds.MAYBE_CREDENTIAL:
                return _looks_like(name)
        # `tokens` may also be a count, or words.
        is_among_credentials = any(held_by(key.removesuffix("s")) is Holds.CREDENTIAL for key in keys[-2:])
        return _looks_like("auth") if is_among_credentials else None

    def learn(self, replies: list[Any]) -> None:
        for field in fields_in(replies, self.matters):
            self._keys_seen.update(field.keys[-1:])
            self._matched.update(path for path in self._listed if _passes_through(field.path, path))
            if not self.is_kept(field.path):
                self._learn_field(field)

    def learn_value(self, value: Any) -> None:
        """Hide it wherever it stands."""
        if isinstance(value, str):
            self._echoes.add(without_scheme(value))
        elif not isinstance(value, bool) and abs(value) >= SMALLEST_ECHO:
            self._echoes.add(jsontext.as_text(value))

    def find(self, text: str) -> Iterator[Span]:
        """What is to be hidden inside a text."""
        yield from self._echoes.find(text)
        yield from credentials_in(text)
        yield from addresses_in(text)

    def check(self) -> list[Finding]:
        """A mistyped name would store the very field that it was meant to hide."""
        warnings = []
        for keys in self._listed.keys() - self._matched:
            where = self._listed[keys]
            message = f"`live.redact` names `{'.'.join(keys)}`, which no reply holds"
            if match := nearest(keys[-1], self._keys_seen, 0.75):
                raise Fault(where, f"{message}, so nothing was recorded", f"did you mean a path to `{match}`?")
            warnings.append(Finding(where, message, "check the name", warning=True))
        return sorted(warnings, key=lambda finding: finding.message)

    def _learn_field(self, field: Field) -> None:
        is_listed = self.is_listed(field.path)
        if hides := self.test_for(field.path):
            for value in filter(hides, field.values):
                if is_listed or _is_distinctive(value):
                    self.learn_value(value)
        if is_listed:
            for key in filter(is_data, field.inner_keys):
                self.learn_value(key)
        for batch in batches(field.of_type(str)):
            rewritten(SEPARATOR.join(batch), self._learn_credentials, lambda encoded, _: encoded)

    def _learn_credentials(self, text: str) -> list[Edit]:
        for start, end in credentials_in(text):
            if _is_distinctive(text[start:end]):
                self._echoes.add(text[start:end])
        return []


def is_data(key: str) -> bool:
    """A key such as an address is a value, not a field's name."""
    return not key.isidentifier()


def batches(texts: Iterable[str]) -> Iterator[list[str]]:
    """The distinct texts, to be searched many at once, joined by SEPARATOR. One that holds it comes alone."""
    distinct = dict.fromkeys(texts)
    yield from ([text] for text in distinct if SEPARATOR in text)
    plain = [text for text in distinct if SEPARATOR not in text]
    for start in range(0, len(plain), _BATCH):
        yield plain[start : start + _BATCH]


def _passes_through(keys: Keys, path: Keys) -> bool:
    return any(keys[start : start + len(path)] == path for start in range(len(keys)))


def _is_filled(value: Any) -> bool:
    return value is not None and value != "" and not isinstance(value, dict | list)


def _may_be_a_credential(value: Any) -> bool:
    if type(value) is int:
        return value >= SMALLEST_PIN
    return type(value) is str and value != ""


def _may_be_a_number(value: Any) -> bool:
    """`unknown` is nobody's phone."""
    if type(value) is str:
        return bool(_DIGIT.search(value))
    return _may_be_a_credential(value)


def _looks_like(name: str) -> Callable[[Any], bool]:
    return lambda value: type(value) is str and is_credential(name, value)


def _is_distinctive(value: Any) -> bool:
    """A password `admin` is no reason to hide each role of that name."""
    text = str(value)
    return len(text) >= LONG_ENOUGH or (len(text) >= 6 and not text.isalpha())

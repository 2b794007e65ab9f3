"""An operation's parameters, and whether they allow the texts that a request sends."""

import re
from decimal import Decimal
from itertools import islice, product
from typing import Any

from msgspec import Struct

from pytest_haulwork.contracts.schemas.forms import is_null, part_of, type_of
from pytest_haulwork.contracts.schemas.replyschema import ReplySchema
from pytest_haulwork.core.masking import show
from pytest_haulwork.definitions.columns.moments import read_moment

_NUMBER = re.compile(r"[-+]?\d{1,100}(\.\d+)?([eE][-+]?\d{1,3})?", re.ASCII)
_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}
_MAX_READINGS = 64


class Parameter(Struct, frozen=True):
    """A parameter of an operation."""

    name: str
    location: str  # query, header or path
    is_required: bool
    schema: ReplySchema
    separator: str | None  # of a list's items, where the document names one
    is_spread: bool  # an object's fields would be sent under their own names
    may_be_empty: bool
    is_deprecated: bool
    default: Any = None

    def takes(self, name: str) -> bool:
        """Return whether a name in a query belongs to this parameter, as `filter[id]` does to `filter`."""
        if name == self.name or name.startswith(f"{self.name}["):
            return True
        objects = (form for form in self.schema.forms_at(())[0] if type_of(form) == "object")
        return self.is_spread and any(part_of(form, name) is not False for form in objects)

    def reason_to_refuse(self, texts: list[str]) -> str | None:
        """Return why the parameter does not allow these values, or None.

        A query holds only text, so it is enough that one reading of it, such as a number or a list, is allowed.
        """
        if self.may_be_empty and texts == [""]:
            return None
        types = {type_of(form) for form in self.schema.forms_at(())[0]}
        if "object" in types:  # these have too many spellings to judge
            return None
        readings = self._as_lists(texts) if "array" in types else []
        if types - {"array", "null"} or not readings:
            readings += _readings(texts[0]) if len(texts) == 1 else [texts]
        if any(map(self.schema.validator.is_valid, readings)):
            return self._wrong_moment(texts[0])
        reasons = [self.schema.mismatches(reading, 1)[0] for reading in readings]
        informative = (reason for reason in reasons if "is not of type" not in reason)
        return next(informative, reasons[0]).partition(": ")[2]

    def _wrong_moment(self, text: str) -> str | None:
        """Object to a day for a time or the reverse, the usual slip with a window. No other `format` is checked."""
        formats = {form.get("format") for form in self.schema.forms_at(())[0] if not is_null(form)}
        if len(formats) != 1 or not formats <= {"date", "date-time"}:
            return None
        wanted = formats.pop()
        has_clock = len(text) > len("2026-01-01")
        is_right = read_moment(text) is not None and has_clock == (wanted == "date-time")
        return None if is_right else f"{show(text)} is not a {wanted}"

    def _as_lists(self, texts: list[str]) -> list[Any]:
        # Servers differ from their documents on whether a name is repeated or its values are joined.
        split = [item for text in texts for item in text.split(self.separator or ",")]
        lists: list[Any] = []
        for items in (split, texts):
            choices = [self._item_readings(item) for item in items]
            lists += map(list, islice(product(*choices), _MAX_READINGS))
        return lists

    def _item_readings(self, text: str) -> list[Any]:
        forms, _ = self.schema.forms_at((0,))
        allowed = [reading for reading in _readings(text) if any(self.schema.allows(form, reading) for form in forms)]
        return allowed[:1] or _readings(text)


def _readings(text: str) -> list[Any]:
    readings: list[Any] = [text]
    if _NUMBER.fullmatch(text):
        readings.append(int(text) if text.lstrip("+-").isdecimal() else Decimal(text))
    if text.lower() in _BOOLEANS:
        readings.append(_BOOLEANS[text.lower()])
    return readings

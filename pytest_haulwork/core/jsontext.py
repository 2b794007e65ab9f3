"""Reading and writing JSON with every digit kept: fractions are Decimal, never float."""

import re
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from typing import Any

import msgspec

BOM = b"\xef\xbb\xbf"

_HASHABLE = frozenset([str, int, Decimal, type(None)])
_decoder = msgspec.json.Decoder(float_hook=Decimal)
_checker = msgspec.json.Decoder(msgspec.Raw)
_list_splitter = msgspec.json.Decoder(list[msgspec.Raw])
_object_splitter = msgspec.json.Decoder(dict[str, msgspec.Raw])
_encoder = msgspec.json.Encoder(decimal_format="number", enc_hook=str)

dumps = _encoder.encode
dump_lines = _encoder.encode_lines


class NotJson(ValueError):
    """A text is not valid JSON. The message says why, and `line` says where."""

    line = 1


def loads(data: bytes | str | msgspec.Raw, decode: Callable[[Any], Any] = _decoder.decode) -> Any:
    """Return the value of a JSON text. Raises NotJson."""
    try:
        return decode(data)
    except RecursionError:
        raise NotJson("it is nested too deeply") from None
    except ArithmeticError:
        raise NotJson("it holds a number with an exponent out of range") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise _explain_error(str(error), data.encode() if isinstance(data, str) else bytes(data)) from None


def loads_each(texts: Iterable[str | None]) -> list[Any]:
    """Return the value of each text, in one call to the decoder."""
    items = ",".join([text or "null" for text in texts])
    values: list[Any] = loads(f"[{items}]")
    return values


def check(data: bytes) -> None:
    """Raise NotJson as `loads` would, without building the value."""
    loads(data, _checker.decode)


def split_list(data: bytes | msgspec.Raw) -> list[msgspec.Raw]:
    """Return the items of a JSON list, each still as text. Raises NotJson, also for what is no list."""
    items: list[msgspec.Raw] = loads(data, _list_splitter.decode)
    return items


def split_object(data: bytes | msgspec.Raw) -> dict[str, msgspec.Raw]:
    """Return the fields of a JSON object, each still as text. Raises NotJson, also for what is no object."""
    fields: dict[str, msgspec.Raw] = loads(data, _object_splitter.decode)
    return fields


def split_lines(data: bytes) -> list[msgspec.Raw]:
    """Return the JSON value on each line, still as text. Raises NotJson."""
    lines: list[msgspec.Raw] = loads(data, _checker.decode_lines)
    return lines


def one_line(value: Any) -> str:
    """Return a value as JSON on one line, spelled like `{"a": "õ"}`."""
    return msgspec.json.format(dumps(value), indent=0).decode()


def as_text(value: Any) -> str:
    """Return a JSON value as text, for a text column, a URL or a header."""
    if type(value) is str:
        return value
    if type(value) is Decimal and abs(value.adjusted()) < 100:
        return format(value, "f")
    return one_line(value)


def kind_of(value: Any) -> str:
    """Return a value's JSON type in the words of a message, such as `a list`."""
    if isinstance(value, dict):
        return "an object"
    if isinstance(value, list):
        return "a list"
    return {str: "text", bool: "a boolean", type(None): "null"}.get(type(value), "a number")


def frozen(value: Any) -> Any:
    """Return a hashable form that is equal exactly when the JSON values are: `true` is not `1`."""
    if isinstance(value, dict):
        if _HASHABLE.issuperset(map(type, value.values())):
            return frozenset(value.items())
        return frozenset(zip(value, map(frozen, value.values()), strict=True))
    if isinstance(value, list):
        if _HASHABLE.issuperset(map(type, value)):
            return tuple(value)
        return tuple(map(frozen, value))
    return (bool, value) if isinstance(value, bool) else value


def leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yield every scalar inside a value, with the nearest key above it."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from leaves(item, name)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item, key)
    else:
        yield key, value


def map_leaves(convert: Callable[[Any], Any], value: Any) -> Any:
    """Return a copy of a value in which every scalar is converted. A tuple stays a tuple."""
    if isinstance(value, dict):
        return {key: map_leaves(convert, item) for key, item in value.items()}
    if isinstance(value, list):
        return [map_leaves(convert, item) for item in value]
    if isinstance(value, tuple):
        return tuple(map_leaves(convert, item) for item in value)
    return convert(value)


def _explain_error(reason: str, data: bytes) -> NotJson:
    found = re.search(r"\(byte (\d+)\)", reason)
    offset = int(found[1]) if found else len(data)
    if not data.strip():
        reason = "it is empty"
    elif data[:2] in (b"\xff\xfe", b"\xfe\xff") or b"\0" in data[:4]:
        reason = "it is UTF-16 or binary, not UTF-8"
    elif re.search(rb"NaN|Infinity", data[max(offset - 1, 0) : offset + 9]):
        reason = f"JSON has no NaN or Infinity (byte {offset})"
    elif "truncated" in reason:
        reason = "it is cut off, or holds half of a surrogate pair"
    error = NotJson(reason.removeprefix("JSON is malformed: "))
    error.line = data.count(b"\n", 0, offset) + 1
    return error

"""The base class of the kinds of column. Its defaults pass text, and leave the judging to PostgreSQL."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import tzinfo
from types import MappingProxyType, NoneType
from typing import Any, Protocol

from pytest_haulwork.core import jsontext

USE_TEXT = "correct the path, or use `type: text`"
EMPTY_AS_NULL = 'read "" as NULL: add || `null` to the path'


class ColumnValueError(ValueError):
    """An error about one of a column's values."""

    index = 0  # the value's index among them


class DoubtfulValue(ColumnValueError):
    """A value of which only PostgreSQL can say whether its column holds it, and as what."""


class BadValue(ColumnValueError):
    """A value that cannot be converted, or that PostgreSQL has refused. `sqlstate` is the code for that."""

    def __init__(self, reason: str, remedy: str, sqlstate: str = "22P02") -> None:
        super().__init__(reason)
        self.remedy = remedy
        self.sqlstate = sqlstate


class Target(Protocol):
    """The column that gets the values: a `TableColumn`, which explains each of these, or else a `ColumnType`."""

    @property
    def kind(self) -> "Kind": ...
    @property
    def base(self) -> str: ...
    @property
    def length(self) -> int | None: ...
    @property
    def precision(self) -> int | None: ...
    @property
    def scale(self) -> int | None: ...
    @property
    def zone(self) -> tzinfo: ...


class Kind:
    """A family of SQL types that are converted, judged, read, compared and made up alike."""

    name: str
    type_name = ""  # the `type` that suits such a column, where that is not its SQL type
    sql_types: tuple[str, ...] = ()
    converted_types: Mapping[str, str] = MappingProxyType({})  # each `type` that this kind converts, with its SQL type
    string_format = ""  # JSON Schema's `format` for such values
    wider: tuple[str, ...] = ()  # the names of the kinds that hold each value of this one
    also_read_by: tuple[str, ...] = ()  # the names of other kinds that take some of its values
    takes_any_text = False  # also true where only PostgreSQL knows which texts it takes
    is_number = False
    can_be_key = True  # whether Python tells stored values apart as PostgreSQL does

    def holds(self, other: "Kind") -> bool:
        """Whether a column of this kind takes every value of the other."""
        return self is other or self.takes_any_text or self.name in other.wider

    def may_hold(self, other: "Kind") -> bool:
        """Whether a column of this kind takes some value of the other, when that is passed as text."""
        return self.holds(other) or other.holds(self) or self.name in other.also_read_by

    def bounds(self, target: Target) -> tuple[int, int] | None:
        """Return the least and the greatest whole number that fit, if there are such."""
        return None

    # From a reply to the table

    def convert(self, value: Any, target: Target) -> Any:
        """Return a JSON value as a number, a boolean, text or None. Raises BadValue."""
        return target.kind.as_text(value)

    def convert_in_bulk(self, values: list[Any], target: Target) -> list[Any] | None:
        """Return what `convert` gives for each value, by a quicker way; None where these values allow none."""
        if types_in(values) <= {str} and "\0" not in "".join(filter(None, values)):
            return values
        return None

    def unconverted(self, value: Any) -> Any:
        """Return a converted value as the reply had it, for messages."""
        return value

    def as_text(self, value: Any) -> str:
        """Return the text that a column of this kind gets for a JSON value."""
        text = jsontext.as_text(value)
        if "\0" in text:
            raise BadValue("it holds a NUL character, which PostgreSQL cannot store", "use `type: json` for this field")
        return text

    def format_for(self, value: Any) -> str | None:
        """Return the `format` that would read a refused value, if one is known."""
        return None

    # The in-process table

    in_process: tuple[str, ...] = ()  # the SQL types whose usual values `store` keeps as PostgreSQL does
    in_process_with_length: tuple[str, ...] = ()

    def store(self, values: list[Any], target: Target) -> list[Any]:
        """Return converted values as the in-process table keeps them. Raises DoubtfulValue with the value's index."""
        return values

    def restore(self, values: Sequence[Any]) -> Sequence[Any]:
        """Return values of the in-process table as `parse` would give them from PostgreSQL."""
        return values

    # Reading from PostgreSQL

    def select_sql(self, expression: str, brackets: str) -> str:
        """Return SQL that reads a value, or with `brackets` an array. By default it reads text, as people write it."""
        return f"{expression}::text{brackets}"

    def parse(self, values: Sequence[Any]) -> Sequence[Any]:
        """Return the Python values of what `select_sql` has read."""
        return values

    # Comparing

    is_plain = True  # whether its Python values are JSON as they are

    def comparable(self, values: Iterable[Any], target: Target) -> Iterable[Any]:
        """Return stored values in a hashable form."""
        return values

    def directly_comparable_types(self, target: Target) -> set[type]:
        """Return the types of expected values that can be compared without `read_written`."""
        return set()

    def read_written(self, value: Any, target: Target) -> Any:
        """Return an expected value as the table would hold it. One that it cannot hold equals no stored value."""
        return jsontext.as_text(value)

    def read_cell(self, text: str) -> Any:
        """Return the expected value that a CSV cell stands for."""
        return text

    # Making up

    def sample(self, number: int) -> Any:
        """Return a JSON value that differs for each number, as far as the kind allows."""
        return str(number)

    def sample_for(self, target: Target, number: int) -> Any:
        """Return a `sample` that fits the size of a column."""
        return self.sample(number)


def types_in(values: Iterable[Any]) -> set[type]:
    """Return the types of the values that are not NULL."""
    return set(map(type, values)) - {NoneType}


def convert_each(convert: Callable[[Any], Any], values: Iterable[Any]) -> list[Any]:
    """Convert all values but the NULLs. A ColumnValueError gets the index of its value."""
    converted: list[Any] = []
    try:
        for value in values:
            converted.append(None if value is None else convert(value))
    except ColumnValueError as error:
        error.index = len(converted)
        raise
    return converted


def never_equal(value: Any) -> Any:
    """Return what stands for an expected value that the column cannot hold. It equals no stored value."""
    return ("no value of this column", jsontext.as_text(value))

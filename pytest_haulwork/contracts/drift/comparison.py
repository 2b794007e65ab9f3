"""Judging the present records by the expected ones. Every function here is pure."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cached_property
from typing import Any

from msgspec import Struct

from pytest_haulwork.contracts.drift.expectation import column_values
from pytest_haulwork.contracts.drift.summary import (
    FLAG,
    PLAIN_TYPES,
    FieldFacts,
    IsMap,
    ReadField,
    Row,
    Summary,
    Types,
    distinct_rows,
    facts_of,
    key_columns,
    one_of,
    shape_changes,
    shape_of,
    sources_in,
    type_change,
    unfit_types,
)
from pytest_haulwork.contracts.drift.values import FEWEST_RECORDS, NEARLY_ALL, ColumnValues, changed_meaning, new_values
from pytest_haulwork.core.findings import Finding, Position, counted, nearest
from pytest_haulwork.definitions.actions import Column, JsonLoad
from pytest_haulwork.definitions.columns.numbers import BOOL, parse_number
from pytest_haulwork.definitions.expressions.reads import Steps, any_item, as_jmespath
from pytest_haulwork.rules.codes import rule

_RECORD_AGAIN = "record again with --haulwork-record"
_ADAPT = f"adapt the path or the type, then {_RECORD_AGAIN}"
_FEWEST_FOR_A_COUNT = 10


class Comparison(Struct, frozen=True, dict=True, kw_only=True):
    """The expected and the present records of one load, and the rules that compare them."""

    load: JsonLoad
    expected: Summary
    present: Summary
    optional: Collection[str]  # the columns that are `optional`, or read a sparse field
    is_map: IsMap
    has_stand_ins: Callable[[Column, list[Any]], bool]

    def changed_types(self) -> Iterator[Finding]:
        """Yield `field-drift` for each field with a type that it never had, and that its column does not take."""
        for field, before, after in self._column_facts():
            if change := _unfit_change(field, before, after):
                yield _finding("field-drift", field, change, _ADAPT)
        for field in self.expected.facts:
            sides = (self.expected.deletion_types, self.present.deletion_types)
            known, found = ({name for other, name in side if other is field} for side in sides)
            if known and found and found.isdisjoint(known):
                yield _finding("field-drift", field, type_change(known - {FLAG}, found - {FLAG}), _ADAPT)

    def differing_fakes(self, where: Position) -> Iterator[Finding]:
        """Yield `fake-differs` if fakes give fields as a plain value, an object or a list, and the API does not."""
        lines = []
        for field, recorded, faked in self._column_facts():
            known = _outlines(recorded.types[-1])
            if known and (other := _outlines(faked.types[-1]) - known):
                lines.append(f"`{field.name}` is {one_of(other)} in these fakes, and {one_of(known)} in the recording")
        if lines:
            yield rule("fake-differs", where, lines[0], "make the fakes like the recorded replies", *lines[1:])

    def gone_fields(self, absent: Collection[str]) -> Iterator[Finding]:
        """Yield `field-drift` for each recorded field that no record has now. `absent` are the columns without one."""
        for field, before in self.expected.facts.items():
            after = self.present.facts[field]
            if not (after.is_gone and before.present) or field.role == "items":
                continue
            if field.column is None:
                is_absent = not after.null
            else:
                is_absent = field.column.name in absent or (field.read.optional and not self._has_alternative(field))
            if not is_absent:
                continue
            if not self._may_be_absent(field):
                yield _gone_field(field, self._new_paths(field.origin))
            elif successors := self._successors(field, before):
                yield _gone_field(field, successors)

    def nulled_fields(self, absent: Collection[str]) -> Iterator[tuple[Column, Finding]]:
        """Yield `null-drift` for each field that every expected record fills, and that is now nearly always null."""
        for field, before, after in self._column_facts():
            column = field.column
            if column is None or field.role == "items":
                continue
            if before.filled < max(before.total, FEWEST_RECORDS) or after.total < FEWEST_RECORDS:
                continue
            if column.name in absent or (field.read.optional and self._has_alternative(field)):
                continue
            empty = after.null if self._may_be_absent(field) else after.null + after.absent
            if column.type.kind.is_number and "" not in before.values:  # such a column stores "" as NULL
                empty += after.values[: after.filled].count("")
            if empty >= NEARLY_ALL * after.total:
                null = 'null or ""' if "" in after.values else "null"
                noun = "record" if len(self.present.sample) == self.present.size else "sampled record"
                change = f"was always filled, and is now {null} in {empty:,} of {counted(after.total, noun)}"
                remedy = f"check the API; if the field is meant to be null, {_RECORD_AGAIN}"
                if likely := _namesake(field, self._new_paths(field.origin)):
                    remedy = f"it is likely `{likely}` now: {_ADAPT}"
                yield column, _finding("null-drift", field, change, remedy)

    def changed_values(self) -> Iterator[Finding]:
        """Yield `value-drift` for each column whose values have changed their meaning."""
        for values in self._values:
            if change := changed_meaning(values):
                remedy = f"check what reads this column; to accept the change, {_RECORD_AGAIN}"
                yield rule("value-drift", values.column.source.at("data"), f"{values.column.name}: {change}", remedy)

    def vanished_records(self) -> Iterator[Finding]:
        """Yield `value-drift` if under half as many records came. Both reads must have asked for the same."""
        before, after = self.expected.size, self.present.size
        if before >= _FEWEST_FOR_A_COUNT and after < before / 2:
            noun = "row" if self.load.extract else "record"
            message = f"only {counted(after, noun)} came, and the recording has {before:,}"
            remedy = f"check the request, its paging and its access rights; to accept the change, {_RECORD_AGAIN}"
            yield rule("value-drift", self.load.where, message, remedy)

    def harmless_changes(self, findings: Iterable[Finding]) -> Iterator[str]:
        """Yield a line for each change that the findings do not report."""
        reported = {finding.where for finding in findings}
        fields = [field for field in self.expected.facts if field.where in reported]
        paths = {any_item(field.from_record(field.read.steps)) for field in fields}
        yield from shape_changes(*self._shapes("data"), paths)
        for values in self._values:
            if values.column.source.at("data") not in reported and (new := new_values(values)):
                yield f"`{values.column.name}` has new values ({new})"

    def _column_facts(self) -> Iterator[tuple[ReadField, FieldFacts, FieldFacts]]:
        for field, before in self.expected.facts.items():
            if field.column:
                yield field, before, self.present.facts[field]

    def _may_be_absent(self, field: ReadField) -> bool:
        return field.column is None or field.read.optional or field.column.name in self.optional

    def _has_alternative(self, field: ReadField) -> bool:
        """Whether another field of the column is filled, as `b` may be in `a || b`."""
        others = (after for other, _, after in self._column_facts() if other.column is field.column and other != field)
        return any(facts.filled for facts in others)

    def _shapes(self, origin: str) -> tuple[Types, Types]:
        before, after = (sources_in(side.first, origin) for side in (self.expected, self.present))
        return self._shape(origin, before), self._shape(origin, after)

    def _shape(self, origin: str, sources: list[Any]) -> Types:
        return shape_of(sources, lambda steps: origin == "data" and self.is_map(steps))

    def _new_paths(self, origin: str) -> list[Steps]:
        before, after = self._shapes(origin)
        return [steps for steps in after if steps not in before and isinstance(steps[-1], str)]

    def _successors(self, field: ReadField, before: FieldFacts) -> list[Steps]:
        """Return the new fields that have replaced one which may be absent."""
        origin = field.origin
        known = self._shape(origin, sources_in(self.expected.first, origin))
        pairs = self._pairs(origin)
        had_it = [new for old, new in pairs if facts_of(field.read, [getattr(old, origin)]).is_always_there]
        if len(had_it) >= FEWEST_RECORDS and (gained := self._new_in_each(origin, had_it, known)):
            return gained
        return self._new_in_each(origin, self.present.sample, known) if before.is_always_there else []

    def _new_in_each(self, origin: str, rows: list[Row], known: Types) -> list[Steps]:
        first, *others = sources_in(rows, origin)
        new = [steps for steps in self._shape(origin, [first]) if steps not in known and isinstance(steps[-1], str)]
        for source in others:
            if new:
                shape = self._shape(origin, [source])
                new = [steps for steps in new if steps in shape]
        return new

    def _pairs(self, origin: str) -> list[tuple[Row, Row]]:
        """Return the expected and the present row for each common key. A record with several children comes once."""
        pairs = ((self.expected.keyed[key], row) for key, row in self.present.keyed.items())
        return list({id(getattr(old, origin)): (old, new) for old, new in pairs}.values())

    def _pairs_by_value(self, origin: str, columns: list[Column]) -> dict[str, list[tuple[Row, Row]]]:
        """Return the pairs that each column gives if it serves as the key, where they are half of the records."""
        sides = [distinct_rows(side.first, origin) for side in (self.expected, self.present)]
        found = {}
        for column in columns:
            before, after = (_by_unique_value(column, rows) for rows in sides)
            pairs = [(row, after[value]) for value, row in before.items() if value in after]
            if 2 * len(pairs) >= min(map(len, sides)):
                found[column.name] = pairs
        return found

    @cached_property
    def _values(self) -> list[ColumnValues]:
        """The values of each column that comes from the replies, unless the recording has stand-ins for them."""
        found = []
        keys = key_columns(self.load)
        is_key_hidden = any(self.has_stand_ins(key, column_values(key, self.expected.first)) for key in keys)
        for origin in ("data", "extract"):
            columns = [column for column in self.load.value_columns if column.origin == origin and column.path]
            by_key = [] if is_key_hidden else self._pairs(origin)
            by_value = self._pairs_by_value(origin, columns) if is_key_hidden or not keys else {}
            sides = [distinct_rows(side.sample, origin) for side in (self.expected, self.present)]
            for column in columns:
                before, after = (_filled_values(column, rows) for rows in sides)
                if not (before and after) or self.has_stand_ins(column, before + after):
                    continue
                pairs = max([by_key, *(rows for name, rows in by_value.items() if name != column.name)], key=len)
                olds = column_values(column, [old for old, _ in pairs])
                news = column_values(column, [new for _, new in pairs])
                filled = [pair for pair in zip(olds, news, strict=True) if None not in pair]
                found.append(ColumnValues(column, before, after, filled, bool(by_key), is_key=column in keys))
        return found


def _gone_field(field: ReadField, new_paths: list[Steps]) -> Finding:
    """Return the finding for a field that is gone. A likely new name among `new_paths` is only a hint."""
    likely = _namesake(field, new_paths)
    if len(new_paths) == 1:
        likely = as_jmespath(field.from_record(new_paths[0]))
    return _finding("field-drift", field, "is gone", f"it is likely `{likely}` now: {_ADAPT}" if likely else _ADAPT)


def gone_from_replies(
    field: ReadField, before: FieldFacts, known: Types, present: Types, *, has_full_page: bool
) -> Finding | None:
    """Return the finding for a field that no reply has, unless it may be absent.

    `known` is what stood around the recorded records, and `present` what stands around all present ones.
    """
    if field.column:
        return _gone_field(field, []) if before.is_always_there else None
    # A last page may lack a paging field, so it is gone only where another has taken its place.
    new = [steps for steps in present if steps not in known]
    if not before.is_always_there:
        new = [steps for steps in new if has_full_page and not present[steps].isdisjoint(before.types[-1])]
    return _gone_field(field, new) if new else None


def _finding(code: str, field: ReadField, change: str, remedy: str) -> Finding:
    return rule(code, field.where, f"`{field.name}` {change}; it feeds {field.feeds}", remedy)


def _unfit_change(field: ReadField, before: FieldFacts, after: FieldFacts) -> str | None:
    """Return the words for a change of type that the field's column does not take, or None."""
    assert field.column
    if after.is_gone and field.role == "column":
        for depth, (known, found) in enumerate(zip(before.types[:-1], after.types, strict=False), 1):
            if known and found and found.isdisjoint(known):
                parent = as_jmespath(field.from_record(field.read.steps[:depth]))
                return f"is gone, since `{parent}` {type_change(known, found)}"
    known, found = before.types[-1], after.types[-1]
    if found <= known:
        return None
    is_same_value = field.column.type.kind is BOOL or _only_respelled(before.values, after.values)
    may_be_respelled = field.read.is_result and is_same_value
    unfit = unfit_types(field.column, known, found, may_be_respelled=may_be_respelled)
    return type_change(known, unfit) if unfit else None


def _only_respelled(before: list[Any], after: list[Any]) -> bool:
    """Whether numbers have only become texts that spell numbers, or the reverse."""
    if texts := [value for value in before if type(value) is str]:
        return any(parse_number(text) is not None for text in texts)
    return all(parse_number(value) is not None for value in after if type(value) is str and value)


def _filled_values(column: Column, rows: list[Row]) -> list[Any]:
    return [value for value in column_values(column, rows) if value is not None]


def _by_unique_value(column: Column, rows: list[Row]) -> dict[str, Row]:
    """Return the rows whose value in a column no other row has."""
    texts = list(map(str, column_values(column, rows)))
    counts = Counter(texts)
    return {text: row for text, row in zip(texts, rows, strict=True) if counts[text] == 1}


def _outlines(types: set[str]) -> set[str]:
    return {"a plain value" if name in PLAIN_TYPES else name for name in types}


def _namesake(field: ReadField, new_paths: list[Steps]) -> str | None:
    """Return the new field whose name is most like this one's."""
    by_name = {str(steps[-1]): steps for steps in reversed(new_paths)}
    name = str(field.read.steps[-1])
    match = nearest(name, by_name) or next((other for other in by_name if name.lower() in other.lower()), None)
    return as_jmespath(field.from_record(by_name[match])) if match else None

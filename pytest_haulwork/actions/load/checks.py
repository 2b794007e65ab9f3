"""The checks of a load, and when each runs. To add one, write a function that yields findings, and list it at the end.

A check may ask `staged.match()` which rows share a key. The first to ask also gets the table's refusal of a bad value,
so the checks that need only the records stand before it.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from itertools import groupby
from typing import Any, Generic, NamedTuple

from pytest_haulwork.actions.context import ActionContext, DataFinding, Findings
from pytest_haulwork.actions.load.losses import drops_offset
from pytest_haulwork.actions.load.records import RowReader
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import DataFault, Fault, NothingToDo, counted, listing
from pytest_haulwork.core.masking import show_value
from pytest_haulwork.database.tables.table import Doubt, Matches, Merged, R, Reader, Row, Staged
from pytest_haulwork.definitions.columns.moments import read_moment
from pytest_haulwork.definitions.expressions.reads import first_missing
from pytest_haulwork.rules.codes import rule, with_own_runner

_Collision = tuple[int, int]  # two rows of one page that share a key and differ

_IF_NONE_IS_FINE = "If no rows are fine, set `contract.min_rows: 0` in haulwork.test.yaml."
_CHANGE = "(updated?|modified|changed|edited)"
_TIME = "(at|on|ts|time|timestamp|date|datetime|dt|utc)"
_VERSION_NAME = rf"(?i)(.+_)?({_CHANGE}_?{_TIME}(_?utc)?|(last|date|time)_?{_CHANGE}|modstamp)|updated|modified"


class Checks(NamedTuple, Generic[R]):
    """The checks of one kind of load. They run in order, and the first error undoes the load."""

    before_reading: Sequence[Callable[[ActionContext, Staged[R]], Findings]]
    before_merge: Sequence[Callable[[ActionContext, Staged[R]], Findings]]
    after_merge: Sequence[Callable[[ActionContext, Staged[R], Merged], Findings]]


def missing_key_constraint(context: ActionContext, staged: Staged[Reader]) -> Findings:
    """Find a table that lacks the unique constraint on which dapu merges."""
    if context.store.knows_table and not staged.layout.has_constraint:
        from pytest_haulwork.rules.dapu.load import missing_constraint

        yield missing_constraint(context.task, staged.load.keys, staged.load.source.at("pkcols"))


def pkcols_outside_key(context: ActionContext, staged: Staged[Reader]) -> Findings:
    """Find columns of `pkcols` that the table's key lacks. A merge never updates them."""
    key = staged.layout.key
    constraint = context.task.constraint
    if key and (outside := [name for name in staged.load.keys if name not in key]):
        names = listing(f"`{name}`" for name in outside)
        message = (
            f"`pkcols` holds {names}, which {constraint} ({', '.join(key)}) lacks, "
            "so a row that is merged would keep its old value there"
        )
        remedy = f"take it out of `pkcols`, or add it to {constraint} in a new ver/ file"
        yield rule("key-mismatch", staged.load.source.at("pkcols"), message, remedy)


def unfilled_key_columns(context: ActionContext, staged: Staged[Reader]) -> Findings:
    """Find key columns that `cols` leaves NULL in every row."""
    load = staged.load
    filled = {column.name for column in load.columns if column.expression is not None or not column.type.is_raw}
    for name in staged.nullable_keys:
        if name not in filled and not staged.layout.columns[name].has_default:
            message = f"`cols` leaves the key column `{name}` NULL, so each run would add every row again"
            remedy = f"give it a value in `cols`, or take it out of {context.task.constraint} in a new ver/ file"
            yield rule("null-key", load.source.at("cols"), message, remedy)


def dropped_offsets(context: ActionContext, staged: Staged[Reader]) -> Findings:
    """Find columns of instants that the table would store without their offset."""
    remedy = "make the column timestamptz in a new ver/ file; or use `type: timestamp` if all values have one offset"
    for column in staged.load.value_columns:
        name = column.name
        if drops_offset(column, staged.layout.columns[name]):
            message = f"column `{name}` has `type: timestamptz`, but the table's timestamp drops each value's offset"
            yield rule("lossy-value", column.type_where, message, remedy)


def options_without_key(context: ActionContext, staged: Staged[Reader]) -> Findings:
    """Find a `deleted` or `newest` that cannot find its rows, because `cols` lacks a part of the key."""
    load = staged.load
    filled = {column.name for column in load.columns}
    unfilled = [name for name in staged.layout.key if name not in filled]
    for option in ("deleted", "newest"):
        if unfilled and option in load.source:
            message = f"`{option}` finds rows by their key, but `cols` lacks the key column `{unfilled[0]}`"
            yield Fault(load.source.at(option), message, "add it to `cols`")


def null_keys(context: ActionContext, staged: Staged[Reader]) -> Findings:
    """Find the first NULL in each key column."""
    reading = staged.reading
    for column in staged.load.value_columns:
        name = column.name
        if name in reading.first_nulls:
            message = f"the key column `{name}` is NULL, so each run would add that row again"
            default = "`0`" if staged.layout.columns[name].kind.is_number else "'none'"
            remedy = f'correct the path, choose another key, or give a default in `data`, as in "{name} || {default}"'
            origin = f"in {reading.origins.describe(reading.first_nulls[name])}"
            yield DataFinding(rule("null-key", column.where, message, remedy, origin), [name])


def null_keys_of_markers(context: ActionContext, staged: Staged[Reader]) -> Findings:
    """Find deletion markers that delete nothing, because their key is NULL."""
    if staged.layout.merges_nulls:
        return
    for markers in staged.reading.removals.markers:
        for column, values in zip(markers.columns, markers.batch.columns, strict=True):
            name = column.name
            if name in staged.layout.key and None in values:
                message = f"a record is marked as deleted, but its key column `{name}` is NULL, so no row is deleted"
                remedy = 'make the path find the key in such records too, as in "id || deleted_id"'
                origin = f"in {markers.batch.origins.describe(values.index(None))}"
                yield DataFinding(rule("null-key", column.where, message, remedy, origin), [name])


def key_collisions(context: ActionContext, staged: Staged[Reader]) -> Findings:
    """Find records of one reply that share a key and differ, so that one is lost."""
    return _collisions_among(context, staged, staged.match().repeated_keys)


def key_collisions_in_table(context: ActionContext, staged: Staged[Reader], merged: Merged) -> Findings:
    """Find the key collisions that show only after the table's triggers and defaults."""
    return _collisions_among(context, staged, merged.repeated_keys)


def _collisions_among(context: ActionContext, staged: Staged[Reader], groups: list[list[int]]) -> Findings:
    """Compare rows only within a page. Across pages a record may have changed meanwhile, and the last wins."""
    if not context.applies("key-collision"):
        return
    suspects = []
    for group in groups:
        pages = (list(rows) for _, rows in groupby(group, staged.reading.origins.page_of))
        suspects += [page for page in pages if len(page) > 1]
    if not suspects:
        return
    names = [column.name for column in staged.load.value_columns]
    rows = staged.match().read_incoming([row for group in suspects for row in group], names)
    compared = [index for index, name in enumerate(names) if name not in staged.layout.key]
    collisions = []
    for first, *others in suspects:
        kept = _comparable(rows[first], compared)
        differing = next((row for row in others if _comparable(rows[row], compared) != kept), None)
        if differing is not None:
            collisions.append((first, differing))
    if collisions:
        yield _collision_finding(context, staged, collisions, rows)


def _collision_finding(
    context: ActionContext, staged: Staged[Reader], collisions: list[_Collision], rows: Mapping[int, Row]
) -> DataFinding:
    load = staged.load
    names = [column.name for column in load.value_columns]

    def show_cells(row: Row, indexes: list[int]) -> str:
        return ", ".join(f"{names[index]} = {show_value(row[index], names[index])}" for index in indexes)

    pair = min(collisions, key=lambda pair: pair[1])
    one, other = (rows[number] for number in pair)
    key = [index for index, name in enumerate(names) if name in staged.layout.key]
    differing = [index for index in range(len(names)) if _comparable(one, [index]) != _comparable(other, [index])]
    shared = show_cells(one, key) or listing(f"`{name}`" for name in staged.layout.key)
    message = f"records of one reply differ but share the key {shared}, so only the last would be kept"
    origins = staged.reading.origins
    details = [f"{origins.describe(number)} has {show_cells(rows[number], differing[:3])}" for number in pair]
    if len(collisions) > 1:
        details.append(f"and the same for {counted(len(collisions) - 1, 'more key')}")
    remedy = "add the column that tells them apart to `pkcols`"
    if staged.layout.has_constraint and context.store.knows_table:
        remedy += f", and to {context.task.constraint} in a new ver/ file"
    else:
        remedy += "; or " + with_own_runner(context.task.runner, "keep every record with `strategy: append`")
    where = load.source.at("pkcols") if load.keys else load.where
    finding = rule("key-collision", where, message, remedy, *details)
    return DataFinding(finding, [names[index] for index in (*key, *differing)])


def _comparable(row: Row, indexes: list[int]) -> object:
    return jsontext.frozen([row[index] for index in indexes])


def nothing_loaded(context: ActionContext, staged: Staged[RowReader]) -> Findings:
    """Find a load without a row, which is how a wrong path looks."""
    reader = staged.reading.reader
    action = reader.action
    has_childless_parents = action.within and reader.records and not reader.lost_list()
    has_loaded = reader.rows or reader.marked or has_childless_parents
    if has_loaded or context.may_load_nothing or context.state.sampled:
        return
    if action.extract and reader.records:
        missing = first_missing(reader.extract_fields)
        hint = missing.hint() if missing else "check it."
        message = f"no row was loaded: `{action.extract}` gives no children in {counted(reader.records, 'record')}"
        yield NothingToDo(action.source.at("extract"), message, f"{hint} {_IF_NONE_IS_FINE}")
    else:
        remedy = f"check the request. {_IF_NONE_IS_FINE}"
        yield NothingToDo(action.where, "no row was loaded: there are no records", remedy)


def drifted_fields(context: ActionContext, staged: Staged[RowReader]) -> Findings:
    """Find where the records are not as the task expects. Without a recording, it expects only its columns' fields."""
    reader = staged.reading.reader
    absent = reader.absences()
    findings = reader.watcher.findings(staged, absent) if reader.watcher else []
    explained = {finding.where for finding in findings if finding.code == "field-drift"}
    required = [name for name in absent if name not in reader.optional_columns]
    findings += [absent[name] for name in required if absent[name].where not in explained]
    yield from (finding for finding in findings if finding.warning)
    errors = [finding for finding in findings if not finding.warning and context.applies(finding.code)]
    if not errors:
        return
    if required:
        # A night of only deletion markers lacks its fields too, and `empty-record` has the better remedy for that.
        with suppress(DataFault, Doubt):
            yield from empty_records(context, staged)
    yield DataFault.of(errors).in_columns(required)


def empty_records(context: ActionContext, staged: Staged[RowReader]) -> Findings:
    """Find records that have only their key, as a deletion marker has, and would blank a stored row."""
    reader = staged.reading.reader
    empty = reader.empty_records
    if not empty.rows:
        return
    names = [column.name for column in empty.columns.values() if column.name not in reader.optional_columns]
    blanking = sorted(set(_blanking_rows(staged.match(), set(empty.rows), names))) if names else []
    if not blanking:
        return
    message = f"a record has its key but nothing for {listing(names)}, so it would blank the stored row"
    details = [f"in {staged.reading.origins.describe(blanking[0])}"]
    if len(blanking) > 1:
        details.append(f"and in {counted(len(blanking) - 1, 'more record')}")
    remedy = with_own_runner(context.task.runner, "add `deleted`, if such a record marks a deletion")
    remedy += "; or correct the paths; or list the columns in `contract.optional`, if the API leaves out empty fields"
    yield DataFinding(rule("empty-record", staged.load.where, message, remedy, *details), names)


def _blanking_rows(matches: Matches, empty: set[int], names: list[str]) -> Iterator[int]:
    """Yield the empty rows that come last for their key, and replace a row with values."""
    for *earlier, last in matches.repeated_keys:
        if last in empty and not empty.issuperset(earlier):
            yield last
        empty.difference_update(earlier)
    stored = matches.read_stored(sorted(empty), names)
    incoming = matches.read_incoming(list(stored), names) if stored else {}
    for row, values in stored.items():
        if any(old is not None and old != new for old, new in zip(values, incoming[row], strict=True)):
            yield row


def is_version_name(name: str) -> bool:
    """Whether a column or field is named like the time of a record's last change."""
    return re.fullmatch(_VERSION_NAME, name) is not None


def older_versions(context: ActionContext, staged: Staged[Reader]) -> Findings:
    """Find, in a test of a load without `newest`, the first row that replaces a newer version of itself."""
    load = staged.load
    reading = staged.reading
    if load.newest or not (context.workspace.is_scratch and reading.size):
        return
    for column in load.value_columns:
        name = column.name
        if name in load.keys or not is_version_name(name):
            continue
        for row, before, after in _overwritten_values(staged.match(), name, range(reading.size)):
            if not _is_earlier(after, before):
                continue
            change = f"from {show_value(str(before), name)} to {show_value(str(after), name)}"
            message = f"an older version replaces a newer one: `{name}` goes back {change}"
            remedy = with_own_runner(context.task.runner, f"add `newest: {name}` to the action")
            yield rule("older-version", column.where, message, remedy, f"in {reading.origins.describe(row)}")
            return


def _overwritten_values(matches: Matches, name: str, rows: range) -> Iterator[tuple[int, Any, Any]]:
    """Yield the last row of each key, with each value that it replaces in a column, and its own value."""
    stored = matches.read_stored(rows, [name])
    repeated = [row for group in matches.repeated_keys for row in group]
    if not (stored or repeated):
        return
    incoming = matches.read_incoming([*stored, *repeated], [name])
    not_last = set()
    for *earlier, last in matches.repeated_keys:
        not_last.update(earlier)
        for row in earlier:
            yield last, incoming[row][0], incoming[last][0]
    for row in sorted(stored.keys() - not_last):
        yield row, stored[row][0], incoming[row][0]


def _is_earlier(one: Any, other: Any) -> bool:
    if one == other:
        return False
    if isinstance(one, str) and isinstance(other, str):
        one = _instant(one)
        other = _instant(other)
    is_ordered = type(one) is type(other) and type(one) in (date, datetime, int, Decimal)
    return is_ordered and bool(one < other)


def _instant(text: str) -> datetime | str | None:
    moment = read_moment(text)
    return moment.in_utc() if moment else None


def child_before_parent(context: ActionContext, staged: Staged[Reader], merged: Merged) -> Findings:
    """Find a row that came before the row that it refers to. dapu, which commits each row, would lose it."""
    if child := merged.early_child:
        from pytest_haulwork.rules.dapu.load import child_before_parent

        details = [] if child.row is None else [f"in {staged.reading.origins.describe(child.row)}"]
        yield DataFinding(child_before_parent(staged.load.where, child.foreign_key, *details))


def broken_contract(context: ActionContext, staged: Staged[Reader], merged: Merged) -> Findings:
    """Hold the written rows to the contract, as `haulwork run` does. That check reports its own findings."""
    check_written = context.settings.check_written
    if check_written and staged.load.needs_written_sql and merged.written_sql:
        check_written(context, merged.written_sql)
    return ()


def lost_children(context: ActionContext, staged: Staged[RowReader], merged: Merged) -> Findings:
    """Find rows that `within` has deleted because no record has the list of `extract`, as after a rename."""
    reader = staged.reading.reader
    action = reader.action
    if merged.stored.deleted and action.within and not reader.marked and (missing := reader.lost_list()):
        message = f"no record has `{action.extract}`, so `within` would delete the stored rows of each"
        remedy = f"{missing.hint()} If the API leaves out an empty list, add `empty-record` to `ignore`."
        yield DataFinding(rule("empty-record", action.source.at("extract"), message, remedy))


def vanished_rows(context: ActionContext, staged: Staged[RowReader], merged: Merged) -> Findings:
    """Find a table that is empty although rows went in, as when a trigger drops them."""
    reader = staged.reading.reader
    if staged.layout.stores_all or context.may_load_nothing or reader.marked:
        return
    if reader.rows and context.store.table().is_empty():
        message = f"{counted(reader.rows, 'row')} went in, but {context.task.table_name} is empty"
        yield NothingToDo(staged.load.where, message, "check the table's triggers, or set `contract.min_rows: 0`")


_OF_THE_TABLE = (missing_key_constraint, pkcols_outside_key, unfilled_key_columns, dropped_offsets)

# For all that the API has sent.
JSON_CHECKS: Checks[RowReader] = Checks(
    before_reading=(*_OF_THE_TABLE, options_without_key),
    before_merge=(
        null_keys_of_markers,
        nothing_loaded,
        drifted_fields,  # before the NULL keys, which a wrong path explains
        null_keys,
        key_collisions,
        empty_records,
        older_versions,
    ),
    after_merge=(key_collisions_in_table, child_before_parent, broken_contract, lost_children, vanished_rows),
)

# For the rows of a query.
EXPORT_CHECKS: Checks[Reader] = Checks(
    before_reading=_OF_THE_TABLE,
    before_merge=(null_keys, key_collisions),
    after_merge=(key_collisions_in_table, child_before_parent),
)

# For one made-up reply, which need not have any record or field.
SINGLE_REPLY_CHECKS: Checks[RowReader] = Checks(
    before_reading=JSON_CHECKS.before_reading,
    before_merge=(null_keys_of_markers, *EXPORT_CHECKS.before_merge, empty_records),
    after_merge=EXPORT_CHECKS.after_merge,
)

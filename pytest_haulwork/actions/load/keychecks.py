"""The checks of a load's key, with which rows might vanish, double, or keep old values."""

from collections.abc import Mapping, Sequence
from itertools import groupby

from pytest_haulwork.actions.context import ActionContext, DataFinding, Findings
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Fault, counted
from pytest_haulwork.core.masking import show_value
from pytest_haulwork.database.tables.table import Merged, Reader, Row, Staged
from pytest_haulwork.rules.codes import rule
from pytest_haulwork.rules.dapu.wording import with_own_runner

_Collision = tuple[int, int]  # two rows of one page that share a key and differ


def missing_key_constraint(context: ActionContext, staged: Staged[Reader]) -> Findings:
    """Find a table that lacks the unique constraint on which dapu merges."""
    if context.store.knows_table and not staged.layout.has_constraint:
        from pytest_haulwork.rules.dapu.table import missing_constraint

        yield missing_constraint(context.task, staged.load.keys, staged.load.source.at("pkcols"))


def pkcols_outside_key(context: ActionContext, staged: Staged[Reader]) -> Findings:
    """Find columns of `pkcols` that the table's key lacks. A merge never updates them."""
    key = staged.layout.key
    constraint = context.task.constraint
    if key and (outside := [name for name in staged.load.keys if name not in key]):
        message = (
            f"`pkcols` holds {_listed(outside)}, which {constraint} ({', '.join(key)}) lacks, "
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
            if column.name in staged.layout.key and None in values:
                name = column.name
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
    pages = (list(rows) for group in groups for _, rows in groupby(group, staged.reading.origins.page_of))
    suspects = [page for page in pages if len(page) > 1]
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
    shared = show_cells(one, key) or _listed(staged.layout.key)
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


def _listed(names: Sequence[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)

"""The rule `empty-record`: a record that has only its key, such as a deletion marker, would blank its row."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from pytest_haulwork.actions.context import ActionContext, SourceOf
from pytest_haulwork.actions.load.steps import DataFinding
from pytest_haulwork.core.findings import counted, listing
from pytest_haulwork.database.tables.table import Batch, Matches, Reader, Staged
from pytest_haulwork.definitions.actions import Column, JsonLoad
from pytest_haulwork.definitions.expressions.paths import json_path
from pytest_haulwork.definitions.expressions.reads import Read, Steps
from pytest_haulwork.rules.codes import rule
from pytest_haulwork.rules.dapu.wording import with_own_runner


class EmptyRecords:
    """The records that have no field but their key, noted while they are read.

    A field that is there and null counts as sent, because the source has then emptied it.
    """

    def __init__(self, context: ActionContext, load: JsonLoad, key: tuple[str, ...]) -> None:
        self.rows: list[int] = []
        self.columns: dict[int, Column] = {}  # those that a record should fill, by their index in a batch
        if not (key and context.applies("empty-record")):
            return
        left_out = {*key, *load.keys, *context.files.tests.contract.optional_columns}
        for index, column in enumerate(load.value_columns):
            if column.origin in ("data", "extract") and column.name not in left_out and _reads_of(column):
                self.columns[index] = column

    def note(self, batch: Batch, source_of: SourceOf) -> None:
        """Add the empty records of a batch to `rows`."""
        suspects: Sequence[int] = range(batch.size) if self.columns else ()
        for column_index, column in self.columns.items():
            if _is_plain(column):  # the quick test: such a field is absent only where its value is NULL
                values = batch.columns[column_index]
                suspects = () if all(values) else [index for index in suspects if values[index] is None]
            if not suspects:
                return
        for column in self.columns.values():
            for read in _reads_of(column):
                suspects = [index for index in suspects if lacks(source_of(column.origin, index), read.steps)]
        self.rows += [batch.first_row + index for index in suspects]


def blanking_finding(
    context: ActionContext, staged: Staged[Reader], empty: EmptyRecords, optional: Collection[str]
) -> DataFinding | None:
    """Return the finding for the empty records that would blank a row, if any would."""
    names = [column.name for column in empty.columns.values() if column.name not in optional]
    if not names:
        return None
    blanking = sorted(set(_blanking_rows(staged.match(), set(empty.rows), names)))
    if not blanking:
        return None
    message = f"a record has its key but nothing for {listing(names)}, so it would blank the stored row"
    details = [f"in {staged.reading.origins.describe(blanking[0])}"]
    if len(blanking) > 1:
        details.append(f"and in {counted(len(blanking) - 1, 'more record')}")
    remedy = with_own_runner(context.task.runner, "add `deleted`, if such a record marks a deletion")
    remedy += "; or correct the paths; or list the columns in `contract.optional`, if the API leaves out empty fields"
    return DataFinding(rule("empty-record", staged.load.where, message, remedy, *details), names)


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


def lacks(value: Any, steps: Steps) -> bool:
    """Whether an object on the way to a field has no such key."""
    for step in steps:
        if isinstance(step, int) or not isinstance(value, dict):
            return False
        if step not in value:
            return True
        value = value[step]
    return False


def _reads_of(column: Column) -> tuple[Read, ...]:
    return json_path(column.path).reads if column.path else ()


def _is_plain(column: Column) -> bool:
    """Whether the column's path is just one field, without a default or a function."""
    first, *others = _reads_of(column)
    return first.is_result and not (first.optional or others)

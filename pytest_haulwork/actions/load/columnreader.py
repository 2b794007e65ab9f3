"""Reading one column's values from records, by its path."""

from typing import Any

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.actions.load.losses import ColumnConverter
from pytest_haulwork.core.findings import DataFault, Finding, counted
from pytest_haulwork.core.masking import excerpt
from pytest_haulwork.database.tables.table import Batch, TableColumn
from pytest_haulwork.definitions.actions import Column, JsonLoad
from pytest_haulwork.definitions.columns.texts import TEXT
from pytest_haulwork.definitions.expressions.paths import SEARCH_ERRORS, json_path
from pytest_haulwork.definitions.expressions.reads import FieldSearch, first_missing
from pytest_haulwork.rules.codes import rule


class ColumnReader:
    """Reads and converts the values of one column, batch by batch, and notes which fields it has found."""

    def __init__(self, context: ActionContext, load: JsonLoad, column: Column, target: TableColumn) -> None:
        self.column = column
        self._context = context
        self._target = target
        self._presences = presences_of(column.path)
        self.converter = ColumnConverter(context, column, target, is_version=column.name == load.newest)

    @property
    def is_found(self) -> bool:
        """Whether some record has had each field that the path reads."""
        return all(presence.found for presence in self._presences)

    def values(self, sources: list[Any], batch: Batch) -> list[Any]:
        """Return what the column's path gives for each source. `batch` is the one that the values are for."""
        column = self.column
        if column.origin == "const":
            return [column.data] * batch.size
        if column.path is None:
            self._check_whole_is_meant(sources[0])
            return sources
        try:
            values = json_path(column.path).search_each(sources)
        except SEARCH_ERRORS:
            raise self._search_fault(sources, batch) from None
        self._look_for_fields(sources, values)
        return values

    def convert(self, values: list[Any], batch: Batch, *, may_round: bool) -> list[Any]:
        """Return the values as the table takes them. `may_round` says that some number has more digits than a float."""
        context = self._context
        column = self.column
        converted = self.converter.convert(values, batch)
        if context.task.is_under_dapu and (converted is not values or may_round or column.origin == "const"):
            from pytest_haulwork.rules.dapu.values import check_values

            for finding in check_values(column, self._target, values, may_round, batch.describe):
                context.report(finding, once=True)
        return converted

    def absence(self, rows: int) -> Finding | None:
        """Return the finding for a path that no record has, or None."""
        column = self.column
        missing = first_missing(self._presences)
        if missing is None:
            return None
        return rule(
            "field-drift",
            column.source.at("data"),
            f"column `{column.name}` reads `{column.path}`, which is absent from every record ({counted(rows, 'row')})",
            f"{missing.hint()} If it may be absent, list `{column.name}` in `contract.optional`.",
        )

    def _look_for_fields(self, sources: list[Any], results: list[Any]) -> None:
        """Note which fields are there. The path's results often prove it, which saves walking the sources."""
        presences = self._presences
        unfound = [presence for presence in presences if not presence.found]
        if not unfound:
            return
        if all(presence.read.optional for presence in presences):
            is_proven = any(result is not None for result in results)
        else:
            is_proven = len(presences) == 1 and presences[0].read.is_result and any(results)
        for presence in unfound:
            presence.found = is_proven
            presence.look(sources)

    def _check_whole_is_meant(self, source: Any) -> None:
        column = self.column
        if column.type.converter is TEXT and isinstance(source, dict) and column.name in source:
            message = f"column `{column.name}` has no `data`, so it gets the whole object as text"
            remedy = f'add `data: {column.name}`, or `data: "@"` if the whole is meant'
            self._context.report(rule("whole-record", column.where, message, remedy), once=True)

    def _search_fault(self, sources: list[Any], batch: Batch) -> DataFault:
        column = self.column
        for index, source in enumerate(sources):
            try:
                json_path(column.data).search(source)
            except SEARCH_ERRORS as error:
                message = f"the path of column `{column.name}` fails: {excerpt(str(error))}"
                remedy = "give the function a default, as in length(tags || `[]`)"
                fault = DataFault(column.source.at("data"), message, remedy, f"in {batch.describe(index)}")
                fault.columns = (column.name,)
                return fault
        raise AssertionError("a search that failed has passed")


def presences_of(path: str | None) -> list[FieldSearch]:
    """Return a new search for each field that a path reads."""
    return [FieldSearch(read) for read in json_path(path).reads] if path else []

"""What a scenario's exports read: a scratch source database, or rows that the scenario lists."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from pytest_haulwork.actions.context import ExportedRows
from pytest_haulwork.actions.exports import as_dapu_reads
from pytest_haulwork.core.findings import Fault, SetupFault, suggest
from pytest_haulwork.database.sql.scripts import Script
from pytest_haulwork.definitions.actions import Export, SqlFile
from pytest_haulwork.definitions.analysis.exportquery import ExportQuery
from pytest_haulwork.definitions.analysis.given import Source
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.sqlnames import sql_name
from pytest_haulwork.definitions.testfiles.testfile import Scenario
from pytest_haulwork.scenarios.sandbox import Sandbox

if TYPE_CHECKING:
    from pytest_haulwork.database.warehouse.source import SourceDatabase


class ScenarioSource:
    """The source of one run's exports. It is asked after the given scenarios have run."""

    def __init__(self, sandbox: Sandbox, files: TaskFiles, scenario: Scenario) -> None:
        self._sandbox = sandbox
        self._files = files
        self._scenario = scenario

    @property
    def exists(self) -> bool:
        """Whether the scenario has a source database or `source_rows`."""
        if self._scenario.kind not in ("written", "synthetic"):  # a live run must not send test rows to a real API
            return False
        has_database = alias_of(self._files) in self._files.project.sources or bool(self._changes())
        return has_database or self._scenario.source_rows is not None

    def read(self, export: Export, query: Script) -> ExportedRows:
        """Return the rows that an export reads: the scenario's `source_rows`, or else the query's result."""
        if written := written_rows(export, self._scenario):
            return written
        changes = self._changes()
        if changes and self._sandbox.session.has_done(self._key(changes)):
            result = self.committed().query([], query)  # so that dapu and we read the same generated values
        else:
            result = self._database([]).query(changes, query)
        columns = [as_dapu_reads([row[index] for row in result.rows], oid) for index, oid in enumerate(result.types)]
        where = query.position(query.statements[-1].offset)
        return ExportedRows(columns, Path(query.file).name, where, result.names, result.types)

    def committed(self) -> "SourceDatabase":
        """Return a source in which the scenarios' files are committed, for another process. Raises SetupFault."""
        database = self._database(self._changes())
        database.bring_to([])  # a scenario's files may hold locks
        return database

    def _changes(self) -> list[SqlFile]:
        """Return the `source` files of the scenarios that have run on the same source, and then its own."""
        earlier = [rows.scenario for rows in self._sandbox.origins.runs if rows.scenario]
        by_key = {}
        for source in (*earlier, Source(self._files, self._scenario)):
            if alias_of(source.files) == alias_of(self._files):
                by_key[source.key] = source.scenario.source_files
        return [file for listed in by_key.values() for file in listed]

    def _key(self, changes: list[SqlFile]) -> tuple[object, ...]:
        return "source", self._files.project, alias_of(self._files), *(file.path for file in changes)

    def _database(self, changes: list[SqlFile]) -> "SourceDatabase":
        """Return the source with these files committed. It is built once in a run, unless its connection is lost."""
        built = self._sandbox.session.once(self._key(changes), partial(self._build, changes))
        if isinstance(built, Fault):
            raise built.with_traceback(None)
        if built.is_open:
            return built
        self._sandbox.session.forget(self._key(changes))
        return self._database(changes)

    def _build(self, changes: list[SqlFile]) -> "SourceDatabase | Fault":
        from pytest_haulwork.database.warehouse.source import SourceDatabase

        session = self._sandbox.session
        listed = self._files.project.sources.get(alias_of(self._files), ())
        try:
            warehouse = session.postgres.warehouse(self._files.project)
            settings = {"TimeZone": warehouse.built.settings["TimeZone"], "DateStyle": "ISO, MDY"}
            settings["statement_timeout"] = f"{session.options.sql_timeout}s"
            return SourceDatabase(warehouse.cluster, [*listed, *changes], settings)
        except SetupFault as fault:
            return SetupFault.of(replace(finding, structural=True) for finding in fault.findings)


def alias_of(files: TaskFiles) -> str:
    """Return the name of the profile that the task's exports read."""
    return str(files.route.content.get("alias") or "")


def written_rows(export: Export, scenario: Scenario) -> ExportedRows | None:
    """Return the scenario's `source_rows` in the order of the query's columns. A name that a row lacks is NULL."""
    rows: Sequence[dict[str, Any]] | Path | None = scenario.source_rows
    if rows is None:
        return None
    where = scenario.source.at("source_rows")
    label = "`source_rows`"
    if isinstance(rows, Path):
        from pytest_haulwork.contracts.rows.files import read_rows

        label = rows.name
        rows = read_rows(rows, where)
    indexes = _column_indexes(export)
    columns: list[list[Any]] = [[None] * len(rows) for _ in range(export.width)]
    used = set()
    for number, row in enumerate(rows):
        for written, value in row.items():
            name = str(written)
            index = indexes.get(name, indexes.get(sql_name(name)))
            if index is None:
                message = f"row {number + 1} of {label} has `{name}`, which is no column of the export"
                raise SetupFault(where, message, suggest(name, indexes))
            columns[index][number] = str(value) if isinstance(value, str) else value
            used.add(index)
    if len(export.columns) not in used:  # a time that is not stored may be left out
        del columns[len(export.columns) :]
    return ExportedRows(columns, label, where)


def _column_indexes(export: Export) -> dict[str, int]:
    """Return each column's index by its name in `cols`, or else in the query."""
    selected = ExportQuery(export).selected or []
    indexes = {item.name: index for index, item in enumerate(selected[: export.width]) if item.name}
    if export.is_incremental and export.time_column:
        indexes[sql_name(export.time_column)] = export.time_index
    return indexes | {column.name: index for index, column in enumerate(export.columns)}

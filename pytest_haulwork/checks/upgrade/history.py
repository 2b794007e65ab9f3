"""What a trial has gathered. These values never change, and the rules judge them without a database."""

from collections import Counter

from msgspec import Struct, field

from pytest_haulwork.checks.upgrade.contract import Breach
from pytest_haulwork.checks.upgrade.loadmode import LoadMode
from pytest_haulwork.checks.upgrade.migration import ROWS, AppliedFile, Migration, Write
from pytest_haulwork.checks.upgrade.nights import NightlyRun
from pytest_haulwork.checks.upgrade.rows import Counts, Tally
from pytest_haulwork.checks.upgrade.start import Start
from pytest_haulwork.contracts.rows.diff import RowDiff
from pytest_haulwork.database.catalog.model import CatalogColumn, CatalogTable, Snapshot, TableName
from pytest_haulwork.definitions.actions import History, Import
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.scenarios.origins import Origin


class TableState(Struct, frozen=True):
    """A table at one moment of a trial, beside the base's rows."""

    counts: Counts = field(default_factory=Counts)
    tally: Tally = field(default_factory=Tally)
    diff: RowDiff | None = None
    examples: tuple[str, ...] = ()
    unstable: frozenset[str] = frozenset()  # the columns that differ between any two runs
    uncopied: Counter[str] = field(default_factory=Counter)  # of each dropped column, the values that its copy lacks
    is_beside_new: bool = False  # the tally has counted a new warehouse's rows too


class TableHistory(Struct, frozen=True, kw_only=True):
    """One table's way through the upgrade. Columns have their new names, except in `before` and `uncopied`."""

    old: CatalogTable
    new: CatalogTable | None  # after the new files
    sources: dict[str, CatalogColumn]  # the old column that each new one stands for
    origin: Origin
    is_production: bool  # the rows are all that production has
    not_copied: str  # why they are not
    load_mode: LoadMode
    is_newly_rebuilt: bool  # on the base, its task kept earlier rows
    writers: list[TaskFiles]
    files: list[AppliedFile]  # those that may have changed it
    loaded: frozenset[str]  # the columns that the definitions fill
    gained: frozenset[str]  # those of them that the base did not fill
    reread: frozenset[str]  # those that the base filled from elsewhere
    before: Counts
    after_files: TableState = field(default_factory=TableState)
    after_next_run: TableState | None = None  # None where its tasks have not run
    in_new_warehouse: TableState = field(default_factory=TableState)
    not_compared: str = ""  # why its rows say nothing of the change

    @property
    def name(self) -> TableName:
        """The table's schema and name after the new files."""
        table = self.new or self.old
        return table.schema, table.name

    @property
    def full_name(self) -> str:
        return ".".join(self.name)

    @property
    def columns(self) -> dict[str, CatalogColumn]:
        return self.new.columns if self.new else {}

    @property
    def is_same_table(self) -> bool:
        """Whether the files have neither dropped it nor made it anew."""
        return self.new is not None and self.new.oid == self.old.oid

    @property
    def is_rewritten(self) -> bool:
        return self.new is not None and self.new.file != self.old.file

    @property
    def has_real_rows(self) -> bool:
        return self.origin is Origin.REAL

    @property
    def is_damaged(self) -> bool:
        """Whether the new files have removed any row, or changed any value."""
        state = self.after_files
        return bool(self.new is None or state.tally.removed or state.tally.altered or state.uncopied)

    @property
    def keeps_history(self) -> bool:
        return any(isinstance(action, History) for files in self.writers for action in files.task.actions)

    @property
    def as_readers_see_it(self) -> TableState:
        """The state to compare with the base. An incremental task's next run adds rows with or without the change."""
        if self.load_mode is LoadMode.INCREMENTAL or self.after_next_run is None:
            return self.after_files
        return self.after_next_run

    @property
    def writes(self) -> list[tuple[AppliedFile, Write]]:
        """The statements that delete or update rows, also in a copy that takes the table's place."""
        tables = (self.old.oid, (self.new or self.old).oid)
        return [(file, write) for file in self.files for write in file.writes if write.table in tables]

    @property
    def deletions(self) -> list[tuple[AppliedFile, Write]]:
        of_rows = [(file, write) for file, write in self.writes if write.column == ROWS]
        # A copy is emptied before it is filled.
        return [(file, write) for file, write in of_rows if write.table == self.old.oid or write.verb != "TRUNCATE"]

    def writes_to(self, column: CatalogColumn) -> list[tuple[AppliedFile, Write]]:
        """Return the statements that update a column of the old table, or of the new one."""
        table = self.new if self.new and self.columns.get(column.name) is column else self.old
        return [(file, one) for file, one in self.writes if (one.table, one.column) == (table.oid, column.number)]


class Trial(Struct, frozen=True, kw_only=True):
    """All that one pass of an upgrade has shown."""

    start: Start
    migration: Migration
    tables: dict[TableName, TableHistory]
    new_tables: dict[TableName, Counts | None] = {}  # built from production's rows; None if one cannot be read
    not_compared: dict[str, str]  # the tasks whose rows say nothing of the change, with the reason
    unanswered: frozenset[str]  # the tasks that could not load the base's replies
    tested_on_production: frozenset[str] = frozenset()  # the tasks whose SQL has made rows from production's
    breaches: dict[str, list[Breach]]  # the checks that each task's table newly breaks
    next_runs: dict[str, NightlyRun]  # on the base's replies
    last_runs: dict[str, NightlyRun]  # with the present scenarios
    catalog: Snapshot  # after those
    expected: Snapshot  # the tables of a new warehouse that can be compared with it
    left_out: frozenset[TableName]  # dapu's own tables, and those that only `cols` describe
    made_up_roles: frozenset[str]


def readings_of(task: Task) -> dict[str, object]:
    """Return the columns that a task's definition fills, each with where its values come from."""
    readings: dict[str, object] = {}
    for load in task.loads:
        for column in load.columns:
            readings[column.name] = (column.origin, column.data, column.source.get("format"))
    for action in task.actions:
        if isinstance(action, Import | History):
            readings |= {column.name: () for column in action.columns}
    return readings

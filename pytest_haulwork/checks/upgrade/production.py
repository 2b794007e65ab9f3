"""--haulwork-rows-from: a start with production's own rows. Production is only read."""

from contextlib import ExitStack, suppress

import psycopg
from msgspec import Struct
from msgspec.structs import replace
from psycopg import errors

from pytest_haulwork import HaulworkError
from pytest_haulwork.checks.audit.server import other_server, read_server
from pytest_haulwork.checks.upgrade.contract import Breach
from pytest_haulwork.checks.upgrade.history import TableHistory, Trial
from pytest_haulwork.checks.upgrade.loadmode import LoadMode
from pytest_haulwork.checks.upgrade.measuring import may_load_otherwise
from pytest_haulwork.checks.upgrade.migration import Migration
from pytest_haulwork.checks.upgrade.nights import Night, loads_from_outside
from pytest_haulwork.checks.upgrade.rehearsal import Rehearsal, is_stale
from pytest_haulwork.checks.upgrade.rows import RowStore, present_rows, sql_name
from pytest_haulwork.checks.upgrade.scope import table_of, words_in_sql
from pytest_haulwork.checks.upgrade.start import Start, keep_tables, open_base, runnable_sources
from pytest_haulwork.core.findings import counted
from pytest_haulwork.database.catalog.diff import Difference, diff_snapshots, mismatch
from pytest_haulwork.database.catalog.model import CatalogTable, Snapshot, TableName
from pytest_haulwork.database.catalog.snapshot import SAME_SPELLING, take_snapshot
from pytest_haulwork.database.sql.database import Connection, is_lost_connection, reason_of
from pytest_haulwork.database.sql.names import quoted, text_literal
from pytest_haulwork.database.sql.readonly import ReadOnlyDatabase, open_production
from pytest_haulwork.database.versions import PROJECT
from pytest_haulwork.database.warehouse.cluster import MARKED_ROLES
from pytest_haulwork.database.warehouse.images import copy_rows
from pytest_haulwork.definitions.analysis.given import Source
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.taskid import TaskId
from pytest_haulwork.rules.dapu.meta import meta_tables
from pytest_haulwork.scenarios.origins import Origin, TaskRows
from pytest_haulwork.scenarios.sandbox import Sandbox

# With row security off, a policy that would hide rows is an error.
_READING = f"{SAME_SPELLING}; SET LOCAL extra_float_digits = 3; SET LOCAL row_security = off"
_ROLES = f"SELECT rolname FROM pg_roles EXCEPT {MARKED_ROLES}"  # tests may have made some up on the same server
_NO_TRIGGERS = "SET LOCAL session_replication_role = replica; SET LOCAL statement_timeout = 0"
_SEQUENCE = """SELECT setval(name, greatest((SELECT max({column}) FROM {table}), 1))
    FROM pg_get_serial_sequence({names}) name"""


class TablesAtStake(Struct, frozen=True):
    """The tables that an upgrade needs with their rows."""

    needed: set[TableName]
    used_by_files: set[TableName]
    changing: set[TableName]  # their rows may change, and are kept to compare with

    def with_files(self, start: Start, migration: Migration) -> "TablesAtStake":
        """Add what the new files have used. One that has failed is likely about its own table."""
        used = migration.used_tables
        stuck = [TaskId.parse(task_id) for task_id in migration.built.faults if task_id != PROJECT]
        names = used.union((task.schema, task.table) for task in stuck)
        before = start.catalog.tables
        after = migration.catalog.tables
        changing = {name for name in used if migration.may_have_changed_rows(before[name], after.get(name))}
        return TablesAtStake(self.needed | names, self.used_by_files | names, self.changing | changing)


class ProductionRehearsal(Rehearsal):
    """A rehearsal on production's rows, where only SQL tasks run. No message shows a value."""

    def run(self) -> Trial:
        """Also count the rows of the new tasks' tables, and note which tasks have made rows from production's."""
        trial = super().run()
        start = trial.start
        real = {oid for oid, old in start.tables.items() if old.count and old.origin is Origin.REAL}
        new_tables = {}
        tested = set()
        for task_id, run in trial.next_runs.items():
            name = table_of(run.files)
            table = trial.catalog.tables.get(name)
            if table is None or task_id in trial.not_compared:
                continue
            counts = None
            if history := trial.tables.get(name):
                counts = history.after_next_run.counts if history.after_next_run else None
            elif name not in start.catalog.tables:
                counts = new_tables[name] = start.store.count(present_rows(table))
            if counts and counts.rows and not real.isdisjoint(run.read - run.written):
                tested.add(task_id)
                real.add(table.oid)
        return replace(trial, new_tables=new_tables, tested_on_production=frozenset(tested))

    def _run_loader(self, source: Source, table: TableHistory | None) -> str:
        task = source.files.task
        if not ((task.loads or task.imports) and may_load_otherwise(self._start, self._migration, source.files)):
            return ""
        if is_stale(task, table) or (table and table.gained):
            self._start.sandbox.origins.add(TaskRows(task.id, Origin.PARTIAL))
        return f"only the next run of {task.id} loads its rows" if is_stale(task, table) else ""

    def _run_present_scenarios(self, sources: list[Source]) -> Night:
        return self._night

    def _new_breaches(self, files: TaskFiles) -> list[Breach]:
        return [replace(one, finding=replace(one.finding, details=())) for one in super()._new_breaches(files)]


def tables_at_stake(usual: Trial) -> TablesAtStake:
    """Return the tables that have mattered in the trial on usual rows."""
    start = usual.start
    read: set[int] = set()
    written: set[int] = set()
    needed: set[TableName] = set()
    changing = {name for name, table in usual.tables.items() if table.old.kind != "table"}
    for task_id, last_run in usual.last_runs.items():
        needed.add(table_of(last_run.files))
        if loads_from_outside(last_run.files.task):
            continue
        changing.add(table_of(last_run.files))
        for run in filter(None, (start.night.runs.get(task_id), usual.next_runs.get(task_id), last_run)):
            read |= run.read
            written |= run.written
            if not run.is_complete:  # an error has released its locks, so its words stand in
                words = words_in_sql(run.files.task)
                needed.update(name for name in start.catalog.tables if name[1].lower() in words)
    for catalog in (start.catalog, usual.migration.catalog, usual.catalog):  # a shadow gets another OID each night
        needed.update(name for name, table in catalog.tables.items() if table.oid in read)
        changing.update(name for name, table in catalog.tables.items() if table.oid in written)
    return TablesAtStake(needed | changing, set(), changing).with_files(start, usual.migration)


def load_production_rows(fixtures: Sandbox, usual: Trial, tables: TablesAtStake, cleanups: ExitStack) -> Start:
    """Fill the base's warehouse with production's rows of these tables."""
    start = open_base(fixtures, usual.start.scope, usual.start.night.secrets, cleanups)
    store = start.store
    marts = {}
    for files in (source.files for source in runnable_sources(start)):
        task = files.task
        if task.sql_actions:  # they make the tables and views that no ver/ file does
            start.night.run_sql(files)
        if task.sql_actions and not loads_from_outside(task):
            table = usual.tables.get(table_of(files))
            is_rebuilt = (
                table.load_mode is LoadMode.REBUILT and not table.is_newly_rebuilt if table else task.makes_table
            )
            if not start.night.has_completed(task.id) or (task.id in usual.last_runs and is_rebuilt):
                marts[table_of(files)] = files
    start.sandbox.expect_production_rows()
    # A mart in production is from other rows than those copied now, so the base builds it again, to compare with.
    scratch = take_snapshot(store.connection).without(marts.keys() - tables.used_by_files)
    stored = _stored_tables(store, scratch.without(meta_tables(start.base.project)), tables)
    start = _copy_tables(start, stored)
    stashes = {}  # the new files are to meet production's own rows of a mart
    for name in stored.keys() & marts.keys() - start.not_copied.keys():
        if stored[name].kind == "table":
            stashes[name], _ = store.store(f"SELECT {_stored_columns(stored[name])} FROM {sql_name(stored[name])}")
    for files in marts.values():
        start.night.run_sql(files)
    catalog = take_snapshot(store.connection)
    kept = keep_tables(start, catalog, tables.changing)
    for name in stashes.keys() & catalog.tables.keys():
        mart = catalog.tables[name]
        insert = f"INSERT INTO {sql_name(mart)} ({_stored_columns(mart)}) OVERRIDING SYSTEM VALUE TABLE {stashes[name]}"
        with store.connection.transaction():
            store.connection.execute(f"{_NO_TRIGGERS}; DELETE FROM {sql_name(mart)}; {insert}".encode())
    not_copied = {name: reason for name, reason in start.not_copied.items() if name in catalog.tables}
    return replace(start, catalog=catalog, tables=kept, old_modes=usual.start.old_modes, not_copied=not_copied)


def _stored_tables(store: RowStore, scratch: Snapshot, tables: TablesAtStake) -> dict[TableName, CatalogTable]:
    """Return the needed tables, those behind the needed views, and those that their foreign keys refer to."""
    oids = {table.oid for table in scratch.only(tables.needed).tables.values()}
    reads = store.read_by_views()
    oids |= {oid for view in oids for oid in reads.get(view, ())}
    for table in scratch.only(tables.changing).tables.values():
        oids |= {key.parent for key in table.constraints.values()}
    return {name: table for name, table in scratch.tables.items() if table.oid in oids and table.kind != "view"}


def _copy_tables(start: Start, tables: dict[TableName, CatalogTable]) -> Start:
    """Copy the tables from one snapshot, and note why some were not copied, production's roles, and any warnings."""
    __tracebackhide__ = True
    sandbox = start.sandbox
    options = sandbox.session.options
    assert options.rows_from
    not_copied = {}
    with open_production(options.rows_from, options.sql_timeout) as production:
        try:
            servers = read_server(production.connection), read_server(start.store.connection)
            production.execute(_READING)
            roles = frozenset(name for (name,) in production.execute(_ROLES))
            real = take_snapshot(production.connection, tables)
            for name, table in tables.items():
                if table.kind != "table":
                    continue
                differences = diff_snapshots(Snapshot({name: table}), real.only([name]))
                hindrances = [one for one in differences if _hinders_a_copy(one, name in sandbox.built.from_cols)]
                if hindrances:
                    not_copied[name] = mismatch(hindrances[0], "production")
                elif reason := _copy_table(production, start.store.connection, table, options.rows_limit):
                    not_copied[name] = reason
        except psycopg.Error as error:
            raise HaulworkError(f"--haulwork-rows-from: production cannot be read: {reason_of(error)}") from None
    for name, table in sorted(tables.items(), key=lambda item: item[1].oid):
        if table.kind == "materialized view":
            with suppress(psycopg.Error):
                start.store.connection.execute(f"REFRESH MATERIALIZED VIEW {sql_name(table)}".encode())
        origin = Origin.ABSENT if name in not_copied else Origin.REAL
        for task_id in sandbox.project.tasks_by_table.get(name, [""]):
            sandbox.origins.add(TaskRows(task_id, origin, tables=frozenset({table.oid})))
    affected = map(start.base.project.files, start.scope.affected[:1])
    warnings = tuple(warning for files in affected for warning in other_server(files, *servers))
    return replace(start, not_copied=not_copied, roles=roles, warnings=warnings)


def _copy_table(production: ReadOnlyDatabase, target: Connection, table: CatalogTable, limit: int) -> str:
    """Copy a table's rows, or return why that cannot be done."""
    name = sql_name(table)
    source = name if table.is_partitioned else f"ONLY {name}"
    columns = _stored_columns(table)
    try:
        with production.trial():
            ((count,),) = production.execute(f"SELECT count(*) FROM (SELECT FROM {source} LIMIT {limit + 1}) first")
            if count > limit:
                return f"it has more than {counted(limit, 'row')}, which is `haulwork_rows_limit`"
            with target.transaction():
                target.execute(f"{_NO_TRIGGERS}; DELETE FROM {source}".encode())
                copy_rows(production.connection, f"SELECT {columns} FROM {source}", target, f"{name} ({columns})")
    except (errors.DataError, errors.IntegrityError):  # PostgreSQL's message about a row would quote its values
        return "its rows do not fit the table that the base describes"
    except errors.InsufficientPrivilege as error:
        return f"{reason_of(error)}; the user needs SELECT, and BYPASSRLS where a policy hides rows"
    except psycopg.Error as error:
        if is_lost_connection(error):
            raise
        return reason_of(error)
    for column in table.columns.values():  # their sequences go on after the rows
        if column.default and column.default.startswith(("nextval(", "identity")):
            names = f"{text_literal(name)}, {text_literal(column.name)}"
            with suppress(psycopg.Error):
                target.execute(_SEQUENCE.format(column=quoted(column.name), table=name, names=names).encode())
    target.execute(f"ANALYZE {name}".encode())
    return ""


def _hinders_a_copy(difference: Difference, is_guessed: bool) -> bool:
    """Another index, default or grant changes nothing about which rows a file meets, or whether they fit."""
    if not difference.part:
        return difference.aspect != "row security"
    if difference.part == "column":
        if is_guessed:  # `cols` do not describe the whole table
            return difference.aspect == "dropped"
        return difference.aspect != "default"
    return difference.part == "constraint" and difference.aspect == "dropped" and not is_guessed


def _stored_columns(table: CatalogTable) -> str:
    return ", ".join(quoted(name) for name, column in table.columns.items() if not column.is_generated)

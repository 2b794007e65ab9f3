"""The runs after the new files. They touch the databases, gather a `Trial`, and judge nothing."""

from collections.abc import Iterator

from msgspec.structs import replace

from pytest_haulwork.checks.upgrade.contract import Breach, breaches_of
from pytest_haulwork.checks.upgrade.history import TableHistory, Trial
from pytest_haulwork.checks.upgrade.loadmode import LoadMode
from pytest_haulwork.checks.upgrade.measuring import Measurer, NewWarehouse, may_load_otherwise
from pytest_haulwork.checks.upgrade.migration import Migration
from pytest_haulwork.checks.upgrade.nights import Night, loads_from_outside
from pytest_haulwork.checks.upgrade.revisions.deployed import earlier_self
from pytest_haulwork.checks.upgrade.scope import has_new_seeds, passes_gate, table_of
from pytest_haulwork.checks.upgrade.start import Start
from pytest_haulwork.database.catalog.diff import diff_snapshots
from pytest_haulwork.database.catalog.model import CatalogTable, Snapshot, TableName
from pytest_haulwork.database.catalog.snapshot import describe_table, take_snapshot
from pytest_haulwork.database.warehouse.cluster import MARKED_ROLES
from pytest_haulwork.definitions.analysis.given import Source, takes_files_from_others
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.rules.dapu.meta import DAPU_ROLES, meta_tables


class Rehearsal:
    """The tasks' runs on the upgraded warehouse: on the base's replies, and then with their present scenarios."""

    def __init__(self, start: Start, migration: Migration, new_warehouse: NewWarehouse) -> None:
        self._start = start
        self._base = start.base
        self._migration = migration
        self._new_warehouse = new_warehouse
        self._measurer = Measurer(start, migration, new_warehouse)
        self._night = Night(start.sandbox, start.night.secrets)
        self._tables: dict[TableName, TableHistory] = {}
        self._not_compared: dict[str, str] = {}
        self._guessed = start.sandbox.warehouse.built.from_cols
        self._dapus = meta_tables(start.base.project)

    def run(self) -> Trial:
        """Run the tasks, and measure their tables after each step."""
        start = self._start
        start.sandbox.switch_to(self._base.project, self._migration.built)
        sources = []
        for source in start.scope.second_night():
            task_id = source.files.task.id
            if passes_gate(start.sandbox.session, source.files) and task_id not in self._migration.built.faults:
                sources.append(source)
            else:
                self._not_compared[task_id] = f"the upgrade of {task_id} stops"
        self._measure_files({table_of(source.files) for source in sources})
        for source in sources:
            self._run_on_old_replies(source)
        database = start.sandbox.database()
        catalog = take_snapshot(database.connection) if self._night.runs else self._migration.catalog
        self._measure_runs(catalog)
        breaches = {source.files.task.id: self._new_breaches(source.files) for source in sources}
        self._run_incremental_sql(sources)
        last_night = self._run_present_scenarios(sources)
        if any(run.files.task.sql_actions for run in last_night.runs.values()):
            catalog = take_snapshot(database.connection)
        marked = {name for (name,) in database.execute(MARKED_ROLES)}
        is_left_to_scenarios = self._new_warehouse.creates_roles and start.roles is None
        return Trial(
            start=start,
            migration=self._migration,
            tables=self._tables,
            not_compared=self._not_compared,
            unanswered=frozenset(self._new_warehouse.unanswered),
            breaches=breaches,
            next_runs=self._night.runs,
            last_runs=last_night.runs,
            catalog=catalog,
            expected=self._new_warehouse.catalog.only(list(self._comparable_tables(last_night))),
            left_out=frozenset({*self._guessed, *self._migration.built.from_cols, *self._dapus}),
            made_up_roles=frozenset(() if is_left_to_scenarios else marked - database.roles.created - set(DAPU_ROLES)),
        )

    def _measure_files(self, own_tables: set[TableName]) -> None:
        """Begin the history of each table that a file or a run may change, and of each view on one."""
        start = self._start
        successors = _successors(start.catalog, self._migration.catalog)
        changing = set(self._migration.files_by_table)
        changing.update(table.oid for name, table in start.catalog.tables.items() if name in own_tables)
        for task_id in start.night.runs.keys() & start.scope.affected:
            changing |= start.night.runs[task_id].written
        changing.update([view for view, read in start.store.read_by_views().items() if not changing.isdisjoint(read)])
        for name, table in start.catalog.tables.items():
            new = successors.get(table.oid)
            is_guessed_anew = name in self._guessed and not (new and new.oid == table.oid)
            if table.oid in changing and name not in self._dapus and not is_guessed_anew:
                history = self._measurer.after_files(start.tables[table.oid], new)
                self._tables[history.name] = history

    def _run_on_old_replies(self, source: Source) -> None:
        """Run a task that is not incremental, and note it if its rows will say nothing of the change."""
        files = source.files
        task = files.task
        table = self._tables.get(table_of(files))
        is_deployed = earlier_self(self._base, files) is not None
        if table and table.not_copied:
            self._not_compared[task.id] = f"{table.full_name} was not copied"
        if table and table.new and table.writers and table.load_mode is LoadMode.INCREMENTAL and is_deployed:
            return
        if not loads_from_outside(task):
            self._night.run(source, with_seeds=False)
            reason = self._why_sql_says_nothing(files)
        else:
            reason = self._run_loader(source, table)
        if reason := reason or next(filter(None, map(self._not_compared.get, task.depends)), ""):
            self._not_compared.setdefault(task.id, reason)

    def _why_sql_says_nothing(self, files: TaskFiles) -> str:
        start = self._start
        run = self._night.runs[files.task.id]
        earlier = start.run_of(files)
        if not run.is_complete:
            return f"{files.task.id} does not run to its end"
        if earlier and not earlier.is_complete:
            return f"{files.task.id} does not run to its end on the base"
        if files.task.id in start.topped_up:
            return f"{files.task.table_name} has only made-up rows"
        uncopied = [name for name in start.not_copied if start.catalog.tables[name].oid in run.read]
        return f"{'.'.join(uncopied[0])} was not copied" if uncopied else ""

    def _run_loader(self, source: Source, table: TableHistory | None) -> str:
        """Give a task the base's replies, or a new task its own. Return why its rows will say nothing, if so."""
        start = self._start
        files = source.files
        task = files.task
        if earlier_self(self._base, files) is None:
            self._night.run(source, with_seeds=True)
            return "" if self._night.has_completed(task.id) else f"{task.id} does not run to its end"
        if not may_load_otherwise(start, self._migration, files):
            return ""
        earlier = start.replayable_run(files)
        if earlier and earlier.files.task.id not in start.topped_up and self._night.replay(files, earlier):
            return ""
        return f"{task.id} cannot be given the base's replies" if is_stale(task, table) else ""

    def _measure_runs(self, catalog: Snapshot) -> None:
        for name, table in self._tables.items():
            tasks = [files.task.id for files in table.writers] + self._base.project.tasks_by_table.get(name, [])
            if reason := next(filter(None, map(self._not_compared.get, tasks)), ""):
                self._tables[name] = replace(table, not_compared=reason)
            elif name in catalog.tables and (catalog.tables[name].kind != "table" or self._have_run(table)):
                self._tables[name] = self._measurer.after_run(table, catalog.tables[name])

    def _have_run(self, table: TableHistory) -> bool:
        return bool(table.writers) and all(self._night.has_completed(files.task.id) for files in table.writers)

    def _new_breaches(self, files: TaskFiles) -> list[Breach]:
        table = self._tables.get(table_of(files))
        if table is None or files.task.id in self._not_compared or not files.tests.contract.has_table_checks:
            return []
        old_keys = {breach.key for breach in self._migration.old_breaches.get(files.task.id, ())}
        with self._start.secrets_of(files).active(), self._start.night.secrets.active():
            return [one for one in breaches_of(self._start.sandbox.database(), files) if one.key not in old_keys]

    def _run_incremental_sql(self, sources: list[Source]) -> None:
        """These run last, since the rows that they add with or without the change would spread to their readers."""
        for source in sources:
            task = source.files.task
            table = self._tables.get(table_of(source.files))
            if not table or task.id in self._night.runs or loads_from_outside(task):
                continue
            self._night.run(source, with_seeds=False)
            is_in_question = (table.is_damaged or table.keeps_history) and self._have_run(table)
            if is_in_question and (now := describe_table(self._start.store.connection, *table.name)):
                self._tables[table.name] = self._measurer.after_run(table, now)

    def _run_present_scenarios(self, sources: list[Source]) -> Night:
        """Run the tasks with their usual scenarios. SQL that has had the same inputs already is not run again."""
        start = self._start
        night = Night(start.sandbox, start.night.secrets)
        has_new_rows: set[str] = set()
        shares_files = any(takes_files_from_others(source.files) for source in sources)
        for source in sources:
            files = source.files
            task = files.task
            is_loader = loads_from_outside(task)
            has_seeds = has_new_seeds(self._base, source)
            if not (has_seeds or shares_files) and self._loads_as_before(files):
                continue
            done = self._night.runs.get(task.id)
            if done and not self._must_run_again(files, has_seeds or not has_new_rows.isdisjoint(task.depends)):
                night.runs[task.id] = done
                continue
            night.run(source, with_seeds=has_seeds)
            is_made_up_anew = files.tests.usual.kind == "synthetic" and self._base.is_redefined(files)
            if not is_loader or is_made_up_anew or self._base.has_changed_tests(files):
                has_new_rows.add(task.id)
        return night

    def _loads_as_before(self, files: TaskFiles) -> bool:
        """Whether an unchanged load meets a table that has at most gained nullable columns. No old row can fail it."""
        start = self._start
        task = files.task
        if may_load_otherwise(start, self._migration, files) or self._base.has_changed_tests(files):
            return False
        reads_tables = task.depends or any(fetch.repeat_sql for fetch in task.fetches)
        if reads_tables or any(load.strategy != "merge" for load in task.loads):
            return False
        name = table_of(files)
        differences = diff_snapshots(start.catalog.only([name]), self._migration.catalog.only([name]))
        return all(one.part == "column" and one.aspect == "added" and one.new.nullable for one in differences)

    def _must_run_again(self, files: TaskFiles, has_new_inputs: bool) -> bool:
        if loads_from_outside(files.task):
            return earlier_self(self._base, files) is not None
        if not (has_new_inputs and self._night.has_completed(files.task.id)):
            return has_new_inputs
        return self._new_warehouse.load_mode(table_of(files)) is not LoadMode.INCREMENTAL

    def _comparable_tables(self, last_night: Night) -> Iterator[TableName]:
        """Yield the new warehouse's tables for which both sides have had all files, and all runs of SQL."""
        start = self._start
        warehouse = self._new_warehouse
        if self._migration.built.faults or warehouse.built.faults:
            return
        affected = set(start.scope.affected)
        unfinished = affected - self._migration.queues.keys()
        for task_id in start.scope.task_ids:
            if self._base.project.files(task_id).task.sql_actions:
                run = last_night.runs.get(task_id) or (None if task_id in affected else start.night.runs.get(task_id))
                if not (run and run.is_complete and warehouse.night.has_completed(task_id)):
                    unfinished.add(task_id)
        runs = warehouse.night.runs
        written = {oid for task_id in unfinished & runs.keys() for oid in runs[task_id].written}
        for name, table in warehouse.catalog.tables.items():
            owners = self._base.project.tasks_by_table.get(name, [])
            is_finished = table.oid not in written and unfinished.isdisjoint(owners)
            if is_finished and name not in warehouse.built.from_cols and name not in self._dapus:
                yield name


def is_stale(task: Task, table: TableHistory | None) -> bool:
    """Whether only the task's next load can give its table the rows that readers will see."""
    return bool(task.loads or task.imports) and (table is None or table.is_damaged or bool(table.reread))


def _successors(before: Snapshot, after: Snapshot) -> dict[int, CatalogTable]:
    """Map each old OID to the table itself under any name, or one of its name, or a new one with all its columns."""
    by_oid = {table.oid: table for table in after.tables.values()}
    known = {table.oid for table in before.tables.values()}
    added = [new for name, new in after.tables.items() if new.oid not in known and name not in before.tables]
    successors = {}
    for name, old in before.tables.items():
        copies = (new for new in added if old.kind == new.kind == "table" and new.columns.keys() >= old.columns.keys())
        if successor := by_oid.get(old.oid) or after.tables.get(name) or next(copies, None):
            successors[old.oid] = successor
    return successors

"""One pass of an upgrade: the base's night, the new files, and the next night."""

from collections.abc import Iterable

from pytest_haulwork.catalog.snapshot import describe_tables
from pytest_haulwork.core.findings import Fault
from pytest_haulwork.definitions.given import Source
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.scenarios.origins import Blame, Origin, judge_fault
from pytest_haulwork.scenarios.runner import definition_of
from pytest_haulwork.scenarios.sandbox import Sandbox
from pytest_haulwork.upgrade.changes import compare
from pytest_haulwork.upgrade.madeup import MadeUpRowsCheck, MadeUpTable, holds_made_up_rows
from pytest_haulwork.upgrade.migration import Migration
from pytest_haulwork.upgrade.nights import Night
from pytest_haulwork.upgrade.revisions.base import Base, Change
from pytest_haulwork.upgrade.revisions.deployed import pending_versions
from pytest_haulwork.upgrade.scope import Scope, usual_sources


class Rehearsal:
    """Close it to release its database. `fixtures` is an item's sandbox, whose fakes and variables it borrows."""

    migration: Migration

    def __init__(self, fixtures: Sandbox, base: Base, scope: Scope) -> None:
        self.base = base
        self.scope = scope
        self._session = fixtures.session
        self.sandbox = Sandbox(fixtures.session, base.old)
        self.sandbox.api = fixtures.api.fresh_copy()
        self.sandbox.environment = fixtures.environment
        self.first_night = Night(self.sandbox)
        self.second_night = Night(self.sandbox)
        self.made_up: list[MadeUpTable] = []  # the tables in which the new files meet made-up rows
        self.certain: dict[str, Fault] = {}  # the faults of new files that real rows would meet too

    def load_base(self) -> None:
        self.sandbox.database()
        for source in self._base_sources():
            if self.first_night.refuses(source.files):
                continue
            self.first_night.run(source, with_seeds=True)
            if self._needs_rows(source.files):
                self.first_night.top_up(source.files)

    def repeat_base(self) -> None:
        """In place of the upgrade: the next night without any change."""
        for source in self._base_sources():
            if not self.first_night.runs[source.files.task.id].has_failed:
                self.second_night.run(source, with_seeds=False)

    def migrate(self) -> None:
        database = self.sandbox.database()
        database.reset_session()
        self.migration = Migration(self.base, database, self.sandbox.built)
        self.migration.apply(filter(self.passes_gate, self.base.project.in_dependency_order(self.scope.affected)))
        self.made_up = self._made_up_tables()
        met = [Origin.MADE_UP] if self.made_up else []
        check = MadeUpRowsCheck(database, self.made_up, self.migration.rewritten)
        for task_id, fault in self.migration.built.faults.items():
            if judge_fault(fault, met, self.sandbox.origins) is not Blame.ROWS:
                self.certain[task_id] = fault
            elif certain := check.certain_fault(fault, self.migration.left_over(task_id)):
                self.certain[task_id] = certain

    def widen_scope(self) -> bool:
        """Take in the tasks whose tables the new files have used. Gives whether the base must be loaded again."""
        tables = self.migration.old_tables_used()
        by_table = self.base.project.tasks_by_table
        owners = [task_id for table in tables for task_id in by_table.get((table.schema, table.name), [])]
        return self.scope.widen(owners, [*(table.name for table in tables), *self.migration.vanished.objects])

    def run_tasks(self, selected: Iterable[str]) -> None:
        self.sandbox.switch_to(self.base.project, self.migration.built)
        for source in self.scope.second_night(selected):
            task_id = source.files.task.id
            if self.passes_gate(task_id) and task_id not in self.migration.built.faults:
                self.second_night.run(source, with_seeds=self._has_new_seeds(source))

    def changes(self) -> list[Change]:
        """Tables made from `cols` are left out, since the real ones are unknown."""
        migration = self.migration
        unknown = self.sandbox.warehouse.built.from_cols | migration.built.from_cols
        catalogs = (migration.before, migration.after, describe_tables(self.sandbox.database().connection))
        known = ({name: table for name, table in catalog.items() if name not in unknown} for catalog in catalogs)
        return list(compare(*known))

    def passes_gate(self, task_id: str) -> bool:
        return definition_of(self._session, self.base.project.files(task_id)).status == "passed"

    def close(self) -> None:
        self.sandbox.close()

    def _base_sources(self) -> list[Source]:
        """Also of the tasks that have moved or gone, since their rows and views have stayed."""
        retired = {files.task.id for files in self.base.retired}
        return usual_sources(self.base.old, self.scope.task_ids | retired)

    def _needs_rows(self, deployed: TaskFiles) -> bool:
        """Whether a new file may meet the task's table, and production has rows there."""
        if deployed.tests.contract.may_be_empty:
            return False
        project = self.base.project
        loaders = project.tasks_by_table.get((deployed.task.schema, deployed.task.table), [])
        return any(one in self.scope.owners or pending_versions(self.base, project.files(one)) for one in loaders)

    def _has_new_seeds(self, source: Source) -> bool:
        deployed = self.base.deployed(source.files.task.id)
        if deployed is None or deployed.tests.usual.name != source.scenario.name:
            return True
        return any(self.base.has_changed(file.path) for file in source.scenario.setup)

    def _made_up_tables(self) -> list[MadeUpTable]:
        origins = self.sandbox.origins
        tables = [table for table in self.migration.before.values() if holds_made_up_rows(origins, table.oid)]
        return [MadeUpTable.of(self.base.old, table) for table in tables if table.kind == "table"]

"""Applying the new ver/ files to the base's loaded warehouse, and noting what each of them uses."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from pytest_haulwork.catalog.snapshot import CatalogTable, describe_tables
from pytest_haulwork.core.findings import Fault, Finding
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.rules.codes import rule
from pytest_haulwork.sql.database import Lock
from pytest_haulwork.sql.names import quoted_table
from pytest_haulwork.sql.scripts import Script
from pytest_haulwork.tables.fromcols import table_from_cols
from pytest_haulwork.upgrade.revisions.base import Base
from pytest_haulwork.upgrade.revisions.deployed import pending_project_files, pending_versions, repeated_versions
from pytest_haulwork.upgrade.vanished import Vanished
from pytest_haulwork.versions.plan import PROJECT, Queues, Step, project_steps, task_steps
from pytest_haulwork.warehouse.advice import Adviser
from pytest_haulwork.warehouse.build import Builder, Built, FileWatcher
from pytest_haulwork.warehouse.scratch import ScratchDatabase


class _Noting(FileWatcher):
    def __init__(self, note: Callable[[Step], None]) -> None:
        self._note = note

    def after(self, step: Step, database: ScratchDatabase) -> None:
        self._note(step)


class Migration:
    """`earlier` is what came of the base's own files."""

    def __init__(self, base: Base, database: ScratchDatabase, earlier: Built, *watchers: FileWatcher) -> None:
        self._base = base
        self._project = base.project
        self._database = database
        self._builder = Builder(base.project, database, _Noting(self._note), *watchers)
        self._builder.take_over(earlier)
        database.advice = Adviser(base.project, self._builder.built.faults)
        self._locks: list[Lock] = []
        self._used: dict[Step, set[int]] = {}  # the relations of each applied file, in the order of applying
        self.built = self._builder.built
        self.queues: Queues = {}
        self.rewritten: set[int] = set()  # the relations whose rows were changed
        self.vanished = Vanished(database)
        self.before = describe_tables(database.connection)
        self.after = self.before

    def apply(self, task_ids: Iterable[str]) -> None:
        """Apply the new files of the project and of these tasks, which are in dependency order."""
        new_files = pending_project_files(self._base)
        steps = project_steps(self._project, self._database.roles.owner)
        self.queues[PROJECT] = [step for step in steps if step.file.path in new_files]
        for task_id in task_ids:
            self._prepare(task_id)
        self._database.on_locks = self._locks.extend
        try:
            self._builder.apply({task_id: steps for task_id, steps in self.queues.items() if steps})
        finally:
            self._database.on_locks = None
        self.after = describe_tables(self._database.connection)

    def left_over(self, task_id: str) -> list[Script]:
        """The file that has failed, and those after it, as far as they can be read."""
        scripts = []
        with suppress(Fault):
            for step in self.queues.get(task_id, []):
                if step not in self._used:
                    scripts.append(step.script())
        return scripts

    def old_tables_used(self) -> list[CatalogTable]:
        """The base's tables and views that the new files have read or changed."""
        used = set().union(*self._used.values())
        return [table for table in self.before.values() if table.oid in used]

    def order_warnings(self) -> Iterator[tuple[str, Finding]]:
        """`dapu-deploy-order`, with the task that it is for. The first file to use a new table has made it."""
        old = {table.oid for table in self.before.values()}
        new = {table.oid: table for name, table in self.after.items() if name not in self.built.from_cols}
        makers: dict[int, str] = {}
        for step, oids in self._used.items():
            for oid in sorted(oids.intersection(new) - old):
                maker = makers.setdefault(oid, step.task_id)
                if maker in (step.task_id, PROJECT):
                    continue
                warned = step.task_id or maker
                if self._project.files(warned).task.runner == "dapu":
                    yield warned, _order_warning(step, new[oid], maker)

    def _prepare(self, task_id: str) -> None:
        files = self._project.files(task_id)
        self._drop_if_outdated(files.task)
        pending = {version.path for version in pending_versions(self._base, files)}
        repeated = repeated_versions(self._base, files)
        self.queues[task_id] = []
        for step in task_steps(files):
            if step.file.path in repeated:
                # dapu passes over its failure, and the file has done its work before.
                with suppress(Fault):
                    self._database.run(step.script())
            elif step.file.path in pending:
                self.queues[task_id].append(step)

    def _drop_if_outdated(self, task: Task) -> None:
        """A table that only `cols` describe stands for an unknown one, so it follows the change."""
        table = (task.schema, task.table)
        if table not in self.built.from_cols:
            return
        if self._project.has_ddl(task) or has_other_cols(self._base, task):
            self._database.execute(f"DROP TABLE IF EXISTS {quoted_table(task)} CASCADE")
            self.built.from_cols.discard(table)

    def _note(self, step: Step) -> None:
        self._used[step] = {lock.relation for lock in self._locks}
        self.rewritten.update(lock.relation for lock in self._locks if lock.mode == "RowExclusiveLock")
        self._locks.clear()
        self.vanished.note(step.task_id, step.script())


def has_other_cols(base: Base, task: Task) -> bool:
    """Whether `cols` and `pkcols` describe another table than on the base."""
    deployed = base.deployed(task.id)
    old = table_from_cols(deployed.task) if deployed else None
    new = table_from_cols(task)
    return bool(old and new and old.text != new.text)


def _order_warning(step: Step, table: CatalogTable, maker: str) -> Finding:
    if step.task_id == PROJECT:
        order = "applies the project's files before any task's"
    else:
        order = "deploys tasks in the order in which it finds their folders, and not by `depends`"
    message = f"ver/{step.name} needs {table.full_name}, which {maker} creates in the same change, but dapu {order}"
    remedy = f"merge and deploy {maker} first, in a change of its own"
    return rule("dapu-deploy-order", step.file.named_at, message, remedy)

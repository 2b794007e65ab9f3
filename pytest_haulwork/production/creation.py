"""Creating a task's missing table for `haulwork run`, with whatever missing things its files build on."""

from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress

import psycopg

from pytest_haulwork.core.findings import Fault, Finding, Position
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.task import DEFINITION_FILE
from pytest_haulwork.production import footprint
from pytest_haulwork.production.applying import NEEDS_A_COMMIT, NO_TABLE, Applier, ChangesOldTable
from pytest_haulwork.production.ledger import Line, forget, open_for_writing, record
from pytest_haulwork.production.realdatabase import RealDatabase
from pytest_haulwork.production.rehearsal import Rehearsal, Rehearser
from pytest_haulwork.production.steps import cols_steps, seems_to_create
from pytest_haulwork.production.unapplied import Unapplied
from pytest_haulwork.versions.plan import PROJECT, Queues, Step

_DUPLICATES = ("42P06", "42P07", "42701", "42710", "42723", "23505")
_NO_FILE_CURES = ("42501", "42601", "25", "53", "55", "57", *_DUPLICATES)


class _NotWhole(Exception):
    """Rolls back files that are not yet enough."""

    def __init__(self, faults: list[Fault]) -> None:
        super().__init__()
        self.faults = faults


class Creation:
    """It chooses the table's own files, and then one more queue at a time until they work."""

    def __init__(self, database: RealDatabase, files: TaskFiles) -> None:
        self._database = database
        self._files = files
        self._task = files.task
        self._needs_table = bool(files.task.loads) and not files.task.makes_table
        self._applier = Applier(database, files.project, [files.task.id], "run")
        self._rehearser = Rehearser(database, self._applier, files.task)
        self._unapplied = Unapplied(database, files)
        self._project_files = self._unapplied.project_files
        self._old_objects = footprint.objects(database.connection) if self._project_files else set()
        self._chosen = self._unapplied.of_the_table()  # of each queue, what is left to apply
        self.applied: list[Line] = []
        self.warnings: list[Finding] = []

    def create(self) -> None:
        """Raises Fault. All commits at once, except that an enum's new value needs a commit before its use."""
        if not self._chosen:
            self._choose_maker_of_table()
        needs_schema = bool(self._chosen or self._task.sql_actions)
        if needs_schema and not self._database.has_schema(self._task.schema):
            self._choose_maker_of_schema()
        while any(self._chosen.values()):
            self._choose_later_changes()
            try:
                self._commit()
            except _NotWhole as failure:
                self._choose_help(failure.faults)
        if self._lacks_table():
            raise self._no_table()
        if self._task.makes_table and not self._files.versions:
            # Without this line, the table would later pass for one that has had the task's first files.
            self._record([Line(self._task.id, DEFINITION_FILE, None, "", (), "run")])
        if needs_schema and not self._database.has_schema(self._task.schema):
            with suppress(psycopg.errors.InsufficientPrivilege):  # its SQL may well not use the schema
                self._database.create_schema(self._task.schema)

    def _choose_maker_of_table(self) -> None:
        """Without files of its own, the table is the project's, another task's, or else that of `cols`."""
        task = self._task
        candidates = dict(self._project_files)
        if self._needs_table:
            candidates |= self._unapplied.of_dependencies()
        elif not any(seems_to_create(step, task) for (step,) in candidates.values()):
            return  # such a task may have no table at all, and would be rehearsed in every run
        if not self._choose_first(candidates, lambda rehearsal: rehearsal.has_table):
            self._chosen[task.id] = cols_steps(self._files)

    def _choose_maker_of_schema(self) -> None:
        """A file that creates the schema would fail once that has been made up."""
        candidates = self._project_files | self._unapplied.of_the_schema()
        if candidates and not self._rehearse({}, makes_up=False).has_schema:
            self._choose_first(candidates, lambda rehearsal: rehearsal.has_schema, makes_up=False)

    def _choose_help(self, faults: list[Fault]) -> None:
        """Choose more, or raise."""
        if not all(map(_is_curable, faults)):
            raise _joined(faults)
        lacking = [fault.missing for fault in faults if fault.sqlstate == NO_TABLE]
        if named := self._not_chosen(self._unapplied.of_tables(lacking)):
            self._chosen |= named
            return
        candidates = self._not_chosen(self._unapplied.likeliest_first(fault.missing for fault in faults))
        if not self._choose_first(candidates, self._suffices):
            raise self._explain(faults, candidates)

    def _choose_first(self, candidates: Queues, goal: Callable[[Rehearsal], bool], makes_up: bool = True) -> bool:
        """Choose the candidate with which those before it reach the goal. Few are tried where an early one does."""
        names = list(self._not_chosen(candidates))

        def reach(count: int) -> bool:
            return goal(self._rehearse({name: candidates[name] for name in names[:count]}, makes_up))

        too_few = 0
        while too_few < len(names):
            count = min(too_few * 2 + 1, len(names))
            if reach(count):
                enough = bisect_left(range(count), True, lo=too_few + 1, key=reach)
                name = names[enough - 1]
                self._chosen[name] = candidates[name]
                return True
            too_few = count
        return False

    def _choose_later_changes(self) -> None:
        """The project's later files belong to the table too, where they change or fill what is being created."""
        others = self._not_chosen(self._project_files)
        if len(others) in (0, len(self._project_files)):
            return
        queues = self._unapplied.in_order(self._chosen | others)
        for step, fault in self._rehearser.changers(queues, others, self._old_objects).items():
            where = Position(str(step.file.path))
            if isinstance(fault, ChangesOldTable):
                message = "this file also changes a table that was there before, so it is left out"
                self._warn(Finding(where, message, "apply it with `haulwork deploy`", warning=True))
            else:
                self._chosen[where.file] = [step]

    def _commit(self) -> None:
        lines: list[Line] = []
        done: set[Step] = set()

        def apply(step: Step) -> None:
            with self._applier.transaction(step):
                line = self._applier.run(step, may_change_old=False)
            done.add(step)
            if line:
                lines.append(line)

        with self._database.transaction():
            faults = self._that_matter(self._applier.in_rounds(self._unapplied.in_order(self._chosen), apply))
            is_whole = not (faults or self._lacks_table())
            if not (is_whole or (done and _needs_a_commit(faults))):
                raise _NotWhole(faults)
            self._record(lines)
        self.applied += lines
        for name, steps in self._chosen.items():
            self._chosen[name] = [] if is_whole else [step for step in steps if step not in done]

    def _record(self, lines: list[Line]) -> None:
        connection = self._database.connection
        begun = {line.source for line in self.applied}
        try:
            with self._database.transaction():
                open_for_writing(connection)
                for source in {line.source for line in lines} - begun - {PROJECT}:
                    forget(connection, source)  # the lines of a table that was dropped
                for line in lines:
                    record(connection, line)
        except psycopg.errors.InsufficientPrivilege:
            message = f"this user may not write the ledger, so {self._task.table_name} is not recorded there"
            remedy = "before adding a ver/ file, run `haulwork deploy --assume-applied` as a user who may"
            self._warn(Finding(self._task.where, message, remedy, warning=True))

    def _rehearse(self, more: Queues, makes_up: bool = True) -> Rehearsal:
        return self._rehearser.rehearse(self._unapplied.in_order(self._chosen | more), more, makes_up=makes_up)

    def _suffices(self, rehearsal: Rehearsal) -> bool:
        faults = self._that_matter(rehearsal.faults)
        if faults:
            return _needs_a_commit(faults)
        return rehearsal.has_table or not self._needs_table

    def _that_matter(self, faults: dict[str, Fault]) -> list[Fault]:
        """Those of the chosen files. Another route may bring its own CREATE of the same table."""
        routes = [name for name in self._unapplied.routes if name in self._chosen]
        copies = [name for name in routes if name in faults and faults[name].sqlstate in _DUPLICATES]
        excused = copies if len(copies) < len(routes) else []
        return [fault for name, fault in faults.items() if name in self._chosen and name not in excused]

    def _explain(self, faults: list[Fault], candidates: Queues) -> Fault:
        """The fault that is left after all help, and the project's files that might have helped but could not."""
        suspects = []
        if candidates:
            left = self._rehearse(candidates).faults
            faults = self._that_matter(left)
            suspects = [left[name] for name in self._not_chosen(self._project_files) if name in left]
        suspects = [fault for fault in suspects if fault.sqlstate not in _DUPLICATES]
        return _joined([*(faults or [self._no_table()]), *suspects[:3]])

    def _not_chosen(self, queues: Queues) -> Queues:
        return {name: steps for name, steps in queues.items() if name not in self._chosen}

    def _lacks_table(self) -> bool:
        return self._needs_table and not self._database.has_table(self._task)

    def _no_table(self) -> Fault:
        remedy = "create it in ver/001.sql, as {{target_schema}}.{{target_table}}"
        return Fault(self._task.where, f"no ver/ file creates the table {self._task.table_name}", remedy)

    def _warn(self, finding: Finding) -> None:
        if finding not in self.warnings:
            self.warnings.append(finding)


def _is_curable(fault: Fault) -> bool:
    return not (isinstance(fault, ChangesOldTable) or fault.sqlstate.startswith(_NO_FILE_CURES))


def _needs_a_commit(faults: list[Fault]) -> bool:
    return any(fault.sqlstate == NEEDS_A_COMMIT for fault in faults)


def _joined(faults: list[Fault]) -> Fault:
    return Fault.of(finding for fault in faults for finding in fault.findings)

"""Asking PostgreSQL what some files would do, by applying them and rolling all of it back."""

import re
from collections.abc import Callable, Collection

from msgspec import Struct

from pytest_haulwork.core.findings import Fault
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.production import footprint
from pytest_haulwork.production.applying import NEEDS_A_COMMIT, Applier, ChangesOldTable
from pytest_haulwork.production.realdatabase import RealDatabase
from pytest_haulwork.production.steps import GeneratedStep, is_from_cols
from pytest_haulwork.sql.scripts import Script
from pytest_haulwork.versions.plan import Queues, Step

# A file that is only tried must not hold the real tables up.
_BE_BRIEF = "SET LOCAL lock_timeout = '5s'; SET LOCAL statement_timeout = '30s'"


class Rehearsal(Struct, frozen=True):
    faults: dict[str, Fault]
    has_schema: bool
    has_table: bool


class Rehearser:
    def __init__(self, database: RealDatabase, applier: Applier, task: Task) -> None:
        self._database = database
        self._applier = applier
        self._task = task

    def rehearse(self, queues: Queues, on_trial: Collection[str], makes_up: bool = True) -> Rehearsal:
        def run(step: Step, is_on_trial: bool) -> None:
            self._applier.run(_without_setval(step), may_change_old=False)

        return self._play(queues, on_trial, run, makes_up)

    def changers(self, queues: Queues, on_trial: Collection[str], old_objects: set[int]) -> dict[Step, Fault | None]:
        """The files on trial that change or fill what the others create, each with its fault if it has one."""
        connection = self._database.connection
        ours = footprint.objects(connection) - old_objects
        found: set[Step] = set()

        def run(step: Step, is_on_trial: bool) -> None:
            if not is_on_trial:
                objects = footprint.objects(connection)
                self._applier.run(_without_setval(step), may_change_old=False)
                ours.update(footprint.objects(connection) - objects)
                return
            states = footprint.states(connection, ours)
            try:
                self._applier.run(_without_setval(step), may_change_old=False)
            except ChangesOldTable:
                if footprint.states(connection, ours) != states:
                    found.add(step)
                raise
            if footprint.states(connection, ours) != states:
                found.add(step)

        faults = self._play(queues, on_trial, run, makes_up=True).faults
        changers = {}
        for name in on_trial:
            fault = faults.get(name)
            uses_a_new_value = fault is not None and fault.sqlstate == NEEDS_A_COMMIT
            if queues[name][0] in found or uses_a_new_value:
                changers[queues[name][0]] = fault
        return changers

    def _play(
        self, queues: Queues, on_trial: Collection[str], run: Callable[[Step, bool], None], makes_up: bool
    ) -> Rehearsal:
        database = self._database
        tried = {step for name in on_trial for step in queues[name]}

        def apply(step: Step) -> None:
            with self._applier.transaction(step):
                if step in tried:
                    database.execute(_BE_BRIEF)
                run(step, step in tried)

        with database.trial():
            faults = self._applier.in_rounds(queues, apply, makes_up)
            return Rehearsal(faults, database.has_schema(self._task.schema), database.has_table(self._task))


def _without_setval(step: Step) -> Step:
    """A rollback does not undo `setval`, so the statements that might call it are left out."""
    if is_from_cols(step):
        return step
    script = step.script()
    text = script.text
    for statement in script.statements:
        if statement.verb != "create" and "setval" in statement.text.lower():
            end = statement.offset + len(statement.text)
            blanks = re.sub(r"[^\n]", " ", statement.text)
            text = text[: statement.offset] + blanks + text[end:]
    return GeneratedStep(step.task_id, step.name, step.file, sql=Script(script.file, text))

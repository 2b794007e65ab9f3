"""Carrying a deployment out, a file at a time."""

from collections.abc import Callable, Collection
from contextlib import nullcontext

import psycopg

from pytest_haulwork import HaulworkError
from pytest_haulwork.core.findings import Fault, SetupFault, short_path
from pytest_haulwork.production.applying import (
    GAVE_UP_WAITING,
    NO_SCHEMA,
    NO_TABLE,
    Applier,
    ChangesOldTable,
    give_remedy,
    tasks_of_table,
)
from pytest_haulwork.production.deployment import Deployment
from pytest_haulwork.production.ledger import LEDGER, forget, open_for_writing, record
from pytest_haulwork.production.realdatabase import RealDatabase
from pytest_haulwork.production.steps import is_from_cols, line_for
from pytest_haulwork.production.turns import turn
from pytest_haulwork.sql.errors import reason_of
from pytest_haulwork.versions.plan import PROJECT, Step

# While an ALTER waits for a long query, every other reader of the table waits behind it.
_LIMIT_WAITING = "SELECT set_config('lock_timeout', '30s', true) WHERE current_setting('lock_timeout') = '0'"
_MAY_LACK_A_TASKS_FILE = ("23503", "42830", "42883")  # a parent row, a unique key, a function


class Deployer:
    def __init__(
        self,
        database: RealDatabase,
        deployment: Deployment,
        say: Callable[[str], None],
        say_waiting: Callable[[str], None],
    ) -> None:
        self._database = database
        self._deployment = deployment
        self._project = deployment.project
        self._say = say
        self._say_waiting = say_waiting
        self._applier = Applier(database, deployment.project, deployment.task_ids, "deploy")
        self._forgotten: set[str] = set()
        self._failed: dict[Step, tuple[Fault, int]] = {}  # with the number of files that were applied by then
        self.applied = 0

    def carry_out(self) -> dict[str, Fault]:
        """Gives the fault of each task, and of the project, that has a file left."""
        try:
            open_for_writing(self._database.connection)
        except (psycopg.errors.InsufficientPrivilege, psycopg.errors.ReadOnlySqlTransaction) as error:
            remedy = "it needs CREATE on the database or on the schema _haulwork, or the right to write that table"
            raise HaulworkError(f"this user cannot keep {LEDGER}: {reason_of(error)}; {remedy}") from None
        self._assume(self._deployment.to_assume)
        faults = self._applier.in_rounds(self._deployment.to_apply, self._apply_if_promising)
        for task_id, fault in faults.items():
            self._suit_remedy(task_id, fault, faults)
        return faults

    def _suit_remedy(self, task_id: str, fault: Fault, failed: Collection[str]) -> None:
        if isinstance(fault, ChangesOldTable):
            give_remedy(fault, f"restore the dropped table; or, to do that again, delete {task_id} from {LEDGER}")
        makers = tasks_of_table(self._project, fault.missing) if fault.sqlstate == NO_TABLE else []
        if not makers or task_id in makers or self._database.with_tables(makers):
            return
        if makers[0] in failed:
            give_remedy(fault, f"correct the file of {makers[0]} first")
        else:
            give_remedy(fault, f"deploy {makers[0]} too")

    def _assume(self, steps: list[Step]) -> None:
        """All at once, since files that a kill had left out would count as pending."""
        with self._database.transaction():
            for step in steps:
                tables = [] if step.task_id == PROJECT else [_table_of(step)]
                record(self._database.connection, line_for(self._project, step, tables, "assumed"))
        for step in steps:
            self._say(f"assumed {described(step)}")

    def _apply_if_promising(self, step: Step) -> None:
        """A failed file may have rewritten a large table, so it is tried again only after something has changed."""
        if step in self._failed:
            fault, applied_by_then = self._failed[step]
            if applied_by_then == self.applied or fault.sqlstate == GAVE_UP_WAITING:
                raise fault
        try:
            self._apply(step)
        except Fault as fault:
            if step.task_id == PROJECT and not (fault.missing or fault.sqlstate in _MAY_LACK_A_TASKS_FILE):
                raise SetupFault.of(fault.findings) from None  # the tasks' files were tested after this one
            if fault.sqlstate not in ("", NO_SCHEMA):  # those may only be waiting for the first round to end
                self._failed[step] = (fault, self.applied)
            raise

    def _apply(self, step: Step) -> None:
        connection = self._database.connection
        starts_over = step.task_id in self._deployment.dropped
        tables_turn = nullcontext() if step.task_id == PROJECT else turn(connection, _table_of(step), self._say_waiting)
        with tables_turn, self._applier.transaction(step):
            connection.execute(_LIMIT_WAITING)
            # What such files did to other tables has been done once already.
            line = self._applier.run(step, may_change_old=not starts_over)
            if line is None:
                return
            if starts_over and step.task_id not in self._forgotten:
                forget(connection, step.task_id)
            record(connection, line)
        self._forgotten.add(step.task_id)
        self.applied += 1
        self._say(f"applied {described(step)}")


def described(step: Step) -> str:
    path = short_path(step.file.path)
    return f"the `cols` of {path}" if is_from_cols(step) else path


def _table_of(step: Step) -> str:
    return step.task_id.partition(".")[2]

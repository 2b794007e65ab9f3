"""Recording one window as a task's actions load it, each in its own transaction."""

from contextlib import ExitStack, suppress
from datetime import datetime

import psycopg
from psycopg import errors

from pytest_haulwork.actions.context import ActionContext, Observer
from pytest_haulwork.actions.engine import OutcomePolicy
from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.actions.replies.files import partial_reason
from pytest_haulwork.core.findings import Fault
from pytest_haulwork.database.sql.database import Connection, Database
from pytest_haulwork.database.sql.names import quoted, quoted_table
from pytest_haulwork.definitions.actions import Action, JsonLoad, SqlAction
from pytest_haulwork.definitions.analysis.windowuse import WindowedAction, feeders_of
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.definitions.window import Window, midnight_before
from pytest_haulwork.production.windows.coverage import assume_loaded_remedy
from pytest_haulwork.production.windows.record import WindowRecord

# Only the rows of the open transaction have no age.
_COUNTS = """WITH new AS (SELECT DISTINCT {row} FROM {table} WHERE age(xmin) <= 0)
    SELECT (SELECT count(*) FROM new), count(DISTINCT {row})
    FROM {table} WHERE age(xmin) > 0 AND {row} IN (TABLE new)"""


class WindowRecorder(Observer, OutcomePolicy):
    """Records a window for each action, in the transaction in which that action loads it.

    From a partial read on, the window stays missing for every action. Close the recorder after the last one.
    """

    def __init__(
        self, record: WindowRecord, database: Database, window: Window, read_at: datetime, why_partial: str | None
    ) -> None:
        """Record `window`, which was read no earlier than `read_at`.

        `why_partial` says why the rows that the task builds on are not whole.
        """
        self._record = record
        self._database = database
        self._window = window
        self._read_at = midnight_before(read_at) if record.coverage.needs_whole_days else read_at
        self._has_started = window.start <= read_at  # a window in the future must not become the start of the count
        self._by_number = {windowed.action.number: windowed for windowed in record.actions}
        self._transaction = ExitStack()  # around all files of an SQL action
        self._why_partial = why_partial

    def begin(self) -> None:
        """Record the window as tried. Raises Fault."""
        window = self._window
        is_in_days = window == Window(midnight_before(window.start), midnight_before(window.end))
        if self._record.coverage.needs_whole_days and not is_in_days:
            message = f"{window} is a part of a day, and a task that uses only dates cannot append that alone"
            remedy = "use --assume-loaded on that day, or delete its rows and use --forget"
            raise Fault(self._record.task.where, message, remedy)
        if self._has_started:
            self._record.write(self._database.connection, window, "tried")

    def actions_to_run(self, actions: list[Action]) -> list[Action]:
        """Return the actions without an append that has the window already.

        The actions before that append are left out too, unless another load needs them.
        """
        appended = {windowed.action.number for windowed in self._record.coverage.appends_holding(self._window)}
        if not appended:
            return actions
        task = self._record.task
        needed = {action.number for action in task.actions if action.number > max(appended)}
        for load in task.loads:
            if load.number in needed or (load.number in self._by_number and load.number not in appended):
                needed |= {action.number for action in (load, *feeders_of(task, load))}
        return [action for action in actions if action.number in needed]

    def before(self, context: ActionContext, action: Action) -> None:
        windowed = self._by_number.get(action.number)
        if windowed is None:
            return
        if isinstance(action, JsonLoad):
            self._note_partial(partial_reason(context.workspace, context.workspace.origin_of(action)))
        if windowed.appends and self._why_partial:
            message = f"nothing of {self._window} is appended, since {self._why_partial}"
            remedy = "remove that cause and run again; if a 404 only means that a record is gone, add `skip_status`"
            raise Fault(action.where, message, remedy)
        if isinstance(action, SqlAction):
            self._transaction.enter_context(self._database.transaction())

    def before_commit(self, context: ActionContext, action: Action) -> None:
        windowed = self._by_number.get(action.number)
        if windowed is None or not isinstance(action, JsonLoad):
            return
        if windowed.appends and self._record.coverage.may_have_appended(self._window):
            _refuse_doubled_rows(self._database.connection, context.task, action, self._window)
        self._write(windowed)

    def after(self, context: ActionContext, action: Action) -> None:
        if isinstance(action, JsonLoad) or action.number not in self._by_number:
            return
        if isinstance(action, RestApi) and context.state.outcome.tolerated:
            self._note_partial("lacks the requests that failed")
        elif isinstance(action, RestApi) and action.output is not None:
            self._note_partial(partial_reason(context.workspace, context.workspace.path_of(action.output.place)))
        with self._transaction:
            self._write(self._by_number[action.number])

    def judge(self, action: Action, outcome: Outcome, fault: Fault | None) -> Outcome:
        self.close()
        return super().judge(action, outcome, fault)

    def close(self) -> None:
        """Undo an action that has not reached its end."""
        with suppress(psycopg.Rollback), self._transaction:
            raise psycopg.Rollback

    def _note_partial(self, reason: str | None) -> None:
        if reason and not self._why_partial:
            self._why_partial = f"the read {reason}"

    def _write(self, windowed: WindowedAction) -> None:
        if not self._has_started:
            return
        connection = self._database.connection
        whole = Window(self._window.start, min(self._window.end, self._read_at))
        if self._why_partial or whole != self._window:
            self._record.write(connection, self._window, "partial", windowed.name)
        if not self._why_partial and whole.start < whole.end:
            self._record.write(connection, whole, "loaded", windowed.name)


def _refuse_doubled_rows(connection: Connection, task: Task, load: JsonLoad, window: Window) -> None:
    """Raise Fault if most rows of an append were in the table already. Call it before the commit.

    That happens on the day of an upgrade from version 0.2, which kept no record. Equal rows may be meant, so the
    user decides.
    """
    names = [quoted(column.name) for column in load.value_columns]
    query = _COUNTS.format(row=f"ROW({', '.join(names)})::text", table=quoted_table(task))
    new = doubled = 0
    with suppress(errors.InsufficientPrivilege, errors.UndefinedColumn), connection.transaction():  # a view has no xmin
        [(new, doubled)] = connection.execute(query.encode()).fetchall()
    if doubled * 2 > new:
        reason = f"{task.table_name} has those rows from before its windows were recorded"
        message = f"nothing of {window} is appended, since {reason}"
        remedy = f"{assume_loaded_remedy(task)}; or, to append the equal rows anyway, use --forget on this window"
        raise Fault(load.where, message, remedy)

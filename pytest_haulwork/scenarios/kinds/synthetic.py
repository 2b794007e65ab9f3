"""The scenario `synthetic`: the task runs on made-up data, and a fault that the data may have caused is a skip."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

from pytest_haulwork import HaulworkError
from pytest_haulwork.actions.context import ActionContext, Observer
from pytest_haulwork.actions.engine import run_action, skipped_after
from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.actions.sql.runsql import scripts_of
from pytest_haulwork.contracts.samples.replies import MadeUpData
from pytest_haulwork.core.findings import (
    DataFault,
    Fault,
    Finding,
    NoDatabase,
    NotRun,
    RequestFault,
    UnbuildableRequest,
)
from pytest_haulwork.core.sqlstates import FAILS_EXCLUSION, FOREIGN_KEY, NOT_UNIQUE
from pytest_haulwork.definitions.actions import Action, Import, JsonLoad, RunSql
from pytest_haulwork.definitions.analysis.secrets import columns_with_stand_ins
from pytest_haulwork.http.client import StatusFault
from pytest_haulwork.http.messages import Transport
from pytest_haulwork.scenarios.kinds.written import Written
from pytest_haulwork.scenarios.origins import Origin, combine_origins
from pytest_haulwork.scenarios.run import ScenarioRun

if TYPE_CHECKING:
    from pytest_haulwork.database.warehouse.images import Relation

_STORED = ("r", "p", "m")  # the kinds of relation that hold rows


class Synthetic(Written):
    """A run in which made-up replies answer the requests that no fake matches."""

    _has_made_up_import = False

    @cached_property
    def _numbers(self) -> dict[object, int]:
        """The numbers given to made-up replies. They are kept between runs, so that a rerun gets the same data."""
        return {}

    def transport(self) -> Transport:
        super().transport()
        self.made_up = MadeUpData(self.files, self.store, lambda: self.session.contracts)
        self.made_up.numbers = self._numbers
        self.made_up.has_made_up_rows = any(source.scenario.has_made_up_replies for source in self.supplying)
        self.fake_transport.otherwise = self.made_up.reply_to
        return self.fake_transport

    def observers(self) -> list[Observer]:
        return [self.made_up]

    def before(self, context: ActionContext, action: Action) -> None:
        """Before the first action, have made-up rows refer to the parent rows that were given."""
        super().before(context, action)
        is_given_rows = self.sandbox.origins.runs and self.store.in_postgres
        if action is not context.task.actions[0] or not (context.task.loads and is_given_rows):
            return
        with suppress(HaulworkError):  # a table that cannot be had fails the json action
            self.made_up.targets.preferred |= self.store.parent_keys()

    def own_origin(self) -> Origin | None:
        task = self.files.task
        if self._has_made_up_import or any(type(action) is Action for action in task.actions):
            return Origin.MADE_UP
        if task.loads:  # a supplier that has failed leaves no file, so one is made up
            return Origin.MADE_UP if any(rows.blocker for rows in self.supplied_rows) else super().own_origin()
        if not task.imports:
            return None
        source = self.context.settings.export_source
        return Origin.REAL if source and source.exists else Origin.MADE_UP

    def doubts(self, action: Action, fault: Fault) -> Iterable[Origin]:
        return origins_involved(self, action, fault)

    def check_result(self, findings: list[Finding], actions: list[Outcome]) -> None:
        if findings and self.origin(actions) is not Origin.REAL:
            raise NotRun(self.unjudged_reason(findings[0]))

    def judge(self, action: Action, outcome: Outcome, fault: Fault | None) -> Outcome:
        got_nothing = fault is None and outcome.rows == 0  # as from a source that has only its tables
        if isinstance(action, Import) and (outcome.lets_others_run or (got_nothing and self.store.table().is_empty())):
            try:
                self._insert_made_up_row(action)
            except Fault as refusal:
                return super().judge(action, Outcome(action.name), refusal)
        outcome = super().judge(action, outcome, fault)
        is_excused = fault and outcome.status == "skipped"
        if is_excused and isinstance(action, RunSql) and (database := self.store.open_database()):
            from pytest_haulwork.scenarios.madeuprow import fault_after_refusal

            scripts = scripts_of(self.files.task, action)
            if certain := fault_after_refusal(database, scripts):
                return super().judge(action, Outcome(action.name), certain)
        return outcome

    def stopped(self, action: Action, blocker: Outcome) -> Outcome:
        """Run an action although made-up data has stopped an earlier one, to find faults of structure."""
        if blocker.status == "failed" or not (self.is_unjudged and self.session.plugins.action(action.do)):
            return super().stopped(action, blocker)
        outcome = self.judge(action, *run_action(self.context, action))
        return outcome if outcome.status == "failed" else skipped_after(blocker, action.name)

    def is_about_made_up_values(self, action: Action, fault: Fault) -> bool:
        """Whether the replies or params that a fault is about are made up."""
        made_up = self.made_up
        if isinstance(fault, UnbuildableRequest | StatusFault):
            return made_up.has_made_up_params
        if isinstance(fault, RequestFault):
            return made_up.has_made_up_params or made_up.has_made_up_rows
        if isinstance(fault, DataFault) and (stand_ins := self._columns_with_stand_ins()):
            is_about_others = isinstance(action, JsonLoad) and stand_ins.isdisjoint(fault.columns)
            if not is_about_others:
                return True
        if isinstance(action, Import):  # the rows of one source fit together
            return False
        if fault.sqlstate == FOREIGN_KEY:  # nobody has chosen the tasks' rows to fit together
            return True
        if not (isinstance(fault, DataFault) and isinstance(action, JsonLoad)):
            return False
        columns = [column for column in action.columns if column.name in fault.columns]
        if not columns:
            return made_up.has_made_up_rows
        for column in columns:
            target = made_up.targets.columns.get(column.name)
            if target and target.is_array and not column.type.is_array:  # `cols` lacks the brackets, so no value fits
                return False
        origins = {column.origin for column in columns}
        from_replies = made_up.has_made_up_rows and bool(origins - {"params", "const"})
        return from_replies or (made_up.has_made_up_params and "params" in origins)

    def _columns_with_stand_ins(self) -> set[str]:
        """Return the columns that are loaded from the hidden fields of another task's recording."""
        redacted = self.context.settings.redacted
        task = self.files.task
        return {name for source in self.supplying for name in columns_with_stand_ins(source.files, redacted, task)}

    def _insert_made_up_row(self, action: Import) -> None:
        """Insert a row for an import, so that later actions and dependent tasks have one to read."""
        self._has_made_up_import = True
        if not self.store.in_postgres:
            return
        from pytest_haulwork.scenarios.madeuprow import insert_made_up_row

        with suppress(NoDatabase):
            names = [column.name for column in action.columns]
            if self.store.knows_table:
                insert_made_up_row(self.store.database(), self.files.task, self.store.table(), names)


def origins_involved(run: ScenarioRun, action: Action, fault: Fault) -> Iterator[Origin]:
    """Yield the origins of the values that the failing action has brought, and of the rows that it has read."""
    yield Origin.MADE_UP if isinstance(run, Synthetic) and run.is_about_made_up_values(action, fault) else Origin.REAL
    if not (isinstance(fault, DataFault) and run.store.has_layer):
        return
    origins = run.sandbox.origins
    if fault.sqlstate == FOREIGN_KEY:
        yield from (rows.origin for rows in origins.runs)
    if fault.sqlstate in (NOT_UNIQUE, FAILS_EXCLUSION):
        yield from _earlier_own_rows(run)
    if isinstance(action, JsonLoad):
        return
    if fault.tables_read is None:  # it cannot be planned, as a DO block cannot
        yield combine_origins([*(rows.origin for rows in origins.runs), *_own_rows(run)])
        return
    task = run.files.task
    read = set(fault.tables_read)
    if read & run.store.written_tables:  # this run has filled it, from what it has read before
        read |= run.store.recent_reads | run.reads.relations
    tables = [table for table in run.store.relations(read) if table.kind in _STORED]
    others = [table for table in tables if (table.schema, table.name) != (task.schema, task.table)]
    if len(others) < len(tables) or fault.sqlstate == NOT_UNIQUE:
        yield from _own_rows(run)
    if tables and not others and not _own_rows(run):
        yield Origin.ABSENT  # production has rows in it
    for table in others:
        yield _origin_of(run, table)


def _earlier_own_rows(run: ScenarioRun) -> list[Origin]:
    """Return the origins of what the task's table held before this run."""
    task = run.files.task
    loaders = run.files.project.tasks_by_table.get((task.schema, task.table), [task.id])
    origins = filter(None, map(run.sandbox.origins.of_task, loaders))
    return [origin for origin in origins if origin is not Origin.ABSENT]


def _own_rows(run: ScenarioRun) -> list[Origin]:
    brought = run.own_origin()
    return [*_earlier_own_rows(run), *([brought] if brought else [])]


def _origin_of(run: ScenarioRun, table: "Relation") -> Origin:
    if not run.store.has_rows(table.sql_name):
        return Origin.ABSENT
    if run.own_origin() is Origin.MADE_UP and table.oid in run.store.written_tables:
        return Origin.MADE_UP
    loaders = run.files.project.tasks_by_table.get((table.schema, table.name), [])
    return run.sandbox.origins.of_table(table.oid, loaders) or Origin.REAL  # a ver/ file or a seed has filled it

"""The scenario `synthetic`: the task meets made-up data, which is then not held against it."""

from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

from msgspec.structs import replace

from pytest_haulwork import HaulworkError
from pytest_haulwork.actions.context import ActionContext, Observer
from pytest_haulwork.actions.engine import after, run_action
from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.core.findings import DataFault, Fault, Finding, NotRun, RequestFault, UnbuildableRequest
from pytest_haulwork.definitions.actions.base import Action
from pytest_haulwork.definitions.actions.imports import Import
from pytest_haulwork.definitions.actions.jsonload import Column, JsonLoad
from pytest_haulwork.http.client import Refused
from pytest_haulwork.http.messages import Transport
from pytest_haulwork.samples.replies import MadeUpData
from pytest_haulwork.scenarios.given import Delivery
from pytest_haulwork.scenarios.kinds.written import Written
from pytest_haulwork.sql.names import quoted_table
from pytest_haulwork.tables.refusals import FOREIGN_KEY

if TYPE_CHECKING:
    from pytest_haulwork.warehouse.images import Relation

_DUPLICATE = "23505"


def made_up_reason(finding: Finding) -> str:
    return f"made-up data may be to blame, so add a scenario with real replies. {finding.where}: {finding.message}"


class Synthetic(Written, Observer):
    makes_up_data = True

    @cached_property
    def _numbers(self) -> dict[object, int]:
        """Kept between runs, so that a rerun meets the same data."""
        return {}

    def transport(self) -> Transport:
        super().transport()
        self.was_blamed = False
        self.made_up = MadeUpData(self.files, self.store, lambda: self.session.contracts)
        self.made_up.numbers = self._numbers
        self.fake_transport.otherwise = self.made_up.reply_to
        return self.fake_transport

    def observers(self) -> list[Observer]:
        return [self, self.made_up]

    def before(self, context: ActionContext, action: Action) -> None:
        """Made-up rows refer to the parent rows that were given."""
        is_given_rows = self.supply.deliveries and self.store.in_postgres
        if action is not context.task.actions[0] or not (context.task.loads and is_given_rows):
            return
        with suppress(HaulworkError):  # a table that cannot be had fails the json action
            self.store.database()
            self.made_up.targets.preferred |= self.store.bench.restorer.parent_keys(quoted_table(context.task))

    def check_result(self, findings: list[Finding]) -> None:
        if findings and not self._is_fed_real_rows():
            raise NotRun(made_up_reason(findings[0]))

    def delivery(self, blocker: Outcome | None, outcomes: list[Outcome]) -> Delivery:
        delivery = super().delivery(blocker, outcomes)
        return replace(delivery, is_made_up=delivery.is_made_up or self._has_own_made_up_rows)

    def judge(self, action: Action, outcome: Outcome, fault: Fault | None) -> Outcome:
        if isinstance(action, Import) and outcome.lets_others_run:
            self._leave_a_row(action)
        if not (fault and self._may_be_to_blame(action, fault)):
            return super().judge(action, outcome, fault)
        self.fault = fault
        self.was_blamed = True
        return outcome.skip(made_up_reason(fault.findings[0]))

    def stopped(self, action: Action, blocker: Outcome) -> Outcome:
        """Faults of structure in later actions still count."""
        if blocker.status == "failed" or not (self.was_blamed and self.session.plugins.action(action.do)):
            return super().stopped(action, blocker)
        tried = self.judge(action, *run_action(self.context, action))
        return tried if tried.status == "failed" else after(blocker, action.name)

    def _may_be_to_blame(self, action: Action, fault: Fault) -> bool:
        made_up = self.made_up
        if isinstance(fault, UnbuildableRequest | Refused):
            return made_up.has_made_up_params
        if isinstance(fault, RequestFault):
            return made_up.has_made_up_params or made_up.has_made_up_rows
        if not isinstance(fault, DataFault):
            return False
        if fault.sqlstate == FOREIGN_KEY:  # its parent may be absent, or have other keys
            return True
        if not isinstance(action, JsonLoad):
            return not self._met_real_rows(fault)
        columns = [column for column in action.columns if column.name in fault.columns]
        if not columns:
            return made_up.has_made_up_rows
        if any(map(self._lacks_brackets, columns)):
            return False
        return any(map(self._is_made_up, columns))

    @property
    def _has_own_made_up_rows(self) -> bool:
        task = self.files.task
        return bool(task.loads or task.imports) or any(type(action) is Action for action in task.actions)

    def _is_fed_real_rows(self) -> bool:
        """Whether all that the task has worked on came from fakes or recordings."""
        task = self.files.task
        sources = self.reads.others if task.actions else set(task.depends)  # without actions, it is a view
        read = self.supply.delivered_by(list(sources))
        if self._has_own_made_up_rows or not read or {one.task_id for one in read} != sources:
            return False
        return all(delivery.is_sound for delivery in read)

    def _met_real_rows(self, fault: DataFault) -> bool:
        """Whether the SQL that failed has read only real rows, or none that could matter."""
        deliveries = self.supply.deliveries
        if fault.tables_read is None:  # it cannot be planned, as a DO block cannot
            return bool(deliveries) and all(one.is_sound for one in deliveries) and not self._has_own_made_up_rows
        task = self.files.task
        tables = [table for table in self.store.bench.relations(fault.tables_read) if table.kind in ("r", "p", "m")]
        others = [table for table in tables if (table.schema, table.name) != (task.schema, task.table)]
        reads_own = len(others) < len(tables)
        if self._has_own_made_up_rows and (reads_own or fault.sqlstate == _DUPLICATE):
            return False
        if reads_own and not others:  # production has rows there
            return False
        return all(map(self._holds_real_rows, others))

    def _holds_real_rows(self, table: "Relation") -> bool:
        loaders = self.files.project.tasks_by_table.get((table.schema, table.name))
        deliveries = self.supply.delivered_by(loaders) if loaders else self.supply.deliveries
        if not all(delivery.is_sound for delivery in deliveries) or (not loaders and self._has_own_made_up_rows):
            return False
        return self.store.bench.restorer.has_rows(table)

    def _leave_a_row(self, action: Import) -> None:
        """So that the actions after an export, and the tasks that depend on it, meet a row."""
        if not self.store.in_postgres:
            return
        from pytest_haulwork.scenarios.madeuprow import insert_made_up_row

        with suppress(HaulworkError):
            names = [column.name for column in action.columns]
            insert_made_up_row(self.store.database(), self.files.task, self.store.table(), names)

    def _lacks_brackets(self, column: Column) -> bool:
        """No value of a scalar type fits an array."""
        target = self.made_up.targets.columns.get(column.name)
        return target is not None and target.is_array and not column.type.is_array

    def _is_made_up(self, column: Column) -> bool:
        if column.origin == "params":
            return self.made_up.has_made_up_params
        return column.origin != "const" and self.made_up.has_made_up_rows

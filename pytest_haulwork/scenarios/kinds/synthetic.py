"""The scenario `synthetic`: the task meets made-up data, which is then not held against it."""

from functools import cached_property

from pytest_haulwork.actions.context import Observer
from pytest_haulwork.actions.engine import after, run_action
from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.core.findings import DataFault, Fault, Finding, NotRun, RequestFault, UnbuildableRequest
from pytest_haulwork.definitions.actions.base import Action
from pytest_haulwork.definitions.actions.jsonload import Column, JsonLoad
from pytest_haulwork.http.messages import Transport
from pytest_haulwork.samples.replies import MadeUpData
from pytest_haulwork.scenarios.kinds.written import Written

_FOREIGN_KEY = "23503"
_DUPLICATE = "23505"


def made_up_reason(finding: Finding) -> str:
    return f"made-up data may be to blame, so add a scenario with real replies. {finding.where}: {finding.message}"


class Synthetic(Written):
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
        return [self.made_up]

    def check_result(self, findings: list[Finding]) -> None:
        if findings:
            raise NotRun(made_up_reason(findings[0]))

    def judge(self, action: Action, outcome: Outcome, fault: Fault | None) -> Outcome:
        if not (fault and self._may_be_to_blame(action, fault)):
            return super().judge(action, outcome, fault)
        self.fault = fault
        self.was_blamed = True
        return outcome.skip(made_up_reason(fault.findings[0]))

    def stopped(self, action: Action, stopper: Outcome) -> Outcome:
        """Faults of structure in later actions still count."""
        if stopper.status == "failed" or not (self.was_blamed and self.session.plugins.action(action.do)):
            return super().stopped(action, stopper)
        tried = self.judge(action, *run_action(self.context, action))
        return tried if tried.status == "failed" else after(stopper, action.name)

    def _may_be_to_blame(self, action: Action, fault: Fault) -> bool:
        made_up = self.made_up
        if isinstance(fault, UnbuildableRequest):
            return made_up.has_made_up_params
        if isinstance(fault, RequestFault):
            return made_up.has_made_up_params or made_up.has_made_up_rows
        if not isinstance(fault, DataFault):
            return False
        if fault.sqlstate == _FOREIGN_KEY:  # the other table is empty here
            return True
        if not isinstance(action, JsonLoad):
            return fault.depends_on_tables or (made_up.has_made_up_rows and fault.sqlstate == _DUPLICATE)
        columns = [column for column in action.columns if column.name in fault.columns]
        if not columns:
            return made_up.has_made_up_rows
        if any(map(self._lacks_brackets, columns)):
            return False
        return any(map(self._is_made_up, columns))

    def _lacks_brackets(self, column: Column) -> bool:
        """No value of a scalar type fits an array."""
        target = self.made_up.targets.columns.get(column.name)
        return target is not None and target.is_array and not column.type.is_array

    def _is_made_up(self, column: Column) -> bool:
        if column.origin == "params":
            return self.made_up.has_made_up_params
        return column.origin != "const" and self.made_up.has_made_up_rows

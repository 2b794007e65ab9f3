"""The table checks during a run: on the table that a scenario leaves, and on the rows that a load has written."""

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING

from msgspec.structs import replace

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.contracts.rows.cells import named_column
from pytest_haulwork.core.findings import DataFault, Fault, Finding
from pytest_haulwork.database.sql.names import quoted_table
from pytest_haulwork.database.tables.table import Table
from pytest_haulwork.definitions.expressions.paths import json_path
from pytest_haulwork.definitions.sqlnames import sql_name
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.definitions.testfiles.contract import NONE_ALLOWED, Reference, Requirement

if TYPE_CHECKING:
    from pytest_haulwork.contracts.table.checker import ContractChecker

_TRUE_OF_STAND_INS = ("nullValues", "duplicateValues", "sql")

_REMEDY = "nothing was loaded: ask the API's owner to correct these records, or relax the check"


class ScenarioTableChecks:
    """Applies a ContractChecker to a scenario's table, and leaves out what a scenario's rows cannot show.

    It yields what these rows violate, and raises Fault for what any rows would.
    """

    def __init__(self, context: ActionContext, table: Table | None = None) -> None:
        """Check `table`, or else the table in the context's store."""
        self._context = context
        self._table = table
        self._contract = context.files.tests.contract

    def structure(self) -> None:
        """Raise Fault if the table's columns break the contract, whatever its rows are."""
        if not self._contract.has_table_checks:
            return
        errors = []
        for finding in self._checker.check_columns():
            if finding.warning:
                self._context.report(finding, once=True)
            else:
                errors.append(finding)
        if errors:
            raise Fault.of(errors)

    def check_row_counts(self, expects_none: bool) -> Iterator[Finding]:
        """Yield the broken limits on the number of rows. A scenario that expects no rows need not have one."""
        if not self._contract.has_table_checks:
            return
        counts = [requirement for requirement in self._checker.requirements if requirement.measure == "rowCount"]
        if expects_none:
            counts = [requirement for requirement in counts if not requirement.tolerance.allows(1)]
        yield from self._checker.check_rows(counts)

    def values(self) -> Iterator[Finding]:
        """Yield the findings of every check but those of the number of rows."""
        if not self._contract.has_table_checks:
            return
        self.structure()
        requirements = list(filter(self._applies_to_values, self._checker.requirements))
        findings = list(self._checker.check_rows(requirements))
        if findings:
            self._require_a_source(requirements)
        yield from findings
        yield from self._checker.check_sql_files()

    def check_reference(self, reference: Reference, target: Task) -> Iterator[Finding]:
        """Yield the rows whose values the target's table lacks. A recording's stand-ins are in no other table."""
        if not any(map(self._is_redacted, reference.columns)):
            yield from self._checker.check_reference(reference, target)

    def breaches(self) -> Iterator[tuple[Finding, Requirement | None]]:
        """Yield the broken checks that even a few rows must pass, each with its requirement.

        That is None for a file of `contract.sql`. The columns are not checked.
        """
        if not self._contract.has_table_checks:
            return
        for requirement in filter(self._applies_to_values, self._checker.requirements):
            if requirement.is_absolute:
                yield from ((finding, requirement) for finding in self._checker.check_rows([requirement]))
        yield from ((finding, None) for finding in self._checker.check_sql_files())

    @cached_property
    def _checker(self) -> "ContractChecker":
        return _checker_of(self._context, self._table or self._context.store.table())

    def _require_a_source(self, requirements: list[Requirement]) -> None:
        """Raise Fault for a required column that nothing fills. It is NULL in any rows, not only in made-up ones."""
        required = [one for one in requirements if one.measure == "nullValues" and one.is_absolute]
        unfilled = [one for one in required if self._is_never_filled(one.columns[0])]
        remedy = "add the column to `cols`, or give it a default"
        if findings := [replace(found, remedy=remedy, structural=True) for found in self._checker.check_rows(unfilled)]:
            raise Fault.of(findings)

    def _is_never_filled(self, name: str) -> bool:
        task = self._context.task
        column = named_column(self._checker.columns, name, task.where)
        loaded = {loaded.name for load in task.loads for loaded in load.columns}
        has_other_loaders = len(self._context.files.project.tasks_by_table[task.schema, task.table]) > 1
        only_loads = len(task.actions) == len(task.loads) + len(task.fetches)
        if column.name in loaded or has_other_loaders or not (task.loads and only_loads):
            return False
        from pytest_haulwork.database.catalog.snapshot import outline_table

        table = outline_table(self._context.store.database(), quoted_table(task))
        return not (column.has_default or (table and table.triggers))

    def _applies_to_values(self, requirement: Requirement) -> bool:
        if requirement.measure == "rowCount":
            return False
        return requirement.measure in _TRUE_OF_STAND_INS or not any(map(self._is_redacted, requirement.columns))

    def _is_redacted(self, name: str) -> bool:
        columns = [column for load in self._context.task.loads for column in load.columns]
        paths = [column.path for column in columns if column.path and column.name == sql_name(name)]
        return any(self._context.holds_stand_in(read.steps) for path in paths for read in json_path(path).reads)


def check_written(context: ActionContext, relation: str) -> None:
    """Check the rows that the SQL `relation` selects. Raises Fault, which undoes the load."""
    from pytest_haulwork.contracts.table.conditions import CONDITIONS

    checker = _checker_of(context, context.store.table(), relation)
    described = checker.database().execute(f"SELECT * FROM {relation} LIMIT 0").description or []
    present = {column.name for column in described}
    requirements = []
    for requirement in checker.requirements:
        # A tolerance is about the whole table, so the written rows cannot decide it.
        is_of_each_row = requirement.measure in CONDITIONS and requirement.tolerance == NONE_ALLOWED
        if is_of_each_row and all(name in present or sql_name(name) in present for name in requirement.columns):
            requirements.append(requirement)
    errors: list[Finding] = []
    for finding in checker.check_rows(requirements):
        if finding.warning:
            context.state.outcome.add(finding)
        else:
            errors.append(replace(finding, message=f"the load breaks the contract: {finding.message}", remedy=_REMEDY))
    if errors:
        raise DataFault.of(errors)


def _checker_of(context: ActionContext, table: Table, relation: str | None = None) -> "ContractChecker":
    from pytest_haulwork.contracts.table.checker import ContractChecker  # most runs have no table checks

    store = context.store
    return ContractChecker(
        task=context.task,
        contract=context.files.tests.contract,
        table=table,
        database=store.database,
        now=context.settings.now,
        has_real_types=store.knows_table or not context.task.loads,
        relation=relation,
    )

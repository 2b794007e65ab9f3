"""The contract's checks of single rows, on the rows that a load has written and not yet committed."""

from msgspec.structs import replace

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.core.findings import DataFault, Finding
from pytest_haulwork.definitions.sqlnames import sql_name
from pytest_haulwork.definitions.testfiles.contract import NONE_ALLOWED, Requirement

_REMEDY = "nothing was loaded: ask the API's owner to correct these records, or relax the check"


def check_written(context: ActionContext, relation: str) -> None:
    """Check the rows that the SQL `relation` selects. Raises Fault, which undoes the load."""
    # Most runs have no such checks.
    from pytest_haulwork.contracts.table.checker import CheckedTable, ContractChecker
    from pytest_haulwork.contracts.table.conditions import CONDITIONS

    store = context.store
    checked = CheckedTable(
        task=context.task,
        table=store.table(),
        database=store.database,
        run_script=lambda _: [],
        has_real_types=store.knows_table,
        relation=relation,
    )
    checker = ContractChecker(checked, context.files.tests.contract)
    present = {
        column.name for column in store.database().execute(f"SELECT * FROM {relation} LIMIT 0").description or []
    }
    of_single_rows = [requirement for requirement in checker.requirements if requirement.measure in CONDITIONS]
    requirements = [requirement for requirement in of_single_rows if _can_be_judged(requirement, present)]
    errors: list[Finding] = []
    for finding in checker.check_rows(requirements):
        if finding.warning:
            context.state.outcome.add(finding)
        else:
            errors.append(replace(finding, message=f"the load breaks the contract: {finding.message}", remedy=_REMEDY))
    if errors:
        raise DataFault.of(errors)


def _can_be_judged(requirement: Requirement, present: set[str]) -> bool:
    """Whether the written rows can decide a check. A tolerance is about the whole table, so they cannot decide it."""
    if requirement.tolerance != NONE_ALLOWED:
        return False
    return all(name in present or sql_name(name) in present for name in requirement.columns)

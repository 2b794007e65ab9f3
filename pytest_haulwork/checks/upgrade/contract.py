"""Which checks of its contract a task's table breaks, before an upgrade or after it."""

from contextlib import suppress

from msgspec import Struct

from pytest_haulwork.contracts.table.checker import ContractChecker
from pytest_haulwork.core.findings import Fault, Finding
from pytest_haulwork.database.sql.database import Database
from pytest_haulwork.database.tables.postgres import PostgresTable
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.testfiles.contract import Requirement


class Breach(Struct, frozen=True):
    """A check that a table breaks."""

    key: tuple[str, ...]  # the same on the base and on the change
    check: Requirement | None  # None for a file of `contract.sql`
    finding: Finding


def breaches_of(database: Database, files: TaskFiles) -> list[Breach]:
    """Return the checks of values that the task's table breaks."""
    task = files.task
    contract = files.tests.contract
    if not contract.has_table_checks:
        return []
    found = []
    with suppress(Fault), database.trial():  # a check that cannot run at all fails the task's own `result`
        table = PostgresTable(database, task)
        checker = ContractChecker(task=task, contract=contract, table=table, database=lambda: database)
        wanted = [one for one in checker.requirements if one.measure != "rowCount"]
        # All are counted in one pass over the table, which is usually the end of it.
        for check in wanted if any(checker.check_rows(wanted)) else ():
            key = (check.measure, *check.columns, *map(str, (check.argument, check.pattern, check.tolerance)))
            found += [Breach(key, check, finding) for finding in checker.check_rows([check])]
        for finding in checker.check_sql_files():
            found.append(Breach((finding.message.partition(" ")[0],), None, finding))
    return found

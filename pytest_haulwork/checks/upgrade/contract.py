"""Which checks of its contract a task's table breaks, before an upgrade or after it."""

from collections.abc import Iterator
from contextlib import suppress

from msgspec import Struct

from pytest_haulwork.contracts.rows.cells import SAMPLE
from pytest_haulwork.contracts.table.checker import ContractChecker, QueryResult
from pytest_haulwork.core.findings import Fault, Finding
from pytest_haulwork.database.sql.database import Database
from pytest_haulwork.database.sql.scripts import Script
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
    found = []
    if files.tests.contract.has_table_checks:
        with suppress(Fault), database.trial():  # a check that cannot run at all fails the task's own `result`
            for breach in _breaches(database, files):
                found.append(breach)
    return found


def _breaches(database: Database, files: TaskFiles) -> Iterator[Breach]:
    def run_script(script: Script) -> list[QueryResult]:
        with database.trial():
            results = []
            for cursor in database.run(script):
                names = [column.name for column in cursor.description or ()]
                results.append((names, cursor.fetchmany(SAMPLE), cursor.rowcount))
            return results

    task = files.task
    table = PostgresTable(database, task)
    checker = ContractChecker(
        task=task, contract=files.tests.contract, table=table, database=lambda: database, run_script=run_script
    )
    wanted = [one for one in checker.requirements if one.measure != "rowCount"]
    # All are counted in one pass over the table, which is usually the end of it.
    for check in wanted if any(checker.check_rows(wanted)) else ():
        for finding in checker.check_rows([check]):
            facts = (check.argument, check.pattern, check.tolerance)
            yield Breach((check.measure, *check.columns, *map(str, facts)), check, finding)
    for finding in checker.check_sql_files():
        yield Breach((finding.message.partition(" ")[0],), None, finding)

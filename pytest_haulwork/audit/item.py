"""The `audit` item: a task's table in production, held to its DDL and its contract."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import psycopg
from msgspec.structs import replace

from pytest_haulwork.actions.engine import as_fault
from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.audit.registry import read_books
from pytest_haulwork.audit.structure import Observed, compare_with_warehouse, has_warehouse, read_zone
from pytest_haulwork.catalog.snapshot import CatalogTable, describe_table
from pytest_haulwork.contracts.counting import SAMPLE
from pytest_haulwork.contracts.freshness import staleness
from pytest_haulwork.contracts.judge import Judge, Subject
from pytest_haulwork.core.findings import Fault, Finding, NoDatabase
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.secrets import secrets_of
from pytest_haulwork.rules.codes import rule
from pytest_haulwork.scenarios.sandbox import Sandbox
from pytest_haulwork.sql.errors import fault_from, remedy_for
from pytest_haulwork.sql.readonly import ReadOnlyDatabase, open_production
from pytest_haulwork.tables.postgres import PostgresTable

_REMEDIES = {
    "25001": "remove the statement: an audit only reads",
    "42501": "grant the auditing user USAGE on the schema and SELECT on the table, or the role pg_read_all_data",
}


def run_audit(sandbox: Sandbox, files: TaskFiles) -> Outcome:
    """Production is read first, while the scratch server starts."""
    __tracebackhide__ = True
    options = sandbox.session.options
    assert options.audit
    if has_warehouse(files):
        sandbox.session.postgres.start()
    secrets = secrets_of(files.task)
    secrets.add_from_url(options.audit)
    audit = _Audit(files)
    with secrets.active():
        of_rows = audit.found(partial(audit.read_production, options.audit, options.sql_timeout))
        of_ddl = audit.found(partial(audit.compare, sandbox))
    kept = [finding for finding in (*of_ddl, *of_rows) if finding.code not in files.ignored]
    return audit.outcome.add(*kept).mask(secrets)


class _Audit:
    def __init__(self, files: TaskFiles) -> None:
        self._files = files
        self._task = files.task
        self._contract = files.tests.contract
        self._observed: Observed | None = None
        self.outcome = Outcome("audit")

    def found(self, work: Callable[[], Iterable[Finding]]) -> list[Finding]:
        """What the work has found, followed by whatever stopped it."""
        findings = []
        try:
            for finding in work():
                findings.append(finding)
        except NoDatabase as reason:
            self.outcome.needs_database = True
            self.outcome.skip(f"the table was not compared with its DDL. {reason}")
        except psycopg.Error as error:
            lead = f"{self._task.table_name} cannot be audited"
            findings += _in_an_audit(fault_from(error, self._task.where, lead, remedy_for(error)))
        except Exception as error:
            findings += _in_an_audit(as_fault(error, self._task.where))
        return findings

    def read_production(self, url: str, timeout: int) -> Iterator[Finding]:
        with open_production(url, timeout) as database:
            table = describe_table(database.connection, self._task.schema, self._task.table)
            books = read_books(database, self._files, table_exists=table is not None)
            self._observed = Observed(table, read_zone(database), books.version)
            yield from books.findings
            yield from self._check_contract(database, table)

    def compare(self, sandbox: Sandbox) -> Iterable[Finding]:
        return compare_with_warehouse(sandbox, self._files, self._observed) if self._observed else ()

    def _check_contract(self, database: ReadOnlyDatabase, described: CatalogTable | None) -> Iterator[Finding]:
        table = PostgresTable(database, self._task)
        subject = Subject(
            task=self._task,
            table=table,
            database=lambda: database,
            run_script=partial(database.first_rows, most=SAMPLE),
            has_real_types=True,
            key=_key_of(described) if described else (),
        )
        judge = Judge(subject, self._contract)
        if described:
            yield from self._hidden_rows(database, described)
            yield from self._check_rows(database, table, judge)
        if described or not (self._task.loads or self._contract.needs_table):
            yield from judge.sql_files()

    def _check_rows(self, database: ReadOnlyDatabase, table: PostgresTable, judge: Judge) -> Iterator[Finding]:
        yield from judge.structure()
        yield from judge.rows(judge.requirements)
        self.outcome.rows = judge.row_count
        for fresh in judge.fresh:
            if finding := staleness(database, self._task, judge.columns, fresh):
                yield finding
        has_least = self._contract.min_rows or any(one.measure == "rowCount" for one in judge.requirements)
        if not has_least and table.is_empty():
            remedy = "find out why the task loads nothing, or set `contract.min_rows: 0`"
            yield rule("emptied-table", self._task.where, f"{self._task.table_name} is empty in production", remedy)

    def _hidden_rows(self, database: ReadOnlyDatabase, table: CatalogTable) -> Iterator[Finding]:
        ((is_filtered,),) = database.execute("SELECT pg_catalog.row_security_active(%s::oid)", (table.oid,))
        if is_filtered:
            message = f"row security may hide rows of {table.full_name} from this user, and those are not checked"
            yield rule("unchecked", self._task.where, message, "audit as a user with BYPASSRLS")


def _in_an_audit(fault: Fault) -> list[Finding]:
    remedy = _REMEDIES.get(fault.sqlstate)
    return [replace(finding, remedy=remedy) if remedy else finding for finding in fault.findings]


def _key_of(table: CatalogTable) -> tuple[str, ...]:
    for kind in ("primary key", "unique"):
        for constraint in table.constraints.values():
            if constraint.kind == kind:
                return constraint.columns
    return ()

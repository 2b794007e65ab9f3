"""The `audit` item: a task's table in production, held to its DDL and its contract."""

import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import psycopg
from msgspec.structs import replace
from psycopg import errors

from pytest_haulwork.actions.engine import as_fault
from pytest_haulwork.actions.hiding import hide_stored_values, secrets_for
from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.checks.audit.registry import DapuTables, check_ledger, check_windows
from pytest_haulwork.checks.audit.server import production_of
from pytest_haulwork.checks.audit.structure import Observed, compare_with_warehouse, has_warehouse
from pytest_haulwork.contracts.table.checker import ContractChecker
from pytest_haulwork.core.findings import Fault, Finding, NoDatabase
from pytest_haulwork.core.masking import Secrets
from pytest_haulwork.database.catalog.model import CatalogTable
from pytest_haulwork.database.catalog.snapshot import take_snapshot
from pytest_haulwork.database.sql.database import fault_from, remedy_for
from pytest_haulwork.database.sql.readonly import ReadOnlyDatabase
from pytest_haulwork.database.tables.postgres import PostgresTable
from pytest_haulwork.definitions.analysis.references import references_of
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.rules.codes import rule
from pytest_haulwork.scenarios.sandbox import Sandbox
from pytest_haulwork.scenarios.session import Session

_REMEDIES = {
    errors.ActiveSqlTransaction.sqlstate: "remove the statement: an audit only reads",
    errors.InsufficientPrivilege.sqlstate: (
        "grant the auditing user USAGE on the schema and SELECT on the table, or the role pg_read_all_data"
    ),
}


def run_audit(sandbox: Sandbox, files: TaskFiles) -> Outcome:
    """Hold a task's table in production to its DDL and its contract.

    Production is read first, while the scratch warehouse is still being built.
    """
    __tracebackhide__ = True
    session = sandbox.session
    assert session.options.audit
    if has_warehouse(files):
        session.postgres.prepare_meanwhile(files.project)
    secrets = secrets_for(files, os.environ.get, has_real_values=True)
    secrets.add_from_url(session.options.audit)
    audit = _Audit(session, files, secrets)
    with secrets.active():
        of_rows = audit.gather(audit.read_production)
        of_ddl = audit.gather(partial(compare_with_warehouse, sandbox, files, audit.observed)) if audit.observed else []
    return audit.outcome.add(*of_ddl, *of_rows)


class _Audit:
    """Reads one task's table in production: its rows are checked there, and its structure is kept as `observed`."""

    def __init__(self, session: Session, files: TaskFiles, secrets: Secrets) -> None:
        self._production = production_of(session)
        self._secrets = secrets
        self._files = files
        self._task = files.task
        self._contract = files.tests.contract
        self.observed: Observed | None = None
        self.outcome = Outcome("audit")

    def gather(self, work: Callable[[], Iterable[Finding]]) -> list[Finding]:
        """Return the work's findings, followed by those of any error that has stopped it."""
        findings = []
        try:
            for finding in work():
                findings.append(finding)
        except NoDatabase as reason:
            self.outcome.needs_database = True
            self.outcome.skip(f"the table was not compared with its DDL. {reason}")
        except psycopg.Error as error:
            lead = f"{self._task.table_name} cannot be audited"
            findings += in_an_audit(fault_from(error, self._task.where, lead, remedy_for(error)))
        except Exception as error:
            findings += in_an_audit(as_fault(error, self._task.where))
        return findings

    def read_production(self) -> list[Finding]:
        __tracebackhide__ = True
        with self._production.reading() as database:
            findings = self.gather(partial(self._check_production, database))
            hide_stored_values(self._secrets, self._files, database, findings)
        return findings

    def _check_production(self, database: ReadOnlyDatabase) -> Iterator[Finding]:
        with database.trial():  # so that the connection outlives an error
            snapshot = take_snapshot(database.connection, [(self._task.schema, self._task.table)])
            version = None
            if self._task.is_under_dapu:
                dapu = DapuTables(database, self._files)
                yield from dapu.check()
                version = dapu.version
            else:
                yield from check_ledger(database, self._files, table_exists=bool(snapshot.tables))
            self.observed = Observed(snapshot, self._production.server(database), version)
            yield from check_windows(database.connection, self._files)
            yield from self._check_contract(database, self.observed.table)

    def _check_contract(self, database: ReadOnlyDatabase, described: CatalogTable | None) -> Iterator[Finding]:
        table = PostgresTable(database, self._task)
        checker = ContractChecker(
            task=self._task,
            contract=self._contract,
            table=table,
            database=lambda: database,
            key=described.unique_keys[0].columns if described and described.unique_keys else (),
        )
        if described:
            ((is_filtered,),) = database.execute("SELECT pg_catalog.row_security_active(%s::oid)", (described.oid,))
            if is_filtered:
                name = described.full_name
                message = f"row security may hide rows of {name} from this user, and those are not checked"
                yield rule("unchecked", self._task.where, message, "audit as a user with BYPASSRLS")
            yield from self._check_rows(database, table, checker)
        if described or not (self._task.loads or self._contract.needs_table):
            yield from checker.check_sql_files()

    def _check_rows(
        self, database: ReadOnlyDatabase, table: PostgresTable, checker: ContractChecker
    ) -> Iterator[Finding]:
        yield from checker.check_columns()
        yield from checker.check_rows(checker.requirements)
        self.outcome.rows = checker.row_count
        for reference, target in references_of(self._files):
            if target:
                yield from self.gather(partial(checker.check_reference, reference, target.task))
        yield from checker.check_freshness()
        has_minimum = self._contract.min_rows or any(one.measure == "rowCount" for one in checker.requirements)
        if not has_minimum and table.is_empty():
            remedy = "find out why the task loads nothing, or set `contract.min_rows: 0`"
            yield rule("emptied-table", self._task.where, f"{self._task.table_name} is empty in production", remedy)


def in_an_audit(fault: Fault) -> list[Finding]:
    """Return a fault's findings, with the remedies that suit a user who only reads."""
    remedy = _REMEDIES.get(fault.sqlstate)
    return [replace(finding, remedy=remedy) if remedy else finding for finding in fault.findings]

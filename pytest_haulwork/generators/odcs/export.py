"""Exporting the tasks' tables and contracts in the Open Data Contract Standard."""

from collections.abc import Iterator
from contextlib import closing
from decimal import Decimal
from typing import Any

import yaml
from msgspec import Struct

from pytest_haulwork.contracts.rows.cells import named_column
from pytest_haulwork.contracts.table.checker import CheckedTable, ContractChecker
from pytest_haulwork.contracts.table.freshness import fresh_column
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Fault, Finding, short_path
from pytest_haulwork.database.catalog.snapshot import describe_table
from pytest_haulwork.database.tables.postgres import PostgresTable
from pytest_haulwork.definitions.analysis.references import references_of
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.sqlnames import sql_name
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.definitions.testfiles.contract import Reference
from pytest_haulwork.generators.odcs.document import TableContract, has_only_queries, odcs_document
from pytest_haulwork.scenarios.runner import definition_of
from pytest_haulwork.scenarios.sandbox import Sandbox
from pytest_haulwork.scenarios.session import Session
from pytest_haulwork.scenarios.store import ScratchStore


class OdcsExport(Struct, frozen=True):
    """An ODCS contract, with what it leaves out."""

    text: str | None  # None without tables, and after any fault: half a contract could pass for a whole one
    left_out: list[tuple[str, str]]  # a task or a file, and why
    faults: list[Finding]


class _NoTable(Exception):
    """A task has no table to export. The text says why."""


def export_odcs(session: Session, tasks: list[TaskFiles]) -> OdcsExport:
    """Return one contract in YAML, with an object for each of the tasks' tables."""
    tables: dict[str, TableContract] = {}
    left_out = []
    faults: list[Finding] = []
    for files in tasks:
        try:
            contract = _inspect_table(session, files)
        except _NoTable as reason:
            left_out.append((files.task.id, str(reason)))
        except Fault as fault:
            faults += fault.findings
        else:
            unstated = [file for file in files.tests.contract.sql if file not in contract.sql]
            left_out += [(short_path(file.path), "ODCS can state only queries as checks") for file in unstated]
            earlier = tables.get(files.task.table_name)
            tables[files.task.table_name] = earlier.joined_with(contract) if earlier else contract
    text = _as_yaml(odcs_document(list(tables.values()))) if tables and not faults else None
    return OdcsExport(text, left_out, list(dict.fromkeys(faults)))


def _inspect_table(session: Session, files: TaskFiles) -> TableContract:
    task = files.task
    definition = definition_of(session, files)
    if definition.errors:
        raise Fault.of(definition.errors)
    if definition.status != "passed":
        raise _NoTable(definition.reason)
    with closing(Sandbox(session, files.project)) as sandbox:
        database = ScratchStore(sandbox, files, setup=(), needs_sql=True).database()
        described = describe_table(database.connection, task.schema, task.table)
        if described is None:
            raise _NoTable("neither ver/ nor `cols` describes its table")
        checked = CheckedTable(
            task=task,
            table=PostgresTable(database, task),
            database=lambda: database,
            run_script=lambda _: [],
            has_real_types=sandbox.warehouse.built.has_real_table(task),
        )
        checker = ContractChecker(checked, files.tests.contract)
        if errors := [finding for finding in checker.check_columns() if not finding.warning]:
            raise Fault.of(errors)
        fresh = []
        for freshness in checker.fresh:
            column = fresh_column(checker.columns, freshness)
            ((seconds,),) = database.execute("SELECT extract(epoch FROM %s::interval)::numeric", (freshness.within,))
            fresh.append((column.name, seconds))
        return TableContract(
            task=task,
            table=described,
            columns=checker.columns,
            has_real_types=checked.has_real_types,
            requirements=checker.requirements,
            references=list(_references(files, checker)),
            sql=tuple(file for file in files.tests.contract.sql if has_only_queries(file, task)),
            fresh=fresh,
        )


def _references(files: TaskFiles, checker: ContractChecker) -> Iterator[tuple[Reference, Task]]:
    """Yield the task's references, with their columns' names as the tables have them."""
    for reference, target in references_of(files):
        if target:
            own = tuple(named_column(checker.columns, name, reference.where).name for name in reference.columns)
            theirs = tuple(map(sql_name, reference.target_columns))
            yield Reference(own, reference.target, theirs, reference.where), target.task


class _Dumper(yaml.SafeDumper):
    """Writes YAML whose texts and numbers read back the same in YAML 1.1 and 1.2."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Quote a text that starts like a number. PyYAML leaves `1e3` bare, which YAML 1.2 reads as one."""
        style = None
        if "\n" in text:
            style = "|"
        elif text.lstrip("+-.")[:1].isdecimal():
            style = "'"
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)

    def represent_decimal(self, number: Decimal) -> yaml.ScalarNode:
        text = format(number, "f")
        return self.represent_scalar("tag:yaml.org,2002:float" if "." in text else "tag:yaml.org,2002:int", text)


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_representer(Decimal, _Dumper.represent_decimal)


def _as_yaml(document: dict[str, Any]) -> str:
    plain = jsontext.loads(jsontext.dumps(document))  # without the subclasses that know their lines
    return yaml.dump(plain, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)

"""The checks that users write in SQL: the files of `contract.sql`, and ODCS rules of `type: sql`."""

import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any

from pytest_haulwork.contracts.rows.cells import sample_lines, show_cell
from pytest_haulwork.core.findings import Fault, Finding, counted
from pytest_haulwork.database.sql.names import quoted, quoted_table
from pytest_haulwork.database.sql.scripts import Script, read_task_script
from pytest_haulwork.definitions.actions import SqlFile
from pytest_haulwork.definitions.sqlnames import sql_name
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.definitions.testfiles.contract import Requirement

# A query's names, at least its first rows, and the number of all.
QueryResult = tuple[list[str], list[tuple[Any, ...]], int]
RunScript = Callable[[Script], list[QueryResult]]

_TABLE = r'(?:"?\$?\{schema\}"?\.)?"?\$?\{(?:object|table|model)\}"?'
_PLACEHOLDER = re.compile(
    rf'(?P<table>{_TABLE})|(?P<column>"?\$?\{{(?:property|column|field)\}}"?)|"?\$?\{{schema\}}"?'
)


def file_violations(file: SqlFile, task: Task, run: RunScript) -> Iterator[Finding]:
    """Yield a finding for each query of a file that returns rows. Each row is a violation."""
    for names, rows, count in run(read_task_script(file, task.id)):
        if count:
            message = f"{file.path.name} finds {counted(count, 'violation')}"
            yield Finding(file.named_at, message, "correct the load, or the check", sample_lines(names, rows, count))


def rule_breach(requirement: Requirement, task: Task, run: RunScript) -> str | None:
    """Run an ODCS rule's query, and return a message if its one number is not tolerated."""
    text = f"SET LOCAL search_path = {quoted(task.schema)}, public; {filled_query(requirement, task)}"
    names, rows, count = run(Script.at(requirement.where, text))[-1]
    if count != 1 or len(names) != 1:
        message = f"the query gives {counted(count, 'row')} of {counted(len(names), 'column')}, not one number"
        raise Fault(requirement.where, message, "select a single value, such as count(*)")
    value = rows[0][0]
    number = Decimal(str(value)) if type(value) is float else value
    is_number = isinstance(number, int | Decimal) and Decimal(number).is_finite()
    if is_number and requirement.tolerance.allows(number):
        return None
    return f"the query gives {show_cell(names[0], number)}, which breaks {requirement.tolerance}"


def filled_query(requirement: Requirement, task: Task) -> str:
    """Return an ODCS rule's query, with names in place of the standard's placeholders."""

    def name(placeholder: re.Match[str]) -> str:
        if placeholder["table"]:
            return quoted_table(task)
        if not placeholder["column"]:
            return quoted(task.schema)
        return quoted(sql_name(requirement.columns[0])) if requirement.columns else placeholder[0]

    return _PLACEHOLDER.sub(name, requirement.argument)

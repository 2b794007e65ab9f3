"""Rules for a test file's `contract`."""

from collections.abc import Iterator

from pytest_haulwork.core.findings import Fault, Finding, Position, counted, suggest
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.sqlnames import sql_name
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.definitions.testfiles.contract import Contract, Freshness, OdcsFile
from pytest_haulwork.rules.codes import rule
from pytest_haulwork.rules.layout import check_exists


def check_contract(files: TaskFiles) -> Iterator[Finding]:
    """Yield what is wrong with the contract itself, whatever the rows are."""
    contract = files.tests.contract
    if files.definition.whole:
        yield from _check_optional(contract, files.task)
        yield from _check_response_schemas(contract, files.task)
    yield from _check_row_limits(contract)
    if contract.fresh:
        yield from _check_interval(contract.fresh)
    if contract.odcs:
        yield from _check_odcs(contract.odcs, files.task)
    if contract.references or contract.odcs:
        yield from _check_references(files)


def _check_references(files: TaskFiles) -> Iterator[Finding]:
    from pytest_haulwork.definitions.analysis.references import references_of

    for reference, target in references_of(files):
        if target:
            yield from _check_columns_exist(files, reference.columns, reference.where)
            yield from _check_columns_exist(target, reference.target_columns, reference.where)
        elif reference in files.tests.contract.references:
            written = ".".join(filter(None, (reference.target, *reference.target_columns)))
            message = f"`references` names `{written}`, which is not a column of any task"
            remedy = "write a task's id and its column, as route.schema.table.column"
            if reference.target.count(".") == 2:
                remedy = suggest(reference.target, files.project.task_ids, remedy)
            yield rule("bad-scenario", reference.where, message, remedy)
        else:
            reason = f"`{reference.target}` is the table of no task, or of several"
            yield unchecked(reference.where, reason, "name a task's table, as `schema.table.column`")


def _check_columns_exist(files: TaskFiles, names: tuple[str, ...], where: Position) -> Iterator[Finding]:
    """Check the names where `cols` alone describe the table. Otherwise PostgreSQL is asked, in `result`."""
    task = files.task
    project = files.project
    has_other_loaders = len(project.tasks_by_table[task.schema, task.table]) > 1
    has_sql = project.has_ddl(task) or project.has_sql or task.sql_actions
    if has_other_loaders or has_sql or task.imports or not (task.loads and files.definition.whole):
        return
    columns = [column.name for load in task.loads for column in load.columns]
    for name in names:
        if name not in columns and sql_name(name) not in columns:
            yield rule("bad-scenario", where, f"{task.id} has no column `{name}`", suggest(name, columns))


def _check_optional(contract: Contract, task: Task) -> Iterator[Finding]:
    loaded = [column.name for load in task.loads for column in load.columns]
    for column in contract.optional:
        if column.name not in loaded:
            message = f"`optional` names `{column.text}`, which is not in `cols`"
            yield rule("bad-scenario", column.where, message, suggest(column.text, loaded))


def _check_response_schemas(contract: Contract, task: Task) -> Iterator[Finding]:
    given = contract.response_schema
    if given is None:
        return
    needed = len(task.fetches)
    if not needed or (given.is_list and len(given.schemas) != needed):
        message = (
            f"`response_schema` gives {counted(len(given.schemas), 'schema')} for {counted(needed, 'restapi action')}"
        )
        remedy = "list one schema for each restapi action; write null for an action that needs none"
        yield rule("bad-scenario", given.where, message, remedy)


def _check_row_limits(contract: Contract) -> Iterator[Finding]:
    least = contract.min_rows
    most = contract.max_rows
    if least and most and least.rows > most.rows:
        yield rule("bad-scenario", most.where, "`max_rows` is below `min_rows`", "correct one of them")


def _check_interval(fresh: Freshness) -> Iterator[Finding]:
    from pytest_haulwork.definitions.expressions.intervals import Reading, read_interval

    reading = read_interval(fresh.within)
    if reading is not Reading.INTERVAL:
        problem = "has no unit" if reading is Reading.BARE_SECONDS else "is not an interval"
        message = f"`{fresh.within}` {problem}"
        yield rule("wrong-value", fresh.where, message, "write an interval, such as `26 hours` or `2 days`")


def _check_odcs(file: OdcsFile, task: Task) -> Iterator[Finding]:
    from pytest_haulwork.definitions.odcs.table import read_odcs

    if missing := list(check_exists(file.path, file.named_at)):
        yield from missing
        return
    try:
        table = read_odcs(file, task)
    except Fault as fault:
        for finding in fault.findings:
            yield rule("bad-schema", finding.where, finding.message, finding.remedy, *finding.details)
        return
    for fresh in table.fresh:
        yield from _check_interval(fresh)
    for part in dict.fromkeys(table.unchecked):
        yield unchecked(*part)


def unchecked(where: Position, reason: str, remedy: str) -> Finding:
    """Return the warning for a part of an ODCS contract that is not checked."""
    return rule("unchecked", where, f"this is not checked: {reason}", remedy)

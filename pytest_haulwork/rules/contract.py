"""Rules for a test file's `contract`."""

from collections.abc import Iterator

from pytest_haulwork.core.findings import Finding, counted, suggest
from pytest_haulwork.definitions.coltypes import sql_name
from pytest_haulwork.definitions.contract import Contract, read_contract
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.rules.codes import rule


def check_contract(files: TaskFiles) -> Iterator[Finding]:
    """What is wrong with the contract itself, whatever the rows are."""
    contract = read_contract(files.tests.source.child("contract"), files.task.folder)
    if files.definition.whole:
        yield from _optional(contract, files.task)
        yield from _response_schemas(contract, files.task)
    yield from _row_limits(contract)


def _optional(contract: Contract, task: Task) -> Iterator[Finding]:
    loaded = [column.name for load in task.loads for column in load.columns]
    for column in contract.optional:
        if sql_name(column.name) not in loaded:
            message = f"`optional` names `{column.name}`, which is not in `cols`"
            yield rule("bad-scenario", column.where, message, suggest(column.name, loaded))


def _response_schemas(contract: Contract, task: Task) -> Iterator[Finding]:
    given = contract.response_schema
    if given is None:
        return
    needed = len(task.fetches)
    if not needed or (given.is_list and len(given.schemas) != needed):
        message = (
            f"`response_schema` gives {counted(len(given.schemas), 'schema')} for {counted(needed, 'restapi action')}"
        )
        yield rule("bad-scenario", given.where, message, "list one for each; null checks nothing")


def _row_limits(contract: Contract) -> Iterator[Finding]:
    least = contract.min_rows
    most = contract.max_rows
    if least and most and least.rows > most.rows:
        yield rule("bad-scenario", most.where, "`max_rows` is below `min_rows`", "correct one of them")

"""The params of a repeated request, from `repeat` and `repeat_sql`."""

from decimal import Decimal
from typing import Any

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Fault, NothingToDo, counted
from pytest_haulwork.definitions.actions.base import SqlFile
from pytest_haulwork.definitions.actions.restapi import Repeat, RestApi
from pytest_haulwork.definitions.secrets import secret_params
from pytest_haulwork.rules.codes import rule
from pytest_haulwork.rules.dapu.restapi import check_path_values
from pytest_haulwork.sql.scripts import read_task_script


def collect_repeats(context: ActionContext, fetch: RestApi) -> list[Repeat]:
    repeats = list(fetch.repeats)
    if fetch.repeat_sql:
        queried = _from_sql(context, fetch, fetch.repeat_sql)
        for observer in context.observers:
            queried = observer.queried(context, fetch, queried)
        repeats += queried
    if not repeats:
        remedy = "fill the table that it reads: in a scenario, with `given` or `setup`"
        raise NothingToDo(fetch.source.at("repeat_sql"), "there are no params: `repeat_sql` gave no row", remedy)
    if 0 < context.settings.limit < len(repeats):
        context.state.sampled = True
        context.state.outcome.notes.append(
            f"sampled the first {context.settings.limit} of {len(repeats):,} repeats (--haulwork-limit)"
        )
        return repeats[: context.settings.limit]
    return repeats


def _from_sql(context: ActionContext, fetch: RestApi, file: SqlFile) -> list[Repeat]:
    names, rows = context.store.database().queries(read_task_script(file, context.task.id))[-1]
    mapping = fetch.source.child("repeat_sql").child("mapping")
    for name, place in fetch.mapping.items():
        if place > len(names):
            message = f"`{name}` takes column {place}, but {file.path.name} gives {counted(len(names), 'column')}"
            raise Fault(mapping.at(name), message, "count the columns from 1")
        if any(isinstance(leaf, Decimal) for row in rows for _, leaf in jsontext.leaves(row[place - 1])):
            message = f"dapu would fail to write `{name}`, a decimal, to its index"
            context.report(rule("dapu-param-type", mapping.at(name), message, f"cast it to text in {file.path.name}"))
    repeats = [Repeat({name: _as_json(row[n - 1]) for name, n in fetch.mapping.items()}, file.named_at) for row in rows]
    for _, secret, _ in secret_params(fetch, repeats):
        context.secrets.add(secret)
    for repeat in repeats if context.task.runner == "dapu" else ():
        for finding in check_path_values(fetch, repeat.params, repeat.where):
            context.report(finding, once=True)
    return repeats


def _as_json(value: Any) -> Any:
    if isinstance(value, list):
        return [_as_json(item) for item in value]
    if isinstance(value, float | Decimal):
        return number if (number := Decimal(str(value))).is_finite() else str(value)
    return value if isinstance(value, str | int | dict | None) else str(value)

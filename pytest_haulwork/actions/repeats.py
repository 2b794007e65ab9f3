"""The params of a repeated request, from `repeat` and `repeat_sql`."""

from decimal import Decimal
from typing import Any

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.core.findings import Fault, NothingToDo, counted
from pytest_haulwork.definitions.model import Repeat, RestApi, SqlFile
from pytest_haulwork.definitions.rules.codes import rule
from pytest_haulwork.definitions.rules.portability import unencoded_values
from pytest_haulwork.tables.scripts import read_script, target_placeholders

_JSON_TYPES = (str, int, float, bool, type(None), dict, list)


def collect_repeats(context: ActionContext, fetch: RestApi) -> list[Repeat]:
    repeats = [*fetch.repeats, *(_from_sql(context, fetch, fetch.repeat_sql) if fetch.repeat_sql else ())]
    for observer in context.observers:
        repeats = repeats or observer.found_no_params(context, fetch)
    if not repeats:
        remedy = "fill the table that it reads: in a scenario, with `setup`"
        raise NothingToDo(fetch.source.at("repeat_sql"), "there are no params: `repeat_sql` gave no row", remedy)
    if 0 < context.limit < len(repeats):
        context.sampled = True
        context.outcome.notes.append(
            f"sampled the first {context.limit} of {len(repeats):,} repeats (--haulwork-limit)"
        )
        return repeats[: context.limit]
    return repeats


def _from_sql(context: ActionContext, fetch: RestApi, file: SqlFile) -> list[Repeat]:
    names, rows = context.store.database().query(read_script(file, target_placeholders(context.task.id)))
    mapping = fetch.source.child("repeat_sql").child("mapping")
    for name, place in fetch.mapping.items():
        if place > len(names):
            message = f"`{name}` takes column {place}, but {file.path.name} gives {counted(len(names), 'column')}"
            raise Fault(mapping.at(name), message, "count the columns from 1")
        odd = next((row[place - 1] for row in rows if not isinstance(row[place - 1], _JSON_TYPES)), None)
        if odd is not None and type(odd).__name__ != "UUID":  # dapu's driver gives a uuid as text
            message = f"dapu would fail to write `{name}`, a {type(odd).__name__.lower()}, to its index"
            context.report(rule("dapu-param-type", mapping.at(name), message, f"cast it to text in {file.path.name}"))
    repeats = [Repeat({name: _as_json(row[n - 1]) for name, n in fetch.mapping.items()}, file.named_at) for row in rows]
    for repeat in repeats if context.applies("dapu-unencoded") else ():
        for finding in unencoded_values(fetch, repeat.params, repeat.where):
            context.report(finding, once=True)
    return repeats


def _as_json(value: Any) -> Any:
    if isinstance(value, list):
        return [_as_json(item) for item in value]
    if isinstance(value, float | Decimal):
        return number if (number := Decimal(str(value))).is_finite() else str(value)
    return value if isinstance(value, _JSON_TYPES) else str(value)

"""Rules for json actions."""

from collections.abc import Iterable, Iterator

from pytest_haulwork.core.findings import Finding, nearest, suggest
from pytest_haulwork.definitions.actions import Column, JsonLoad
from pytest_haulwork.definitions.columns.moments import Moment
from pytest_haulwork.definitions.columns.texts import TEXT
from pytest_haulwork.definitions.columns.types import COMMON_TYPES, KINDS, TYPE_SYNTAX
from pytest_haulwork.definitions.expressions.paths import json_path
from pytest_haulwork.definitions.sqlnames import WrittenName, sql_name
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.rules.codes import rule
from pytest_haulwork.rules.restapi import check_path_at


def check_load(task: Task, load: JsonLoad) -> Iterator[Finding]:
    """Yield what is wrong with a json action, whatever its data."""
    yield from check_path_at(load.source, "extract")
    yield from _check_deleted(load)
    yield from _check_merging(load)
    yield from check_duplicates(load.columns)
    names = {column.name for column in load.columns}
    for column in load.columns:
        yield from _check_type(column)
        yield from _check_format(column)
        if column.origin == "const":
            continue
        if bad_paths := list(check_path_at(column.source, "data")):
            yield from bad_paths
        else:
            yield from _check_source(load, column)
            yield from _check_params(task, load, column)
    for key in ("pkcols", "newest", "within"):
        for name, where in load.source.entries(key):
            if names and sql_name(name) not in names:
                message = f"`{key}` names `{name}`, which is not in `cols`"
                yield rule("pkcol-not-in-cols", where, message, suggest(name, names))


def check_duplicates(columns: Iterable[Column | WrittenName]) -> Iterator[Finding]:
    """Yield a finding for each column that is listed a second time."""
    seen = set()
    for column in columns:
        if column.name in seen:
            yield rule("duplicate-column", column.where, f"column `{column.name}` is listed twice", "keep one")
        seen.add(column.name)


def _check_deleted(load: JsonLoad) -> Iterator[Finding]:
    if bad_paths := list(check_path_at(load.source, "deleted")):
        yield from bad_paths
    elif load.deleted:
        for name in sorted(set(json_path(load.deleted).compared_names) - {"null"}):  # which works, by luck
            literal = f"`{name}`, with the backticks" if name in ("true", "false") else f"'{name}'"
            message = (
                f"JMESPath takes {name} for a field's name and not for a value, so the wrong rows would be deleted"
            )
            remedy = f"write {literal}; or @.{name} if a field is meant"
            yield rule("bad-jmespath", load.source.at("deleted"), message, remedy)


def _check_merging(load: JsonLoad) -> Iterator[Finding]:
    at = load.source.at
    for key in ("deleted", "newest"):
        if key in load.source and load.strategy == "append":
            message = f"`{key}` acts on stored rows, which `strategy: append` never touches"
            yield rule("wrong-value", at(key), message, "remove one of the two")
        elif key in load.source and not load.keys:
            yield rule("missing-key", at(key), f"`{key}` needs `pkcols`, to find a record's row", "add `pkcols`")
    if load.within and load.strategy != "replace":
        message = "`within` limits what `strategy: replace` deletes, and no other strategy deletes rows"
        yield rule("wrong-value", at("within"), message, "add `strategy: replace`, or remove `within`")
    for column in load.columns:
        if column.name == load.newest and (flaw := _flaw_as_version(load, column)):
            message = f"`newest` cannot tell versions apart by `{column.name}`: {flaw}"
            remedy = "name a column that holds the time of the last change, or a version number"
            yield rule("wrong-value", at("newest"), message, remedy)
        if column.name in load.within and column.type.is_raw:
            message = f"`within` names `{column.name}`, whose value comes from SQL and not from the records"
            remedy = "give the column a `type` other than `raw` or `sql`; a fixed value needs only `from: const`"
            yield rule("wrong-value", at("within"), message, remedy)


def _flaw_as_version(load: JsonLoad, column: Column) -> str | None:
    declared = column.type
    if column.name in load.keys:
        return "it is in the key, so all versions of a row have the same value there"
    if column.origin == "const":
        return "it is a constant"
    if declared.is_array or not (declared.kind.is_number or declared.kind is TEXT or isinstance(declared.kind, Moment)):
        return f"values of `type: {declared.name}` have no order"
    return None


def _check_type(column: Column) -> Iterator[Finding]:
    name = column.type.name
    where = column.source.at("type")
    base = name.removesuffix("[]")
    if not TYPE_SYNTAX.fullmatch(name):
        yield rule("bad-type", where, f"`{name}` is not a type's name", suggest(name, COMMON_TYPES, "use `text`"))
    elif column.type.is_raw and column.origin not in ("const", ""):
        message = f"`type: {name}` would run the API's text as SQL"
        yield rule("raw-from-data", where, message, "use it only with `from: const`, or choose another type")
    elif base not in COMMON_TYPES and base.isalpha() and (match := nearest(base, COMMON_TYPES, 0.8)):
        message = f"`{base}` is not a common type, so the value is passed as text"
        yield rule("unknown-type", where, message, f"did you mean `{match}`?")


def _check_format(column: Column) -> Iterator[Finding]:
    written_as = column.type.format
    if written_as is None:
        return
    where = column.source.at("format")
    kind = column.type.kind
    if not isinstance(kind, Moment):
        message = f"`format` is for dates and times, but column `{column.name}` has `type: {column.type.name}`"
        fitting = ", ".join(other.name for other in KINDS if isinstance(other, Moment))
        yield rule("bad-type", where, message, f"set `type` to one of {fitting}; or remove `format`")
    elif flaw := written_as.flaw(needs_day=kind.has_day):
        remedy = 'use `epoch`, `epoch_ms`, or a strptime pattern such as "%d.%m.%Y %H:%M"'
        yield rule("bad-type", where, f"`{written_as.text}` is not a usable `format`: {flaw}", remedy)


def _check_source(load: JsonLoad, column: Column) -> Iterator[Finding]:
    where = column.source.at("from")
    if column.origin == "extract" and "extract" not in load.source.lines:
        message = f"column `{column.name}` is `from: extract`, but the action has no `extract`"
        yield rule("column-source", where, message, "add `extract`, or use `from: data`")
    takes_objects = column.type.kind.takes_any_text and not column.type.is_array
    if column.origin in ("data", "params") and "data" not in column.source.lines and not takes_objects:
        message = (
            f"column `{column.name}` has no `data`, so it gets a whole object, which is not a valid {column.type.name}"
        )
        yield rule("column-source", column.where, message, f"add `data: {column.name}`, or the field's path")


def _check_params(task: Task, load: JsonLoad, column: Column) -> Iterator[Finding]:
    if column.origin != "params":
        return
    if not load.is_index:
        where = column.source.at("from")
        message = f"column `{column.name}` is `from: params`, but only an index holds params, and `origin` is not one"
        yield rule("column-source", where, message, "load a repeat's index with `file_is_index: true`")
        return
    given: set[str] = set()
    for fetch in task.fetches_for(load):
        given.update(fetch.mapping)
        for repeat in fetch.repeats:
            given.update(repeat.params)
    if not (column.path and given):
        return
    for read in json_path(column.path).reads:
        name = str(read.steps[0]) if read.steps else None
        if name and not read.optional and name not in given:
            message = f"column `{column.name}` reads the param `{name}`, which no repeat gives"
            yield rule("missing-param", column.source.at("data"), message, suggest(name, given))

"""`haulwork infer`: `cols` and DDL from what is known of the replies, and how the present `cols` conflict with it."""

from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

from msgspec import Struct

from pytest_haulwork import HaulworkError
from pytest_haulwork.actions.context import ActionContext, Observer
from pytest_haulwork.core.findings import Finding, suggest
from pytest_haulwork.definitions.actions.jsonload import Column, JsonLoad
from pytest_haulwork.definitions.actions.restapi import RestApi
from pytest_haulwork.definitions.coltypes import column_type, kind_of_type
from pytest_haulwork.definitions.feeds import child_steps, record_steps
from pytest_haulwork.definitions.paths import SEARCH_ERRORS, json_path
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.http.client import Exchange
from pytest_haulwork.http.messages import Reply
from pytest_haulwork.recordings.file import flow
from pytest_haulwork.rules.dapu.tasks import needs_quotes
from pytest_haulwork.scenarios.definition import check_definition
from pytest_haulwork.scenarios.runner import ScenarioRun
from pytest_haulwork.scenarios.sandbox import Sandbox
from pytest_haulwork.scenarios.session import Session
from pytest_haulwork.schemas.fields import Field, fields_in_schema, fields_in_values
from pytest_haulwork.schemas.sources import SchemaShape

_FITS = {
    "int": ("int", "decimal"),
    "date": ("date", "timestamp", "timestamptz"),
    "timestamp": ("timestamp", "timestamptz"),
}


class _Inferred(Struct):
    source: str
    fields: dict[str, list[Field]]  # by `from`


def infer_tasks(session: Session, tasks: list[TaskFiles], write: bool = False) -> int:
    for files in tasks:
        if not all(checked.whole for checked in files.checked):
            raise HaulworkError("\n".join(["correct these first:", *map(str, check_definition(session, files).errors)]))
        found = [
            (fetch, load, _infer(session, files, fetch, load))
            for fetch in files.task.fetches
            for load in tuple(files.task.loads_of(fetch)) or (None,)
        ]
        usable = [(fetch, load, inferred) for fetch, load, inferred in found if any(inferred.fields.values())]
        if not usable:
            raise HaulworkError(
                f"nothing is known of the replies of {files.task.id}: add `openapi`, a `response_schema` "
                "or a scenario with fakes, or run pytest --haulwork-record"
            )
        for fetch, load, inferred in usable:
            print("\n".join(_lines(files, fetch, load, inferred)))
    return 0


def _infer(session: Session, files: TaskFiles, fetch: RestApi, load: JsonLoad | None) -> _Inferred:
    with suppress(*SEARCH_ERRORS):
        for schema, from_openapi in session.contracts.success_schemas(files, fetch):
            shape = SchemaShape(schema)
            if (record := record_steps(fetch, shape)) is not None and (
                fields := list(fields_in_schema(schema, record))
            ):
                child = child_steps(load, record, shape) if load else None
                children = list(fields_in_schema(schema, child)) if child else []
                return _Inferred(
                    "the OpenAPI document" if from_openapi else "`response_schema`",
                    {"data": fields, "extract": children},
                )
        records = _rows(_replies(session, files, fetch), fetch.records_path)
        children = list(fields_in_values(_rows(records, load.extract))) if load and load.extract else []
        source = "the recording" if files.tests.recording else "the fakes"
        return _Inferred(source, {"data": list(fields_in_values(records)), "extract": children})
    return _Inferred("", {})


def _rows(values: list[Any], path: str | None) -> list[Any]:
    found = json_path(path).search_each(values) if path else values
    return [row for value in found for row in (value if isinstance(value, list) else [value])]


class _Seen(Observer):
    def __init__(self, fetch: RestApi) -> None:
        self._fetch = fetch
        self.values: list[Any] = []

    def exchanged(self, context: ActionContext, fetch: RestApi, exchange: Exchange) -> None:
        if (
            fetch is self._fetch
            and isinstance(exchange.reply, Reply)
            and exchange.reply.ok
            and not exchange.request.is_login
        ):
            with suppress(ValueError):
                self.values.append(exchange.reply.json)


def _replies(session: Session, files: TaskFiles, fetch: RestApi) -> list[Any]:
    """Running the scenarios is the one sure way to know which fakes answer this action."""
    seen, recorded = _Seen(fetch), files.tests.recorded
    for scenario in [recorded] if recorded else [s for s in files.tests.written if not s.failing_action]:
        with (
            closing(Sandbox(session, files.project)) as sandbox,
            closing(ScenarioRun(sandbox, files, scenario, observers=[seen])) as run,
        ):
            run.run_actions(fetch.number)
    return seen.values


def _lines(files: TaskFiles, fetch: RestApi, load: JsonLoad | None, inferred: _Inferred) -> Iterator[str]:
    columns = _named_columns(load, inferred)
    key = [name for name in (load.keys if load else ()) if name in columns]
    key = (
        key or [name for name, (_, field) in columns.items() if field.keys[-1].lower() == "id"][:1] or list(columns)[:1]
    )
    yield f"# {files.task.id}, action {fetch.name}: from {inferred.source}"
    for field in inferred.fields["data"] if not (load and load.extract) else ():
        if field.type == "jsonb":
            yield f"# If `{field.path}` is a list of the rows, set `extract: {field.path}` and infer again."
    yield "cols:"
    for name, (origin, field) in columns.items():
        parts = {"name": _sql(name), "from": origin, "data": field.path, "type": field.type}
        yield "  - {" + ", ".join(f"{key}: {_scalar(text)}" for key, text in parts.items()) + "}"
    yield f"pkcols: [{', '.join(_scalar(_sql(name)) for name in key)}]"
    yield "\n-- ver/001.sql\nCREATE TABLE {{target_schema}}.{{target_table}} ("
    for name, (_, field) in columns.items():
        yield f"    {_sql(name)} {column_type(field.type).sql}{' NOT NULL' * (name in key)},"
    yield f"    CONSTRAINT {files.task.constraint} UNIQUE ({', '.join(map(_sql, key))})\n);"
    if load:
        conflicts = [str(found) for column in load.columns if (found := _conflict(column, inferred))]
        yield from (
            ("\n# Conflicts with the present cols:", *conflicts)
            if conflicts
            else ["\n# No conflict with the present cols."]
        )


def _named_columns(load: JsonLoad | None, inferred: _Inferred) -> dict[str, tuple[str, Field]]:
    """A field that feeds a column already keeps that column's name, and params stay."""
    present = {(column.origin, column.path): column for column in load.columns} if load else {}
    params = [column for column in present.values() if column.origin == "params" and column.path]
    columns = {column.name: ("params", Field((column.data,), column.type.name)) for column in params}
    for origin in ("extract", "data"):
        for field in inferred.fields[origin]:
            if not (load and load.extract and origin == "data" and load.extract.removesuffix("[]") == field.path):
                name = present[origin, field.path].name if (origin, field.path) in present else field.name
                while name in columns:
                    name = f"parent_{name}" if inferred.fields["extract"] and origin == "data" else f"{name}_"
                columns[name] = origin, field
    return columns


def _conflict(column: Column, inferred: _Inferred) -> Finding | None:
    fields = {field.keys: field for field in inferred.fields.get(column.origin, [])}
    with suppress(*SEARCH_ERRORS):
        for read in json_path(column.path).reads if column.path and fields else ():
            where = column.source.at("data")
            if not any(keys[: len(read.steps)] == read.steps[: len(keys)] for keys in fields):
                message = f"column `{column.name}` reads `{column.path}`, which is not in {inferred.source}"
                return Finding(
                    where, message, suggest(column.data, (field.path for field in fields.values()), "correct it")
                )
            field = next((field for keys, field in fields.items() if keys == read.steps), None)
            if field and read.is_result and not _fits(field.type, column):
                message = f"column `{column.name}` has `type: {column.type.name}`, but `{column.path}` is {field.type}"
                return Finding(column.source.at("type"), message, f"use `type: {field.type}`")
    return None


def _fits(inferred: str, column: Column) -> bool:
    wanted, declared = column_type(inferred), kind_of_type(column.type.sql)
    if declared in ("text", "json", "other") and not column.type.is_array:
        return True
    kind = kind_of_type(wanted.sql)
    return wanted.is_array == column.type.is_array and declared in ("text", *_FITS.get(kind, (kind,)))


def _sql(name: str) -> str:
    return f'"{name}"' if needs_quotes(name) or name != name.lower() else name


def _scalar(text: str) -> str:
    is_plain = text.replace(".", "_").isidentifier() and text.lower() not in (
        "yes",
        "no",
        "on",
        "off",
        "true",
        "false",
        "null",
    )
    return text if is_plain else flow(text)

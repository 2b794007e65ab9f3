"""Rules for what dapu 0.8.10 would ignore, refuse or get wrong. tests/dapu checks each claim against dapu itself."""

import os
import re
from collections.abc import Iterator

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Fault, Finding, Position
from pytest_haulwork.core.textfiles import read_bytes
from pytest_haulwork.definitions.actions.jsonload import JsonLoad
from pytest_haulwork.definitions.actions.restapi import RestApi
from pytest_haulwork.definitions.actions.runsql import RunSql
from pytest_haulwork.definitions.keys.task import ACTIONS_NOT_RUN, BUILT_IN_ACTIONS
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.rules.codes import rule
from pytest_haulwork.rules.dapu.restapi import OR_SWITCH, check_request, unsupported
from pytest_haulwork.rules.layout import task_sql_files

_ARRAY_TYPES = {"text", "varchar", "int", "integer", "dec", "decimal", "numeric", "float", "bool", "boolean"}
# PostgreSQL's reserved key words, which no unquoted column can be named.
_RESERVED = re.compile(
    "all|analyse|analyze|and|any|array|as|asc|asymmetric|authorization|binary|both|case|cast|check|collate|collation|"
    "column|concurrently|constraint|create|cross|current_(catalog|date|role|schema|time|timestamp|user)|default|"
    "deferrable|desc|distinct|do|else|end|except|false|fetch|for|foreign|freeze|from|full|grant|group|having|ilike|in|"
    "initially|inner|intersect|into|is|isnull|join|lateral|leading|left|like|limit|localtime|localtimestamp|natural|"
    "not|notnull|null|offset|on|only|or|order|outer|overlaps|placing|primary|references|returning|right|select|"
    "session_user|similar|some|symmetric|table|tablesample|then|to|trailing|true|union|unique|user|using|variadic|"
    "verbose|when|where|window|with"
)


def check_portability(files: TaskFiles, known_actions: set[str]) -> Iterator[Finding]:
    task = files.task
    for date in files.definition.dates:
        if date.path[:1] == ("actions",):
            message = f"{date.written} is a date to YAML, and dapu would fail to register the task's actions"
            yield rule("dapu-date", date.where, f"{message} and stop its worker", "put quotes around it")
    for action in task.actions:
        if isinstance(action, RestApi):
            yield from check_request(action, task.id)
        elif isinstance(action, JsonLoad):
            yield from _load(action)
        elif action.do in known_actions - {*BUILT_IN_ACTIONS, *ACTIONS_NOT_RUN, *files.project.agents.content}:
            message = f"dapu would fail on `{action.do}`, which only a plugin supplies"
            yield rule("dapu-unsupported", action.where, message, f"list it in conf/agents.yaml, {OR_SWITCH}")
    yield from _empty_keys(task)
    yield from _versions(files)
    yield from _sql(files)


def _empty_keys(task: Task) -> Iterator[Finding]:
    source = task.source
    for holder, key in [(source, "run"), *((load.source, "pkcols") for load in task.loads)]:
        if key in holder and holder[key] is None:
            yield rule("dapu-empty-key", holder.at(key), f"dapu would fail on an empty `{key}:`", "remove the key")
    if (
        "depends" in source
        and not source["depends"]
        and not source.child("run").keys() & {"morning", "workhours", "evening"}
    ):
        message = "with an empty `depends`, dapu would wait for nothing and never start the task"
        yield rule("dapu-differs", source.at("depends"), message, "remove the key")
    if "upgrade_nondata" in source and source["upgrade_nondata"] is None:
        message = "with an empty `upgrade_nondata:`, dapu would never start the task after an upgrade"
        yield rule("dapu-differs", source.at("upgrade_nondata"), message, "remove the key")


def _load(load: JsonLoad) -> Iterator[Finding]:
    if "strategy" in load.source:
        yield unsupported(load.source.at("strategy"), "`strategy`", "merge the rows")
    if load.columns and {column.name for column in load.columns} <= set(load.keys):
        message = "`pkcols` cover every column, so dapu would write invalid SQL, load no row and report success"
        yield rule("dapu-all-pkcols", load.source.at("pkcols"), message, f"add a column outside `pkcols`, {OR_SWITCH}")
    for column in load.columns:
        if column.type.is_array and column.type.name.removesuffix("[]") not in _ARRAY_TYPES:
            message = f"dapu lacks the array type `{column.type.name}`, and would fail the action"
            remedy = f"use text[], int[], decimal[] (also for bigint), bool[] or jsonb, {OR_SWITCH}"
            yield rule("dapu-array-type", column.source.at("type"), message, remedy)
        written = column.source["name"].strip()
        if not written.startswith('"') and needs_quotes(column.name):
            message = f"dapu would put `{written}` in SQL unquoted, load no row and report success"
            yield rule("dapu-sql-name", column.where, message, f"write the name as '\"{written}\"'")


def needs_quotes(name: str) -> bool:
    return bool(_RESERVED.fullmatch(name)) or not re.fullmatch(r"[^\W\d][\w$]*", name)


def _versions(files: TaskFiles) -> Iterator[Finding]:
    versions, source = files.project.versions(files.task.id), files.task.source
    if versions and versions[0].number == 0:
        message = f"dapu starts after number 0, and would never apply {versions[0].path.name}"
        yield rule("dapu-version-order", Position(str(versions[0].path)), message, "number the files from 1")
    by_text = sorted(versions, key=lambda version: version.path.name)
    for by_number, by_name in zip(versions, by_text, strict=True):
        if by_number.number != by_name.number:
            message = f"dapu sorts by name, and would apply {by_name.path.name} before {by_number.path.name}"
            yield rule("dapu-version-order", Position(str(by_name.path)), message, "pad the numbers with zeros")
            break
    if versions and 0 < source.get("upgrade", 0) < versions[-1].number:
        message = f"dapu would not stop at {source['upgrade']}: it applies every file, up to {versions[-1].path.name}"
        yield rule("dapu-upgrade", source.at("upgrade"), message, "move the later files out of ver/")


def _sql(files: TaskFiles) -> Iterator[Finding]:
    queries = {fetch.repeat_sql for fetch in files.task.fetches}
    for file in task_sql_files(files):
        try:
            data = read_bytes(file.path)
        except Fault:  # missing-file reports it
            continue
        if not data.strip() and any(isinstance(a, RunSql) and file in a.files for a in files.task.actions):
            yield rule(
                "dapu-differs", file.named_at, f"dapu would fail on the empty {file.path.name}", "put a comment in it"
            )
        if data.startswith(jsontext.BOM):
            message = f"{os.path.basename(file.path)} starts with a BOM, which dapu would send to PostgreSQL as SQL"
            yield rule("dapu-bom", Position(str(file.path)), message, "save it as UTF-8 without a BOM")
        if file in queries and (found := re.search(rb"(?m)^(?:(?!--).)*?(\{\{target_\w+\}\})", data)):
            where = Position(str(file.path), data.count(b"\n", 0, found.start()) + 1)
            message = f"dapu does not fill {found[1].decode()} in `repeat_sql`, so the query would give no params"
            yield rule("dapu-repeat-sql", where, message, f"write the name out, {OR_SWITCH}")

"""Rules for the SQL files that a task names: each exists, is text, and holds only placeholders that are filled."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import lru_cache

from pytest_haulwork.core import sqltext
from pytest_haulwork.core.findings import Fault, Finding, Position, suggest
from pytest_haulwork.core.textfiles import read_text
from pytest_haulwork.definitions.actions import COLUMN_LISTS, Action, Export, SqlAction, SqlFile
from pytest_haulwork.definitions.project import Project, TaskFiles
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.definitions.window import WINDOW_NAMES
from pytest_haulwork.rules.codes import rule
from pytest_haulwork.rules.ignoring import check_comments
from pytest_haulwork.rules.layout import check_exists

_PLACEHOLDER = re.compile(r"\{\{( *\w+ *| *(?:start|end)_\w+ *\|[^{}]*)\}\}")
_EVERYWHERE = ("target_schema", "target_table")
_ONLY_IN = {
    "target_table_shadow": "use it only in the files of a shadow action",
    "ts_column": "use it only in an export with `changedetection: ts` and `ts_col`",
    "last_ts_value": "use it only in an export with `changedetection: ts`",
    **dict.fromkeys(WINDOW_NAMES, "use it only in the files of `repeat_sql`, runsql and shadow"),
    **{name: f"list `{name}` in the runsql action" for name in COLUMN_LISTS},
}


def check_sql_files(files: TaskFiles, actions: list[Action]) -> Iterator[Finding]:
    """Yield what is wrong with the SQL files of the project, of a task's ver/ and tests, and of these actions."""
    tests = files.tests
    yield from _check_project_files(files.project)
    setups = [file for scenario in (*tests.offline, tests.live) for file in scenario.setup]
    for file in (*version_files(files), *tests.contract.sql, *setups):
        yield from _check_file(file, _EVERYWHERE)
    for action in actions:
        for file in files_of(action):
            yield from _check_file(file, (*_EVERYWHERE, *_placeholders_of(action)))


@lru_cache(maxsize=1)
def _check_project_files(project: Project) -> list[Finding]:
    """Check the project's own SQL files, once for all tasks."""
    findings: list[Finding] = []
    for file in project.sql_files:
        findings += check_exists(file.path, file.named_at)
        with suppress(Fault):  # applying it says why it cannot be read
            findings += check_comments(str(file.path), read_text(file.path))
    for file in project.setup:
        findings += _check_file(file, ())
    return findings


def version_files(files: TaskFiles) -> list[SqlFile]:
    """Return the task's ver/ files that are applied."""
    return [SqlFile(version.path, Position(str(version.path))) for version in files.versions]


def files_of(action: Action) -> tuple[SqlFile, ...]:
    """Return the SQL files that an action reads, for the warehouse or for its source."""
    if isinstance(action, SqlAction):
        return action.files
    if isinstance(action, RestApi) and action.repeat_sql:
        return (action.repeat_sql,)
    if isinstance(action, Export) and action.query:
        return (action.query,)
    return ()


def placeholders_in(file: SqlFile, text: str) -> Iterator[tuple[str, Position]]:
    """Yield each name in `{{ }}` outside comments. In a string only known names count, as '{{a}}' is an array."""
    if "{{" not in text:
        return
    quiet = (token for token in sqltext.tokens(text) if token.kind in ("comment", "string"))
    token = next(quiet, None)
    line = 1
    counted_to = 0
    for match in _PLACEHOLDER.finditer(text):
        while token and token.end <= match.start():
            token = next(quiet, None)
        if token is None or token.offset > match.start() or _counts_inside(token, match[1].strip()):
            line += text.count("\n", counted_to, match.start())
            counted_to = match.start()
            name = match[1]
            if name.strip() in WINDOW_NAMES:  # these may have spaces, as in a request
                name = name.strip()
            yield name, Position(str(file.path), line)


def _counts_inside(token: sqltext.Token, name: str) -> bool:
    is_meant = name in _EVERYWHERE or name in _ONLY_IN or name.startswith(("start_", "end_"))
    return token.kind == "string" and is_meant


def _placeholders_of(action: Action) -> list[str]:
    if isinstance(action, SqlAction):
        return [*WINDOW_NAMES, *(name for name, value in action.placeholders.items() if value)]
    if isinstance(action, RestApi):
        return list(WINDOW_NAMES)
    if isinstance(action, Export) and action.is_incremental:
        return ["ts_column", "last_ts_value"] if action.time_column else ["last_ts_value"]
    return []


def _check_file(file: SqlFile, filled: Collection[str]) -> Iterator[Finding]:
    if missing := list(check_exists(file.path, file.named_at)):
        yield from missing
        return
    try:
        text = file.read() if file.may_be_a_dump else read_text(file.path)
    except Fault as fault:
        yield from fault.findings
        return
    yield from check_comments(str(file.path), text)
    if all(name in filled for name in _PLACEHOLDER.findall(text)):  # as in most files, which need no tokenising then
        return
    for name, where in placeholders_in(file, text):
        if name in filled:
            continue
        if not filled:
            remedy = "write the value itself: the project's `setup` fills only {owner}"
        elif "|" in name:
            remedy = "an SQL file takes no filters: compute it in SQL, as in date '{{start_date}}' - 1"
        else:
            remedy = _ONLY_IN.get(name) or suggest(name, filled)
        yield rule("sql-placeholder", where, f"nothing fills {{{{{name}}}}}", remedy)

"""The work of `haulwork init`: a test file to start from, made by running the task on made-up data."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec import Struct

from pytest_haulwork.actions.context import ActionContext, Observer
from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.contracts.rows.cells import read_json_rows
from pytest_haulwork.core.findings import short_path
from pytest_haulwork.definitions.analysis.given import sources_of
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.definitions.task import TEST_FILE
from pytest_haulwork.definitions.testfiles.testfile import checksum_of_replies
from pytest_haulwork.definitions.yamledit import yaml_on_one_line
from pytest_haulwork.definitions.yamlfile import parse_yaml
from pytest_haulwork.generators.trials import start_alone
from pytest_haulwork.http.client import Exchange
from pytest_haulwork.http.messages import Reply
from pytest_haulwork.scenarios.kinds.synthetic import Synthetic
from pytest_haulwork.scenarios.origins import Origin
from pytest_haulwork.scenarios.recordings.file import reply_sequence, yaml_lines
from pytest_haulwork.scenarios.run import ScenarioRun
from pytest_haulwork.scenarios.runner import definition_of
from pytest_haulwork.scenarios.session import Session
from pytest_haulwork.scenarios.stablecolumns import stable_columns

_SHOWN_REPLIES = 3
_SHOWN_ROWS = 20


class InitResult(Struct, frozen=True):
    """What became of one task's test file."""

    task_id: str
    path: Path
    existed: bool = False
    obstacle: Outcome | None = None  # the failure or the skip that kept it from being written


def write_test_files(session: Session, tasks: list[TaskFiles]) -> Iterator[InitResult]:
    """Write a test file for each task that has none, and yield each result as it is known.

    A task comes after those that it depends on, since it is given the rows that their new files say.
    """
    for project in dict.fromkeys(files.project for files in tasks):
        named = [files.task.id for files in tasks if files.project is project]
        for task_id in project.in_dependency_order(named):
            yield _write_test_file(session, project.files(task_id))


def _write_test_file(session: Session, files: TaskFiles) -> InitResult:
    task_id = files.task.id
    path = files.task.folder / TEST_FILE
    if path.exists():
        return InitResult(task_id, path, existed=True)
    definition = definition_of(session, files)
    text = _test_file_text(session, files) if definition.status == "passed" else definition
    if isinstance(text, Outcome):
        return InitResult(task_id, path, obstacle=text)
    with open(path, "x", encoding="utf-8") as file:
        file.write(text)
    files.project.forget(task_id)
    return InitResult(task_id, path)


class _Replies(Observer):
    """Collects the made-up replies, by the path, alias and method of the fake that will give them."""

    def __init__(self) -> None:
        self.fakes: dict[tuple[str, str, str], list[Any]] = {}

    def exchanged(self, context: ActionContext, fetch: RestApi, exchange: Exchange) -> None:
        assert isinstance(exchange.reply, Reply)
        spec = fetch.auth.login if exchange.request.is_login else fetch.request
        path = (spec.path.value or "/").partition("?")[0] if spec else fetch.auth.source["token_url"]
        if "{%" in path or "safe" in path or (spec and "%" in path):
            path = exchange.request.url.partition("?")[0]
        key = (context.secrets.mask(path), exchange.request.api, exchange.request.method)
        self.fakes.setdefault(key, []).append({"json": exchange.reply.json})


def _test_file_text(session: Session, files: TaskFiles) -> str | Outcome:
    if files.tests.recorded:  # a written scenario would replace the recording as the source of the usual rows
        return "\n".join([*_preamble_lines(files), "# The task's recording is its scenario, so none is made up.", ""])
    replies = _Replies()
    with start_alone(session, files, files.tests.synthetic, replies) as run:
        assert isinstance(run, Synthetic)
        run.made_up.most_distinct = _SHOWN_REPLIES
        outcomes = [outcome.mask(run.context.secrets) for outcome in run.run_actions()]
        if failed := next((outcome for outcome in outcomes if outcome.errors), None):
            return failed
        # Made-up params and files have no place in a scenario, and made-up rows that were refused would fail it.
        lacks_data = run.is_unjudged or run.made_up.has_made_up_inputs or run.sandbox.origins.unfinished
        lacks_source = bool(files.task.imports) and run.own_origin() is Origin.MADE_UP
        scenario = list(_scenario_lines(run, replies, outcomes))
    lines = list(_preamble_lines(files))
    if not (lacks_data or lacks_source):
        return "\n".join([*lines, *scenario, ""])
    keys = "`source_rows` or `setup`" if lacks_source else "`given`, `setup` or `files`"
    lines.append(f"# The task needs data that cannot be made up: add {keys}, and uncomment this.")
    return "\n".join([*lines, *(f"# {line}" for line in scenario), ""])


def _preamble_lines(files: TaskFiles) -> Iterator[str]:
    columns = files.task.loaded_columns
    key = files.task.keys or [key.name for action in files.task.imports for key in action.keys] or columns[:1] or ["id"]
    yield f"# Tests for {files.task.id}. Run them with: pytest {short_path(files.task.folder)}"
    yield ""
    yield "# What holds in every scenario, and live. Uncomment what applies."
    yield "# contract:"
    yield "#   response_schema: reply.schema.json"
    yield f"#   not_null: {yaml_on_one_line(key)}"
    yield f"#   optional: {yaml_on_one_line(columns[-1:])}  # columns whose path may be absent from every record"
    yield ""


def _scenario_lines(run: ScenarioRun, replies: _Replies, outcomes: list[Outcome]) -> Iterator[str]:
    yield from ("scenarios:", "  happy:")
    task = run.files.task
    if run.plan:
        parents = [source.files.task.id for source in sources_of(run.files, run.scenario)]
        yield f"    given: {yaml_on_one_line(parents)}  # these run first, on the same database"
    elif any(fetch.repeat_sql for fetch in task.fetches):
        yield "    # setup: [seed.sql]  # rows for repeat_sql to find"
    if replies.fakes:
        fakes = [
            {"path": path, "api": api, "method": method, "reply": reply_sequence(listed)}
            for (path, api, method), listed in replies.fakes.items()
        ]
        lines = list(yaml_lines({"fakes": fakes}, "    "))
        checksum = checksum_of_replies(parse_yaml("\n".join(lines), TEST_FILE).value)
        yield "    # These replies are made up from the task itself. Replace them with real ones."
        yield f"    made_up: {checksum}  # the replies count as made up until you edit them"
        yield from lines
    expect: dict[str, Any] = {}
    if task.fetches and not any(outcome.not_run for outcome in outcomes):
        expect["requests"] = sum(outcome.requests for outcome in outcomes)
    has_run_whole = all(outcome.status == "passed" for outcome in outcomes)
    if has_run_whole and (names := [column.name for column in stable_columns(run)]):
        rows = [dict(zip(names, row, strict=True)) for row in read_json_rows(run.store.table(), names)]
        expect |= {"rows": rows} if len(rows) <= _SHOWN_ROWS else {"row_count": len(rows)}
    if "rows" in expect:
        yield "    # `rows` is the whole table, in any order, on the listed columns."
    if expect:
        yield from yaml_lines({"expect": expect}, "    ")

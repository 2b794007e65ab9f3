"""The pytest entry point. Every run imports this, so it imports nothing else until it meets a haulwork.yaml."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from pytest_haulwork.fakes.api import FakeApi
    from pytest_haulwork.plugin.fixtures import LazyConnection, RunTask
    from pytest_haulwork.plugin.state import State
    from pytest_haulwork.scenarios.sandbox import Sandbox

_FLAGS = {
    "strict": "fail on warnings, tolerated failures and a missing PostgreSQL",
    "live": "run each task once against the real API, and compare with its recording",
    "record": "as --haulwork-live, and write haulwork.recorded.yaml",
    "update": "rewrite each recording's rows from its replies, offline",
    "fuzz": "look for replies that keep to the schema and still break the table",
    "faults": "run each scenario again, and with the API failing",
}
_VALUES = {
    "db": ("URL", "make scratch databases on this disposable server instead of starting one (also HAULWORK_DB)"),
    "limit": ("N", "sample the first N repeats and pages when live (default 25; 0 for all)"),
    "concurrency": ("N", "override `concurrency`"),
    "audit": ("URL", "hold the tables of this database to their DDL and contracts, and change nothing in it"),
    "sql_timeout": ("SECONDS", "how long one SQL statement of a test may run (default 60; 0 for no limit)"),
    "report": ("FILE", "write an HTML report, or JSON if FILE ends in .json"),
}
_STATE = pytest.StashKey["State"]()
ENVIRONMENT = pytest.StashKey[dict[str, str]]()
SHARED_FOLDER = pytest.StashKey[str]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("haulwork", "API-to-table pipelines")
    for name, about in _FLAGS.items():
        group.addoption(f"--haulwork-{name}", action="store_true", help=about)
        parser.addini(f"haulwork_{name}", about, type="bool", default=False)
    for name, (metavar, about) in _VALUES.items():
        group.addoption(f"--haulwork-{name.replace('_', '-')}", metavar=metavar, help=about)
        parser.addini(f"haulwork_{name}", about)


def setting(config: pytest.Config, name: str) -> Any:
    from_environment = os.environ.get("HAULWORK_DB") if name == "db" else None
    return config.getoption(f"haulwork_{name}") or from_environment or config.getini(f"haulwork_{name}")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "haulwork_definition: a task's `definition` item, which needs no database")
    for name, least in (("limit", 0), ("concurrency", 1), ("sql_timeout", 0)):
        if (value := setting(config, name)) and not (value.isdecimal() and int(value) >= least):
            raise pytest.UsageError(
                f"--haulwork-{name.replace('_', '-')} takes a whole number from {least}, not {value!r}"
            )
    if setting(config, "update") and (setting(config, "live") or setting(config, "record")):
        raise pytest.UsageError("--haulwork-update works offline: leave out --haulwork-live and --haulwork-record")
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(_Summary())


def state_of(config: pytest.Config) -> "State":
    if _STATE not in config.stash:
        from pytest_haulwork.plugin.state import State

        config.stash[_STATE] = State(config)
    return config.stash[_STATE]


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    is_misnamed = file_path.name == "haulwork.yml" and file_path.parts[-5:-4] == ("routes",)
    if file_path.name != "haulwork.yaml" and not is_misnamed:
        return None
    from pytest_haulwork.plugin.startup import speed_up

    speed_up(parent.config)
    from pytest_haulwork.plugin.nodes import TaskFile

    return TaskFile.from_parent(parent, path=file_path)


def pytest_collection_finish(session: pytest.Session) -> None:
    session.config.stash[ENVIRONMENT] = dict(os.environ)  # what differs later was set by a fixture


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    """xdist's workers share a folder, so that a live scenario runs in one of them only."""
    config = node.config
    if setting(config, "live") or setting(config, "record"):
        import tempfile

        if SHARED_FOLDER not in config.stash:
            folder = tempfile.TemporaryDirectory(prefix="haulwork-")
            config.add_cleanup(folder.cleanup)
            config.stash[SHARED_FOLDER] = folder.name
        node.workerinput["haulwork_folder"] = config.stash[SHARED_FOLDER]


class _Summary:
    def __init__(self) -> None:
        self._results: list[str] = []
        self._lines: list[str] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if result := getattr(report, "haulwork", None):
            self._results.append(result)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._results:
            from pytest_haulwork.plugin.summary import finish

            self._lines = finish(session, self._results)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._lines:
            terminalreporter.section("haulwork")
            for line in self._lines:
                terminalreporter.line(line)


@pytest.fixture
def _haulwork_sandbox(request: pytest.FixtureRequest) -> Iterator["Sandbox"]:
    sandbox = state_of(request.config).sandbox_for(request.node)
    yield sandbox
    sandbox.close()


@pytest.fixture
def haulwork_api(_haulwork_sandbox: "Sandbox") -> "FakeApi":
    """The fake API: `.add(path=..., reply=...)` adds a fake, `.env` holds variables, `.requests` what was sent."""
    return _haulwork_sandbox.api


@pytest.fixture
def haulwork_task_dir(_haulwork_sandbox: "Sandbox") -> Path:
    """The scratch copy of the task's folder."""
    return _haulwork_sandbox.made_task_dir()


@pytest.fixture
def haulwork_db(request: pytest.FixtureRequest, _haulwork_sandbox: "Sandbox") -> "LazyConnection":
    """A psycopg connection, in autocommit, to a scratch database that holds the project's tables."""
    from pytest_haulwork.plugin.fixtures import LazyConnection

    return LazyConnection(state_of(request.config), _haulwork_sandbox)


@pytest.fixture
def haulwork_run(
    request: pytest.FixtureRequest,
    _haulwork_sandbox: "Sandbox",
    haulwork_api: "FakeApi",
    haulwork_task_dir: Path,
    haulwork_db: "LazyConnection",
) -> "RunTask":
    """`haulwork_run("route.schema.table")` runs a task offline, and returns `.rows` and `.failed_params`, or raises."""
    from pytest_haulwork.plugin.fixtures import RunTask

    _haulwork_sandbox.api, _haulwork_sandbox.task_dir = haulwork_api, haulwork_task_dir
    return RunTask(state_of(request.config), _haulwork_sandbox, request.node)

"""The pytest entry point: options, hooks and fixtures.

Every pytest run imports this, so it imports nothing else of ours until it finds a haulwork.yaml.
"""

import os
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from pytest_haulwork.http.fakes.fakeapi import FakeApi
    from pytest_haulwork.plugin.fixtures import LazyConnection
    from pytest_haulwork.plugin.pythontests import PythonTest
    from pytest_haulwork.plugin.state import State
    from pytest_haulwork.plugin.taskrunner import TaskRunner
    from pytest_haulwork.scenarios.sandbox import Sandbox

_FLAGS = {
    "strict": "fail on warnings, on failures that continue_on_error tolerates, on a skipped `result`, "
    "and if PostgreSQL is missing",
    "live": "run each task once against the real API, and compare with its recording",
    "record": "run each task against the real API, and save the replies in haulwork.recorded.yaml",
    "update": "rewrite the expected rows of scenarios and recordings to match what the tasks now give",
    "fuzz": "look for replies that the API's schema allows and that the task cannot load",
    "faults": "also run each scenario twice in a row, and with the API failing",
    "dapu": "run dapu itself on a copy of the project, and compare its tables with haulwork's",
    "changed": "test only the tasks that differ from the base branch, and those that depend on them",
}
_VALUES = {
    "db": ("URL", "make scratch databases on this disposable server instead of starting one (also HAULWORK_DB)"),
    "base": ("REF", "the branch that production runs, or `none` (default: the repository's default branch)"),
    "limit": ("N", "in a live run, read only the first N repeats and pages (default 25; 0 for all)"),
    "concurrency": ("N", "send up to N requests at once, whatever the tasks' `concurrency` says"),
    "audit": ("URL", "check this database's tables against the ver/ files and contracts; it is only read"),
    "rows_from": ("URL", "try new ver/ files on a copy of this database's rows; it is only read"),
    "rows_limit": ("N", "the most rows of one table that --haulwork-rows-from copies (default 1000000)"),
    "sql_timeout": ("SECONDS", "how long one SQL statement of a test may run (default 60; 0 for no limit)"),
    "report": ("FILE", "write an HTML report, or JSON if FILE ends in .json"),
}
_MINIMUMS = {"limit": 0, "concurrency": 1, "sql_timeout": 0, "rows_limit": 0}
_NOT_IN_AUDIT = ("record", "update", "dapu", "rows_from")
_TEST_FILES = ("haulwork.test.yaml", "haulwork.recorded.yaml")
_TASK_DEPTH = 3  # routes/<route>/<schema>/<table>
_OBSTACLE = pytest.StashKey[str]()  # what to report if the run ends now; empty once it has started
_SHARED_FOLDER = pytest.StashKey[str]()


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    """Add each --haulwork option, and an ini setting of the same name."""
    config: Any = pluginmanager.get_plugin("pytestconfig")
    config.add_cleanup(lambda: _report_failed_start(config))  # no hook is called after an unknown option
    group = parser.getgroup("haulwork", "API-to-table pipelines")
    for name, about in _FLAGS.items():
        group.addoption(_flag(name), action="store_true", help=about)
        parser.addini(f"haulwork_{name}", about, type="bool", default=False)
    for name, (metavar, about) in _VALUES.items():
        group.addoption(_flag(name), metavar=metavar, help=about)
        parser.addini(f"haulwork_{name}", about)


def _flag(name: str) -> str:
    return f"--haulwork-{name.replace('_', '-')}"


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None, None, None]:
    """Keep the error for the report if a conftest.py cannot be imported."""
    try:
        return (yield)
    except Exception as error:
        early_config.stash[_OBSTACLE] = str(error)
        raise


def _report_failed_start(config: pytest.Config) -> None:
    """Replace the last run's report if this run has ended before pytest was configured."""
    obstacle = config.stash.get(_OBSTACLE, "An option, a setting or a plugin was refused. The terminal says which.")
    options = getattr(config, "known_args_namespace", None)
    if obstacle and hasattr(options, "haulwork_report"):
        _start_report(config, options, obstacle)


def _start_report(config: pytest.Config, options: Any, obstacle: str = "") -> None:
    name = options.haulwork_report or config.getini("haulwork_report")
    if not name or options.collectonly or options.help or options.version:
        return
    folder = config.invocation_params.dir if options.haulwork_report else config.rootpath
    options.haulwork_report_path = str(folder / os.path.expanduser(name))
    from pytest_haulwork.plugin.startup import plain_imports

    with plain_imports():
        from pytest_haulwork.plugin.summary import write_first_report

        write_first_report(config, Path(options.haulwork_report_path), obstacle)


def pytest_configure(config: pytest.Config) -> None:
    """Check the options, and register the plugins that every run needs."""
    config.stash[_OBSTACLE] = ""
    if not _is_worker(config):
        _start_report(config, config.option)
    config.addinivalue_line("markers", "haulwork_definition: a task's `definition` item, which needs no database")
    _complete_options(config)
    _check_options(config)
    config.pluginmanager.register(_EnvironmentSnapshot(), "haulwork-environment")
    config.pluginmanager.register(_Worker() if _is_worker(config) else _Summary())
    config.add_cleanup(lambda: _undo_shortcuts(config))  # added now, so that it runs after pytest's own


def _undo_shortcuts(config: pytest.Config) -> None:
    shortcuts: Any = config.pluginmanager.get_plugin("haulwork-startup")
    if shortcuts:
        shortcuts.undo()


def _complete_options(config: pytest.Config) -> None:
    """Fill in what the command line left out, so that `config.option` alone holds every setting."""
    options = config.option
    # In CI this is a variable that is not set, and a run that reads no database would pass.
    for name in ("audit", "rows_from"):
        if config.getoption(f"haulwork_{name}") == "":
            raise pytest.UsageError(f"{_flag(name)} is empty: give the URL of the database")
    options.haulwork_db = options.haulwork_db or os.environ.get("HAULWORK_DB")
    for name in (*_FLAGS, *_VALUES):
        key = f"haulwork_{name}"
        if not getattr(options, key) and config.getini(key):
            setattr(options, key, config.getini(key))


def _check_options(config: pytest.Config) -> None:
    options = config.option
    for name, minimum in _MINIMUMS.items():
        value = config.getoption(f"haulwork_{name}")
        if value and not (value.isdecimal() and int(value) >= minimum):
            raise pytest.UsageError(f"{_flag(name)} takes a whole number from {minimum}, not {value!r}")
    if options.haulwork_update and _is_live(config):
        raise pytest.UsageError("--haulwork-update works offline: leave out --haulwork-live and --haulwork-record")
    tries_no_upgrade = _is_live(config) or options.haulwork_update or options.haulwork_base == "none"
    if options.haulwork_rows_from and tries_no_upgrade:
        raise pytest.UsageError(
            "--haulwork-rows-from is for the `upgrade` items, and there are none with "
            "--haulwork-live, --haulwork-record, --haulwork-update or --haulwork-base=none"
        )
    for name in _NOT_IN_AUDIT:
        if options.haulwork_audit and config.getoption(f"haulwork_{name}"):
            raise pytest.UsageError(f"--haulwork-audit runs no scenario: leave out {_flag(name)}")


def _is_live(config: pytest.Config) -> bool:
    return bool(config.option.haulwork_live or config.option.haulwork_record)


@pytest.hookimpl(tryfirst=True)  # before xdist starts its workers
def pytest_sessionstart(session: pytest.Session) -> None:
    """Let a test file's path name its task, and check the options that name a branch, a database or dapu."""
    config = session.config
    options = config.option
    config.args[:] = [_as_definition(config, argument) for argument in config.args]
    names_a_base = options.haulwork_base not in (None, "", "none")
    needs_preflight = names_a_base or options.haulwork_audit or options.haulwork_rows_from or options.haulwork_dapu
    if needs_preflight and not _is_worker(config):
        from pytest_haulwork.plugin.preflight import check_options

        check_options(config)


def _as_definition(config: pytest.Config, argument: str) -> str:
    """Return an argument with haulwork.yaml in the place of a test file or a recording, since that has the items."""
    path, separator, rest = argument.partition("::")
    folder, name = os.path.split(path)
    definition = os.path.join(folder, "haulwork.yaml")
    if name in _TEST_FILES and all((config.invocation_params.dir / file).exists() for file in (path, definition)):
        return definition + separator + rest
    return argument


def _is_worker(config: pytest.Config) -> bool:
    return hasattr(config, "workerinput")


def _state(config: pytest.Config) -> "State":
    from pytest_haulwork.plugin.state import state_of

    return state_of(config)


def pytest_collectstart(collector: pytest.Collector) -> None:
    """Make sure that pytest passes over no task in a folder of routes."""
    if not isinstance(collector, pytest.Directory):
        return
    folders = [collector.path]
    if collector.parent is collector.session:  # the run may start inside a route
        folders += collector.path.parents[: _TASK_DEPTH - 1]
    for depth, folder in enumerate(folders):
        if levels := _levels_above_tasks(folder):
            from pytest_haulwork.plugin.folders import collect_all_tasks

            collect_all_tasks(collector.config, collector.path, levels - depth)
            return


def _levels_above_tasks(folder: Path) -> int | None:
    """Return how far below a folder of routes, or a route's folder, the tasks lie. None for another folder."""
    if folder.name == "routes":
        if any(folder.glob("*/route.yaml")) or any(folder.glob("*/*/*/haulwork.yaml")):
            return _TASK_DEPTH
    elif os.path.exists(folder / "route.yaml") and any(folder.glob("*/*/haulwork.yaml")):
        return _TASK_DEPTH - 1
    return None


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    """Collect a haulwork.yaml, or a haulwork.yml so that its name can be reported as wrong."""
    is_misnamed = file_path.name == "haulwork.yml" and file_path.parts[-5:-4] == ("routes",)
    if file_path.name != "haulwork.yaml" and not is_misnamed:
        return None
    from pytest_haulwork.plugin.folders import task_collector

    return task_collector(file_path, parent)


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    """Give xdist's workers a shared folder, so that only one runs a live scenario or dapu, or writes a file of rows."""
    config = node.config
    if not (_is_live(config) or config.option.haulwork_dapu or config.option.haulwork_update):
        return
    if _SHARED_FOLDER not in config.stash:
        from pytest_haulwork.scenarios.session import ScratchFolders

        folders = ScratchFolders()
        config.add_cleanup(folders.close)
        shared = folders.new_path()
        shared.mkdir()
        config.stash[_SHARED_FOLDER] = str(shared)
    node.workerinput["haulwork_folder"] = config.stash[_SHARED_FOLDER]


class _EnvironmentSnapshot:
    """Keeps the environment as it was before any test ran. What differs later was set by a fixture."""

    def __init__(self) -> None:
        self._before_tests: dict[str, str] = {}

    def pytest_collection_finish(self) -> None:
        self._before_tests = dict(os.environ)

    def set_by_fixture(self, name: str) -> str | None:
        """Return a variable's value, if it has changed since the collection."""
        value = os.environ.get(name)
        return value if value != self._before_tests.get(name) else None


def _reviews(config: pytest.Config) -> list[str]:
    reviewer: Any = config.pluginmanager.get_plugin("haulwork-review")
    return reviewer.reviews() if reviewer else []


class _Worker:
    """Sends an xdist worker's reviews to the controller, which does not collect and so knows no project."""

    def pytest_sessionfinish(self, session: Any) -> None:
        session.config.workeroutput["haulwork_reviews"] = _reviews(session.config)


class _Summary:
    """Gathers the items' results, also from xdist's workers, and ends the run with the summary and the report."""

    def __init__(self) -> None:
        self._reports: list[pytest.TestReport | pytest.CollectReport] = []
        self._counts = {"deselected": 0, "warnings": 0}
        self._reviews: list[str] = []
        self._lines: list[str] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._reports.append(report)

    def pytest_deselected(self, items: list[pytest.Item]) -> None:
        self._counts["deselected"] += len(items)

    def pytest_warning_recorded(self) -> None:
        self._counts["warnings"] += 1

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._reviews += getattr(node, "workeroutput", {}).get("haulwork_reviews", [])

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._reviews += _reviews(session.config)
        has_results = any(hasattr(report, "haulwork") for report in self._reports)
        if not (has_results or self._reviews or session.config.option.haulwork_report):
            return
        from pytest_haulwork.plugin.startup import plain_imports

        with plain_imports():
            from pytest_haulwork.plugin.summary import finish_run

            self._lines = finish_run(session, self._reports, self._counts, self._reviews)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        notes = {note: report.nodeid for report in self._reports for note in getattr(report, "haulwork_notes", ())}
        if lines := [*(f"{test}: {note}" for note, test in notes.items()), *self._lines]:
            terminalreporter.section("haulwork")
            for line in lines:
                terminalreporter.line(line)


@pytest.fixture
def _haulwork_sandbox(request: pytest.FixtureRequest) -> Iterator["Sandbox"]:
    from pytest_haulwork.plugin.fixtures import close_unless_kept

    sandbox = _state(request.config).sandbox_for(request.node)
    yield sandbox
    close_unless_kept(request.node, sandbox)


@pytest.fixture
def _haulwork_test(request: pytest.FixtureRequest, _haulwork_sandbox: "Sandbox") -> "PythonTest":
    from pytest_haulwork.plugin.pythontests import start_python_test

    return start_python_test(request.node, _haulwork_sandbox)


@pytest.fixture
def haulwork_api(_haulwork_sandbox: "Sandbox", _haulwork_test: "PythonTest") -> "FakeApi":
    """The fake API: `.add(path=..., reply=...)` adds a fake, `.env` holds variables, `.requests` what was sent."""
    return _haulwork_sandbox.api


@pytest.fixture
def haulwork_task_dir(_haulwork_sandbox: "Sandbox") -> Path:
    """The scratch copy of the task's folder."""
    return _haulwork_sandbox.make_task_dir()


@pytest.fixture
def haulwork_db(request: pytest.FixtureRequest, _haulwork_sandbox: "Sandbox") -> "LazyConnection":
    """A psycopg connection, in autocommit, to a scratch database that holds the project's tables."""
    from pytest_haulwork.plugin.fixtures import CONNECTION, LazyConnection

    connection = request.node.stash[CONNECTION] = LazyConnection(_state(request.config), _haulwork_sandbox)
    return connection


@pytest.fixture
def haulwork_run(
    _haulwork_sandbox: "Sandbox",
    _haulwork_test: "PythonTest",
    haulwork_api: "FakeApi",
    haulwork_task_dir: Path,
    haulwork_db: "LazyConnection",
) -> "TaskRunner":
    """`haulwork_run("route.schema.table")` runs a task offline, and returns a TaskResult or raises HaulworkError."""
    from pytest_haulwork.plugin.taskrunner import TaskRunner

    _haulwork_sandbox.use_fixtures(haulwork_api, haulwork_task_dir)
    return TaskRunner(_haulwork_test.run, _haulwork_sandbox.reset)

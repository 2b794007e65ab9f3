"""The adapter between pytest and a run's `Session`. It exists only once a task or a fixture asks for it."""

import os
import warnings
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Final

import pytest

from pytest_haulwork import HaulworkWarning
from pytest_haulwork.checks.upgrade.bases import check_against_base
from pytest_haulwork.core.findings import Finding
from pytest_haulwork.core.process import is_in_ci, sigterm_as_interrupt
from pytest_haulwork.definitions.project import TaskFiles, find_routes
from pytest_haulwork.plugin.filtering import filter_output
from pytest_haulwork.plugin.verdicts import VerdictPolicy
from pytest_haulwork.reports.progress import ProgressLine
from pytest_haulwork.scenarios.sandbox import Sandbox
from pytest_haulwork.scenarios.session import ItemId, Options, Selection, Session

RESULT = pytest.StashKey[str]()
TASK = pytest.StashKey[TaskFiles]()
ITEM_ID = pytest.StashKey[ItemId]()
_SCENARIO_LOG = pytest.StashKey[list[tuple[str, str]]]()
_STATE = pytest.StashKey["State"]()
_FIXTURE_TYPE = type(pytest.fixture(lambda: None))


class State:
    """The plugin's side of one run: it owns the `Session`, and answers the hooks that need one."""

    def __init__(self, config: pytest.Config) -> None:
        options = _options(config)
        self._config = config
        self._is_strict: bool = config.option.haulwork_strict
        self._requires_database = self._is_strict or is_in_ci()
        self._progress = _progress_line(config) if options.live else None
        self.overridden: set[str] = set()  # those of our fixtures that a conftest.py or a plugin overrides
        self._has_noted_selection = False
        self.session: Final = Session(options, progress=self._progress, definition_checks=[check_against_base])
        self.verdicts: Final = VerdictPolicy(is_strict=self._is_strict, requires_database=self._requires_database)
        filter_output(config, options.db, options.audit, options.rows_from, os.environ.get("HAULWORK_DB"))
        cleanups = ExitStack()
        cleanups.enter_context(sigterm_as_interrupt())
        cleanups.callback(self.session.close)
        config.add_cleanup(cleanups.close)
        config.pluginmanager.register(self)

    def pytest_plugin_registered(self, plugin: object) -> None:
        """Note whether a conftest.py or a plugin implements our hooks or overrides our fixtures."""
        members = {**vars(type(plugin)), **getattr(plugin, "__dict__", {})}
        if getattr(plugin, "__name__", None) == __package__:  # the entry point
            return
        if any(name.startswith("haulwork_") for name in members):
            self.session.plugins.register(plugin)
        fixtures = (value for value in members.values() if type(value) is _FIXTURE_TYPE)
        names = (str(getattr(fixture, "name", "haulwork_db")) for fixture in fixtures)
        self.overridden.update(name for name in names if name.startswith("haulwork_"))

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        """Put each task after those that it depends on. It then finds their rows, and their faults are shown first."""
        indexes = [index for index, item in enumerate(items) if TASK in item.stash]
        tasks = {id(files): files for files in (items[index].stash[TASK] for index in indexes)}
        if not any(files.task.depends for files in tasks.values()):
            return
        ranks: dict[int, int] = {}
        for project in dict.fromkeys(files.project for files in tasks.values()):
            own = [files.task.id for files in tasks.values() if files.project is project]
            for task_id in project.in_dependency_order(own):
                ranks[id(project.files(task_id))] = len(ranks)
        ordered = sorted((items[index] for index in indexes), key=lambda item: ranks[id(item.stash[TASK])])
        for index, item in zip(indexes, ordered, strict=True):
            items[index] = item

    def start_server_for(self, files: TaskFiles) -> None:
        """Let the private server start while collection goes on, where it is sure to be needed."""
        option = self._config.option
        selects = option.keyword or option.markexpr or option.collectonly or option.haulwork_changed
        if not selects and (files.task.sql_actions or files.versions):
            self.session.postgres.start(files.project)

    def note_selection(self, items: list[pytest.Item]) -> None:
        """Tell the session which items will run. Only the first call counts."""
        if not self._has_noted_selection:
            self._has_noted_selection = True
            self.session.selected = Selection(item.stash[ITEM_ID] for item in items if ITEM_ID in item.stash)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """Attach the item's result to its report, which carries it to xdist's controller."""
        report = yield
        if report.when == "call" and RESULT in item.stash:
            report.haulwork = item.stash[RESULT]  # type: ignore[attr-defined]
            del item.stash[RESULT]
            _share_log(item, report)
            if report.skipped and isinstance(report.longrepr, tuple):  # it would point into this plugin
                report.longrepr = (str(item.path), (item.location[1] or 0) + 1, report.longrepr[2])
        return report

    @contextmanager
    def showing_progress(self, label: str) -> Iterator[None]:
        """Let the work in the block show its progress under this label, where the run has a line for that."""
        if self._progress:
            self._progress.start(label)
        try:
            yield
        finally:
            if self._progress:
                self._progress.clear()

    def without_database(self, reason: str) -> BaseException:
        """Return what skips a Python test that finds no PostgreSQL, or fails it in a run that requires one."""
        if self._requires_database:
            return pytest.fail.Exception(reason, pytrace=False)
        return pytest.skip.Exception(reason)

    def sandbox_for(self, node: pytest.Item) -> Sandbox:
        """Return a new sandbox for a task's item or a Python test."""
        snapshot: Any = self._config.pluginmanager.get_plugin("haulwork-environment")
        if (files := node.stash.get(TASK, None)) is None:
            routes = find_routes(node.path.parent) or find_routes(self._config.rootpath)
            project = self.session.project(routes or self._config.rootpath / "routes")
            sandbox = Sandbox(self.session, project, snapshot.set_by_fixture)
            sandbox.may_borrow = True
        else:
            sandbox = Sandbox(self.session, files.project, snapshot.set_by_fixture)
            if self.overridden or "haulwork_task_dir" in getattr(node, "fixturenames", ()):
                sandbox.copy_task_folder(files.task.folder)
        return sandbox

    def warn(self, findings: Iterable[Finding]) -> None:
        """Show findings as pytest's warnings, unless --haulwork-strict makes errors of them.

        A warning filter can hide them. One that it raises is shown all the same, since the verdict is made already.
        """
        if self._is_strict:
            return
        for finding in findings:
            warning, (file, line) = HaulworkWarning(finding.text), (finding.where.file, finding.where.line)
            try:
                with warnings.catch_warnings(record=True) as shown:
                    warnings.warn_explicit(warning, HaulworkWarning, file, line)
                if not shown:
                    continue
            except HaulworkWarning:
                pass
            # An empty source line, because pytest would print the real one, which may hold a secret.
            warnings.showwarning(warning, HaulworkWarning, file, line, line="")


def _share_log(item: pytest.Item, report: pytest.TestReport) -> None:
    """Give a failed item its scenario's log, which pytest has captured for the item that has run the scenario."""
    if not (item.parent and ITEM_ID in item.stash and item.stash[ITEM_ID].scenario):
        return
    if log := [section for section in report.sections if section[0] == "Captured log call" and section[1]]:
        item.parent.stash[_SCENARIO_LOG] = log
    elif report.failed:
        report.sections += item.parent.stash.get(_SCENARIO_LOG, [])


def _progress_line(config: pytest.Config) -> ProgressLine | None:
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    capture = config.pluginmanager.get_plugin("capturemanager")
    if not (reporter and capture and reporter.isatty):
        return None

    def write(text: str) -> None:
        with capture.global_and_fixture_disabled():
            print(text, end="", flush=True)

    return ProgressLine(write)


def state_of(config: pytest.Config) -> State:
    """Return the run's `State`, which is made on first use."""
    if _STATE not in config.stash:
        config.stash[_STATE] = State(config)
    return config.stash[_STATE]


def session_of(config: pytest.Config) -> Session:
    """Return the run's `Session`."""
    return state_of(config).session


def _shared_folder(config: pytest.Config) -> str | None:
    """Return the folder that xdist's workers share. A worker on another machine has none."""
    folder: str | None = getattr(config, "workerinput", {}).get("haulwork_folder")
    return folder if folder and os.access(folder, os.W_OK) else None


def _options(config: pytest.Config) -> Options:
    option = config.option
    defaults = Options()
    return Options(
        db=option.haulwork_db or None,
        live=option.haulwork_live or option.haulwork_record,
        record=option.haulwork_record,
        update=option.haulwork_update,
        limit=int(option.haulwork_limit or defaults.limit),
        concurrency=int(option.haulwork_concurrency) if option.haulwork_concurrency else None,
        fuzz=option.haulwork_fuzz,
        faults=option.haulwork_faults,
        seed=config.getoption("hypothesis_seed", None),
        audit=option.haulwork_audit,
        sql_timeout=int(option.haulwork_sql_timeout or defaults.sql_timeout),
        rows_from=option.haulwork_rows_from,
        rows_limit=int(option.haulwork_rows_limit or defaults.rows_limit),
        dapu=option.haulwork_dapu,
        base=option.haulwork_base or "",
        shared_folder=_shared_folder(config),
        keeps_samples=bool(option.haulwork_report),
    )

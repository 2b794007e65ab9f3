"""Giving dapu's exports and agents the source that a scenario describes."""

from typing import Any

from pytest_haulwork.core import jsontext
from pytest_haulwork.dapu.driver.messages import SOURCE, Job
from pytest_haulwork.dapu.process import profile_of
from pytest_haulwork.definitions.actions.imports import Export
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.testfile import Scenario
from pytest_haulwork.scenarios.sandbox import Sandbox
from pytest_haulwork.scenarios.sources import ScenarioSource, SourceDatabases, alias_of, written_rows


class Sources:
    """One night's source databases. Tasks whose sources have the same files share one."""

    def __init__(self) -> None:
        self._profiles: dict[object, dict[str, Any]] = {}

    def supply(self, job: Job, sandbox: Sandbox, files: TaskFiles, scenario: Scenario) -> None:
        """An export without any source gets no rows. Raises SetupFault."""
        source = ScenarioSource(sandbox, files, scenario)
        has_database = source.exists and scenario.source_rows is None
        for export in files.task.imports:
            if isinstance(export, Export) and not has_database:
                job.source_rows[str(export.number)] = _rows_of(export, scenario)
        has_reader = any(
            action.do == "export" or action.do in files.project.agents.content for action in files.task.actions
        )
        if has_database and has_reader:
            job.sources[SOURCE] = self._profile(sandbox, files, source)
            if alias_of(files) not in ("", "target"):
                job.sources[alias_of(files)] = job.sources[SOURCE]

    def _profile(self, sandbox: Sandbox, files: TaskFiles, source: ScenarioSource) -> dict[str, Any]:
        changes = source.changes()
        key = (alias_of(files), *(file.path for file in changes))
        if key not in self._profiles:
            database = sandbox.session.shared(SourceDatabases).build(files, changes)
            server = sandbox.database().connection.info
            self._profiles[key] = profile_of(server.host, server.port, database.user, database.password, database.name)
        return self._profiles[key]


def _rows_of(export: Export, scenario: Scenario) -> list[list[Any]]:
    written = written_rows(export, scenario)
    if written is None:
        return []
    return [list(map(_as_a_driver_gives_it, row)) for row in zip(*written.columns, strict=True)]


def _as_a_driver_gives_it(value: Any) -> Any:
    """dapu's drivers leave JSON as text."""
    return jsontext.as_text(value) if isinstance(value, dict | list) else value

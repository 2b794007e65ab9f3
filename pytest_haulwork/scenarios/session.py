"""What all tasks of one run share."""

import os
import shutil
import tempfile
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from pytest_haulwork.actions.context import Observer, Progress
from pytest_haulwork.actions.plugins import Plugins
from pytest_haulwork.definitions.project import Project, TaskFiles
from pytest_haulwork.definitions.testfile import Scenario
from pytest_haulwork.http.messages import Transport
from pytest_haulwork.revisions.base import Bases
from pytest_haulwork.warehouse.ddl import ProjectDdl
from pytest_haulwork.warehouse.provider import Postgres

if TYPE_CHECKING:
    from pytest_haulwork.http.network import Network
    from pytest_haulwork.schemas.sources import Contracts


class Options(Struct, frozen=True):
    db: str | None = None
    live: bool = False
    record: bool = False
    update: bool = False
    limit: int = 25
    concurrency: int | None = None
    fuzz: bool = False
    faults: bool = False
    seed: str | None = None
    keeps_samples: bool = False
    audit: str | None = None  # the URL of production
    sql_timeout: int = 60
    base: str = "none"  # as for --haulwork-base; empty to have the branch found


class Session:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.plugins = Plugins()
        self.postgres = Postgres(options.db)
        self.progress: Progress | None = None
        self.bases = Bases(options.base, self.scratch_path)
        self._projects: dict[Path, Project] = {}
        self._ddl: dict[Project, ProjectDdl] = {}
        self._network: Network | None = None
        self._scratch: str | None = None
        self._folders = 0
        self._empty_folders: list[Path] = []
        self._last_rows: tuple[Path | None, list[dict[str, Any]]] = None, []

    def project(self, routes: Path) -> Project:
        if routes not in self._projects:
            self._projects[routes] = Project(routes)
        return self._projects[routes]

    def ddl(self, project: Project) -> ProjectDdl:
        return self._ddl.setdefault(project, ProjectDdl(project))

    def network(self) -> Transport:
        from pytest_haulwork.http.network import Network

        self._network = self._network or Network()
        return self._network

    @cached_property
    def contracts(self) -> "Contracts":
        from pytest_haulwork.schemas.documents import Documents
        from pytest_haulwork.schemas.sources import Contracts

        return Contracts(Documents(self.network if self.options.live else None))

    def reply_checks(self, files: TaskFiles) -> list[Observer]:
        if not files.has_schema:
            return []
        from pytest_haulwork.schemas.replycheck import ReplyChecker

        return [ReplyChecker(self.contracts)]

    def expected_rows(self, scenario: Scenario) -> list[dict[str, Any]] | None:
        rows: list[dict[str, Any]] | str | None = scenario.expect.get("rows")
        if not isinstance(rows, str):
            return rows
        from pytest_haulwork.contracts.rowfiles import read_rows

        # The gate reads the file just before the scenario does, so one is worth keeping.
        if self._last_rows[0] != (path := scenario.folder / rows):
            self._last_rows = path, read_rows(path, scenario.expect.at("rows"))
        return self._last_rows[1]

    def expects_no_rows(self, scenario: Scenario) -> bool:
        return scenario.expect.get("row_count") == 0 or self.expected_rows(scenario) == []

    def scratch_path(self) -> Path:
        """A folder, maybe not yet made, in this run's temporary one."""
        if self._empty_folders:
            return self._empty_folders.pop()
        self._scratch = self._scratch or tempfile.mkdtemp(prefix="haulwork-")
        self._folders += 1
        return Path(f"{self._scratch}{os.sep}{self._folders}")

    def release(self, folder: Path) -> None:
        """Most come back empty, and making and removing a folder costs as much as a request."""
        if os.path.exists(folder) and os.listdir(folder):
            shutil.rmtree(folder, ignore_errors=True)
        else:
            self._empty_folders.insert(0, folder)

    def close(self) -> None:
        try:
            self.postgres.close()
        finally:
            if self._network:
                self._network.close()
            if self._scratch:
                shutil.rmtree(self._scratch, ignore_errors=True)

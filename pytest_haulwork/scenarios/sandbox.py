"""One test's private world: its fakes, its folders and its tables."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_haulwork.actions.workspace import ScratchWorkspace
from pytest_haulwork.definitions.project import Project
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.fakes.api import FakeApi
from pytest_haulwork.scenarios.session import Session
from pytest_haulwork.sql.names import quoted, quoted_table
from pytest_haulwork.tables.memory import MemoryTable

if TYPE_CHECKING:
    from pytest_haulwork.sql.database import Database


class Sandbox:
    """Nothing is created before it is needed."""

    def __init__(self, session: Session, project: Project) -> None:
        self.session, self.project = session, project
        self.api = FakeApi()
        # What fixtures have set. The real environment is not read offline.
        self.environment: Callable[[str], str | None] = lambda _: None
        self.task_dir: Path | None = None
        self._folders: list[Path] = []
        self._copies: list[Sandbox] = []
        self._workspace: ScratchWorkspace | None = None
        self._memory: dict[str, tuple[Task, MemoryTable]] = {}
        self._database: Database | None = None

    def new_path(self) -> Path:
        self._folders.append(self.session.scratch_path())
        return self._folders[-1]

    def made_task_dir(self) -> Path:
        if self.task_dir is None:
            self.task_dir = self.new_path()
            self.task_dir.mkdir(exist_ok=True)
        return self.task_dir

    def copy_task_folder(self, folder: Path) -> None:
        """For a test that looks into the scratch folder. What the test has put there stays."""

        def copy_if_new(source: str, target: str) -> None:
            if not os.path.exists(target):
                shutil.copyfile(source, target)

        shutil.copytree(
            folder, self.made_task_dir(), copy_function=copy_if_new, dirs_exist_ok=True, ignore_dangling_symlinks=True
        )
        for copied, _, _ in os.walk(self.made_task_dir()):
            os.chmod(copied, 0o700)  # copytree keeps the modes of a read-only project

    @property
    def has_workspace(self) -> bool:
        return self._workspace is not None

    def workspace(self, task: Task) -> ScratchWorkspace:
        """The first task to run gets `task_dir` as its folder."""
        if self._workspace is None:
            self.task_dir = self.task_dir or self.new_path()
            self._workspace = ScratchWorkspace(self.project, task.folder, self.task_dir, self.new_path())
        return self._workspace

    def memory_table(self, task: Task) -> MemoryTable:
        if task.id not in self._memory:
            self._memory[task.id] = task, MemoryTable(task)
        return self._memory[task.id][1]

    @property
    def has_database(self) -> bool:
        return self._database is not None

    def database(self) -> "Database":
        """A database for fixtures, which may do anything in it: it holds every table, and is dropped afterwards."""
        databases = self.session.postgres.databases()
        if self._database is None:
            self._database = databases.own(self.session.ddl(self.project), with_every_table=True)
            self._move_rows_from_memory(self._database)
        elif self._database.connection.closed:
            self._database = databases.open(self._database.name)
        return self._database

    def fresh_copy(self) -> "Sandbox":
        """What fixtures have prepared, for another run from the same start."""
        copy = Sandbox(self.session, self.project)
        self._copies.append(copy)
        copy.api, copy.environment = self.api.fresh_copy(), self.environment
        if self.task_dir and self.task_dir.exists():
            copy.copy_task_folder(self.task_dir)
        if self._database:
            self._database.connection.close()  # a database in use cannot be copied
            copy._database = self.session.postgres.databases().copy(self._database.name)
        return copy

    def close(self) -> None:
        while self._copies:
            self._copies.pop().close()
        if self._database:
            self.session.postgres.databases().discard(self._database)
            self._database = None
        self._memory.clear()
        while self._folders:
            self.session.release(self._folders.pop())

    def _move_rows_from_memory(self, database: "Database") -> None:
        for task, table in self._memory.values():
            values = table.stored()
            names = ", ".join(map(quoted, values)).replace("%", "%%")
            insert = f"INSERT INTO {quoted_table(task)} ({names}) VALUES ({', '.join(['%s'] * len(values))})"
            database.connection.cursor().executemany(insert.encode(), zip(*values.values(), strict=True))

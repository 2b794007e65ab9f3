"""The fakes, folders and tables that one test has to itself."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from pytest_haulwork.actions.workspace import ScratchWorkspace
from pytest_haulwork.database.sql.names import quoted, quoted_table
from pytest_haulwork.database.tables.memory import MemoryTable
from pytest_haulwork.database.warehouse.provider import Lease
from pytest_haulwork.definitions.analysis.given import Source
from pytest_haulwork.definitions.project import Project
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.http.building import uses_of
from pytest_haulwork.http.fakes.fakeapi import FakeApi
from pytest_haulwork.scenarios.origins import RowOrigins
from pytest_haulwork.scenarios.session import Session

if TYPE_CHECKING:
    from pytest_haulwork.database.warehouse.build import BuildResult
    from pytest_haulwork.database.warehouse.databases import Warehouse
    from pytest_haulwork.database.warehouse.layers import LayeredDatabase
    from pytest_haulwork.database.warehouse.scratch import ScratchDatabase

_Result = TypeVar("_Result")


class Sandbox:
    """What one test runs its scenarios in: its fakes, its scratch folders and its tables.

    Its tables are in the process, in the shared database, or in a copy of its own. Nothing is made before it is needed.
    """

    def __init__(
        self, session: Session, project: Project, environment: Callable[[str], str | None] = lambda _: None
    ) -> None:
        """`environment` gives the variables that fixtures have set. The real environment is not read offline."""
        self.session = session
        self.project = project
        self.environment = environment
        self.api = FakeApi()
        self.task_dir: Path | None = None
        self.origins = RowOrigins()
        self.has_real_values = False  # whether its tables have got production's rows
        self.may_borrow = False  # whether the shared database, emptied, may serve as its own
        self.lease = Lease(lambda: self.warehouse, on_release=self._forget_origins)
        self._has_prepared_files = False
        self._needs_own_database = False
        self._folders: list[Path] = []
        self._copies: list[Sandbox] = []
        self._workspace: ScratchWorkspace | None = None
        self._memory: dict[str, tuple[Task, MemoryTable]] = {}
        self._own: LayeredDatabase | None = None
        self._warehouse: Warehouse | None = None
        self._built: BuildResult | None = None

    def use_fixtures(self, api: FakeApi | None, task_dir: Path | None) -> None:
        """Use the values of `haulwork_api` and `haulwork_task_dir`, which a conftest.py may have overridden."""
        self.api = self.api if api is None else api
        self.task_dir = task_dir or self.task_dir

    def with_same_fakes(self, project: Project) -> "Sandbox":
        """Return a new sandbox for `project`, with the fakes and variables that fixtures have given this one."""
        sandbox = Sandbox(self.session, project, self.environment)
        sandbox.api = self.api.fresh_copy()
        return sandbox

    def expect_production_rows(self) -> None:
        """Note that production's rows replace all that the tables held, so that no value may be shown."""
        self._forget_origins()
        self.has_real_values = True

    @property
    def can_share_rows(self) -> bool:
        """Whether no fixture has added files, SQL or code, so that its scenarios' rows may serve other tests."""
        has_functions = any(fake.function for fake in self.api.fakes)  # what they will answer is unknown
        return not (self._has_prepared_files or self.has_database or self._needs_own_database or has_functions)

    def keep_rows_for_fixtures(self) -> None:
        """Have a scenario that needs PostgreSQL run in a database of its own, in which its rows stay."""
        self._needs_own_database = True

    def key_of(self, source: Source) -> tuple[str | None, ...]:
        """Return the key for keeping a scenario's rows: its name, and the fakes and variables that affect them."""
        variables = map(self.environment, uses_of(source.files.task.fetches))
        key = (source.key, self._fakes_of_fixtures, *variables)
        if not source.files.task.imports:
            return key
        earlier = [rows.scenario for rows in self.origins.runs if rows.scenario]
        return *key, *(other.key for other in earlier if other.scenario.source_files)

    @cached_property
    def _fakes_of_fixtures(self) -> str:
        return repr((self.api.env, self.api.fakes))

    def make_task_dir(self) -> Path:
        """Create and return `task_dir`, for a test that may put files there."""
        self._has_prepared_files = True
        if self.task_dir is None:
            self.task_dir = self._new_path()
            self.task_dir.mkdir(exist_ok=True)
        return self.task_dir

    def copy_task_folder(self, folder: Path) -> None:
        """Copy a task's folder into `task_dir`. The files that the test has put there stay."""

        def copy_if_new(source: str, target: str) -> None:
            if not os.path.exists(target):
                shutil.copyfile(source, target)

        shutil.copytree(
            folder, self.make_task_dir(), copy_function=copy_if_new, dirs_exist_ok=True, ignore_dangling_symlinks=True
        )
        for copied, _, _ in os.walk(self.make_task_dir()):
            os.chmod(copied, 0o700)  # copytree keeps the modes of a read-only project

    def empty_task_dir(self) -> None:
        shutil.rmtree(self.make_task_dir(), ignore_errors=True)
        self.make_task_dir().mkdir(exist_ok=True)

    @property
    def has_workspace(self) -> bool:
        """Whether a task has begun to run here."""
        return self._workspace is not None

    def workspace(self, task: Task) -> ScratchWorkspace:
        """Return the folders in which tasks read and write files. The first task to run gets `task_dir`."""
        if self._workspace is None:
            self.task_dir = self.task_dir or self._new_path()
            self._workspace = ScratchWorkspace(self.project, task.folder, self.task_dir, self._new_path())
        return self._workspace

    def switch_to(self, project: Project, built: "BuildResult") -> None:
        """Go on with another revision of the project: the database stays, and the files start afresh."""
        self.database()
        self.project = project
        self._built = built
        self.task_dir = None
        self._workspace = None

    @contextmanager
    def hiding_requests(self) -> Iterator[None]:
        """Hide the requests made meanwhile from the test's `haulwork_api`. Its fakes still answer them."""
        api = self.api
        self.api = api.fresh_copy()
        try:
            yield
        finally:
            self.api = api

    def memory_table(self, task: Task) -> MemoryTable:
        """Return the task's table in the process, which is empty at first."""
        if task.id not in self._memory:
            self._memory[task.id] = task, MemoryTable(task)
        return self._memory[task.id][1]

    @property
    def warehouse(self) -> "Warehouse":
        """The project's warehouse, which is built on first use."""
        __tracebackhide__ = True
        if self._warehouse is None:
            self._warehouse = self.session.postgres.warehouse(self.project)
        return self._warehouse

    @property
    def built(self) -> "BuildResult":
        """The result of applying the DDL in its database."""
        return self._built or self.warehouse.built

    @property
    def has_database(self) -> bool:
        """Whether it has a database of its own, and so does not use the shared one."""
        return self._own is not None

    def database(self) -> "ScratchDatabase":
        """Return its own copy of the warehouse, made on first use. Anything may be done in it."""
        __tracebackhide__ = True
        if self._own is None:
            self._own = self.warehouse.borrow() if self.may_borrow else self.warehouse.copy()
            for task, table in self._memory.values():
                values = table.stored()
                names = ", ".join(map(quoted, values)).replace("%", "%%")
                insert = f"INSERT INTO {quoted_table(task)} ({names}) VALUES ({', '.join(['%s'] * len(values))})"
                self._own.database.connection.cursor().executemany(insert.encode(), zip(*values.values(), strict=True))
        elif self._own.database.connection.closed:
            self.warehouse.reconnect(self._own)
        return self._own.database

    def take_database(self) -> None:
        """Make the built warehouse its own database, where no other sandbox of the project will need one."""
        self._own = self._own or self.warehouse.take()

    def start_postgres(self) -> None:
        """Get ready for a scenario that needs PostgreSQL."""
        self.session.postgres.start(self.project)
        if self._needs_own_database and self.session.postgres.is_available:
            self.database()

    def scenario_database(self) -> "LayeredDatabase":
        """Return the database on which its scenarios run: its own if it has one, or else the shared one."""
        if self._own:
            self.database()
            return self._own
        return self.lease.database()

    def run_isolated(self, work: Callable[[], _Result]) -> _Result:
        """Do work that is safe to repeat, again if it has read another test's rows. It must close its runs."""
        return self.lease.run(work, is_repeatable=self.can_share_rows, start_over=self._start_over)

    def start_from(self, original: "LayeredDatabase", origins: RowOrigins | None = None) -> None:
        """Work on a copy of this database in place of the warehouse. `origins` are those of its rows."""
        self._own = self.warehouse.copy(original)
        self.origins = origins or self.origins

    def give_back(self) -> None:
        self.lease.release()

    def fresh_copy(self) -> "Sandbox":
        """Return a sandbox with all that fixtures have prepared in this one, for another run from the same start."""
        copy = self.with_same_fakes(self.project)
        self._copies.append(copy)
        copy.lease.join(self.lease)
        if self._has_prepared_files and self.task_dir:
            copy.copy_task_folder(self.task_dir)
        if self._own:
            copy._warehouse = self.warehouse
            copy.start_from(self._own)
        return copy

    def close(self) -> None:
        """Give back or discard its databases and folders, and those of its copies."""
        while self._copies:
            self._copies.pop().close()
        self._discard_tables()
        while self._folders:
            self.session.folders.release(self._folders.pop())

    def reset(self) -> None:
        """Discard all rows and files. `task_dir` keeps its path."""
        self._discard_tables()
        self._forget_origins()
        self.empty_task_dir()
        self._workspace = None

    def _discard_tables(self) -> None:
        self.give_back()
        if self._own:
            self.warehouse.take_back(self._own)
            self._own = None
        self._memory.clear()

    def _start_over(self) -> None:
        self.close()
        self.api.requests.clear()
        self.api.times_used.clear()
        self.task_dir = None
        self._workspace = None

    def _forget_origins(self) -> None:
        self.origins = RowOrigins()

    def _new_path(self) -> Path:
        self._folders.append(self.session.folders.new_path())
        return self._folders[-1]

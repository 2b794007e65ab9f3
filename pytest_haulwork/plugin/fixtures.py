"""The value of `haulwork_db`, and what lets fixtures and the debugger see a scenario's rows and files."""

import shutil
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NoReturn

import pytest

from pytest_haulwork import HaulworkError
from pytest_haulwork.core.findings import NoDatabase
from pytest_haulwork.database.tables.table import rows_as_dicts
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.plugin.state import State
from pytest_haulwork.scenarios.sandbox import Sandbox
from pytest_haulwork.scenarios.store import ScratchStore

if TYPE_CHECKING:
    from pytest_haulwork.database.warehouse.scratch import ScratchDatabase

CONNECTION = pytest.StashKey["LazyConnection"]()  # of an item whose fixtures have asked for `haulwork_db`
_KEPT_SANDBOX = pytest.StashKey[Sandbox]()  # one that outlives its item

# With any other attribute, a test may change the connection object itself, as by registering an adapter.
_PLAIN_ATTRIBUTES = ("execute", "cursor", "transaction", "commit", "rollback", "info", "closed")


def own_database(state: State, sandbox: Sandbox) -> "ScratchDatabase":
    """Return the sandbox's own database. Without PostgreSQL, skip or fail the test."""
    __tracebackhide__ = True
    try:
        return sandbox.database()
    except NoDatabase as absence:
        reason = str(absence)
    except HaulworkError as error:
        raise HaulworkError(str(error)) from None  # without the frames that hold the URL
    raise state.without_database(reason)


class LazyConnection:
    """A psycopg connection that opens on first use, so that a task without SQL still needs no server."""

    def __init__(self, state: State, sandbox: Sandbox) -> None:
        self._state = state
        self._sandbox = sandbox

    def point_at(self, sandbox: Sandbox) -> None:
        """From now on, stand for the connection to this sandbox's database."""
        self._sandbox = sandbox

    def __getattr__(self, name: str) -> Any:
        __tracebackhide__ = True
        if name.startswith("_"):
            raise AttributeError(name)
        database = own_database(self._state, self._sandbox)
        database.needs_new_session |= name not in _PLAIN_ATTRIBUTES
        return getattr(database.connection, name)


class KeptRun:
    """The sandbox in which a scenario has just run, kept for the debugger and for its other items' fixtures."""

    def __init__(self, item: pytest.Item, sandbox: Sandbox) -> None:
        """Keep it until all items of the task have run."""
        self.is_closed = False
        self.sandbox = item.stash[_KEPT_SANDBOX] = sandbox
        self._files = sandbox.session.folders.new_path()
        if sandbox.task_dir and sandbox.task_dir.is_dir():  # copied, because the item's fixtures may tidy up
            shutil.copytree(sandbox.task_dir, self._files, dirs_exist_ok=True)
        (item.getparent(pytest.Module) or item).addfinalizer(self.close)

    def suits(self, sandbox: Sandbox) -> bool:
        """Whether it can serve the item with this sandbox. Fixtures that have run SQL may undo it in their database."""
        return not (self.is_closed or sandbox.has_database)

    def show_in(self, item: pytest.Item, sandbox: Sandbox) -> None:
        """Let another item's `haulwork_db` and `haulwork_task_dir` show what the scenario has left."""
        if self.is_closed:
            return
        if CONNECTION in item.stash:
            item.stash[CONNECTION].point_at(self.sandbox)
        if sandbox.task_dir and self._files.is_dir():
            sandbox.empty_task_dir()
            shutil.copytree(self._files, sandbox.task_dir, dirs_exist_ok=True)

    def close(self) -> None:
        """Discard its rows and files, unless that is done."""
        if not self.is_closed:
            self.is_closed = True
            self.sandbox.session.folders.release(self._files)
            self.sandbox.close()


def close_unless_kept(item: pytest.Item, sandbox: Sandbox) -> None:
    if item.stash.get(_KEPT_SANDBOX, None) is not sandbox:
        sandbox.close()


def fail_for_debugger(message: str, sandbox: Sandbox, files: TaskFiles, requests: list[Any]) -> NoReturn:
    """Fail in a frame that holds what the scenario has left in its sandbox."""
    rows = _rows_of(sandbox, files)  # noqa: F841 - the task's table, as dicts
    db = _connection_to(sandbox)  # noqa: F841 - a psycopg connection, or None without PostgreSQL
    pytest.fail(message, pytrace=False)  # look at `rows`, `requests` and `db`


def _rows_of(sandbox: Sandbox, files: TaskFiles) -> list[dict[str, Any]]:
    with suppress(Exception):  # the failure may have left no table, and must be shown all the same
        return rows_as_dicts(ScratchStore(sandbox, files, setup=(), needs_sql=False).table())
    return []


def _connection_to(sandbox: Sandbox) -> object:
    with suppress(HaulworkError):
        return sandbox.database().connection
    return None

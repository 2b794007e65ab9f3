"""What `haulwork run` and `haulwork deploy` tell their caller while they work.

Events are passed to a function, and not yielded, because some happen inside a call that has yet to return: the wait
for a lock, an action's progress, or one file among those that the `Applier` tries.
"""

from collections.abc import Callable

from msgspec import Struct

from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.core.findings import Finding
from pytest_haulwork.definitions.window import Window


class Notice(Struct, frozen=True):
    """A line about what the command has done, or would do."""

    text: str
    is_warning: bool = False  # it is shown also under --quiet


def dropped_notice(table: str) -> Notice:
    """Return the notice for a table that the ledger knows, and that is gone."""
    return Notice(f"{table} has been dropped, so its files are applied again", is_warning=True)


class Remark(Struct, frozen=True):
    """A line about what the command has left undone."""

    text: str


class Found(Struct, frozen=True):
    """Errors or warnings were found. A task may meet the same one in each of its windows."""

    findings: list[Finding]
    task_id: str = ""  # empty where they are about several tasks


class Waiting(Struct, frozen=True):
    """The command is about to wait for a lock."""

    locked: str  # a table, a folder or the ledger
    holder: str
    process: int | None = None  # the holder's, on the server


class ActionsStarted(Struct, frozen=True):
    """A task's actions are about to run."""

    task_id: str
    window: Window | None = None
    number: int = 1  # of that window among the task's
    count: int = 1


class Progress(Struct, frozen=True):
    """The running action has come this far."""

    done: str  # as in "120 records"


class WindowFailed(Struct, frozen=True):
    """A task's actions have failed for a window. The `Found` before this event says why."""

    task_id: str
    window: Window


class TaskResult(Struct):
    """How one task has fared so far, over all its windows."""

    task_id: str
    problem: str = ""  # the first reason why it has not completed
    was_cut_short: bool = False  # this fails the run too, but holds no dependent task back
    note: str = ""  # what to say in place of "ok"
    rows: int | None = None  # of the table that a `shadow` has made
    windows: int = 0
    failed_windows: int = 0
    left_windows: int = 0  # those of the failed ones that the run has given up without trying
    seconds: float = 0
    requests: int = 0
    tolerated: int = 0  # params whose requests have failed
    loads: int = 0  # the actions that have loaded records. The counts below are theirs.
    records: int = 0
    added: int = 0
    changed: int = 0
    deleted: int = 0

    @property
    def failure(self) -> str:
        """Why the task fails the run. It is empty if it does not."""
        return self.problem or ("incomplete: a read was cut short" if self.was_cut_short else "")

    def add_work(self, outcome: Outcome) -> None:
        """Count the work of one action."""
        self.requests += outcome.requests
        self.tolerated += len(outcome.tolerated)
        if outcome.records is not None:
            self.loads += 1
            self.records += outcome.records
            self.added += outcome.added or 0
            self.changed += outcome.changed or 0
            self.deleted += outcome.deleted or 0
        elif outcome.rows is not None:
            self.rows = outcome.rows


class RunEnded(Struct, frozen=True):
    """The run of one project has ended, or was interrupted."""

    results: list[TaskResult]  # of the tasks that it has come to, in that order
    lacking: list[str]  # the tasks that still lack windows


# The caller decides whether to show an event, and in which words.
Event = Notice | Remark | Found | Waiting | ActionsStarted | Progress | WindowFailed | RunEnded
Emit = Callable[[Event], None]

"""The jobs of a run: which step may start, the thread that takes it, and that thread's connection.

With `--jobs`, the steps of independent tasks are taken at the same time.
"""

import threading
import time
from bisect import insort
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, closing, suppress
from operator import itemgetter
from queue import Empty, SimpleQueue

import psycopg

from pytest_haulwork.actions.replies.pointers import shared_folders
from pytest_haulwork.core.findings import Position
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.http.messages import Reply, Request, Transport
from pytest_haulwork.production.events import Emit, Event, Waiting
from pytest_haulwork.production.realdatabase import RealDatabase, open_real_database
from pytest_haulwork.production.run.plan import Step

PROGRAM = "haulwork run"

_Rank = tuple[int, ...]  # steps are taken in this order; (4, 0) lies between (4,) and (5,)

_SECONDS_TO_END = 5  # after Ctrl-C. A job that takes longer ends with the process, as if it were killed.


class RunConnection:
    """Holds the database of a run. Each thread has its own `database`, and gets another after a lost connection."""

    def __init__(self, url: str, settings: Mapping[str, str]) -> None:
        self._url = url
        self._settings = settings
        self._by_thread: dict[int, RealDatabase] = {}
        self.server_processes: set[int] = set()  # of all its connections
        self._open()

    @property
    def database(self) -> RealDatabase:
        return self._by_thread.get(threading.get_ident()) or self._open()

    def renew(self) -> RealDatabase:
        """Return the database with a session that has no setting, lock or temporary table from earlier work."""
        if self.database.is_idle:
            with suppress(psycopg.Error):
                self.database.discard_all()
                return self.database
        self.close()
        return self._open()

    def close(self) -> None:
        """Close this thread's connection."""
        if database := self._by_thread.pop(threading.get_ident(), None):
            database.close()

    def _open(self) -> RealDatabase:
        database = self._by_thread[threading.get_ident()] = open_real_database(self._url, PROGRAM, self._settings)
        self.server_processes.add(database.connection.info.backend_pid)
        return database


class StepQueue:
    """Hands out the steps in the order of the plan. A step may overtake those of tasks that are not `related` to it."""

    def __init__(self, steps: list[Step], related: Mapping[str, set[str]]) -> None:
        self._related = related
        self._waiting: dict[str, deque[tuple[_Rank, Step]]] = {}
        self._running: set[str] = set()
        for number, step in enumerate(steps):
            self._waiting.setdefault(step.task_id, deque()).append(((number,), step))

    def take(self) -> Step | None:
        """Return the first step that may start now, or None. Call `finish` when it has ended."""
        ahead = set(self._running)
        for _, task_id in sorted((steps[0][0], task_id) for task_id, steps in self._waiting.items() if steps):
            if task_id not in ahead and ahead.isdisjoint(self._related.get(task_id, ())):
                self._running.add(task_id)
                return self._waiting[task_id].popleft()[1]
            ahead.add(task_id)
        return None

    def finish(self, step: Step) -> None:
        """Let the steps start that have waited for this one."""
        self._running.remove(step.task_id)

    def is_done(self, task_id: str) -> bool:
        return not self._waiting[task_id] and task_id not in self._running

    def steps_of(self, task_ids: Iterable[str]) -> list[Step]:
        """Return the waiting steps of these tasks, in order."""
        ranked = [waiting for task_id in task_ids for waiting in self._waiting.get(task_id, ())]
        return [step for _, step in sorted(ranked, key=itemgetter(0))]

    def insert(self, steps: list[Step], *, ahead_of: Iterable[str]) -> None:
        """Put steps just before the next one of the tasks `ahead_of`."""
        *start, last = min(self._waiting[task_id][0][0] for task_id in ahead_of if self._waiting.get(task_id))
        for number, step in enumerate(steps):
            insort(self._waiting[step.task_id], ((*start, last - 1, number), step), key=itemgetter(0))

    def drop(self, task_id: str) -> None:
        self._waiting[task_id].clear()


def related_tasks(tasks: list[TaskFiles]) -> dict[str, set[str]]:
    """Return, for each task, those that it must take turns with.

    Those are its dependencies and dependents at any distance, and the tasks that share its table or a folder.
    """
    related: dict[str, set[str]] = {files.task.id: set() for files in tasks}
    users: dict[object, list[str]] = {}
    for files in tasks:
        task = files.task
        others = related.keys() & files.project.with_dependencies([task.id])
        for shared in (task.table_name, *shared_folders(files)):
            others.update(users.setdefault(shared, []))
            users[shared].append(task.id)
        for other in others:
            related[task.id].add(other)
            related[other].add(task.id)
    return related


class Jobs:
    """Takes a queue's steps, at most `count` at a time. With one job, it starts no thread.

    Only the main thread gets Ctrl-C. So the jobs send through this object, which then lets no new request out.
    """

    is_real = True

    def __init__(self, count: int, connection: RunConnection, network: Callable[[], Transport], emit: Emit) -> None:
        self.count = count
        self.connection = connection
        self._network = network
        self._emit = emit
        self._emitting = threading.Lock()
        self._is_interrupted = False
        self._abandoned: list[threading.Thread] = []
        self._to_take: SimpleQueue[Step | None] = SimpleQueue()
        self._ended: SimpleQueue[tuple[Step, BaseException | None]] = SimpleQueue()

    def run(self, queue: StepQueue, take: Callable[[Step], None], review: Callable[[Step], None]) -> None:
        """Call `take` for each step in a job, and then `review` in this thread, where it may change the queue."""
        if self.count > 1:
            self._run_in_threads(queue, take, review)
            return
        while step := queue.take():
            take(step)
            queue.finish(step)
            review(step)

    def emit(self, event: Event) -> None:
        """Pass the jobs' events on, one at a time. That one job waits for another is no news."""
        is_own_lock = isinstance(event, Waiting) and event.process in self.connection.server_processes
        with self._emitting:
            if not is_own_lock and threading.current_thread() not in self._abandoned:
                self._emit(event)

    def send(self, request: Request) -> Reply:
        """Send a job's request, or else interrupt the job."""
        if self._is_interrupted:
            raise KeyboardInterrupt
        return self._network().send(request)

    def confined(self, where: Position) -> AbstractContextManager[None]:
        return self._network().confined(where)

    def _run_in_threads(self, queue: StepQueue, take: Callable[[Step], None], review: Callable[[Step], None]) -> None:
        self._network()  # it is made on first use, and the jobs must share one
        threads: list[threading.Thread] = []
        errors: list[BaseException] = []  # after the first, the running steps end and no other starts
        running = 0
        try:
            while True:
                while running < self.count and not errors and (ready := queue.take()):
                    self._to_take.put(ready)
                    running += 1
                    if running > len(threads):
                        threads.append(threading.Thread(target=self._work, args=(take,), daemon=True))
                        threads[-1].start()
                if not running:
                    break
                step, error = self._ended.get()
                running -= 1
                if error:
                    errors.append(error)
                else:
                    queue.finish(step)
                    review(step)
        finally:
            self._stop(threads, queue)
        if errors:
            raise errors[0]

    def _work(self, take: Callable[[Step], None]) -> None:
        with closing(self.connection):  # which is this thread's own
            while step := self._to_take.get():
                try:
                    take(step)
                    self._ended.put((step, None))
                except BaseException as error:
                    self._ended.put((step, error))

    def _stop(self, threads: list[threading.Thread], queue: StepQueue) -> None:
        """End the threads. A job that has all its replies gets a moment to load them."""
        self._is_interrupted = True
        for _ in threads:
            self._to_take.put(None)
        deadline = time.monotonic() + _SECONDS_TO_END
        try:
            for thread in threads:
                thread.join(max(0, deadline - time.monotonic()))
        finally:
            with self._emitting:
                self._abandoned = threads
        with suppress(Empty):
            while True:
                step, error = self._ended.get_nowait()
                if not error:
                    queue.finish(step)

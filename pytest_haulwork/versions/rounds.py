"""Applying ver/ files whose true order is unknown: every task's first file, then every second one."""

from collections import deque
from collections.abc import Callable

from pytest_haulwork.core.findings import Fault, SetupFault
from pytest_haulwork.versions.plan import PROJECT, Queues, Step


def apply_in_rounds(
    queues: Queues, apply: Callable[[Step], None], after_first_round: Callable[[], None] = lambda: None
) -> dict[str, Fault]:
    """Gives the fault of each task whose next file still fails in the end.

    `apply` raises Fault and leaves nothing of a file that fails. That file waits while others make progress.
    All of the project's own files belong to the first round. A SetupFault ends everything.
    """
    rounds = _Rounds(queues, apply)
    rounds.play(1)
    after_first_round()
    longest = max((len(steps) for task_id, steps in queues.items() if task_id != PROJECT), default=1)
    for number in range(1, longest + 1):
        rounds.play(number)
    return rounds.faults


class _Rounds:
    def __init__(self, queues: Queues, apply: Callable[[Step], None]) -> None:
        self._queues = queues
        self._apply = apply
        self._applied = dict.fromkeys(queues, 0)
        self._waiting_for: dict[str, list[str]] = {}  # tasks, by the name of the table that they lack
        self.faults: dict[str, Fault] = {}

    def play(self, number: int) -> None:
        """A file that waits is tried again before the next round, which might rename what it needs."""
        tasks = list(self._queues)
        while self._sweep(tasks, number):
            tasks = [task_id for task_id in self._queues if task_id in self.faults]

    def _sweep(self, tasks: list[str], number: int) -> bool:
        """Whether any file was applied."""
        progressed = False
        pending = deque(tasks)
        while pending:
            task_id = pending.popleft()
            if self._advance(task_id, number):
                progressed = True
                # Without this, a chain of foreign keys in the wrong order would gain one table a sweep.
                pending.extendleft(self._waiting_for.pop(task_id.rpartition(".")[2], []))
        return progressed

    def _advance(self, task_id: str, number: int) -> bool:
        steps = self._queues[task_id]
        before = self._applied[task_id]
        for step in steps[before : None if task_id == PROJECT else number]:
            try:
                self._apply(step)
            except SetupFault:
                raise
            except Fault as fault:
                self.faults[task_id] = fault
                self._waiting_for.setdefault(fault.missing.rpartition(".")[2], []).append(task_id)
                break
            self.faults.pop(task_id, None)
            self._applied[task_id] += 1
        return self._applied[task_id] > before

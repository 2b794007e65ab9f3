"""Where each table's rows have come from, and so whether a fault is the task's or may be the rows'."""

from collections.abc import Collection, Iterable
from enum import Enum, StrEnum

from msgspec import Struct
from msgspec.structs import replace

from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.core.findings import DataFault, Fault, Finding, RequestFault
from pytest_haulwork.core.sqlstates import UNDEFINED_TABLE
from pytest_haulwork.definitions.analysis.given import Source


class Origin(Enum):
    """Where rows have come from."""

    REAL = "real"  # from fakes, a recording, the API, seed SQL or production
    MADE_UP = "made-up"
    PARTIAL = "partial"  # some are real, and the others are missing or made up
    ABSENT = "absent"


class TestedOn(StrEnum):
    """What the rows that a task has produced show about it, the strongest first."""

    REAL = "real"  # from the API, a recording or production: it works on real data
    EXAMPLES = "examples"  # that someone wrote: it works on those
    MADE_UP = "made-up"  # it is well-formed
    NOTHING = "not run"  # it gave no row


class Blame(Enum):
    """What a fault is put down to."""

    TASK = "task"  # the fault is real
    ROWS = "rows"  # it cannot be judged, because real rows might have passed
    OTHER_TASK = "other task"  # it follows from a task that has not run to its end


class TaskRows(Struct, frozen=True):
    """What one run of a task has left in the tables."""

    task_id: str
    origin: Origin
    blocker: Outcome | None = None  # the step that failed or could not run
    tables: frozenset[int] = frozenset()  # the OIDs of those that it wrote
    scenario: Source | None = None  # whose `source` files a later export meets
    tested_on: TestedOn | None = None  # None where the task's SQL makes them from no input, as for a calendar
    is_sample: bool = False  # pages or params were left out, or have failed
    is_cut_short: bool = False  # a read has warned that the API may have more records

    def trouble(self) -> str:
        """Return the words that say why the task has not run to its end."""
        assert self.blocker
        if self.blocker.errors:
            return f"{self.task_id} fails at {self.blocker.name}"
        return f"{self.task_id} is skipped at {self.blocker.name}: {self.blocker.reason}"

    def causes(self) -> list[Finding]:
        """Return the task's errors, marked as structural so that only one item fails with them."""
        errors = self.blocker.errors if self.blocker else []
        return [replace(finding, structural=True) for finding in errors]


class RowOrigins:
    """The runs that have filled one sandbox's tables."""

    def __init__(self) -> None:
        self.runs: list[TaskRows] = []
        self._by_task: dict[str, list[TaskRows]] = {}

    def add(self, rows: TaskRows) -> None:
        self.runs.append(rows)
        self._by_task.setdefault(rows.task_id, []).append(rows)

    @property
    def unfinished(self) -> list[TaskRows]:
        return [run for run in self.runs if run.blocker]

    def of_task(self, task_id: str) -> Origin | None:
        """Return the origin of a task's rows, or None if it has not run here."""
        runs = self._by_task.get(task_id)
        return combine_origins(run.origin for run in runs) if runs else None

    def weakest_of(self, task_ids: Iterable[str]) -> TestedOn | None:
        """Return what rows show that are made from these tasks' rows: no more than the weakest input with a row."""
        kinds: set[TestedOn | None] = set()
        for task_id in task_ids:
            kinds |= {run.tested_on for run in self._by_task.get(task_id, [])} or {TestedOn.NOTHING}
        weakest_first = (TestedOn.MADE_UP, TestedOn.EXAMPLES, TestedOn.REAL, TestedOn.NOTHING)
        return next((kind for kind in weakest_first if kind in kinds), None)

    def of_table(self, oid: int, loaders: Collection[str] = ()) -> Origin | None:
        """Return the origin of a table's rows, or None if no task has written there."""
        origins = [run.origin for run in self.runs if run.task_id in loaders or oid in run.tables]
        return combine_origins(origins) if origins else None

    def unfinished_maker(self, fault: Fault) -> TaskRows | None:
        """Return the unfinished run that would have made the table that a fault finds missing."""
        if not (fault.missing and fault.sqlstate == UNDEFINED_TABLE):
            return None
        return next((run for run in self.unfinished if run.task_id.endswith(f".{fault.missing}")), None)


def combine_origins(origins: Iterable[Origin]) -> Origin:
    """Return the origin of rows that are made from rows of all these origins."""
    distinct = set(origins)
    if distinct == {Origin.REAL}:
        return Origin.REAL
    if distinct & {Origin.REAL, Origin.PARTIAL}:
        return Origin.PARTIAL
    if Origin.MADE_UP in distinct:
        return Origin.MADE_UP
    return Origin.ABSENT


def judge_fault(fault: Fault, involved: Iterable[Origin], origins: RowOrigins) -> Blame:
    """Decide whether a fault is real. `involved` has the origins of all that it may be about, and may be lazy."""
    if origins.unfinished_maker(fault):
        return Blame.OTHER_TASK
    if not isinstance(fault, DataFault | RequestFault):  # no value has caused it
        return Blame.TASK
    if all(origin is Origin.REAL for origin in involved):
        return Blame.TASK
    return Blame.ROWS

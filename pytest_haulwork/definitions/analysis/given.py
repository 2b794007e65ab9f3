"""Which scenarios run before a scenario, on the same database."""

from functools import cached_property, lru_cache

from msgspec import Struct

from pytest_haulwork.definitions.project import Project, TaskFiles, depth_first, shortest_cycle
from pytest_haulwork.definitions.testfiles.testfile import Given, Scenario

_KEPT_PLANS = 16  # enough for a task to find its parent's, since tasks run in dependency order


class Source(Struct, frozen=True, dict=True):
    """A scenario that runs first, to leave rows for another."""

    files: TaskFiles
    scenario: Scenario

    def __hash__(self) -> int:
        return hash(self.key)

    @cached_property
    def key(self) -> str:
        return f"{self.files.task.id}::{self.scenario.name}"

    @cached_property
    def is_usual(self) -> bool:
        """Whether the scenario gives its task's usual rows."""
        return self.scenario.kind == "fed" or self.scenario is self.files.tests.usual


Plan = dict[str, Source]  # by key, in the order of running


def source_named_by(project: Project, given: Given) -> Source | None:
    """Return the scenario that an item of `given` names, or None if there is no such scenario."""
    if not project.has_task(given.task_id):
        return None
    files = project.files(given.task_id)
    if given.scenario is None:
        return Source(files, files.tests.usual)
    scenarios = (*files.tests.offline, files.tests.synthetic)
    return next((Source(files, scenario) for scenario in scenarios if scenario.name == given.scenario), None)


def takes_files_from_others(files: TaskFiles) -> bool:
    """Return whether a task has dependencies, and reads a file that none of its own requests writes."""
    places = [action.origin.place for action in files.task.actions if action.origin]
    own = {fetch.output.place for fetch in files.task.fetches if fetch.output}
    return bool(files.task.depends) and any(place not in own for place in places)


def sources_of(files: TaskFiles, scenario: Scenario) -> list[Source]:
    """Return the scenarios that must run before this one, without those that they need in turn."""
    project = files.project
    if scenario.kind == "written" or scenario.given:
        return [source for given in scenario.given if (source := source_named_by(project, given))]
    if scenario.setup:  # `live.setup`, also in a recording, stands for the other tasks
        return []
    if files.task.depends and project.cycle_through(files.task.id):  # where that rule is switched off
        return []
    parents = [parent for parent in map(project.files, project.depends(files.task.id)) if parent.task.is_active]
    if scenario.kind in ("live", "fed"):
        return [Source(parent, parent.tests.fed) for parent in parents]
    return [Source(parent, parent.tests.usual) for parent in parents]


class Planner:
    """Orders the scenarios that run before others. It keeps recent plans, so that a chain of tasks is walked once."""

    @staticmethod
    @lru_cache(maxsize=4)
    def of(project: Project) -> "Planner":
        return Planner(project)

    def __init__(self, project: Project) -> None:
        self._project = project
        self.outside_circles: set[Source] = set()
        self._recent: dict[str, Plan] = {}
        self._sources: dict[Source, list[Source]] = {}

    @cached_property
    def passes_files(self) -> bool:
        """Whether any task reads a file that another has written."""
        return any(takes_files_from_others(self._project.files(task_id)) for task_id in self._project.task_ids)

    def plan(self, sources: list[Source]) -> Plan:
        """Return the sources and all that they need, each after what it needs. A circle is cut."""
        plan: Plan = {}
        for source in sources:
            own = self._recent.get(source.key) or self._walk(source)
            self._recent[source.key] = own
            plan |= own
        while len(self._recent) > _KEPT_PLANS:
            del self._recent[next(iter(self._recent))]
        return plan

    def _walk(self, start: Source) -> Plan:
        plan: Plan = {}

        def still_needs(source: Source) -> list[Source]:
            if source.key in plan or source.key in self._recent:
                return []
            if source not in self._sources:
                self._sources[source] = sources_of(source.files, source.scenario)
            return self._sources[source]

        for source in depth_first([start], still_needs):
            if source.key not in plan:
                plan.update(self._recent.get(source.key) or {source.key: source})
        return plan


def circle_through(start: Source, outside: set[Source]) -> list[str] | None:
    """Return the keys on a way from a scenario back to itself, or None. `outside` is as in `shortest_cycle`."""
    circle = shortest_cycle(start, lambda source: sources_of(source.files, source.scenario), outside)
    return [source.key for source in circle] if circle else None

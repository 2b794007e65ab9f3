"""Running what a scenario is given, and knowing afterwards where the rows came from."""

from collections.abc import Callable, Iterator
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.core.findings import Finding, NoDatabase, NotRun, SetupFault, listing
from pytest_haulwork.definitions.given import Plan, Planner, Source, sources_of, takes_files_from_others
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.testfile import Scenario
from pytest_haulwork.scenarios.sandbox import Sandbox
from pytest_haulwork.scenarios.session import Session
from pytest_haulwork.scenarios.store import needs_postgres


class Delivery(Struct, frozen=True):
    """What came of one given scenario."""

    task_id: str
    blocker: Outcome | None = None  # the step that failed or could not run
    is_made_up: bool = False  # or built on rows that are
    is_whole: bool = True  # of live rows: none is left out by a sample, a window or a failure

    @property
    def is_sound(self) -> bool:
        return self.blocker is None and not self.is_made_up

    def trouble(self) -> str:
        assert self.blocker
        if self.blocker.errors:
            return f"{self.task_id} fails at {self.blocker.name}"
        return f"{self.task_id} is skipped at {self.blocker.name}: {self.blocker.reason}"

    def causes(self) -> list[Finding]:
        """They are that task's own, so another item need not fail with them again."""
        errors = self.blocker.errors if self.blocker else []
        return [replace(finding, structural=True) for finding in errors]


Deliver = Callable[[Source, "Supply"], Delivery]


def plan_of(session: Session, files: TaskFiles, scenario: Scenario) -> Plan:
    sources = sources_of(files, scenario)
    if not sources:
        return {}
    takes_files = takes_files_from_others(files)
    if not (scenario.given or takes_files or needs_postgres(session, files, scenario)):
        return {}  # it could see nothing of them
    if scenario.kind == "recorded" and not takes_files:
        # A recording stands alone, and needs only the tables that no DDL makes.
        sources = [source for source in sources if source.files.task.sql_actions and not source.files.versions]
    return Planner.of(files.project).plan(sources)


class Supply:
    """The scenarios of a plan, and their deliveries once they have run."""

    def __init__(self, sandbox: Sandbox, files: TaskFiles, scenario: Scenario, plan: Plan) -> None:
        self._sandbox = sandbox
        self._files = files
        self._scenario = scenario
        self.plan = plan
        self.deliveries: list[Delivery] = []

    @cached_property
    def in_postgres(self) -> bool:
        session = self._sandbox.session
        if needs_postgres(session, self._files, self._scenario):
            return True
        return any(needs_postgres(session, source.files, source.scenario) for source in self.plan.values())

    def run(self, deliver: Deliver) -> None:
        """Raises where a scenario that `given` names does not deliver. One that `depends` implies may be lacking."""
        sources = list(self.plan.values())
        if self.in_postgres and self._sandbox.is_plain and not self._passes_files(sources):
            self.deliveries = [layer.note for layer in self._sandbox.bench(list(self.plan)).layers]
        for source in sources[len(self.deliveries) :]:
            with self._sandbox.unwatched():
                self.deliveries.append(deliver(source, self))
        for delivery in self.troubles:
            self._refuse_without(delivery)

    @property
    def troubles(self) -> list[Delivery]:
        return [delivery for delivery in self.deliveries if delivery.blocker]

    def delivered_by(self, task_ids: list[str]) -> list[Delivery]:
        return [delivery for delivery in self.deliveries if delivery.task_id in task_ids]

    def notes(self) -> list[str]:
        troubles = [delivery.trouble() for delivery in self.troubles]
        if not troubles:
            return []
        return [f"{self._scenario.name} lacks some of the rows that it builds on: {listing(troubles, 2)}"]

    def unreported_failures(self) -> Iterator[Finding]:
        """A warning for each dependency whose failure no selected item shows."""
        project = self._files.project
        for delivery in self.troubles:
            causes = delivery.causes()
            if causes and project.folder_of(delivery.task_id) not in self._sandbox.session.selected:
                message = f"{self._scenario.name} runs without the rows that it builds on: {delivery.trouble()}"
                details = (f"{causes[0].where}: {causes[0].message}",)
                yield Finding(
                    self._files.task.source.at("depends"), message, "correct that task", details, warning=True
                )

    def _passes_files(self, sources: list[Source]) -> bool:
        """An earlier scenario's layers hold its rows, but not the files that it left."""
        project = self._files.project
        if any(source.files is self._files for source in sources[-1:]) or takes_files_from_others(self._files):
            return True
        return Planner.of(project).passes_files and any(takes_files_from_others(s.files) for s in sources)

    def _refuse_without(self, delivery: Delivery) -> None:
        assert delivery.blocker
        if delivery.blocker.needs_database:
            raise NoDatabase(delivery.blocker.reason)
        given = self._scenario.given
        named = next((item for item in given if item.task_id == delivery.task_id), None)
        if given and delivery.causes():
            lead = Finding((named or given[0]).where, f"`given` cannot be met, because {delivery.trouble()}:")
            raise SetupFault.of([lead, *delivery.causes()])
        if named:
            raise NotRun(f"`given` cannot be met, because {delivery.trouble()}")

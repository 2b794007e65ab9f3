"""The bases of a run's projects: what they mean for a task's items, and what the summary tells of the change."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from pytest_haulwork.actions.hiding import hide_env_secrets
from pytest_haulwork.checks.upgrade.revisions.base import Base, Change, active_task
from pytest_haulwork.checks.upgrade.revisions.git import NoBase
from pytest_haulwork.core.findings import Fault, Finding
from pytest_haulwork.core.masking import Secrets
from pytest_haulwork.core.process import is_in_ci
from pytest_haulwork.definitions.project import Project, TaskFiles, locate_task
from pytest_haulwork.definitions.task import TEST_FILE
from pytest_haulwork.scenarios.session import Session

NOT_COMPARED = "rows are not compared"
_LEFT_WITHOUT_TASK = "the table is left without a task"


class Bases:
    """The base of each project in a run. Where --haulwork-base names none, production's branch is searched for."""

    def __init__(self, session: Session) -> None:
        self._ref = session.options.base
        self._new_folder = session.folders.new_path
        self._found: dict[Project, Base] = {}
        self.missing: dict[Project, str] = {}  # with the reason

    def of(self, project: Project) -> Base | None:
        """Return the project's base. If it has none, return None and keep the reason in `missing`."""
        if self._ref == "none":
            self.missing[project] = "--haulwork-base is `none`"
        elif project not in self._found and project not in self.missing:
            try:
                self._found[project] = Base(project, self._ref, self._new_folder)
            except NoBase as reason:
                self.missing[project] = str(reason)
        return self._found.get(project)

    def require(self, project: Project) -> None:
        """Raise HaulworkError if the project has no base, or its base cannot be read."""
        base = self.of(project)
        if base is None:
            raise NoBase(self.missing[project])
        if base.changed:
            _ = base.old  # which reads its files


def bases_of(session: Session) -> Bases:
    """Return the bases of this run's projects, which are looked for only once."""
    return session.once("bases", lambda: Bases(session))


def check_against_base(session: Session, files: TaskFiles) -> Iterator[Finding]:
    """Yield the findings of those rules of `definition` that compare with the base."""
    base = None if session.options.audit else bases_of(session).of(files.project)
    if not (base and base.changed):
        return
    from pytest_haulwork.checks.upgrade.revisions.deployed import check_deployed

    yield from check_deployed(base, files)
    if files.has_schema:
        from pytest_haulwork.checks.upgrade.revisions.schemas import check_schemas

        yield from check_schemas(session, base, files)
    if files.task.is_under_dapu and base.is_affected(files.task.id):
        from pytest_haulwork.rules.dapu.project import check_deploy

        yield from check_deploy(files, base.old)


def needs_upgrade(session: Session, files: TaskFiles) -> bool:
    """Whether the task gets the item `upgrade`. Where a base is required and missing, that item says so."""
    if not tries_upgrades(session):
        return False
    if base := bases_of(session).of(files.project):
        return base.is_affected(files.task.id)
    return bool(files.versions or files.project.sql_files) and requires_base(session, files.project)


def requires_base(session: Session, project: Project) -> bool:
    """Whether the run must have a base. In CI, one without would pass every ver/ file untried."""
    if session.options.base == "none" or not tries_upgrades(session):
        return False
    if session.options.rows_from or session.options.base:
        return True
    return is_in_ci() and bool(project.sql_files or any(map(project.versions, project.task_ids)))


def tries_upgrades(session: Session) -> bool:
    """Whether a run of this kind has `upgrade` items."""
    options = session.options
    return not (options.live or options.update or options.audit)


class Review(Struct):
    """One project's base and its list of changes, as the summary shows them."""

    base: str  # a sentence that names the base, or says why there is none
    changes: list[Change] = []
    left_out: int = 0  # the tasks that --haulwork-changed did not keep
    verdict: str = ""  # where the list has no line: that nothing changes, or why nothing was compared
    lacks_base: bool = False  # and needs one, so that the run fails

    def to_json(self) -> str:
        """Return the review as text that an xdist worker can send."""
        return msgspec.json.encode(self).decode()


def merged(texts: Iterable[str]) -> list[Review]:
    """Combine the workers' reviews into one for each base.

    Only a worker that has run an `upgrade` item knows the changes to tables.
    """
    reviews: dict[str, Review] = {}
    for text in texts:
        review = msgspec.json.decode(text, type=Review)
        known = reviews.setdefault(review.base, review)
        known.verdict = review.verdict or known.verdict
        known.changes = list(dict.fromkeys([*known.changes, *review.changes]))
    for review in reviews.values():
        gone = {Change(change.subject, _LEFT_WITHOUT_TASK) for change in review.changes if change.ends_subject}
        kept = [change for change in review.changes if change not in gone]
        # What happens to rows comes first, and stays in the order of the tasks: the cause before its effects.
        review.changes = sorted(kept, key=lambda change: "" if change.is_of_rows else change.subject)
        if review.changes and not review.verdict.startswith(NOT_COMPARED):
            review.verdict = ""
    return list(reviews.values())


def verdict_on(base: Base, has_upgrade_items: bool) -> str:
    """Return the sentence to show if the list of changes is empty. There is none if no `upgrade` item has run."""
    if base.verdict or has_upgrade_items:
        return base.verdict
    return "" if base.revision.remark and not base.changed else "no change to what these tasks load"


def changes_of(base: Base) -> list[Change]:
    """Return the changes that an `upgrade` item has found, and those that the files alone show."""
    changes = [*base.changes_to_tables, *base.changes_to_schemas]
    with suppress(Fault):  # the base cannot be read, which the items say
        changes = _without_old_secrets(base, changes)
        changes += _changes_to_tasks(base)
    return changes


def _without_old_secrets(base: Base, changes: list[Change]) -> list[Change]:
    """Hide the secrets that only the base's test files have in `env`, since the rows come from the base's scenarios."""
    if not any(change.examples for change in changes):
        return changes
    secrets = Secrets()
    for path in base.changed:
        located = locate_task(path.parent) if path.name == TEST_FILE else None
        if located and (deployed := base.deployed(located[1])):
            hide_env_secrets(secrets, deployed)
    return [replace(change, examples=tuple(map(secrets.mask, change.examples))) for change in changes]


def _changes_to_tasks(base: Base) -> Iterator[Change]:
    """The tasks that production runs and the project no longer has, and the tables that they leave."""
    if not base.retired:
        return
    from pytest_haulwork.rules.dapu.project import listed_for_deletion

    project = base.project
    for deployed in base.retired:
        task = deployed.task
        text = "the task is no longer active" if project.has_task(task.id) else "the task is removed"
        if task.is_under_dapu and task.id not in listed_for_deletion(project):
            text += f", but dapu goes on running it until routes/{project.conf.deletions} lists it"
        yield Change(task.id, text)
        has_table = bool(deployed.versions or task.loads)
        loaders = project.tasks_by_table.get((task.schema, task.table), [])
        if has_table and not any(active_task(project, other) for other in loaders):
            yield Change(task.table_name, _LEFT_WITHOUT_TASK)

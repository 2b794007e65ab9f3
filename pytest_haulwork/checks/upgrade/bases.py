"""The bases of a run's projects, and what they mean for a task's items."""

from collections.abc import Iterator

from pytest_haulwork.checks.upgrade.revisions.base import Base
from pytest_haulwork.checks.upgrade.revisions.git import NoBase
from pytest_haulwork.core.environment import is_in_ci
from pytest_haulwork.core.findings import Finding
from pytest_haulwork.definitions.project import Project, TaskFiles
from pytest_haulwork.scenarios.session import Session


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
    if not _is_offline(session):
        return False
    if base := bases_of(session).of(files.project):
        return base.is_affected(files.task.id)
    return bool(files.versions or files.project.sql_files) and requires_base(session, files.project)


def requires_base(session: Session, project: Project) -> bool:
    """Whether the run must have a base. In CI, one without would pass every ver/ file untried."""
    if session.options.base == "none" or not _is_offline(session):
        return False
    if session.options.rows_from or session.options.base:
        return True
    return is_in_ci() and bool(project.sql_files or any(map(project.versions, project.task_ids)))


def _is_offline(session: Session) -> bool:
    options = session.options
    return not (options.live or options.update or options.audit)

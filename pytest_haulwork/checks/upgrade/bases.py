"""The bases of a run's projects, and what they mean for a task's items."""

from collections.abc import Iterator

from pytest_haulwork.checks.upgrade.revisions.base import Bases
from pytest_haulwork.core.environment import is_in_ci
from pytest_haulwork.core.findings import Finding, Position
from pytest_haulwork.definitions.project import Project, TaskFiles
from pytest_haulwork.scenarios.session import Session


def bases_of(session: Session) -> Bases:
    """Return the bases of this run's projects, which are looked for only once."""
    return session.once("bases", lambda: Bases(session.options.base, session.folders.new_path))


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


def missing_base(session: Session, project: Project) -> Finding:
    """Return the error for a project that needs a base and has none."""
    lead = "there is no base (the git revision that production runs), so new ver/ files are not tried on its tables"
    message = f"{lead}: {bases_of(session).missing[project]}"
    remedy = "do that, or pass --haulwork-base=none to go without this check"
    return Finding(Position(str(project.routes)), message, remedy, structural=True)


def _is_offline(session: Session) -> bool:
    options = session.options
    return not (options.live or options.update or options.audit)

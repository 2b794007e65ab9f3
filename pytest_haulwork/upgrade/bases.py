"""The bases of a run's projects, and what they mean for a task's `definition`."""

from collections.abc import Iterator

from pytest_haulwork.core.findings import Finding
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.scenarios.session import Session
from pytest_haulwork.upgrade.revisions.base import Bases


def bases_of(session: Session) -> Bases:
    return session.shared(_new_bases)


def check_against_base(session: Session, files: TaskFiles) -> Iterator[Finding]:
    base = None if session.options.audit else bases_of(session).of(files.project)
    if base and base.changed:
        from pytest_haulwork.upgrade.revisions.deployed import check_deployed

        yield from check_deployed(base, files)


def _new_bases(session: Session) -> Bases:
    return Bases(session.options.base, session.folders.new_path)

"""Comparing a task's schemas with those that it has in the base."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pytest_haulwork.checks.upgrade.revisions.base import Base, Change
from pytest_haulwork.contracts.schemas.changes import SchemaVersion, schema_changes
from pytest_haulwork.contracts.schemas.documents import Documents, Unchecked, is_url
from pytest_haulwork.contracts.schemas.sources import Contracts
from pytest_haulwork.core.findings import Finding, Position
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.scenarios.session import Session


class _OldDocuments(Documents):
    """The documents as the base has them. One that has not changed is not parsed a second time."""

    def __init__(self, base: Base, present: Documents) -> None:
        super().__init__(None)
        self._base = base
        self._present = present

    def load(self, location: str, named_at: Position) -> Any:
        mirror = self._base.mirror
        if is_url(location) or mirror.is_outside(Path(location)):
            raise Unchecked(f"{location} is not in the base")
        path = Path(mirror.as_present(location))
        if self._base.has_changed(path):
            return super().load(str(mirror.mirrored_path(self._base.real_path(path))), named_at)
        return self._present.load(str(path), named_at)


def check_schemas(session: Session, base: Base, files: TaskFiles) -> Iterator[Finding]:
    """Yield `field-drift` for a changed schema, and add each change of a read field to the list of changes."""
    deployed = base.deployed(files.task.id)
    if deployed is None:
        return
    present = session.saved_contracts
    old = session.once(("old schemas", base), lambda: Contracts(_OldDocuments(base, present.documents)))
    for change in schema_changes(SchemaVersion(deployed, old), SchemaVersion(files, present), "the new schema"):
        base.changes_to_schemas.append(Change(files.task.id, change.text))
        if change.finding and not session.options.record:  # that run may be needed to adapt the task
            yield change.finding

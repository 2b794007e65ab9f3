"""An OpenAPI document with both `url` and `file`: how the vendor's differs from the saved one, and saving it again."""

import os
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.contracts.schemas.changes import SchemaChange, SchemaVersion, schema_changes
from pytest_haulwork.contracts.schemas.documents import Unchecked, locate_beside
from pytest_haulwork.core.findings import Fault, listing, short_path
from pytest_haulwork.core.textfiles import replace_file
from pytest_haulwork.definitions.project import Project, TaskFiles
from pytest_haulwork.definitions.restapi import ApiDocument
from pytest_haulwork.rules.codes import is_ignored
from pytest_haulwork.scenarios.session import Session

_REMEDY = "adapt the path or the type, then record again with --haulwork-record, which refreshes `openapi.file`"


def compare_documents(session: Session, files: TaskFiles, outcome: Outcome) -> None:
    """Add to a live run's outcome what the vendor's documents have changed. Recording accepts it, and only lists it."""
    for change in _vendor_changes(session, files):
        if change.finding and not (session.options.record or is_ignored(files, change.finding)):
            outcome.add(replace(change.finding, remedy=_REMEDY))
        else:
            outcome.notes.append(change.text)


def refresh_documents(session: Session, files: TaskFiles) -> list[str]:
    """Save the vendor's documents in their files, each once in a run. Return a note for each that was out of date."""
    notes = [
        session.once(("refresh", path), partial(_refresh, session, files.project, document, path), shared_as=str)
        for path, document in _saved_documents(files).items()
    ]
    return list(filter(None, notes))


def _vendor_changes(session: Session, files: TaskFiles) -> list[SchemaChange]:
    saved = SchemaVersion(files, session.saved_contracts)
    return schema_changes(saved, SchemaVersion(files, session.contracts), "the vendor's present document")


def _saved_documents(files: TaskFiles) -> dict[Path, ApiDocument]:
    """Return the task's documents that have both `url` and `file`, by the real path of the file."""
    return {
        Path(os.path.realpath(locate_beside(document.source.file, document.file))): document
        for fetch in files.task.fetches
        if (document := fetch.document) and document.url and document.file
    }


def _would_miss_drift(session: Session, files: TaskFiles, path: Path) -> bool:
    """Whether a task outside this run has a `field-drift` that refreshing the file would hide."""
    if files.task.folder in session.selected or not files.task.is_active or path not in _saved_documents(files):
        return False
    return any(change.finding and not is_ignored(files, change.finding) for change in _vendor_changes(session, files))


def _refresh(session: Session, project: Project, document: ApiDocument, path: Path) -> str:
    try:
        api = session.contracts.api(document)
    except Unchecked as reason:
        return f"{short_path(path)} was not refreshed: {reason}"
    if api.names_other_files:
        return f"{short_path(path)} was not refreshed, since {api.name} refers to other files: save them all yourself"
    with suppress(Fault):  # the file is missing or damaged
        if session.saved_contracts.api(document).document == api.document:
            return ""
    if others := [task_id for task_id in project.task_ids if _would_miss_drift(session, project.files(task_id), path)]:
        harm = f"that would hide `field-drift` in {listing(others)}"
        return f"{short_path(path)} was not refreshed, since {harm}; record these tasks together"
    path.parent.mkdir(parents=True, exist_ok=True)
    with replace_file(path) as file:
        file.write(api.text_for(path.name).encode())
    return f"refreshed {short_path(path)} from {api.name}"

"""An OpenAPI document with both `url` and `file`: how the vendor's differs from the saved one, and saving it again."""

import os
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.contracts.schemas.changes import SchemaVersion, schema_changes
from pytest_haulwork.contracts.schemas.documents import Unchecked, locate_beside
from pytest_haulwork.core.findings import Fault, short_path
from pytest_haulwork.core.textfiles import replace_file
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.restapi import ApiDocument
from pytest_haulwork.rules.codes import is_ignored
from pytest_haulwork.scenarios.session import Session

_REMEDY = "adapt the path or the type, then record again with --haulwork-record, which refreshes `openapi.file`"


def compare_documents(session: Session, files: TaskFiles, outcome: Outcome) -> None:
    """Add to a live run's outcome what the vendor's documents have changed. Recording accepts it, and only lists it."""
    saved = SchemaVersion(files, session.saved_contracts)
    for change in schema_changes(saved, SchemaVersion(files, session.contracts), "the vendor's present document"):
        if change.finding and not (session.options.record or is_ignored(files, change.finding)):
            outcome.add(replace(change.finding, remedy=_REMEDY))
        else:
            outcome.notes.append(change.text)


def refresh_documents(session: Session, files: TaskFiles) -> list[str]:
    """Save the vendor's documents in their files, each once in a run. Return a note for each that was out of date."""
    notes = []
    for document in (fetch.document for fetch in files.task.fetches):
        if document and document.url and document.file:
            path = Path(os.path.realpath(locate_beside(document.source.file, document.file)))
            notes.append(session.once(("refresh", path), partial(_refresh, session, document, path), shared_as=str))
    return list(filter(None, dict.fromkeys(notes)))


def _refresh(session: Session, document: ApiDocument, path: Path) -> str:
    try:
        api = session.contracts.api(document)
    except Unchecked as reason:
        return f"{short_path(path)} was not refreshed: {reason}"
    if api.names_other_files:
        return f"{short_path(path)} was not refreshed, since {api.name} refers to other files: save them all yourself"
    with suppress(Fault):  # the file is missing or damaged
        if session.saved_contracts.api(document).document == api.document:
            return ""
    path.parent.mkdir(parents=True, exist_ok=True)
    with replace_file(path) as file:
        file.write(api.text_for(path.name).encode())
    return f"refreshed {short_path(path)} from {api.name}"

"""Making a whole tested task, from a URL or from an OpenAPI operation."""

import os
from contextlib import closing
from pathlib import Path
from typing import Any
from unittest.mock import patch

from msgspec import Struct

from pytest_haulwork.core.findings import Fault, Finding
from pytest_haulwork.definitions.project import Project, find_routes
from pytest_haulwork.definitions.task import RECORDING_FILE
from pytest_haulwork.generators.new.draft import Draft, bearer, set_address, set_header, set_json_body
from pytest_haulwork.generators.new.fromdocument import from_document
from pytest_haulwork.generators.new.fromurl import TaskFromUrl
from pytest_haulwork.generators.trials import Edits, reopen_task, require_passing
from pytest_haulwork.scenarios.session import Session


class TaskSource(Struct, frozen=True):
    """What a task is made from: a request to `url`, or else an operation of `openapi`."""

    url: str | None
    openapi: str | None
    operation: str | None
    token_env: str | None
    headers: dict[str, str]
    body: Any  # a JSON value to POST, or None


class NewTask(Struct, frozen=True):
    """A task that was made and has passed its tests."""

    draft: Draft  # with its notes and doubts
    written: list[Path]
    is_recorded: bool
    warnings: list[Finding]


class TaskWouldFail(Fault):
    """A request or a test of the new task has failed, so its files were removed again."""


def make_task(session: Session, task_id: str, source: TaskSource) -> NewTask:
    """Write a task, and run what pytest will run. After an error, every file is as it was."""
    project = Project(find_routes(Path.cwd()) or Path.cwd() / "routes")
    auth = bearer(source.token_env) if source.token_env else None
    with closing(Edits()) as edits:
        draft = Draft(project, task_id, edits)
        if source.url:
            set_address(draft, source.url, auth)
            if source.body is not None:
                set_json_body(draft, source.body)
            for name, value in source.headers.items():
                set_header(draft, name, value)
        else:
            from_document(session, draft, source.openapi or "", source.operation, auth)
        try:
            if source.url:
                with patch.dict(os.environ, draft.variables):
                    TaskFromUrl(session, draft).make()
            with reopen_task(session, project.routes, task_id) as (fresh, files):
                outcomes = require_passing(fresh, files)
        except Fault as fault:
            raise TaskWouldFail.of(fault.findings) from None
        written = edits.paths
        edits.keep()
    if reason := next((outcome.reason for outcome in outcomes if outcome.needs_database), None):
        draft.notes.append(f"ver/001.sql was not tried: {reason}")
    warnings = [warning for outcome in outcomes for warning in outcome.warnings]
    recording = draft.folder / RECORDING_FILE
    is_recorded = recording.exists()
    return NewTask(draft, [*written, recording] if is_recorded else written, is_recorded, warnings)

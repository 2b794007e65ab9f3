"""What a task's live run leaves for the tasks that depend on it, so that it need not run again."""

import hashlib
import os
import shutil
from pathlib import Path

from msgspec import Struct

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.scenarios.checking import Outcomes


class LiveResult(Struct):
    """The part of a live run that goes to xdist's other workers as JSON."""

    outcomes: Outcomes
    secrets: dict[str, str]


class LiveRuns:
    """The outcomes, replies and secrets of each task's live run."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._outcomes: dict[Path, Outcomes] = {}
        self._secrets: dict[Path, dict[str, str]] = {}

    def result_of(self, task: Task, outcomes: Outcomes) -> LiveResult:
        """Return the outcomes of a run in this process, with the secrets that it has kept."""
        return LiveResult(outcomes, self._secrets.get(task.folder, {}))

    def keep_result(self, task: Task, result: LiveResult) -> None:
        """Keep a run's result, which may come from another worker, for the tasks that depend on this one."""
        self._outcomes[task.folder] = result.outcomes
        self._secrets[task.folder] = result.secrets

    def keep_replies(self, context: ActionContext, fetch: RestApi) -> None:
        """Keep the files that a restapi action has saved, for the tasks that depend on this one."""
        kept = self._folder_of(context.task) / str(fetch.number)
        shutil.rmtree(kept, ignore_errors=True)
        kept.mkdir(parents=True)
        if folder := _output_folder(context, fetch):
            _copy_files(folder, kept)

    def restore_replies(self, context: ActionContext, fetch: RestApi) -> None:
        """Put the files that the live run has saved where the action would save them, in place of running it."""
        if folder := _output_folder(context, fetch):
            _copy_files(self._folder_of(context.task) / str(fetch.number), folder)

    def keep_secrets(self, context: ActionContext) -> None:
        """Keep what a live run has learnt to mask, such as a login's token, for the tasks that read its rows."""
        self._secrets[context.task.folder] = context.secrets.labels_by_secret()

    def restore_secrets(self, context: ActionContext, source: Task) -> None:
        """Have a run mask what the live run of `source` has learnt to mask."""
        for secret, label in self._secrets.get(source.folder, {}).items():
            context.secrets.add(secret, label)

    def outcomes_of(self, task: Task) -> Outcomes:
        """Return the outcomes of a task's live run, which must have ended."""
        return self._outcomes[task.folder]

    def _folder_of(self, task: Task) -> Path:
        return self._folder / hashlib.sha256(os.fsencode(task.folder)).hexdigest()


def _output_folder(context: ActionContext, fetch: RestApi) -> Path | None:
    if fetch.output is None:
        return None
    workspace = context.workspace
    return Path(workspace.writable(workspace.path_of(fetch.output.place))).parent


def _copy_files(source: Path, target: Path) -> None:
    for entry in os.scandir(source):
        if entry.is_file():
            shutil.copyfile(entry.path, target / entry.name)

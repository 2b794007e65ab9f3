"""Each task runs live once, however many tasks depend on it and however many workers hold its items."""

import hashlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path

import msgspec

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.core.locks import locked_folder
from pytest_haulwork.definitions.actions.restapi import RestApi
from pytest_haulwork.definitions.task import Task

Outcomes = dict[str, Outcome]


class LiveRuns:
    def __init__(self, folder: Path, is_shared: bool) -> None:
        """`is_shared` says that other processes use the folder too."""
        self._folder = folder
        self._is_shared = is_shared
        self._outcomes: dict[Path, Outcomes] = {}
        self._secrets: dict[Path, dict[str, str]] = {}

    def keep_replies(self, context: ActionContext, fetch: RestApi) -> None:
        """Keep the files that a restapi action has saved, for the tasks that depend on this one."""
        kept = self._folder_of(context.task) / str(fetch.number)
        shutil.rmtree(kept, ignore_errors=True)
        kept.mkdir(parents=True)
        if folder := _output_folder(context, fetch):
            _copy_files(folder, kept)

    def restore_replies(self, context: ActionContext, fetch: RestApi) -> None:
        if folder := _output_folder(context, fetch):
            _copy_files(self._folder_of(context.task) / str(fetch.number), folder)

    def keep_secrets(self, context: ActionContext) -> None:
        """Keep what a live run has learnt to mask, such as a login's token, for the tasks that read its rows."""
        self._secrets[context.task.folder] = context.secrets.labelled()

    def restore_secrets(self, context: ActionContext, source: Task) -> None:
        for secret, label in self._secrets.get(source.folder, {}).items():
            context.secrets.add(secret, label)

    def outcomes_of(self, task: Task) -> Outcomes:
        return self._outcomes[task.folder]

    def once(self, task: Task, run: Callable[[], Outcomes], again: bool = False) -> Outcomes:
        if again or task.folder not in self._outcomes:
            self._outcomes[task.folder] = self._among_workers(task, run, again) if self._is_shared else run()
        return self._outcomes[task.folder]

    def _folder_of(self, task: Task) -> Path:
        return self._folder / hashlib.sha256(os.fsencode(task.folder)).hexdigest()

    def _among_workers(self, task: Task, run: Callable[[], Outcomes], again: bool) -> Outcomes:
        stored = self._folder_of(task) / "outcomes.json"
        with locked_folder(stored.parent):
            if again or not stored.exists():
                outcomes = run()
                stored.write_bytes(msgspec.json.encode((outcomes, self._secrets.get(task.folder, {}))))
            outcomes, secrets = msgspec.json.decode(stored.read_bytes(), type=tuple[Outcomes, dict[str, str]])
        self._secrets[task.folder] = secrets
        return outcomes


def _output_folder(context: ActionContext, fetch: RestApi) -> Path | None:
    if fetch.output is None:
        return None
    workspace = context.workspace
    return Path(workspace.writable(workspace.path_of(fetch.output.place))).parent


def _copy_files(source: Path, target: Path) -> None:
    for entry in os.scandir(source):
        if entry.is_file():
            shutil.copyfile(entry.path, target / entry.name)

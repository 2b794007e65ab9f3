"""Trying a task out: writing files that can be put back, and running it to learn its replies or prove that it works."""

import os
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from pytest_haulwork import HaulworkError
from pytest_haulwork.actions.context import ActionContext, Observer
from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.core.findings import Fault, short_path
from pytest_haulwork.core.textfiles import replace_file
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.definitions.testfiles.testfile import Scenario
from pytest_haulwork.http.client import Exchange
from pytest_haulwork.http.messages import Reply, Request, Transport
from pytest_haulwork.scenarios.run import ScenarioRun
from pytest_haulwork.scenarios.runner import definition_of, start_scenario
from pytest_haulwork.scenarios.sandbox import Sandbox
from pytest_haulwork.scenarios.session import Options, Session
from pytest_haulwork.scenarios.steps import run_steps, scenarios_of, step_names


class Edits:
    """A set of written files. Closing it undoes whatever was written since the last `keep`."""

    def __init__(self) -> None:
        self._before: dict[Path, bytes | None] = {}
        self._new_folders: list[Path] = []

    @property
    def paths(self) -> list[Path]:
        return list(self._before)

    def write(self, path: Path, text: str) -> None:
        """Write a file and its folders, and remember what was there."""
        try:
            self._before.setdefault(path, path.read_bytes() if path.exists() else None)
            self._new_folders += [folder for folder in path.parents if not folder.exists()]
            path.parent.mkdir(parents=True, exist_ok=True)
            _replace(path, text.encode())
        except OSError as error:
            raise HaulworkError(f"{short_path(path)} cannot be written: {error.strerror}") from None

    def keep(self) -> None:
        """Make the changes so far final."""
        self._before.clear()
        self._new_folders.clear()

    def close(self) -> None:
        """Put back each file as it was, and remove the new folders with all that they now hold."""
        for path, content in self._before.items():
            if content is not None:
                _replace(path, content)
                continue
            with suppress(FileNotFoundError, NotADirectoryError):
                path.unlink()
        for folder in self._new_folders:
            shutil.rmtree(folder, ignore_errors=True)
        self.keep()


def _replace(path: Path, content: bytes) -> None:
    with replace_file(os.path.realpath(path)) as file:
        file.write(content)
        if path.exists():
            shutil.copymode(path, file.name)


class CollectedReplies(Observer):
    """The 2xx replies to one action's requests, and the outcome of the last action that ran."""

    outcome: Outcome

    def __init__(self, files: TaskFiles, fetch: RestApi) -> None:
        self.files = files
        self._fetch = fetch
        self.exchanges: list[tuple[Request, Reply]] = []
        self.last: Reply | None = None  # whatever its status

    def exchanged(self, context: ActionContext, fetch: RestApi, exchange: Exchange) -> None:
        reply = exchange.reply
        if fetch is not self._fetch or exchange.request.is_login or not isinstance(reply, Reply):
            return
        self.last = reply
        if reply.ok:
            self.exchanges.append((exchange.request, reply))

    @property
    def replies(self) -> list[Reply]:
        return [reply for _, reply in self.exchanges]


@contextmanager
def start_alone(
    session: Session, files: TaskFiles, scenario: Scenario, *observers: Observer, ignored: frozenset[str] = frozenset()
) -> Iterator[ScenarioRun]:
    """Start a scenario in a sandbox of its own, which is closed afterwards."""
    with closing(Sandbox(session, files.project)) as sandbox:
        yield start_scenario(sandbox, files, scenario, observers=observers, ignored=ignored)


def collect_replies(
    session: Session, files: TaskFiles, scenario: Scenario, fetch: RestApi, ignored: frozenset[str] = frozenset()
) -> CollectedReplies:
    """Run a scenario as far as `fetch`, which is the one sure way to know which replies that action gets."""
    collected = CollectedReplies(files, fetch)
    with start_alone(session, files, scenario, collected, ignored=ignored) as run:
        collected.outcome = run.run_actions(fetch.number)[-1].mask(run.context.secrets)
    return collected


@contextmanager
def reopen_task(
    session: Session, routes: Path, task_id: str, network: Transport | None = None
) -> Iterator[tuple[Session, TaskFiles]]:
    """Open the task as its files are now, in a session that has read nothing yet. With `network`, that one records."""
    with closing(Session(Options(db=session.options.db, live=bool(network), record=bool(network)))) as fresh:
        fresh.plugins = session.plugins
        fresh.transport = network
        yield fresh, fresh.project(routes).files(task_id)


def try_task(session: Session, files: TaskFiles) -> dict[str, list[Outcome]]:
    """Return what pytest would find: in `definition`, and if that passes, in each scenario."""
    definition = definition_of(session, files)
    outcomes = {"definition": [definition]}
    for scenario in scenarios_of(session, files) if definition.status == "passed" else ():
        with closing(Sandbox(session, files.project)) as sandbox:
            steps = run_steps(sandbox, files, scenario, step_names(session, files, scenario))
        outcomes[scenario.name] = list(steps.values())
    return outcomes


def require_passing(session: Session, files: TaskFiles) -> list[Outcome]:
    """Return the outcomes of all the task's items. Raises Fault if any fails."""
    outcomes = [outcome for steps in try_task(session, files).values() for outcome in steps]
    if errors := [error for outcome in outcomes for error in outcome.errors]:
        raise Fault.of(errors)
    return outcomes


class LeftOut(Exception):
    """A task has nothing to export. The text says why."""


def require_definition(session: Session, files: TaskFiles) -> None:
    """Raise Fault if the task's `definition` fails, and LeftOut if it is skipped."""
    definition = definition_of(session, files)
    if definition.errors:
        raise Fault.of(definition.errors)
    if definition.status != "passed":
        raise LeftOut(definition.reason)

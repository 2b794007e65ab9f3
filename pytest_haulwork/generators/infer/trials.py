"""Trying out a change to a task: writing files that can be put back, and running it to prove that they work."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from pytest_haulwork import HaulworkError
from pytest_haulwork.actions.context import ActionContext, Observer
from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.core.findings import Finding, short_path
from pytest_haulwork.core.textfiles import replace_file
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.definitions.testfiles.testfile import Scenario
from pytest_haulwork.http.client import Exchange
from pytest_haulwork.http.messages import Reply, Request, Transport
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
        """The files that were written since the last `keep`."""
        return list(self._before)

    def write(self, path: Path, text: str) -> None:
        """Write a file and its folders, and remember what was there."""
        try:
            self._before.setdefault(path, path.read_bytes() if path.exists() else None)
            self._make_folder(path.parent)
            _replace(path, text.encode())
        except OSError as error:
            raise HaulworkError(f"{short_path(path)} cannot be written: {error.strerror}") from None

    def _make_folder(self, folder: Path) -> None:
        """Make a folder and its parents. Undoing removes each new one, with all that it then holds."""
        for step in reversed((folder, *folder.parents)):
            if not step.exists():
                step.mkdir()
                self._new_folders.append(step)

    def keep(self) -> None:
        """Make the changes so far final."""
        self._before.clear()
        self._new_folders.clear()

    def close(self) -> None:
        """Put back each file as it was, and remove the new folders."""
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

    def __init__(self, fetch: RestApi) -> None:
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
        """The 2xx replies, in their order."""
        return [reply for _, reply in self.exchanges]


def collect_replies(
    session: Session, files: TaskFiles, scenario: Scenario, fetch: RestApi, ignored: frozenset[str] = frozenset()
) -> CollectedReplies:
    """Run a scenario as far as `fetch`, which is the one sure way to know which replies that action gets."""
    collected = CollectedReplies(fetch)
    with (
        closing(Sandbox(session, files.project)) as sandbox,
        closing(start_scenario(sandbox, files, scenario, observers=[collected], ignored=ignored)) as run,
    ):
        collected.outcome = run.run_actions(fetch.number)[-1].mask(run.context.secrets)
    return collected


class _RecordingSession(Session):
    """A live session that records, and sends through the transport that it is given."""

    def __init__(self, db: str | None, network: Transport) -> None:
        super().__init__(Options(db=db, live=True, record=True))
        self._given_network = network

    def network(self) -> Transport:
        return self._given_network


@contextmanager
def reopen_task(
    session: Session, routes: Path, task_id: str, network: Transport | None = None
) -> Iterator[tuple[Session, TaskFiles]]:
    """Open the task as its files are now, in a session that has read nothing yet. With `network`, that one records."""
    db = session.options.db
    with closing(_RecordingSession(db, network) if network else Session(Options(db=db))) as fresh:
        fresh.plugins = session.plugins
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


def findings_in(outcomes: Iterable[Outcome]) -> list[Finding]:
    """Return the errors and warnings of these outcomes."""
    return [finding for outcome in outcomes for finding in (*outcome.errors, *outcome.warnings)]

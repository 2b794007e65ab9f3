"""From the command line's words to tasks and plugins."""

import importlib
import os
import sys
from pathlib import Path

from pytest_haulwork import HaulworkError
from pytest_haulwork.core.findings import suggest
from pytest_haulwork.definitions.project import TaskFiles, find_routes, locate
from pytest_haulwork.scenarios.session import Options, Session


def open_session(plugins: list[str], live: bool) -> Session:
    session = Session(Options(db=None if live else os.environ.get("HAULWORK_DB"), live=live))
    sys.path += [os.getcwd()] if plugins else []
    for name in plugins:
        try:
            session.plugins.register(importlib.import_module(name))
        except ImportError as error:
            raise HaulworkError(f"cannot import the plugin {name}: {error}") from None
    return session


def select_tasks(session: Session, words: list[str]) -> list[TaskFiles]:
    return list({files.task.folder: files for word in words for files in _named_by(session, word)}.values())


def _named_by(session: Session, word: str) -> list[TaskFiles]:
    path = Path(os.path.abspath(word))
    folder = path.parent if path.is_file() else path
    located = locate(folder) if (folder / "haulwork.yaml").exists() else None
    routes = located[0] if located else find_routes(folder if path.exists() else Path.cwd())
    if routes is None:
        raise HaulworkError("there is no routes/ folder here or above: run this inside a project")
    project = session.project(routes)
    if located or project.has_task(word):
        return [project.files(located[1] if located else word)]
    inside = [name for name in project.task_ids if project.folder_of(name).is_relative_to(folder)]
    if not inside:
        raise HaulworkError(f"there is no task `{word}`: {suggest(word, project.task_ids, 'give an id or a folder')}")
    return [project.files(name) for name in inside]

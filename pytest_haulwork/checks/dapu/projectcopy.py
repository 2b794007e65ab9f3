"""The copy of a project that dapu works on. Nothing in it names a real database, folder or log server."""

import os
import re
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any
from urllib.parse import quote

import yaml

from pytest_haulwork.checks.dapu.scope import workbook_name
from pytest_haulwork.core import jsontext, sqltext
from pytest_haulwork.core.findings import SetupFault
from pytest_haulwork.core.sqltext import Statement
from pytest_haulwork.database.tables.memory import table_from_cols
from pytest_haulwork.definitions.actions import Excel
from pytest_haulwork.definitions.keys import PARTS_OF_THE_DAY
from pytest_haulwork.definitions.project import DATABASE_FILES, FOLDER_FILE, Project, TaskFiles
from pytest_haulwork.definitions.task import DEFINITION_FILE
from pytest_haulwork.rules.dapu.project import listed_for_deletion
from pytest_haulwork.rules.files import files_of

_NOT_COPIED = (*DATABASE_FILES, FOLDER_FILE, "drivers.yaml", "conf.yaml")
_REACHING_OUTSIDE = ("REMOTE_LOG_HOST", "REMOTE_LOG_PORT", "APP_NAME")  # keys of conf.yaml; the last names a folder

_MAY_REACH_THE_SERVER = re.compile(r"\b(role|user|group|database|grant|revoke)\b", re.IGNORECASE)
_CREATES_A_ROLE = re.compile(r"create\s+(role|user|group)\b", re.IGNORECASE)
_SERVER_WIDE = ("role", "user", "group", "database")


class ProjectCopy:
    """A project's files below a scratch folder. Each keeps its whole path there, so relative names still work."""

    def __init__(self, scratch: Path, real_root: Path) -> None:
        self._scratch = os.path.realpath(scratch)
        self._real_root = real_root
        self.root = self._path_of(real_root)
        self._workbooks = Path(self._scratch, ".workbooks")  # the folder of every profile in conf/file.yaml
        self.root.mkdir(parents=True, exist_ok=True)

    def _path_of(self, path: str | Path) -> Path:
        return Path(self._scratch + os.path.abspath(path))

    def path_in(self, project: Project, path: str | Path) -> Path:
        """Return the path in the copy for a file of this revision, which may be checked out elsewhere."""
        relative = os.path.relpath(path, project.root)
        is_outside = relative.startswith(f"..{os.sep}..")
        return self._path_of(path if is_outside else self._real_root / relative)

    def workbook_of(self, excel: Excel) -> Path:
        """Return where dapu will look for an action's workbook. Raises SetupFault if that is not in the copy."""
        path = Path(os.path.normpath(self._workbooks / workbook_name(excel)))
        if path.is_relative_to(self._workbooks):
            return path
        message = "the workbook's path leads outside the folder in conf/file.yaml, so dapu would read the real file"
        remedy = "name the folder in conf/file.yaml, and only the file here"
        raise SetupFault(excel.source.at("source"), message, remedy)

    def fill(self, project: Project, left_out: Collection[str], stand_ins: Collection[str]) -> None:
        """Put this revision's files in place of those that are there. `stand_ins` keep only their tables."""
        for name, folder in (("routes", project.routes), ("ver", project.root / "ver")):
            shutil.rmtree(self.root / name, ignore_errors=True)
            _copy_folder(folder, self.root / name, set())
        for files in map(project.files, project.task_ids):
            folder = self.root.joinpath("routes", *files.task.folder.parts[-3:])
            if files.task.id in left_out:
                (folder / DEFINITION_FILE).unlink()
            elif files.task.id in stand_ins:
                _stand_in_for(files, folder)
            else:
                self._copy_files_outside(files)

    def write_conf(self, project: Project, target: dict[str, Any], nowhere: dict[str, Any]) -> None:
        """Write conf/ with `target` as the warehouse. Every other database gets the profile `nowhere`."""
        conf = project.conf
        folder = self.root / "conf"
        folder.mkdir(exist_ok=True)
        self._workbooks.mkdir(exist_ok=True)
        for file in conf.folder.glob("*.yaml"):
            if file.name not in _NOT_COPIED and file.is_file():
                shutil.copyfile(file, folder / file.name)
        settings = {key: value for key, value in conf.file.content.items() if key not in _REACHING_OUTSIDE}
        routes = [project.files(task_id).route.content for task_id in project.active_task_ids]
        # The routes' aliases stand for the profiles where those are not in the checkout.
        routes = [route for route in routes if isinstance(route.get("alias"), str)]
        databases = conf.databases or [route["alias"] for route in routes if route.get("type", "sql") == "sql"]
        folders = conf.folders or [route["alias"] for route in routes if route.get("type", "sql") != "sql"]
        share = {"path": str(self._workbooks)}
        _write(folder / "conf.yaml", settings)
        _write(folder / DATABASE_FILES[0], dict.fromkeys(databases, nowhere | share) | {"target": target})
        _write(folder / FOLDER_FILE, dict.fromkeys(set(folders) - {"target"}, share))

    def _copy_files_outside(self, files: TaskFiles) -> None:
        """Copy the SQL files that the task names outside routes/, such as those that several routes share."""
        for action in files.task.actions:
            for file in files_of(action):
                path = Path(os.path.normpath(file.path))
                if path.is_file() and not path.is_relative_to(files.project.routes):
                    _copy_file(path, self.path_in(files.project, path))


def profile_of(host: str, port: int | str, user: str, password: str, database: str) -> dict[str, Any]:
    """Return a profile for conf/sql.yaml.

    Its parts are escaped, because dapu puts them into a URL as they are, and the host may be a socket's folder.
    """
    address = f"[{host}]" if ":" in host else quote(host, safe="")
    secret = quote(password, safe="")
    return {"driver": "pg", "host": address, "port": port, "username": user, "password": secret, "database": database}


def _stand_in_for(files: TaskFiles, folder: Path) -> None:
    """Have dapu make the table of a task that it does not run, since its own tasks may read that."""
    task = files.task
    is_running = task.is_active or task.id not in listed_for_deletion(files.project)
    schedule = dict.fromkeys(PARTS_OF_THE_DAY, is_running) | {"priority": 1}
    _write(folder / DEFINITION_FILE, {"actions": [], "depends": list(task.depends), "run": schedule})
    if not task.is_under_dapu:
        _write(folder.parents[1] / "route.yaml", {"name": task.route})
    if not files.project.has_ddl(task) and (script := table_from_cols(task)):
        (folder / "ver").mkdir(exist_ok=True)
        (folder / "ver" / "001.sql").write_text(script.text)


def _copy_folder(source: Path, target: Path, above: set[str]) -> None:
    """Copy a folder, following links, so that nothing in the copy leads back to a real file."""
    real = os.path.realpath(source)
    if real in above or not os.path.isdir(real):
        return
    target.mkdir(exist_ok=True)
    for entry in sorted(os.scandir(source), key=lambda entry: entry.name):
        if entry.is_dir() and entry.name != "__pycache__":
            _copy_folder(Path(entry.path), target / entry.name, above | {real})
        elif entry.is_file():
            _copy_file(Path(entry.path), target / entry.name)


def _copy_file(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.suffix == ".sql":
        text = source.read_bytes().decode(errors="surrogateescape")
        target.write_bytes(without_server_wide(text).encode(errors="surrogateescape"))
    else:
        shutil.copyfile(source, target)


def _write(path: Path, content: dict[str, Any]) -> None:
    """Write a YAML file. An empty one must not be `{}`, because dapu joins the texts of two files of profiles."""
    plain = yaml.safe_load(jsontext.dumps(content))
    path.write_text(yaml.safe_dump(plain) if plain else "")


def without_server_wide(text: str) -> str:
    """Return the SQL without its statements about roles and databases, and with its line numbers unchanged.

    Roles belong to the whole server, so they exist already. Production's database has another name here.
    """
    if not _MAY_REACH_THE_SERVER.search(text):
        return text
    for statement in reversed(list(sqltext.statements(text))):
        end = statement.offset + len(statement.text)
        text = text[: statement.offset] + _in_place_of(statement) + text[end:]
    return text


def _in_place_of(statement: Statement) -> str:
    if _is_server_wide(statement):
        return "SELECT" + "\n" * statement.text.count("\n")
    if statement.verb == "do" and _CREATES_A_ROLE.search(statement.text):
        attempt = f"EXECUTE $block${statement.text}$block$"
        return f"DO $again$ BEGIN {attempt}; EXCEPTION WHEN duplicate_object THEN NULL; END $again$"
    return statement.text


def _is_server_wide(statement: Statement) -> bool:
    words = [*statement.words, "", ""]
    if statement.verb in ("create", "alter", "drop"):
        return words[1] in _SERVER_WIDE and words[2] != "mapping"
    if statement.verb in ("grant", "revoke", "comment"):
        return "on" not in words or words[words.index("on") + 1] in ("database", "role")
    return False

"""What is stored about saved replies: the user's state folder, and the note that a load leaves beside its files.

The state folder holds each run's work files, and keeps the reads that were not loaded.
A run's folder is `haulwork/replies/DATABASE/TIME-TASK`. While it holds a whole read, it also holds `run.json`.
"""

import hashlib
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec import Struct

from pytest_haulwork.actions.replies.files import INDEX_START
from pytest_haulwork.core.folders import state_folder
from pytest_haulwork.core.textfiles import replace_file
from pytest_haulwork.definitions.actions import JsonLoad
from pytest_haulwork.definitions.project import Project
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.definitions.window import Window

if TYPE_CHECKING:
    from pytest_haulwork.database.sql.database import Database

FORMAT = 1
KEPT_FOR = timedelta(days=30)
LOADING = ".loading"
MANIFEST = "run.json"
COPY = "read.json"  # the reply or the index, in the folder of a read that was copied from its pointer

_STAMP = "%Y%m%dT%H%M%S.%fZ"
_RUN_FOLDER = re.compile(r"(\d{8}T\d{6}\.\d{6}Z)-(.+)")
_PRIVATE = 0o700
_LONGEST_EMPTY_LIST = 16  # bytes
# After a restart, or on another server, the same number may be another transaction's.
_SERVER = "current_database() || ' ' || extract(epoch FROM pg_postmaster_start_time())"


class Manifest(Struct, kw_only=True):
    """The content of `run.json`: how far a run has come, and which whole reads wait in its folder."""

    format: int = FORMAT
    window: Window | None = None  # None where the task uses none, or where it is unknown
    was_loaded: bool = False  # the window, before this run read it again
    actions: list[str] = []  # each action's `do`
    done: int = 0  # the number of the last action that was completed
    files: dict[str, str] = {}  # each whole read: from its pointer's path in the project to its name in the folder
    overtaken: bool = False  # whether a later read has been loaded

    @staticmethod
    def before(task: Task, load: JsonLoad, window: Window | None) -> "Manifest":
        """Return the manifest of a run that has come as far as this load."""
        return Manifest(window=window, actions=[action.do for action in task.actions], done=load.number - 1)

    def is_obsolete(self, is_loaded: Callable[[Window], bool]) -> bool:
        """Whether the window has been loaded since this run read it."""
        # A merge reads its last window again, and the earlier load of that window says nothing about such a read.
        if self.window is None or (self.was_loaded and not self.overtaken):
            return False
        return is_loaded(self.window)


class PointerNote(Struct):
    """The window of a read that a run has put at a shared pointer. dapu's format has no field for it."""

    window: Window | None
    modified: int  # the file's time in nanoseconds


class RunFolder(Struct):
    """The folder of one run's work files. If the run fails, the folder stays as a kept read."""

    path: Path
    started: datetime

    def read_manifest(self) -> Manifest | None:
        """Return the manifest, or None if nothing is kept here. Raises ValueError for a later format or damage."""
        try:
            manifest = msgspec.json.decode((self.path / MANIFEST).read_bytes(), type=Manifest)
        except FileNotFoundError:
            return None
        if manifest.format > FORMAT:
            raise ValueError(f"its format is {manifest.format}")
        return manifest

    def write_manifest(self, manifest: Manifest) -> None:
        """Write the manifest, or delete it if no read waits."""
        if not manifest.files:
            (self.path / MANIFEST).unlink(missing_ok=True)
            return
        self.path.mkdir(exist_ok=True)
        with replace_file(self.path / MANIFEST) as file:
            file.write(msgspec.json.encode(manifest))

    def holds_records(self, manifest: Manifest) -> bool:
        """Whether a file of the manifest has a record. A read of empty lists is not worth keeping."""
        return any(_has_records(self.path / name) for name in manifest.files.values())

    def mark_overtaken(self) -> None:
        """Note that a later read has been loaded, so that this one must not overwrite its rows."""
        manifest = self.read_manifest()
        if manifest and not manifest.overtaken:
            manifest.overtaken = True
            self.write_manifest(manifest)

    def remove(self) -> None:
        """Delete the folder. The manifest goes first, so that a kill leaves nothing that passes for a whole read."""
        with suppress(OSError):
            (self.path / MANIFEST).unlink()
        shutil.rmtree(self.path, ignore_errors=True)


class StateFolder:
    """The part of the state folder that belongs to one database."""

    def __init__(self, database: "Database") -> None:
        replies = state_folder() / "replies"
        self._path = replies / _folder_name_of(database)
        replies.mkdir(_PRIVATE, exist_ok=True)
        self._path.mkdir(_PRIVATE, exist_ok=True)
        # The reads of every task and database expire here, since some of those are never run again.
        limit = datetime.now(UTC) - KEPT_FOR
        for parent in replies.iterdir():
            with suppress(OSError, ValueError):
                for _, folder in _run_folders(parent):
                    if folder.started < limit:
                        folder.remove()

    def new_folder(self, task_id: str) -> RunFolder:
        """Return a folder for a run that starts now. It is made when something is written to it."""
        started = datetime.now(UTC)
        return RunFolder(self._path / f"{started:{_STAMP}}-{task_id}", started)

    def write_pointer_note(self, path: str, window: Window | None) -> None:
        """Note that a run for this database has just put the read of this window at a shared pointer."""
        with replace_file(self._pointer_note_path(path)) as file:
            file.write(msgspec.json.encode(PointerNote(window, os.stat(path).st_mtime_ns)))

    def pointer_note(self, path: str) -> PointerNote | None:
        """Return the note about the file at a shared pointer.

        There is none if another program, or a run for another database, has written the file.
        """
        with suppress(FileNotFoundError, ValueError):
            note = msgspec.json.decode(self._pointer_note_path(path).read_bytes(), type=PointerNote)
            if note.modified == os.stat(path).st_mtime_ns:
                return note
        return None

    def _pointer_note_path(self, path: str) -> Path:
        return self._path / f"pointer-{hashlib.sha256(os.fsencode(path)).hexdigest()[:16]}.json"

    def folders_of(self, task_id: str) -> list[RunFolder]:
        """Return a task's run folders, the oldest first."""
        return [folder for owner, folder in _run_folders(self._path) if owner == task_id]


class LoadNote(Struct):
    """The content of `FILE.loading`, which names a load's transaction and its reply files.

    A run may be killed between the commit and the deletion of those files. The next run asks PostgreSQL whether
    the transaction was committed, and so does not add the rows again.
    """

    server: str
    transaction: int
    files: set[tuple[int, int, int]]

    def lists(self, file: str) -> bool:
        return _fingerprint(file) in self.files


def write_load_note(database: "Database", pointer: str, files: list[str]) -> None:
    """Note that the open transaction loads these files."""
    [(server, transaction)] = database.execute(f"SELECT {_SERVER}, txid_current()").fetchall()
    with replace_file(pointer + LOADING) as file:
        file.write(msgspec.json.encode(LoadNote(server, transaction, set(map(_fingerprint, files)))))


def committed_load_note(database: "Database", pointer: str) -> LoadNote | None:
    """Return the pointer's note if its load is known to be committed. In doubt, a row twice beats a row lost."""
    try:
        note = msgspec.json.decode(Path(pointer + LOADING).read_bytes(), type=LoadNote)
    except (FileNotFoundError, msgspec.DecodeError):
        return None
    query = f"SELECT CASE WHEN {_SERVER} = %s THEN txid_status(%s) END"
    status = database.execute(query, (note.server, note.transaction)).fetchall()
    return note if status == [("committed",)] else None


def _fingerprint(file: str) -> tuple[int, int, int]:
    """Return what identifies a file. It stays when a reply is moved, and changes when another takes its name."""
    status = os.stat(file)
    return status.st_ino, status.st_mtime_ns, status.st_size


def _has_records(file: Path) -> bool:
    if not file.is_file():
        return False
    with open(file, "rb") as opened:
        start = opened.read(_LONGEST_EMPTY_LIST)
    if start.startswith(INDEX_START):
        return any(map(_has_records, file.parent.glob("restapi_*.json")))
    return b"".join(start.split()) != b"[]"


def path_in_project(project: Project, path: str) -> str:
    """Return a path as a manifest writes it: relative if it can be, so that another checkout finds the read."""
    return os.path.relpath(path, project.root) if Path(path).is_relative_to(project.root) else path


def _run_folders(parent: Path) -> Iterator[tuple[str, RunFolder]]:
    for name in sorted(os.listdir(parent)):
        if match := _RUN_FOLDER.fullmatch(name):
            yield match[2], RunFolder(parent / name, datetime.fromisoformat(match[1]))


def _folder_name_of(database: "Database") -> str:
    """Return the name of a database's folder.

    The address tells a server from its clone, and the cluster's id tells two servers behind one tunnel apart.
    """
    import psycopg

    cluster = None
    with suppress(psycopg.errors.InsufficientPrivilege, psycopg.errors.UndefinedFunction):
        [(cluster,)] = database.execute("SELECT system_identifier FROM pg_control_system()").fetchall()
    info = database.connection.info
    host = "localhost" if info.host in ("127.0.0.1", "::1") else info.host.lower()
    digest = hashlib.sha256(repr((host, info.port, info.dbname, cluster)).encode()).hexdigest()
    return f"{re.sub(r'[^A-Za-z0-9_]', '_', info.dbname)}-{digest[:16]}"

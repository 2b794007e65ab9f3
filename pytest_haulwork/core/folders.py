"""Folders that outlast a run: making them private to their user, and locking them between processes."""

import os
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pytest_haulwork import HaulworkError

_PRIVATE = 0o700


def user_folder(variable: str, usual: str) -> Path:
    """Return our folder under the one that an XDG variable names, or else under the usual one."""
    root = os.environ.get(variable, "")
    return Path(root if os.path.isabs(root) else os.path.expanduser(usual), "haulwork")


def make_private(folder: Path) -> bool:
    """Create a folder that only this user may enter, and return whether it now is one. Raises OSError."""
    if not folder.is_absolute():  # the user has no home
        return False
    folder.mkdir(_PRIVATE, parents=True, exist_ok=True)
    owners = {folder.lstat().st_uid, folder.stat().st_uid}
    if owners != {os.geteuid()}:
        return False
    if stat.S_IMODE(folder.stat().st_mode) != _PRIVATE:
        folder.chmod(_PRIVATE)
    return os.access(folder, os.W_OK)


def state_folder() -> Path:
    """Return the state folder. A user without a home to write in, as in many containers, gets a temporary one."""
    usual = user_folder("XDG_STATE_HOME", "~/.local/state")
    spare = Path(tempfile.gettempdir(), f"haulwork-state-{os.geteuid()}")
    for folder in (usual, spare):
        with suppress(OSError):
            if make_private(folder):
                return folder
    raise HaulworkError(f"nothing can be saved in {usual} or {spare}; set XDG_STATE_HOME to a folder of your own")


@contextmanager
def locked_folder(folder: Path, before_waiting: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Create a folder and hold its lock. `before_waiting` is called if another process has the lock."""
    import fcntl  # not on Windows, where offline tests still work

    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            before_waiting()
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)

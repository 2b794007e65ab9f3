"""A private PostgreSQL server, started from the machine's programs."""

import glob
import hashlib
import locale
import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import IO, Any

from pytest_haulwork import HaulworkError
from pytest_haulwork.core.findings import NoDatabase
from pytest_haulwork.core.folders import locked_folder, make_private, user_folder
from pytest_haulwork.core.textfiles import replace_file

_HOW_TO_INSTALL = (
    "install PostgreSQL (`apt-get install postgresql`, `dnf install postgresql-server postgresql-contrib` or "
    "`brew install postgresql@17`), or name a disposable server with --haulwork-db=URL"
)
_SUPERUSER = "haulwork"

_USUAL_PLACES = (
    "/usr/lib/postgresql/*/bin",
    "/usr/pgsql-*/bin",
    "/usr/libexec/postgresql*",
    "/opt/homebrew/opt/postgresql*/bin",
    "/usr/local/opt/postgresql*/bin",
    "/Applications/Postgres.app/Contents/Versions/*/bin",
)
_START_SECONDS = 60
_MAX_SOCKET_FOLDER = 60  # a socket's whole path may be only about 100 bytes

# The shell outlives us: when its input closes, even because we were killed, it stops the server and cleans up.
# Its output is the archive of a new data folder, which it reads or writes as $5 says.
_SUPERVISOR = """
exec 3<&0 4>&1 </dev/null >&2
make_data_folder() {
    if [ "$5" = unpack ]; then
        mkdir -m 700 "$2/data" && tar -xf - -C "$2/data" <&4
    else
        "$1/initdb" -D "$2/data" -U "$3" $4 >/dev/null || return
        [ "$5" = pack ] && tar -cf - -C "$2/data" . >&4 && echo "the archive is whole"
        true
    fi
}
make_data_folder "$@" && {
    "$1/postgres" -D "$2/data" -k "$2" -p 5432 -c listen_addresses= -c fsync=off -c synchronous_commit=off \\
        -c full_page_writes=off -c wal_level=minimal -c max_wal_senders=0 -c autovacuum=off -c jit=off \\
        -c max_locks_per_transaction=256 -c timezone=UTC -c work_mem=64MB \\
        -c log_min_messages=fatal &
    server=$!
    (cat <&3; while kill -QUIT $server; do sleep 0.2; done) >/dev/null 2>&1 &
    wait $server
}
rm -rf "$2"
"""

# initdb notes the machine's locales, and the versions of the libraries that sort.
_SYSTEM_FILES = ("/usr/lib/locale", "/usr/lib/locale/locale-archive", "/etc/ld.so.cache")


def find_programs(version: int | None = None) -> Path | None:
    """Return the folder of initdb and postgres: HAULWORK_PG_BIN, else that version, else PATH, else the newest."""
    if configured := os.environ.get("HAULWORK_PG_BIN"):
        folders = [configured]
    else:
        found = (folder for pattern in _USUAL_PLACES for folder in glob.glob(pattern))
        folders = sorted(found, key=lambda folder: [int(n) for n in re.findall(r"\d+", folder)], reverse=True)
        on_path = filter(None, (shutil.which("initdb", path=folder) for folder in os.get_exec_path()))
        folders[:0] = [os.path.dirname(os.path.realpath(initdb)) for initdb in on_path]
    with_initdb = [folder for folder in dict.fromkeys(folders) if shutil.which("initdb", path=folder)]
    complete = [Path(folder).absolute() for folder in with_initdb if shutil.which("postgres", path=folder)]
    if version and len(complete) > 1:
        return next((folder for folder in complete if _version_of(folder) == version), complete[0])
    return next(iter(complete), None)


@cache
def _version_of(programs: Path) -> int | None:
    with suppress(OSError):
        said = subprocess.run([programs / "postgres", "--version"], capture_output=True, text=True, check=False).stdout
        if number := re.search(r"\) (\d+)", said):
            return int(number[1])
    return None


class PrivateServer:
    """A throwaway server on a Unix socket. It starts in the background, in the given version if that is installed."""

    def __init__(self, version: int | None = None) -> None:
        programs = find_programs(version)
        if programs is None or os.name != "posix":
            raise NoDatabase(f"SQL needs PostgreSQL, and none was found: {_HOW_TO_INSTALL}")
        self.programs = programs
        self._options = f"-A trust -E UTF8 --locale=C {_unicode_option()} --no-sync"
        self._cache = _cache_path(programs, f"{_SUPERUSER} {self._options}")
        cached = None
        with suppress(OSError):
            cached = self._cache.open("rb") if self._cache else None
        self._start(cached)

    def _start(self, cached: IO[bytes] | None) -> None:
        user = _unprivileged_user()
        self.folder = tempfile.mkdtemp(prefix="haulwork-pg-", dir=_temp_root(bool(user)))
        if user:
            os.chown(self.folder, user["user"], user["group"])
        self._use_of_archive = "unpack" if cached else "pack" if self._cache else ""
        self._archive = cached or tempfile.TemporaryFile()  # noqa: SIM115 - open until stop()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        arguments = [str(self.programs), self.folder, _SUPERUSER, self._options, self._use_of_archive]
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", _SUPERVISOR, "haulwork", *arguments],
            stdin=subprocess.PIPE,
            stdout=self._archive,
            stderr=self._log,
            cwd="/",
            env={name: value for name, value in os.environ.items() if not name.startswith(("PG", "LC_", "LANG"))}
            | {"LC_ALL": "C"},
            start_new_session=True,  # Ctrl-C is for pytest, which then stops the server in order
            **user,
        )

    @property
    def settings(self) -> dict[str, str]:
        """The connection settings, which override any PG variables."""
        plain = {"hostaddr": "", "sslmode": "disable", "gssencmode": "disable", "target_session_attrs": "any"}
        return {"host": self.folder, "port": "5432", "user": _SUPERUSER, "dbname": "postgres", **plain}

    def wait_until_ready(self) -> None:
        """Wait until the server accepts connections. Raises HaulworkError if it does not start."""
        deadline = time.monotonic() + _START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(FileNotFoundError):
                if "\nready" in Path(self.folder, "data", "postmaster.pid").read_text():
                    return
            time.sleep(0.003)
        if self._cache and self._use_of_archive == "unpack":  # it may be damaged
            self.stop()
            with suppress(OSError):
                self._cache.unlink()
            self._start(None)
            self.wait_until_ready()
            return
        self._use_of_archive = ""
        said = " ".join(self._logged().replace("the archive is whole\n", "").splitlines()[-4:])
        hint = "As root, its programs must be readable by the user nobody. " if _unprivileged_user() else ""
        remedy = "Correct that, or name another server with --haulwork-db=URL"
        raise HaulworkError(f"the PostgreSQL in {self.programs} did not start: {said.rstrip('.')}. {hint}{remedy}")

    def stop(self) -> None:
        """Stop the server and remove its files."""
        self._process.communicate()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)  # the supervisor's last `sleep`
        if self._cache and self._use_of_archive == "pack" and "the archive is whole" in self._logged():
            _keep(self._archive, self._cache)
        self._archive.close()
        self._log.close()

    def _logged(self) -> str:
        self._log.seek(0)
        return self._log.read().decode(errors="replace")


def _unprivileged_user() -> dict[str, Any]:
    """Return the arguments that make Popen run as nobody if we are root, since PostgreSQL refuses root."""
    if os.geteuid() != 0:
        return {}
    import pwd

    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


def _temp_root(for_other_user: bool) -> str:
    root = Path(tempfile.gettempdir()).resolve()
    reachable = not for_other_user or all(folder.stat().st_mode & 0o001 for folder in (root, *root.parents))
    usable = reachable and re.fullmatch(rf"[\w/.-]{{1,{_MAX_SOCKET_FOLDER}}}", str(root), re.ASCII)
    return str(root) if usable else "/tmp"


def _unicode_option() -> str:
    """Return initdb's option for Unicode letters. In the C locale, upper('õ') would stay 'õ'."""
    before = locale.setlocale(locale.LC_CTYPE)
    for name in ("C.UTF-8", "en_US.UTF-8"):
        with suppress(locale.Error):
            locale.setlocale(locale.LC_CTYPE, name)
            locale.setlocale(locale.LC_CTYPE, before)
            return f"--lc-ctype={name}"
    return ""


def _cache_path(programs: Path, options: str) -> Path | None:
    """Return where the result of initdb is kept as an archive, since unpacking it is ten times as fast.

    A cache that cannot be used only costs time, so that gives None.
    """
    folder = user_folder("XDG_CACHE_HOME", "~/.cache")
    with suppress(OSError):
        nearest = next(parent for parent in folder.absolute().parents if parent.exists())
        # Another user owns it under `sudo -E`. Root's files there would be in their way.
        if nearest.stat().st_uid in (0, os.geteuid()) and make_private(folder):
            files = filter(os.path.exists, [programs / "initdb", programs / "postgres", *map(Path, _SYSTEM_FILES)])
            states = [(status.st_size, status.st_mtime_ns) for status in map(os.stat, files)]
            return folder / f"initdb-{_digest([programs, options])}-{_digest(states)}.tar"
    return None


def _keep(archive: IO[bytes], path: Path) -> None:
    """Store the archive in place of those of older programs. Other runs see all of it or none."""
    with suppress(OSError), locked_folder(path.parent):
        if path.exists():
            return
        for outdated in path.parent.glob(f"{path.name.rpartition('-')[0]}-*"):
            outdated.unlink()
        with replace_file(path) as copy:
            archive.seek(0)
            shutil.copyfileobj(archive, copy)


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]

"""Finding dapu, and running it in a process of its own, which asks us for all that lies outside it."""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

import pytest_haulwork
from pytest_haulwork import HaulworkError
from pytest_haulwork.checks.dapu.driver import messages
from pytest_haulwork.checks.dapu.driver.messages import Deploy, Deployed, HttpRequest, JobEnded
from pytest_haulwork.checks.dapu.night import TwinNight

KNOWN_VERSION = "0.8.10"  # the one that the rules about dapu were checked against
VARIABLE = "HAULWORK_DAPU_PYTHON"

_HOW_TO_INSTALL = (
    f"run `pip install dapu=={KNOWN_VERSION}` in Python 3.12 or later, "
    f"and set {VARIABLE} to that Python if it is not the one that runs pytest"
)
_ASK = "import sys; from importlib.metadata import version; print(version('dapu'), sys.version_info >= (3, 12))"

# Only our own package is taken from our folder: its other libraries may be built for another Python.
_START = """import sys
sys.path.insert(0, sys.argv[1])
import pytest_haulwork
del sys.path[0]
from pytest_haulwork.checks.dapu.driver.main import main
main()"""
# What Python itself needs. dapu would send its log and its notices wherever other variables say.
_KEPT_VARIABLES = ("PATH", "PYTHONHOME", "LD_LIBRARY_PATH")


class InstalledDapu(Struct, frozen=True):
    """A Python that has dapu, and dapu's version there."""

    python: str
    version: str


def find_dapu() -> InstalledDapu:
    """Return the installed dapu, or raise a HaulworkError that says how to install it."""
    if os.name != "posix":
        raise HaulworkError("dapu can be run only on Linux and macOS")
    python = os.environ.get(VARIABLE) or sys.executable
    if os.sep in python:  # it will start in another folder
        python = os.path.abspath(python)
    return _dapu_of(python)


@lru_cache(maxsize=1)
def _dapu_of(python: str) -> InstalledDapu:
    try:
        answer = subprocess.run([python, "-c", _ASK], capture_output=True, text=True, cwd=os.sep, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        raise HaulworkError(f"{VARIABLE} names {python}, which does not start: {_HOW_TO_INSTALL}") from None
    version, _, is_new_enough = answer.strip().partition(" ")
    if not version:
        raise HaulworkError(f"{python} has no dapu: {_HOW_TO_INSTALL}")
    if is_new_enough != "True":
        raise HaulworkError(f"{python} is too old for dapu's database driver: {_HOW_TO_INSTALL}")
    return InstalledDapu(python, version)


class DapuProcess:
    """The process that runs dapu. It starts at once, so that dapu is imported while its database is made."""

    def __init__(self, dapu: InstalledDapu, scratch: Path, variables: dict[str, str]) -> None:
        """`scratch` is the only folder that it may write to. Of our own variables it gets none but `variables`."""
        self._dapu = dapu
        self._scratch = os.path.realpath(scratch)
        temporary = os.path.join(self._scratch, ".temporary")
        os.makedirs(temporary, exist_ok=True)
        environment = {name: os.environ[name] for name in _KEPT_VARIABLES if name in os.environ}
        environment |= {"HOME": temporary, "TMPDIR": temporary, "PYTHONUTF8": "1", "PYTHONDONTWRITEBYTECODE": "1"}
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 - open until close()
        self._process = subprocess.Popen(
            [dapu.python, "-P", "-c", _START, str(Path(pytest_haulwork.__path__[0]).parent)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._output,
            cwd=temporary,
            env=environment | variables,
            start_new_session=True,  # so that all that it starts can be ended with it
        )

    def open_project(self, project: Path, import_paths: list[str], job_seconds: int) -> None:
        """Tell dapu its project, where the project's agents are, and how long a job may take."""
        self._send(messages.Setup(os.path.realpath(project), self._scratch, import_paths, job_seconds))

    def deploy(self, deploy: Deploy) -> Deployed:
        """Run dapu's enabler and registrar on the project's files as they now are."""
        self._send(deploy)
        return msgspec.convert(self._receive()[1], Deployed)

    def night(self, host: TwinNight) -> messages.NightEnded:
        """Run each task that dapu would start within a day. `host` serves its jobs, and learns how they end."""
        self._send(messages.RunJobs())
        while True:
            name, fields = self._receive()
            if name == "JobStarts":
                self._send(host.start_job(fields["task_id"]))
            elif name == "HttpRequest":
                self._send(host.answer(msgspec.convert(fields, HttpRequest)))
            elif name == "JobEnded":
                host.end_job(msgspec.convert(fields, JobEnded))
                self._send(messages.RunJobs())
            else:
                return msgspec.convert(fields, messages.NightEnded)

    def close(self) -> None:
        """Kill the process, with all that it has started."""
        if self._process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        with suppress(BrokenPipeError):
            self._process.communicate()
        self._output.close()

    def _send(self, message: object) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):  # the next answer is missing then, and that tells why
            messages.send(self._process.stdin, message)

    def _receive(self) -> tuple[str, dict[str, Any]]:
        assert self._process.stdout
        with suppress(EOFError):
            return messages.receive(self._process.stdout)
        status = self._process.wait()
        self._output.seek(0)
        lines = self._output.read().decode(errors="replace").strip().splitlines()
        said = f"dapu's process has ended with status {status}: {lines[-1] if lines else 'it gave no reason'}"
        if self._dapu.version != KNOWN_VERSION:
            said += f". This is dapu {self._dapu.version}: try {KNOWN_VERSION}"
        raise HaulworkError(said)

"""Running dapu in a process of its own, which asks us for all that lies outside it."""

import os
import signal
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import quote

import msgspec

import pytest_haulwork
from pytest_haulwork import HaulworkError
from pytest_haulwork.checks.dapu.driver import messages
from pytest_haulwork.checks.dapu.driver.messages import Deploy, Deployed, HttpReply, HttpRequest, JobEnded, JobInputs
from pytest_haulwork.checks.dapu.installed import KNOWN_VERSION, InstalledDapu

# Only our own package is taken from our folder: its other libraries may be built for another Python.
_START = """import sys
sys.path.insert(0, sys.argv[1])
import pytest_haulwork
del sys.path[0]
from pytest_haulwork.checks.dapu.driver.main import main
main()"""
# What Python itself needs. dapu would send its log and its notices wherever other variables say.
_KEPT_VARIABLES = ("PATH", "PYTHONHOME", "LD_LIBRARY_PATH")


class JobHost(Protocol):
    """What dapu's process calls on during a night."""

    def start_job(self, task_id: str) -> JobInputs:
        """Return the inputs for a job that is about to start."""

    def answer(self, request: HttpRequest) -> HttpReply:
        """Answer a request of the running job."""

    def end_job(self, job: JobEnded) -> None:
        """Take note of how a job has ended."""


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

    def night(self, host: JobHost) -> messages.NightEnded:
        """Run each task that dapu would start within a day."""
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


def profile_of(host: str, port: int | str, user: str, password: str, database: str) -> dict[str, Any]:
    """Return a profile for conf/sql.yaml.

    Its parts are escaped, because dapu puts them into a URL as they are, and the host may be a socket's folder.
    """
    address = f"[{host}]" if ":" in host else quote(host, safe="")
    secret = quote(password, safe="")
    return {"driver": "pg", "host": address, "port": port, "username": user, "password": secret, "database": database}

"""The private server, in processes of their own."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from kit import DDL, SIMPLE, TWO, fake, fetch, scenario, task, wait_for

from pytest_haulwork.database.sql.database import connect


@pytest.fixture
def temp(project, monkeypatch):
    """Short, and open to the user nobody, so that the server's folder is made in it."""
    folder = Path(tempfile.mkdtemp(dir="/tmp"))
    folder.chmod(0o777)
    monkeypatch.delenv("HAULWORK_DB")
    monkeypatch.setenv("TMPDIR", str(folder))
    yield folder
    shutil.rmtree(folder)


def leftovers(temp):
    processes = subprocess.run(["ps", "-Aww", "-o", "args"], capture_output=True, text=True, check=True).stdout
    return [*os.listdir(temp), *(line for line in processes.splitlines() if str(temp) in line)]


def start(project, *options):
    return subprocess.Popen(
        [sys.executable, "-m", "pytest", "routes", *options], cwd=project.root, stdout=subprocess.DEVNULL
    )


@pytest.mark.parametrize(
    ("sql", "status"), [("SELECT 1 / (current_setting('listen_addresses') = '')::int", 0), ("SELEC", 1)]
)
def test_nothing_is_left_after_a_run(project, temp, monkeypatch, sql, status):
    monkeypatch.setenv("PGSSLMODE", "require")
    monkeypatch.setenv("PGPORT", "1")
    project.write(task=task({"do": "runsql", "file": "a.sql"}), files={"a.sql": sql})
    assert start(project).wait() == status
    assert leftovers(temp) == []


@pytest.mark.parametrize("when", ["starting", "running"])
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_is_left_after_an_interrupt(project, temp, how, when):
    files = {
        "/routes/haulwork.test.yaml": {"setup": "dba.sql"},
        "/routes/dba.sql": f"COPY (SELECT 1) TO '{temp}/running'; SELECT pg_sleep(100)",
        "a.sql": "SELECT 1",
    }
    process = start(project.write(task=task(fetch(), {"do": "runsql", "file": "a.sql"}), files=files))
    wait_for(lambda: list(temp.glob("running" if when == "running" else "haulwork-pg-*/data")))
    process.send_signal(how)
    assert process.wait(60) != 0
    (temp / "running").unlink(missing_ok=True)
    if how == signal.SIGKILL:
        wait_for(lambda: not [name for name in leftovers(temp) if "haulwork-pg-" in name])
        assert start(project.write(task=task(fetch()), files={"/routes/haulwork.test.yaml": {}})).wait() == 0
    assert leftovers(temp) == []


def test_sigterm_leaves_the_given_server_as_it_was(project, server_url):
    def left():
        query = """SELECT datname FROM pg_database WHERE datname ~ '^haulwork_run'
            UNION SELECT rolname FROM pg_roles WHERE rolname ~ '^haulwork_run|^made_up$'
            UNION SELECT 'sleeping' FROM pg_stat_activity WHERE wait_event = 'PgSleep'"""
        return {name for (name,) in admin.execute(query)}

    project.write(task=task({"do": "runsql", "file": "a.sql"}), files={"a.sql": "SELECT pg_sleep(100)"})
    process = start(project.write(ddl=DDL + "GRANT SELECT ON items TO made_up"))
    with connect(server_url) as admin:
        wait_for(lambda: "sleeping" in left())
        process.terminate()
        assert process.wait(60) == pytest.ExitCode.INTERRUPTED
        assert left() == set()


def test_a_long_or_private_temp_folder_is_avoided(project, temp, monkeypatch):
    (private := temp / ("x" * 100)).mkdir(mode=0o700)
    monkeypatch.setenv("TMPDIR", str(private))
    assert start(project.write(task=SIMPLE, ddl=DDL), "--haulwork-strict").wait() == 0
    assert private.stat().st_mode & 0o777 == 0o700


def test_a_server_that_does_not_start_fails_with_its_reason(project, temp, monkeypatch):
    for name in ("initdb", "postgres"):
        (temp / name).write_text("#!/bin/sh\necho 'FATAL: no space left on device' >&2; exit 1")
        (temp / name).chmod(0o755)
    monkeypatch.setenv("HAULWORK_PG_BIN", str(temp))
    monkeypatch.setenv("XDG_CACHE_HOME", str(temp))
    project.run(task=SIMPLE, test=scenario(fake(TWO), rows=TWO)).is_quiet()
    project.run(ddl=DDL).fails("s::2-json", "did not start: FATAL: no space left on device")


def test_without_postgresql(project, temp, monkeypatch):
    monkeypatch.setenv("HAULWORK_PG_BIN", str(temp))
    project.run(task=SIMPLE, test=scenario(fake(TWO), rows=TWO)).is_quiet()
    run = project.run(ddl=DDL).skips("s::2-json", "2 items could not run", "apt-get install postgresql")
    assert run["s::1-restapi"] == "passed"
    project.run("--haulwork-strict").fails("s::2-json")
    monkeypatch.setenv("CI", "true")
    project.run().fails("s::result", "install PostgreSQL")

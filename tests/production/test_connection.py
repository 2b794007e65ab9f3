"""The connection of a run: slow requests, poolers, and a connection that is lost."""

import os
import shutil
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import pytest
from clikit import ITEMS, WAITING, ends, firsts
from kit import SIMPLE, TWO, reply, wait_for
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from windowkit import day, days_ago, one_record_a_day, windowed

from pytest_haulwork import HaulworkError
from pytest_haulwork.database.sql.database import connect
from pytest_haulwork.production.run import taskrunner

PGBOUNCER = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")


def slowly(seconds):
    return lambda _: time.sleep(seconds) or reply(TWO)


def answers(url):
    with suppress(HaulworkError):
        connect(url).close()
        return True
    return False


@pytest.fixture
def pooler(database_url):
    """Starts pgbouncer on a socket of its own, and gives its URL."""
    if PGBOUNCER is None:
        pytest.skip("pgbouncer is not installed")
    server = conninfo_to_dict(database_url)
    processes = []

    def start(**settings):
        target = f"host={server['host']} port={server['port']} user={server['user']} dbname={server['dbname']}"
        lines = ["[databases]", f"shop = {target}", "[pgbouncer]", f"unix_socket_dir = {folder}", "auth_type = any"]
        lines += [f"{name} = {value}" for name, value in settings.items()]
        Path(folder, "pool.ini").write_text("\n".join(lines))
        unprivileged = ["--user", "nobody"] if os.geteuid() == 0 else []
        processes.append(subprocess.Popen([PGBOUNCER, "--quiet", *unprivileged, f"{folder}/pool.ini"]))
        url = make_conninfo(host=folder, port="6432", user=server["user"], dbname="shop")
        wait_for(lambda: answers(url))
        return url

    with tempfile.TemporaryDirectory() as folder:
        if os.geteuid() == 0:
            shutil.chown(folder, "nobody")
        yield start
        for process in processes:
            process.kill()
            process.wait()


@pytest.fixture(autouse=True)
def shop(project, api):
    api.routes["/items"] = reply(TWO)
    project.write(task=SIMPLE)


def test_the_session_outlives_the_servers_idle_timeout(api, run, sql, needs_postgres):
    needs_postgres(14, "idle_session_timeout")
    sql(f"ALTER DATABASE {sql('SELECT current_database()')[0][0]} SET idle_session_timeout = '1s'")
    api.routes["/items"] = slowly(1.3)
    ends(run(), 0)


def test_the_session_outlives_a_poolers_idle_timeout(api, run, pooler, monkeypatch):
    monkeypatch.setattr(taskrunner, "HEARTBEAT_SECONDS", 0.1)
    api.routes["/items"] = slowly(3)
    ends(run(url=pooler(pool_mode="session", client_idle_timeout=2)), 0)


@pytest.mark.parametrize("settings", [{}, {"server_round_robin": 1}, {"default_pool_size": 1}])
def test_a_pooler_in_transaction_mode_is_refused(api, run, deploy, pooler, sql, settings):
    url = pooler(pool_mode="transaction", **settings)
    ends(run(url=url), 2, "transaction mode")
    ends(deploy(url=url), 2, "transaction mode")
    assert (api.seen, sql("SELECT 1 FROM pg_locks WHERE locktype = 'advisory'")) == ([], [])


@pytest.mark.parametrize("size", [1, 5])
def test_a_pooler_in_session_mode_is_used(run, pooler, size):
    ends(run(url=pooler(pool_mode="session", default_pool_size=size)), 0)


def test_a_lost_connection_costs_one_window(project, api, run, sql):
    def cut_once(request):
        if days_ago(request.query["from"]) == 2:
            sql("""SELECT pg_terminate_backend(pid) FROM pg_stat_activity
                WHERE datname = current_database() AND application_name = 'haulwork run'""")
        return one_record_a_day(request)

    api.routes["/items"] = cut_once
    project.write(task=windowed(keys={"window": {"since": day(3)}}))
    ends(run(ITEMS), 1, "was lost", f"still lacks {day(2)} to {day(1)}")
    assert firsts(sql("TABLE items")) == [1, 3]


def test_readers_pass_a_shadow_that_waits_for_a_long_reader(project, run, start, sql, database_url):
    project.write(task={"actions": [{"do": "shadow", "input": "q.sql"}]}, files={"q.sql": "SELECT 1 AS id"})
    ends(run(), 0)
    project.write(files={"q.sql": "SELECT 2 AS id"})
    with connect(database_url) as long_reader:
        long_reader.execute("BEGIN; TABLE items")
        process = start()
        wait_for(lambda: sql(WAITING))
        sql("SET lock_timeout = '10s'")
        assert (sql("TABLE items"), process.poll()) == ([(1,)], None)
    assert (process.wait(), sql("TABLE items")) == (0, [(2,)])


def test_no_setting_reaches_the_next_window(project, api, run):
    api.routes["/items"] = one_record_a_day
    definition = windowed(after=[{"do": "runsql", "file": "a.sql"}], keys={"window": {"since": day(2)}})
    leaving = "CREATE TEMP TABLE t (); PREPARE p AS SELECT 1; SET default_transaction_read_only = on"
    project.write(task=definition, files={"a.sql": leaving})
    ends(run(), 0, "2 windows")

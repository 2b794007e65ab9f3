"""The same work for us and for the fastest peer."""

import os
import subprocess

from benchmarks.harness import ROOT, Job, environment, ours
from benchmarks.projects import actions, project, tavern_project
from benchmarks.warehouses import dbt_chain, dbt_star, sql_chain, star

LIVE = ("--haulwork-live", "--haulwork-limit=0")
QUIET_DBT = {"DO_NOT_TRACK": "1", "DBT_SEND_ANONYMOUS_USAGE_STATS": "false", "DBT_VERSION_CHECK": "false"}
HEADER = "| Work | Peer | Peer's time | Ours | Ratio | Peer's memory | Ours |\n|---|---|---|---|---|---|---|"


def small_tasks(bench, count):
    mine = ours(project(bench.new_folder(), bench.api, actions("/items/1"), tasks=count), *LIVE, rows=count, hits=count)
    folder = tavern_project(bench.new_folder(), bench.api, count)
    return "Tavern", mine, Job([environment("tavern") / "pytest", "-q", "tests/"], folder, f"{count} passed", count)


def load(bench, mode, count):
    if mode == "reply":
        definition, hits = actions(f"/items?count={count}"), 1
    else:
        path, source = ("/slow/items/{{ n }}", {"concurrency": 16}) if mode == "slow" else ("/items/{{ n }}", {})
        definition, hits = actions(path, repeats=count, source=source), count
    folder = project(bench.new_folder(), bench.api, definition, ddl=True)
    peer = Job(
        [environment("dlt") / "python", ROOT / "benchmarks/dlt_load.py", bench.api, bench.database, mode, count],
        bench.new_folder(),
        hits=hits,
        before=lambda: bench.sql("DROP SCHEMA IF EXISTS bench, bench_staging CASCADE"),
        is_done=lambda: bench.sql("SELECT count(*) FROM bench.items") == [(count,)],
        env={
            "RUNTIME__DLTHUB_TELEMETRY": "false",
            "DLT_DATA_DIR": str(bench.new_folder()),
            "EXTRACT__WORKERS": "16",
            "EXTRACT__MAX_PARALLEL_ITEMS": "16",
            "DATA_WRITER__DISABLE_COMPRESSION": "true",
        },
    )
    return "dlt", ours(folder, *LIVE, f"--haulwork-db={bench.database}", rows=count, hits=hits), peer


def sql_tasks(bench, count):
    """dbt's unit tests need their models built, and the project parsed. Neither is timed."""
    folder = sql_chain(bench.new_folder(), count)
    command = [environment("haulwork") / "pytest", "-q", "routes/", f"--haulwork-db={bench.database}"]
    mine = Job(command, folder, f"{count * 3 + 2} passed")
    folder = dbt_chain(bench.new_folder(), bench.socket_folder, count)
    dbt = environment("dbt") / "dbt"
    subprocess.run([dbt, "run", "--quiet"], cwd=folder, env=os.environ | QUIET_DBT, check=True)
    return "dbt", mine, Job([dbt, "test", "--select", "test_type:unit"], folder, f"PASS={count} ", env=QUIET_DBT)


def warehouse(bench, count):
    """The run that warms up also lets dbt parse its project."""
    folder = star(bench.new_folder(), bench.api, count)
    command = [environment("haulwork") / "pytest", "-q", "routes/", f"--haulwork-db={bench.database}"]
    mine = Job(command, folder, f"{count * 7} passed")
    folder = dbt_star(bench.new_folder(), bench.socket_folder, count)
    peer = Job([environment("dbt") / "dbt", "run"], folder, f"PASS={2 * count} ", env=QUIET_DBT)
    peer.before = lambda: bench.sql("DROP SCHEMA IF EXISTS dbt CASCADE")
    return "dbt run", mine, peer


WORK = {
    "One task, one request, no SQL": lambda bench: small_tasks(bench, 1),
    "500 such tasks": lambda bench: small_tasks(bench, 500),
    "One reply of 200,000 records, merged": lambda bench: load(bench, "reply", 200_000),
    "2,000 repeated requests, merged": lambda bench: load(bench, "repeat", 2000),
    "The same at 20 ms latency, 16 at a time": lambda bench: load(bench, "slow", 2000),
    "A chain of 100 SQL tasks, two rows in and two expected": lambda bench: sql_tasks(bench, 100),
    "150 sources, and 150 `shadow` marts on five tables each": lambda bench: warehouse(bench, 150),
}


def row(bench, name):
    return compared(bench, name, WORK[name])


def compared(bench, name, work):
    peer_name, *jobs = work(bench)
    mine, peer = bench.time(*jobs)
    times = f"{peer.seconds:.2f} s | {mine.seconds:.2f} s | {peer.seconds / mine.seconds:.2f}x"
    return f"| {name} | {peer_name} | {times} | {peer.megabytes:.0f} MB | {mine.megabytes:.0f} MB |"

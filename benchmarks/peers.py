"""The same work for us and for the fastest peer."""

from benchmarks.harness import ROOT, Job, environment, ours
from benchmarks.projects import actions, project, tavern_project

LIVE = ("--haulwork-live", "--haulwork-limit=0")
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


WORK = {
    "One task, one request, no SQL": lambda bench: small_tasks(bench, 1),
    "500 such tasks": lambda bench: small_tasks(bench, 500),
    "One reply of 200,000 records, merged": lambda bench: load(bench, "reply", 200_000),
    "2,000 repeated requests, merged": lambda bench: load(bench, "repeat", 2000),
    "The same at 20 ms latency, 16 at a time": lambda bench: load(bench, "slow", 2000),
}


def row(bench, name):
    peer_name, *jobs = WORK[name](bench)
    mine, peer = bench.time(*jobs)
    times = f"{peer.seconds:.2f} s | {mine.seconds:.2f} s | {peer.seconds / mine.seconds:.2f}x"
    return f"| {name} | {peer_name} | {times} | {peer.megabytes:.0f} MB | {mine.megabytes:.0f} MB |"

"""What a feature adds or saves: the same work without it and with it."""

from benchmarks.harness import Job, environment
from benchmarks.projects import write
from benchmarks.scaling import many_tasks

HEADER = "| Work | Without | With | Difference | Ratio |\n|---|---|---|---|---|"


def unrelated_run(bench):
    folder = bench.new_folder()
    write(folder / "test_plain.py", "def test_plain():\n    assert 1 + 1 == 2\n")
    pytest = [environment("haulwork") / "pytest", "-q"]
    return Job([*pytest, "-p", "no:haulwork"], folder, "1 passed"), Job(pytest, folder, "1 passed")


def two_workers(bench):
    options = ("--haulwork-faults",)
    jobs = [many_tasks(bench, 200, *options, *more, ddl=True, venv="haulwork-xdist") for more in ((), ("-n", "2"))]
    for job in jobs:
        for definition in job.folder.glob("routes/*/*/*/haulwork.yaml"):
            definition.write_text(definition.read_text().replace("api: api\n", "api: api\n    retry: 1\n"))
    return jobs


WORK = {
    "The plugin, in an unrelated run": unrelated_run,
    "DDL, in 500 tasks": lambda bench: (many_tasks(bench, 500), many_tasks(bench, 500, ddl=True)),
    "`-n 2`, on 200 tasks with DDL and `--haulwork-faults`": two_workers,
}


def row(bench, name):
    without, with_it = (timing.seconds for timing in bench.time(*WORK[name](bench)))
    return f"| {name} | {without:.3f} s | {with_it:.3f} s | {(with_it - without) * 1000:+,.0f} ms | {without / with_it:.2f}x |"

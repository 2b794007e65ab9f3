"""Replies belong to their run: work files, kept reads, shared pointers, and what earlier releases have left."""

import json
import multiprocessing
import os
import re
import shutil
import signal
import stat
from datetime import UTC, datetime, timedelta
from itertools import count, groupby
from pathlib import Path

import pytest
from kit import col, fake, fetch, load, repeat, reply, scenario, task
from psycopg.conninfo import make_conninfo

from pytest_haulwork.cli.main import main
from pytest_haulwork.database.sql.database import connect

HERE = Path(__file__).parent
DAILY = {"params": {"day": "{{ start_date }}"}}
GET = "/routes/shop/public/get/haulwork.yaml"
COPY = {"do": "filecopy", "origin": {"file": "a.json"}, "destination": {"file": "r.json"}}
IN_FOLDER = {"type": "fs", "dir": "data", "file": "r.json"}


def loader(strategy="append", **more):
    return load(col("id", "int"), col("name"), pkcols=["id"] if strategy == "merge" else [], strategy=strategy, **more)


def run_until(moment, url):
    """The moments are just before and after a file gets its name, and just before one is deleted."""
    moments = count(1)
    rename, delete = os.replace, os.unlink

    def tick():
        if next(moments) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    def renaming(*arguments):
        tick()
        rename(*arguments)
        tick()

    def deleting(path, **keys):
        if os.path.exists(path):
            tick()
        delete(path, **keys)

    os.replace, os.unlink = renaming, deleting
    raise SystemExit(main(["run", "routes", "--db", url]))


class Nights:
    """The API answers with the day that is asked for, and with how many runs there have been."""

    def __init__(self, project, haulwork, api, url, database):
        self.project, self.haulwork, self.api, self.url, self.database = project, haulwork, api, url, database
        self.runs = 0
        api.routes["*"] = self.answer

    def answer(self, request):
        return reply([{"id": int(request.query.get("day", "0")[-1]), "name": f"run {self.runs}"}])

    def run(self, day=None, fails=False, words=()):
        self.runs += 1
        self.database.execute("ALTER TABLE items DROP CONSTRAINT IF EXISTS no")
        if fails:
            self.database.execute("ALTER TABLE items ADD CONSTRAINT no CHECK (id < 0) NOT VALID")
        window = ("--start", f"2026-07-0{day}", "--end", f"2026-07-0{day + 1}") if day else ()
        status, output = self.haulwork("run", "routes", "--db", self.url, *window, *words)
        assert status == fails, output
        return output

    def resume(self, fails=False):
        self.api.seen.clear()
        return self.run(fails=fails, words=["--resume"])

    def is_killed(self, moment):
        """Runs in a process of its own, which is killed at this moment. Gives whether it came so far."""
        self.runs += 1
        self.database.execute("ALTER TABLE items DROP CONSTRAINT IF EXISTS no")
        process = multiprocessing.get_context("fork").Process(target=run_until, args=(moment, self.url))
        process.start()
        process.join()
        assert process.exitcode in (0, -signal.SIGKILL)
        return process.exitcode != 0

    @property
    def rows(self):
        return sorted(self.database.execute("SELECT id, name FROM items").fetchall())

    @property
    def files(self):
        return sorted(path.name for path in self.project.task_dir.iterdir() if path.suffix not in (".yaml", ".sql"))

    @property
    def state(self):
        return Path(os.environ["XDG_STATE_HOME"], "haulwork")

    @property
    def kept(self):
        return sorted(self.state.glob("replies/*/2*"))


@pytest.fixture
def nights(project, api, haulwork, database_url):
    with connect(database_url) as database:
        database.execute("CREATE TABLE items (id int, name text)")
        yield Nights(project, haulwork, api, database_url, database)


def single(strategy, source=DAILY):
    return {"task": task(fetch(**source), loader(strategy))}


def through_a_copy(strategy, source=DAILY):
    return {"task": task(fetch(**source) | {"single_destination": {"file": "a.json"}}, COPY, loader(strategy))}


def repeated(strategy, source=DAILY):
    return {"task": task(repeat(1, source=source), loader(strategy, index=True))}


OWN_LAYOUTS = [single, through_a_copy, repeated]


@pytest.mark.parametrize("layout", OWN_LAYOUTS)
def test_a_failed_read_is_kept_outside_the_project_and_loaded_on_request(project, nights, layout):
    before = project.write(**layout("append")).contents()
    assert "--resume" in nights.run(1, fails=True)
    assert project.contents() == before
    assert "a read of 2026-07-01 to 2026-07-02" in nights.run(2)
    assert nights.rows == [(2, "run 2")]
    nights.resume(fails=True)
    assert "--resume" not in nights.resume()
    assert (nights.rows, nights.api.seen, nights.kept) == ([(1, "run 1"), (2, "run 2")], [], [])
    nights.resume()
    assert (len(nights.rows), nights.api.seen, project.contents()) == (2, [], before)


@pytest.mark.parametrize("strategy", ["append", "merge"])
def test_a_kept_read_goes_when_its_window_is_loaded(project, nights, strategy):
    project.write(**single(strategy))
    nights.run(1, fails=True)
    assert "--resume" not in nights.run(1)
    assert (nights.rows, nights.kept) == ([(1, "run 2")], [])


def test_a_dry_run_names_the_kept_read_and_leaves_it(project, nights):
    project.write(**single("append"))
    nights.run(1, fails=True)
    output = nights.run(words=["--resume", "--dry-run"])
    assert re.search(r"would resume \S+ with a read of 2026-07-01 to 2026-07-02, saved at [-\d :]+ UTC\n", output)
    assert nights.rows == []


def test_a_window_that_is_read_again_is_kept_though_it_was_loaded(project, nights):
    project.write(**single("merge"))
    nights.run(1)
    nights.run(1, fails=True)
    nights.resume()
    assert nights.rows == [(1, "run 2")]


def test_a_kept_read_goes_when_a_replace_has_succeeded(project, nights):
    project.write(**single("replace", {}))
    nights.run(fails=True)
    assert "--resume" not in nights.run()
    assert (nights.rows, nights.kept) == ([(0, "run 2")], [])


@pytest.mark.parametrize(
    ("later_load", "more", "name"), [(False, {}, "kept"), (True, {}, "later"), (True, {"newest": "at"}, "kept")]
)
def test_after_a_later_load_only_new_keys_are_added(project, nights, later_load, more, name):
    nights.database.execute("ALTER TABLE items ADD at int; INSERT INTO items VALUES (1, 'first', 1)")
    project.write(task=task(fetch(), load(col("id", "int"), col("name"), col("at", "int"), **more)))
    nights.api.routes["*"] = reply([{"id": 1, "name": "kept", "at": 3}, {"id": 2, "name": "new", "at": 3}])
    nights.run(fails=True)
    if later_load:
        nights.api.routes["*"] = reply([{"id": 1, "name": "later", "at": 2}])
        assert "--resume" in nights.run()
    nights.resume()
    assert nights.rows == [(1, name), (2, "new")]


def test_kept_reads_are_loaded_from_the_oldest_on(project, nights):
    project.write(**single("merge", {}))
    nights.run(fails=True)
    nights.run(fails=True)
    nights.resume()
    assert (nights.rows, nights.kept) == ([(0, "run 2")], [])


def test_a_resumed_run_does_what_the_failed_one_had_left(project, nights):
    nights.database.execute("CREATE TABLE steps (name text)")
    steps = {name: {"do": "runsql", "file": f"{name}.sql"} for name in ("first", "last")}
    receipt = {"do": "restapi", "api_source": {"api": "shop", "path": "/done", "method": "POST"}}
    actions = task(steps["first"], fetch(), loader(), receipt, steps["last"])
    project.write(task=actions, files={f"{name}.sql": f"INSERT INTO steps VALUES ('{name}')" for name in steps})
    nights.run(fails=True)
    nights.resume()
    assert [request.path for request in nights.api.seen] == ["/done"]
    assert (nights.rows, nights.database.execute("TABLE steps").fetchall()) == ([(0, "run 1")], [("first",), ("last",)])


def test_a_kept_read_outlasts_edits_of_its_task(project, nights):
    project.write(**single("append", {}))
    nights.run(fails=True)
    project.write(task=task(fetch() | {"single_destination": {"file": "b.json"}}, loader(origin={"file": "b.json"})))
    assert "r.json, which no action loads" in nights.resume(fails=True)
    project.write(task=task({"do": "runsql", "file": "q.sql"}, fetch(), loader()), files={"q.sql": "SELECT 1"})
    nights.resume()
    assert (nights.rows, nights.api.seen) == ([(0, "run 1")], [])


def test_a_read_belongs_to_its_database(project, nights, haulwork, database_url):
    project.write(**single("append", {}))
    nights.run(fails=True)
    other = f"{nights.database.info.dbname}_other"
    nights.database.execute(f"CREATE DATABASE {other}")
    url = make_conninfo(database_url, dbname=other)
    assert haulwork("run", "routes", "--db", url, "--resume")[0] == 0
    assert "--resume" not in haulwork("run", "routes", "--db", url)[1]
    with connect(url) as database:
        assert database.execute("SELECT count(*) FROM items").fetchall() == [(1,)]
    assert len(nights.kept) == 1


@pytest.mark.parametrize(
    "answers", [{"/items/2": reply(status=400)}, {"*": reply([])}], ids=["a part", "no records at all"]
)
def test_what_is_no_whole_read_is_not_kept(project, nights, answers):
    project.write(task=task(repeat(1, 2), loader(index=True)))
    nights.api.routes |= answers
    assert "--resume" not in nights.run(fails=True)
    assert nights.kept == []


def test_the_state_folder_is_private_and_holds_no_token(project, nights):
    nights.database.execute("CREATE TABLE tenants AS SELECT 1 AS n, 'tenant-secret-99' AS token")
    source = {"api": "shop", "path": "/items/{{ n }}", "headers": {"Authorization": "Bearer {{ token }}"}}
    each = {"do": "restapi", "api_source": source, "repeat_sql": {"file": "q.sql", "mapping": {"n": 1, "token": 2}}}
    project.write(task=task(each, loader(index=True)), files={"q.sql": "TABLE tenants"})
    nights.run(fails=True)
    stored = b"".join(path.read_bytes() for path in nights.state.rglob("*") if path.is_file())
    assert (b"run 1" in stored, b"tenant-secret" in stored) == (True, False)
    assert stat.S_IMODE(nights.state.stat().st_mode) == 0o700


def test_without_a_home_the_temporary_folder_serves(project, nights, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "file"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    project.write(**single("append", {}))
    assert str(tmp_path / "haulwork-state-") in nights.run(fails=True)
    nights.resume()
    assert nights.rows == [(0, "run 1")]


def dated(folder, days_ago):
    return folder.with_name(f"{datetime.now(UTC) - timedelta(days=days_ago):%Y%m%dT%H%M%S.%fZ}-shop.public.items")


@pytest.mark.parametrize(("days", "is_kept"), [(29, True), (31, False)])
def test_a_read_is_kept_for_thirty_days(project, nights, days, is_kept):
    project.write(**repeated("append", {}))
    nights.run(fails=True)
    [folder] = nights.kept
    folder.rename(dated(folder, days))
    nights.resume()
    assert (len(nights.rows), nights.kept) == (is_kept, [])


@pytest.mark.parametrize("number", [1, 2])
def test_format_1_is_loaded_and_a_later_one_is_left_alone(project, nights, number):
    project.write(**repeated("append"))
    nights.run(2)
    [database_folder] = nights.state.glob("replies/*")
    folder = shutil.copytree(HERE / "kept_read_format_1", dated(database_folder / "x", 1))
    manifest = folder / "run.json"
    manifest.write_text(manifest.read_text().replace('"format":1', f'"format":{number}'))
    output = nights.resume()
    if number == 1:
        assert (nights.rows, nights.kept) == ([(1, "run 1"), (2, "run 1")], [])
    else:
        assert ("its format is 2" in output, len(nights.rows), nights.kept) == (True, 1, [folder])


def test_a_plugin_finds_a_work_file_through_the_workspace(project, nights):
    plugin = """
from pytest_haulwork.actions.api import hookimpl

def shout(context, action):
    path = context.task.folder / "r.json"
    with open(context.workspace.readable(path)) as file:
        text = file.read()
    with open(context.workspace.writable(path), "w") as file:
        file.write(text.replace("run", "RUN"))

@hookimpl
def haulwork_action(name):
    return shout if name == "shout" else None
"""
    test = scenario(fake([{"id": 1, "name": "run"}]), rows=[{"name": "RUN"}])
    files = {"/shouting.py": plugin, "/conftest.py": plugin}
    project.write(task=task(fetch(), {"do": "shout"}, loader()), test=test, files=files)
    nights.run(words=["--plugin", "shouting"])
    assert (nights.rows, nights.files) == ([(0, "RUN 1")], [])
    project.run().is_green()


def in_a_folder(strategy, source=()):
    return {"task": task(fetch(**dict(source)) | {"single_destination": IN_FOLDER}, loader(strategy, origin=IN_FOLDER))}


def in_two_tasks(strategy, source=()):
    load_there = loader(strategy, origin={"file": "r.json", "dir": "shop.public.get"})
    return {"task": task(load_there, depends=["shop.public.get"]), "files": {GET: task(fetch(**dict(source)))}}


@pytest.mark.parametrize(("layout", "folder"), [(in_a_folder, "data"), (in_two_tasks, "routes/shop/public/get")])
def test_a_shared_reply_stays_at_its_pointer_and_is_kept_when_overwritten(project, nights, layout, folder):
    project.write(**layout("append"))
    nights.run(fails=True)
    assert json.loads((project.root / folder / "r.json").read_text()) == [{"id": 0, "name": "run 1"}]
    assert [path.name for path in (project.root / folder).glob("r.json*")] == ["r.json"]
    assert "--resume" in nights.run()
    assert nights.rows == [(0, "run 2")]
    nights.resume()
    assert (nights.rows, nights.kept) == ([(0, "run 1"), (0, "run 2")], [])


@pytest.mark.parametrize("layout", [in_a_folder, in_two_tasks])
@pytest.mark.parametrize(("day", "rows"), [(1, [(1, "run 2")]), (2, [(1, "run 1"), (2, "run 2")])])
def test_an_overwritten_reply_keeps_its_window(project, nights, layout, day, rows):
    project.write(**layout("append", DAILY))
    nights.run(1, fails=True)
    nights.run(day)
    nights.resume()
    nights.run(1)
    assert (nights.rows, nights.kept) == (rows, [])


def test_another_windows_reply_is_not_loaded_as_this_ones(project, nights, haulwork):
    def run(table, start, end):
        return haulwork("run", f"shop.public.{table}", "--db", nights.url, "--start", start, "--end", end)

    project.write(**in_two_tasks("append", DAILY))
    assert run("get", "2026-07-01", "2026-07-03")[0] == 0
    status, output = run("items", "2026-07-01", "2026-07-02")
    assert (status, "holds the read of 2026-07-02 to 2026-07-03" in output, nights.rows) == (1, True, []), output
    assert run("items", "2026-07-02", "2026-07-03")[0] == 0
    nights.resume()
    assert [day for day, _ in nights.rows] == [1, 2]


def test_a_shared_index_has_dapus_format_and_the_same_request_supersedes(project, nights):
    origin = {"file": "unprocessed_files.json", "dir": "shop.public.get", "file_is_index": True}
    project.write(task=task(loader(origin=origin), depends=["shop.public.get"]), files={GET: task(repeat(1))})
    nights.run(fails=True)
    [entry] = json.loads((project.root / "routes/shop/public/get/unprocessed_files.json").read_text())
    assert (entry["params"], Path(entry["file"]).is_file()) == ({"n": 1}, True)
    nights.run()
    assert nights.rows == [(0, "run 2")]


def in_a_shared_index(strategy, source=(), numbers=(1,)):
    origin = {"file": "unprocessed_files.json", "dir": "shop.public.get", "file_is_index": True}
    files = {GET: task(repeat(*numbers, source=dict(source)))}
    return {"task": task(loader(strategy, origin=origin), depends=["shop.public.get"]), "files": files}


@pytest.mark.parametrize("layout", [in_a_folder, in_two_tasks, in_a_shared_index])
@pytest.mark.parametrize(("source", "day"), [((), None), (DAILY, 1)])
def test_a_read_that_waits_at_a_shared_pointer_is_resumed(project, nights, layout, source, day):
    project.write(**layout("append", source))
    assert "waits in" in nights.run(day, fails=True)
    assert "--resume" not in nights.resume()
    assert (nights.rows, nights.api.seen) == ([(day or 0, "run 1")], [])
    if day:
        nights.run(day)
        assert len(nights.rows) == 1


def test_an_index_stays_in_the_project_with_its_replies_if_another_task_names_it(project, nights):
    def copy_to(name):
        return {"do": "filecopy", "origin": {"file": "unprocessed_files.json"}, "destination": {"file": name}}

    own_copy = {"file": "own.json", "file_is_index": True}
    reader = copy_to("seen.json") | {"origin": {"file": "unprocessed_files.json", "dir": "shop.public.items"}}
    project.write(
        task=task(repeat(1), copy_to("own.json"), loader(origin=own_copy)),
        files={GET: task(reader, depends=["shop.public.items"])},
    )
    nights.run(fails=True)
    [entry] = json.loads((project.task_dir / "own.json").read_text())
    assert (Path(entry["file"]).parent, Path(entry["file"]).is_file(), nights.kept) == (project.task_dir, True, [])
    nights.resume()
    assert (nights.rows, nights.api.seen) == ([(0, "run 1")], [])


@pytest.mark.parametrize(
    "actions", [[loader(origin=IN_FOLDER)], [COPY | {"origin": IN_FOLDER}, loader()]], ids=["json", "filecopy"]
)
def test_a_missing_origin_is_named_and_only_a_test_is_told_of_files(project, nights, actions):
    run = project.run(task=task(*actions), test=scenario())
    remedy = f"list `{project.root / 'data/r.json'}` under the scenario's `files`"
    run.fails(f"s::1-{actions[0]['do']}", "there is no file data/r.json", remedy)
    output = nights.run(fails=True)
    assert "there is no file data/r.json\n    fix: write it in an earlier action or task\n" in output


@pytest.mark.parametrize("fails_in", ["fetch", "load"])
def test_a_shared_index_appends_each_window_once(project, nights, fails_in):
    project.write(**in_a_shared_index("append", DAILY, numbers=(1, 2)))
    if fails_in == "fetch":
        nights.api.routes["/items/2"] = [reply(status=404), reply([]), reply([])]
    nights.run(1, fails=True)
    nights.run(2)
    nights.run(1)
    assert (sorted(set(nights.rows)), nights.kept) == ([(1, "run 3"), (2, "run 2")], [])
    assert [path.name for path in (project.root / "routes/shop/public/get").iterdir()] == ["haulwork.yaml"]


@pytest.mark.parametrize("source", [(), DAILY])
def test_a_bad_reply_in_a_shared_index_blocks_no_later_night(project, nights, source):
    project.write(**in_a_shared_index("merge", source))
    nights.api.routes["*"] = reply([{"id": "n/a", "name": "bad"}])
    nights.run(1, fails=True)
    nights.api.routes["*"] = reply([{"id": 2, "name": "good"}])
    nights.run(2)
    assert nights.rows == [(2, "good")]


@pytest.mark.parametrize(
    ("layout", "resumes_first"), [(single, True), (repeated, False), (in_a_folder, True), (in_two_tasks, False)]
)
def test_a_kill_at_any_change_of_a_file_neither_doubles_nor_loses(project, nights, layout, resumes_first):
    project.write(**layout("append", {}))
    fates = []  # of the read of the run that is killed
    for moment in count(1):
        nights.database.execute("TRUNCATE items")
        nights.runs = 0
        nights.run(fails=True)
        if not nights.is_killed(moment):
            break
        was_committed = bool(nights.rows)
        if resumes_first:
            nights.resume()
        nights.run()
        night = f"run {nights.runs}"
        nights.resume()
        names = [name for _, name in nights.rows]
        assert (names in (["run 1", night], ["run 1", "run 2", night]), nights.kept) == (True, []), (moment, names)
        fates.append("loaded" if was_committed else "resumed" if "run 2" in names else "not saved")
    assert [fate for fate, _ in groupby(fates)] == ["not saved", "resumed", "loaded"]


def test_a_receipt_is_never_taken_for_a_waiting_reply(project, nights):
    actions = task(fetch(), loader(), fetch("/done", method="POST"))
    project.write(task=actions, files={"r.json": [{"id": 9, "name": "an earlier release's receipt"}]})
    nights.run()
    nights.run()
    assert nights.rows == [(0, "run 1"), (0, "run 2")]


def left_by(release, layout, project, nights, monkeypatch):
    """These releases really wrote the files, as their loads of July 1 and 2 failed."""
    monkeypatch.setenv("SHOP_SECRET", nights.api.url)  # a secret is no part of what names a request
    project.write(route={"runner": "haulwork", "shop": {"url": "%SHOP_SECRET%"}}, **layout("append"))
    shutil.copytree(HERE / "left_by_releases" / release / layout.__name__, project.task_dir, dirs_exist_ok=True)


@pytest.mark.parametrize(
    ("release", "layout", "days"),
    [("0.1.0", single, [2]), ("0.1.0", repeated, [1, 2]), ("0.2.0", single, [1, 2]), ("0.2.0", repeated, [1, 2])],
)
def test_what_a_release_left_is_loaded_once(project, nights, monkeypatch, release, layout, days):
    left_by(release, layout, project, nights, monkeypatch)
    nights.run(3, fails=True)
    nights.run(3)
    nights.run(4)
    assert nights.rows == [*((day, "old") for day in days), (3, "run 2"), (4, "run 3")]
    assert (nights.files, nights.kept) == ([], [])


LEFT_BY_0_3 = HERE / "left_by_releases/0.3.0"


@pytest.mark.parametrize(
    ("layout", "rows"),
    [(single, [(1, "run 1")]), (in_a_folder, [(1, "run 1"), (2, "run 2")]), (repeated, [(2, "old")])],
    ids=["a work file", "a shared reply and the copy of an overwritten one", "a leftover that was refused"],
)
def test_what_0_3_kept_is_resumed_once(project, nights, layout, rows):
    left = LEFT_BY_0_3 / layout.__name__
    project.write(**layout("append", DAILY))
    if layout is in_a_folder:
        shutil.copytree(left / "project", project.root, dirs_exist_ok=True)
    nights.run(3)
    [database_folder] = nights.state.glob("replies/*")
    shutil.copytree(left / "kept", dated(database_folder / "x", 1))
    nights.resume()
    nights.resume()
    assert (nights.rows, nights.kept, nights.api.seen) == ([*rows, (3, "run 1")], [], [])


def test_a_shared_index_that_0_3_left_interrupted_waits_for_its_window(project, nights, monkeypatch):
    monkeypatch.setenv("SHOP_SECRET", nights.api.url)
    route = {"runner": "haulwork", "shop": {"url": "%SHOP_SECRET%"}}
    project.write(route=route, **in_a_shared_index("append", DAILY, numbers=(1, 2)))
    shutil.copytree(LEFT_BY_0_3 / "in_a_shared_index/project", project.root, dirs_exist_ok=True)
    assert "--resume" not in nights.resume()
    nights.run(2)
    assert nights.rows == [(2, "run 2")] * 2
    nights.run(1)
    assert nights.rows == [(1, "run 3")] * 2 + [(2, "run 2")] * 2
    assert [path.name for path in (project.root / "routes/shop/public/get").iterdir()] == ["haulwork.yaml"]


@pytest.mark.parametrize("layout", [single, repeated])
def test_a_kill_while_a_bad_leftover_is_kept_doubles_nothing(project, nights, monkeypatch, layout):
    for moment in count(1):
        left_by("0.2.0", layout, project, nights, monkeypatch)
        nights.database.execute("DROP SCHEMA IF EXISTS _haulwork CASCADE; TRUNCATE items")
        nights.database.execute("ALTER TABLE items ADD CONSTRAINT not_2 CHECK ((id, name) <> (2, 'old'))")
        if not nights.is_killed(moment):
            break
        nights.database.execute("ALTER TABLE items DROP CONSTRAINT not_2")
        nights.run(3)
        nights.resume()
        assert [row for row in nights.rows if row[1] == "old"] == [(1, "old"), (2, "old")], moment
    assert moment > 5


@pytest.mark.parametrize(("release", "layout"), [("0.1.0", single), ("0.2.0", single), ("0.2.0", repeated)])
def test_a_bad_leftover_becomes_a_kept_read_and_blocks_nothing(project, nights, monkeypatch, release, layout):
    left_by(release, layout, project, nights, monkeypatch)
    nights.database.execute("ALTER TABLE items ADD CONSTRAINT not_2 CHECK (id <> 2)")
    output = nights.run(3)
    assert ("an earlier run left is not loaded" in output, "not_2" in output, "--resume" in output) == (True,) * 3
    good = [(1, "old")] if release == "0.2.0" else []
    assert (nights.rows, nights.files) == ([*good, (3, "run 1")], [])
    nights.database.execute("ALTER TABLE items DROP CONSTRAINT not_2")
    nights.resume()
    assert (nights.rows, nights.kept) == ([*good, (2, "old"), (3, "run 1")], [])


@pytest.mark.parametrize(("layout", "name"), [(single, "r.json"), (repeated, "unprocessed_files.json")])
def test_a_leftover_that_is_cut_off_blocks_nothing(project, nights, layout, name):
    project.write(**layout("merge"), files={name: '[{"id": 1, '})
    assert "not JSON" in nights.run(3)
    assert nights.rows == [(3, "run 1")]


def test_a_leftover_that_is_set_aside_replaces_no_later_row(project, nights):
    nights.database.execute("ALTER TABLE items ADD CONSTRAINT not_2 CHECK (id <> 2)")
    project.write(**single("merge"), files={"r.json": [{"id": 2, "name": "old"}, {"id": 3, "name": "old"}]})
    nights.run(3)
    nights.database.execute("ALTER TABLE items DROP CONSTRAINT not_2")
    nights.resume()
    assert nights.rows == [(2, "old"), (3, "run 1")]


def test_a_read_of_no_known_window_does_not_append_another_window_again(project, nights):
    nights.database.execute("ALTER TABLE items ADD CONSTRAINT not_0 CHECK (name <> 'old')")
    second = [fetch(**DAILY) | {"single_destination": {"file": "b.json"}}, loader(origin={"file": "b.json"})]
    project.write(task=task(fetch(**DAILY), loader(), *second), files={"r.json": [{"id": 0, "name": "old"}]})
    nights.run()
    nights.database.execute("ALTER TABLE items DROP CONSTRAINT not_0")
    nights.resume()
    assert (sorted(name for _, name in nights.rows), nights.api.seen) == (["old", "run 1", "run 1"], [])


@pytest.mark.parametrize("layout", [single, in_a_folder])
def test_a_leftover_outlasts_a_request_that_fails(project, nights, monkeypatch, layout):
    left_by("0.2.0", single, project, nights, monkeypatch)
    if layout is in_a_folder:
        shutil.copytree(HERE / "left_by_releases/0.2.0/single", project.root / "data")
        project.write(**layout("append", DAILY))
    nights.api.routes["*"] = reply(status=404)
    nights.run(2, fails=True)
    nights.api.routes["*"] = nights.answer
    nights.run(1)
    assert nights.rows == [(1, "run 2"), (2, "old")]


@pytest.mark.parametrize("layout", [single, repeated])
@pytest.mark.parametrize("day", [1, 2])
def test_the_same_window_again_supersedes_what_0_2_left(project, nights, monkeypatch, layout, day):
    left_by("0.2.0", layout, project, nights, monkeypatch)
    nights.run(day)
    assert nights.rows == sorted([(day, "run 1"), (3 - day, "old")])


@pytest.mark.parametrize("layout", [single, repeated])
def test_the_same_content_again_supersedes_what_0_1_left(project, nights, monkeypatch, layout):
    left_by("0.1.0", layout, project, nights, monkeypatch)
    nights.api.routes["*"] = reply([{"id": 2, "name": "old"}])
    nights.run(2)
    assert nights.rows.count((2, "old")) == 1


@pytest.mark.parametrize("layout", [single, repeated])
def test_tests_ignore_what_a_run_left(project, nights, monkeypatch, layout):
    left_by("0.2.0", layout, project, nights, monkeypatch)
    in_python = """
def test_run(haulwork_api, haulwork_run):
    haulwork_api.add(reply={"json": [{"id": 7, "name": "fake"}]})
    assert haulwork_run("shop.public.items").rows == [{"id": 7, "name": "fake"}]
"""
    test = scenario({"reply": {"json": [{"id": 7, "name": "fake"}]}}, rows=[{"id": 7}])
    before = project.write(test=test, files={"/test_it.py": in_python}).contents()
    project.run(target=".").is_green()
    assert project.contents() == before

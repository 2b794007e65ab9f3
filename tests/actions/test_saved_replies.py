"""What `haulwork run` does with the replies that a failed run has left."""

import json

import pytest
from kit import col, fetch, load, repeat, reply, task

from pytest_haulwork.actions.replies.unloaded import Unloaded
from pytest_haulwork.sql.database import connect

DAILY = {"params": {"day": "{{ start_date }}"}}
GET = "/routes/shop/public/get/haulwork.yaml"
COPY = {"do": "filecopy", "origin": {"file": "a.json"}, "destination": {"file": "r.json"}}


def loader(strategy="append", **more):
    return load(col("id", "int"), col("name"), pkcols=[], strategy=strategy, **more)


class Warehouse:
    """The API answers with the day that is asked for, and with how many runs there have been."""

    def __init__(self, project, haulwork, url, database):
        self.project = project
        self.haulwork = haulwork
        self.url = url
        self.database = database
        self.runs = 0

    def answer(self, request):
        return reply([{"id": int(request.query.get("day", "0")[-1]), "name": f"run {self.runs}"}])

    def run(self, day, refusing=None):
        self.runs += 1
        self.database.execute("ALTER TABLE items DROP CONSTRAINT IF EXISTS no")
        if refusing:
            self.database.execute(f"ALTER TABLE items ADD CONSTRAINT no CHECK (id <> {refusing}) NOT VALID")
        window = ("--start", f"2026-07-0{day}", "--end", f"2026-07-0{day + 1}")
        status, output = self.haulwork("run", "routes", "--db", self.url, *window)
        assert status == bool(refusing), output
        return output

    @property
    def rows(self):
        return self.database.execute("TABLE items").fetchall()

    @property
    def files(self):
        return sorted(path.name for path in self.project.task_dir.iterdir() if path.suffix != ".yaml")


@pytest.fixture
def warehouse(project, api, haulwork, database_url):
    with connect(database_url) as database:
        database.execute("CREATE TABLE items (id int, name text)")
        warehouse = Warehouse(project, haulwork, database_url, database)
        api.routes["*"] = warehouse.answer
        yield warehouse


def in_one_task(strategy):
    return {"task": task(fetch(**DAILY), loader(strategy))}


def through_a_copy(strategy):
    return {"task": task(fetch(**DAILY) | {"single_destination": {"file": "a.json"}}, COPY, loader(strategy))}


def in_two_tasks(strategy):
    load_there = loader(strategy) | {"origin": {"file": "r.json", "dir": "shop.public.get"}}
    return {"task": task(load_there, depends=["shop.public.get"]), "files": {GET: task(fetch(**DAILY))}}


def repeated(strategy):
    return {"task": task(repeat(1, source=DAILY), loader(strategy, index=True))}


@pytest.mark.parametrize("layout", [in_one_task, through_a_copy, in_two_tasks, repeated])
def test_another_window_is_kept_and_the_same_is_superseded(project, warehouse, layout):
    project.write(**layout("append"))
    warehouse.run(1, refusing=1)
    assert "which an earlier run left" in warehouse.run(2, refusing=1)
    warehouse.run(2, refusing=1)
    warehouse.run(1)
    assert warehouse.rows == [(2, "run 3"), (1, "run 4")]
    warehouse.run(3)
    assert warehouse.rows[2:] == [(3, "run 5")]
    assert [name for name in warehouse.files if not name.startswith("a.json")] == []


@pytest.mark.parametrize("layout", [in_one_task, repeated])
def test_replace_takes_only_the_last_read(project, warehouse, layout):
    project.write(**layout("replace"))
    warehouse.run(1, refusing=1)
    warehouse.run(2)
    assert (warehouse.rows, warehouse.files) == ([(2, "run 2")], [])


@pytest.mark.parametrize("layout", [in_one_task, repeated])
@pytest.mark.parametrize("committed", [True, False])
def test_a_kill_around_the_commit_neither_doubles_nor_loses(project, warehouse, monkeypatch, layout, committed):
    def die(unloaded):
        if not committed:
            write_note(unloaded)
        raise SystemExit

    write_note = Unloaded.before_commit
    project.write(**layout("append"))
    with monkeypatch.context() as patch:
        patch.setattr(Unloaded, "clear" if committed else "before_commit", die)
        with pytest.raises(SystemExit):
            warehouse.run(1)
    assert len(warehouse.rows) == committed
    warehouse.run(2)
    assert (warehouse.rows, warehouse.files) == ([(1, "run 1"), (2, "run 2")], [])


def test_a_new_token_asks_for_the_same_and_another_tenant_does_not(project, warehouse, monkeypatch):
    project.write(task=task(fetch(params={"day": "1", "api_key": "%API_KEY%", "of": "%TENANT%"}), loader()))
    for key, tenant, refusing in [("first-key", "a", 1), ("second-key", "a", 1), ("second-key", "b", None)]:
        monkeypatch.setenv("API_KEY", key)
        monkeypatch.setenv("TENANT", tenant)
        warehouse.run(1, refusing)
    assert warehouse.rows == [(1, "run 2"), (1, "run 3")]


def test_files_without_a_known_request_are_kept_unless_they_come_again(project, warehouse):
    old = [{"id": 9, "name": "old"}]
    again = json.dumps([{"id": 1, "name": "run 1"}]).encode()
    index = [
        {"file": str(project.task_dir / name), "params": {"n": 1}} for name in ("restapi_1.json", "restapi_2.json")
    ]
    files = {"r.json": old, "restapi_1.json": old, "restapi_2.json": again, "unprocessed_files.json": index}
    files["unprocessed_files.json.partial"] = "was interrupted"
    project.write(task=task(fetch(**DAILY), loader(), repeat(1, source=DAILY), loader(index=True)), files=files)
    warehouse.run(1)
    assert (warehouse.rows, warehouse.files) == ([(9, "old"), (1, "run 1")] * 2, [])


def test_a_file_that_nothing_loads_is_just_replaced(project, warehouse):
    project.write(task=task(fetch(**DAILY), loader(), fetch("/done", method="POST")))
    warehouse.run(1)
    warehouse.run(2)
    assert (warehouse.rows, warehouse.files) == ([(1, "run 1"), (2, "run 2")], ["r.json"])


@pytest.mark.parametrize("paging", [{}, {"pagination": {"type": "cursor", "cursor_header": "X-Next"}}])
def test_no_content_supersedes_like_any_reply(project, api, warehouse, paging):
    actions = task(fetch(method="POST", **DAILY, **paging), loader())
    project.write(task=actions, test={"contract": {"min_rows": 0}})
    warehouse.run(1, refusing=1)
    warehouse.run(2, refusing=1)
    api.routes["*"] = reply(status=204, body=b"")
    warehouse.run(2)
    assert (warehouse.rows, warehouse.files) == ([(1, "run 1")], [])


def test_a_reply_that_looks_like_an_error_is_not_left_for_the_next_run(project, api, warehouse):
    project.write(task=task(repeat(1, 2, source=DAILY), loader(index=True)))
    api.routes["/items/2"] = [reply({"message": "slow down"}), warehouse.answer]
    assert "error-reply" in warehouse.run(1, refusing=9)
    warehouse.run(2)
    assert warehouse.rows == [(1, "run 1"), (2, "run 2"), (2, "run 2")]


def test_tests_load_nothing_that_a_run_left(project, warehouse):
    project.write(**in_one_task("append"))
    warehouse.run(1, refusing=1)
    warehouse.run(2, refusing=1)
    before = project.contents()
    project.run().is_green().says(" 1 row")
    assert project.contents() == before

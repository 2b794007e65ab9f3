"""`haulwork_run` and `haulwork_api`, as a test that is written in Python uses them."""

import subprocess
import sys

import pytest
from kit import DDL, OWN, ROOT, SIMPLE, TWO, URL, fake, fetch, load, repeat, reply, scenario, task

HEAD = f"""import datetime, pytest, requests, responses
from pytest_haulwork import FakeApi, HaulworkError, TaskResult, TaskRunner
ITEMS, MART, URL = "shop.public.items", "shop.public.mart", "{URL}/items"
ONE = [{{"id": 1, "name": "a"}}]
"""
MART = {
    "/routes/shop/public/mart/haulwork.yaml": task({"do": "shadow", "input": "q.sql"}, depends=["shop.public.items"]),
    "/routes/shop/public/mart/q.sql": "SELECT id, current_date::text AS day FROM public.items ORDER BY id",
}


def run(project, tests, *options, files=(), **named):
    named = {"route": OWN, "task": SIMPLE} | named
    return project.run(*options, target="test_it.py", files={"/test_it.py": HEAD + tests, **dict(files)}, **named)


@pytest.mark.parametrize("ddl", [{}, {"ddl": DDL}], ids=["in_process", "in_postgres"])
def test_the_contract_scenarios_and_reset(project, ddl):
    tests = """
def test_contract(haulwork_api, haulwork_run):
    haulwork_api.add(reply={"json": [{"id": 1, "name": None}]})
    with pytest.raises(HaulworkError) as caught:
        haulwork_run(ITEMS)
    [finding] = caught.value.findings
    assert finding.file.endswith("haulwork.test.yaml") and finding.line > 1 and "name" in finding.message
    assert finding.code == ""  # so `ignore` cannot switch it off

def test_scenario(haulwork_run, haulwork_api):
    result = haulwork_run(ITEMS, scenario="s")
    assert isinstance(result, TaskResult) and len(result.rows) == 2
    assert [request.query for request in result.requests] == [{"k": ["own"], "day": ["2026-03-01"]}]
    again = haulwork_run(ITEMS, scenario="s", env={"KEY": 7}, now=datetime.datetime(2026, 5, 2))
    assert [request.query for request in again.requests] == [{"k": ["7"], "day": ["2026-05-01"]}]
    last = haulwork_run(ITEMS, scenario="s", window=(datetime.date(2020, 1, 1), "2020-01-02"))
    assert last.requests[0].query["day"] == ["2020-01-01"] and len(haulwork_api.requests) == 3

def test_an_expected_error_is_left_to_the_test(haulwork_run):
    with pytest.raises(HaulworkError, match="404"):
        haulwork_run(ITEMS, scenario="gone")
    assert haulwork_run(ITEMS, scenario="empty").rows == []

def test_reset(haulwork_api, haulwork_run, haulwork_task_dir):
    for number in range(3):
        haulwork_api.reset()
        haulwork_run.reset()
        assert not (haulwork_task_dir / "mine").exists()
        (haulwork_task_dir / "mine").touch()
        haulwork_api.add(reply={"json": [{"id": number, "name": "a"}]})
        assert haulwork_run(ITEMS).rows == [{"id": number, "name": "a"}]
        assert len(haulwork_api.requests) == 1 and (haulwork_task_dir / "haulwork.yaml").exists()
"""
    stage = {"env": {"KEY": "own"}, "now": "2026-03-02T02:00:00Z"}
    test = scenario(fake(TWO), contract={"not_null": ["name"]}, stage=stage, row_count=9)
    test["scenarios"]["gone"] = {"fakes": [{"reply": {"status": 404}}], "expect": {"error": {"action": 1}}}
    test["scenarios"]["empty"] = {"fakes": [fake([])], "expect": {"rows": []}}
    definition = task(fetch(params={"k": "%KEY%", "day": "{{ start_date }}"}), load())
    run(project, tests, "--haulwork-strict", task=definition, test=test, **ddl).is_quiet()


def test_without_postgresql_only_the_tests_that_need_it_are_skipped(project, monkeypatch, tmp_path):
    monkeypatch.delenv("HAULWORK_DB")
    monkeypatch.setenv("HAULWORK_PG_BIN", str(tmp_path))
    tests = """
def test_load(haulwork_run, haulwork_db):
    assert len(haulwork_run(ITEMS, scenario="s").rows) == 2
    haulwork_run.reset()

def test_mart(haulwork_run):
    with pytest.raises(HaulworkError):  # a missing server must not pass for the expected failure
        haulwork_run(MART, given=[ITEMS])

def test_query(haulwork_db):
    haulwork_db.execute("SELECT 1")
"""
    result = run(project, tests, files=MART, test=scenario(fake(TWO)))
    assert result.skips("test_mart", "install PostgreSQL").skips("test_query")["test_load"] == "passed"
    result = run(project, tests, "--haulwork-strict")
    assert result.fails("test_mart", "install PostgreSQL").fails("test_query")["test_load"] == "passed"


def test_given_and_now(project):
    tests = """
def test_given(haulwork_run, haulwork_db, haulwork_api):
    result = haulwork_run(MART, given=[ITEMS], now="2026-03-02")
    assert result.rows == [{"id": 1, "day": "2026-03-02"}, {"id": 2, "day": "2026-03-02"}]
    assert result.requests == haulwork_api.requests == []
    assert haulwork_db.execute("SELECT count(*) FROM items").fetchone() == (2,)

def test_nothing_given(haulwork_run):
    assert haulwork_run(MART).rows == []

def test_empty_on_purpose(haulwork_run):
    assert haulwork_run(MART, given=[]).rows == []

def test_rows_that_the_mart_leaves_out(haulwork_run, haulwork_db):
    haulwork_db.execute("INSERT INTO items VALUES (1)")
    assert haulwork_run("shop.public.none").rows == []
"""
    files = {name.replace("/mart/", "/none/"): content for name, content in MART.items()} | MART
    files["/routes/shop/public/none/q.sql"] = "SELECT id FROM items WHERE false"
    result = run(project, tests, "--haulwork-strict", files=files, ddl=DDL, test=scenario(fake(TWO))).is_green()
    result.says("test_nothing_given: shop.public.mart gave no row", "given=['shop.public.items']")
    assert result.output.count("gave no row") == 1


def test_warnings_can_be_expected_and_a_failure_shows_the_requests(project):
    tests = """
from pytest_haulwork import HaulworkWarning

def test_expected(haulwork_run):
    with pytest.warns(HaulworkWarning, match="max_pages"):
        haulwork_run(ITEMS, scenario="s")

@pytest.mark.filterwarnings("ignore")
def test_wrong(haulwork_run):
    assert not haulwork_run(ITEMS, scenario="s").rows
"""
    definition = task(fetch(pagination={"type": "page_number", "max_pages": 1}), load())
    result = run(project, tests, task=definition, test=scenario(fake(TWO))).never_says("warnings summary")
    result.fails("test_wrong", "Captured requests call", f"GET {URL}/items?page=1 -> 200")
    assert result["test_expected"] == "passed"


def test_a_recording(project, api):
    api.routes["/items"] = reply([{"id": 1, "name": "a"}])
    project.run("--haulwork-record", task=SIMPLE).is_green()
    tests = """
def test_it(haulwork_run):
    assert haulwork_run(ITEMS, scenario="recorded").rows == ONE
"""
    project.run("--haulwork-strict", target="test_it.py", files={"/test_it.py": HEAD + tests}).is_quiet()
    assert len(api.seen) == 1


def test_a_wrong_argument_is_named_at_its_line(project):
    tests = """
@pytest.mark.parametrize("name, value, text", [
    ("scenario", "ss", "no scenario `ss`"),
    ("scenario", "recorded", "--haulwork-record"),
    ("given", ["shop.public.itmes"], "`given` names `shop.public.itmes`"),
    ("given", ["shop.public.items::x"], "no scenario `x`"),
    ("given", [1], "`given`"),
    ("env", ["A"], "`env`"),
    ("env", {"A": None}, "`env`"),
    ("window", "2026-01-01", "`window`"),
    ("window", ("2026-01-02", "2026-01-01"), "invalid window"),
    ("now", "noon", "`now`"),
    ("now", 5, "`now`"),
    ("task_id", 5, "no task `5`"),
])
def test_it(haulwork_run, name, value, text):
    with pytest.raises(HaulworkError) as caught:
        haulwork_run(**{"task_id": ITEMS, name: value})
    [finding] = caught.value.findings
    assert (finding.file, finding.line) == (__file__, caught.tb.tb_lineno) and text in finding.text

def test_shown(haulwork_run):
    haulwork_run(ITEMS, now="noon")
"""
    result = run(project, tests, test=scenario(fake(TWO)))
    result.fails("test_shown", "1 failed, 12 passed", "test_it.py:27: `now`").never_says("pythontests.py")


def test_a_function_answers(project):
    tests = """
def test_it(haulwork_api, haulwork_run):
    def answer(request):
        assert request.headers["X-SHOP"] == "a" and request.query["tag"] == ["x", "y"]
        return {"json": [{"id": int(request.query["n"]), "name": request.method}]}
    haulwork_api.add(path="/items", reply=answer)
    assert haulwork_run(ITEMS).rows == [{"id": 4, "name": "GET"}, {"id": 5, "name": "GET"}]

@pytest.mark.parametrize("reply, error, text", [
    (lambda request: request.query["nope"], KeyError, "nope"),
    ([lambda request: {}], HaulworkError, "a function in a list"),
    (lambda request: [1], HaulworkError, "must return a reply's keys"),
    (lambda request: {"jsno": 1}, HaulworkError, "did you mean `json`"),
    (lambda request: {"error": "timeout"}, HaulworkError, "a timeout"),
])
def test_wrong(haulwork_api, haulwork_run, reply, error, text):
    with pytest.raises(error, match=text):
        haulwork_api.add(reply=reply)
        haulwork_run(ITEMS)
"""
    source = {"params": {"n": "{{ n }}", "tag": ["x", "y"]}, "headers": {"X-Shop": "a"}}
    definition = task(repeat(4, 5, path="/items", source=source), load(index=True))
    run(project, tests, "--haulwork-strict", task=definition).is_quiet()


def test_unused_fakes(project):
    tests = """
@pytest.fixture(autouse=True)
def spare(haulwork_api):
    haulwork_api.add(path="/spare", reply={"json": []})

def test_shadowed(haulwork_api, haulwork_run):
    haulwork_api.add(path="/items", reply={"json": ONE})
    haulwork_api.add(path="/items", reply={"json": []})
    haulwork_run(ITEMS)

def test_never_asked(haulwork_api):
    haulwork_api.add(path="/other", reply={"json": []})

def test_used_later_or_by_given(haulwork_api, haulwork_run):
    haulwork_api.add(path="/items", reply={"json": ONE})
    haulwork_run(MART)
    assert len(haulwork_run(MART, given=[ITEMS]).rows) == 1
"""
    run(project, tests, files=MART, ddl=DDL).is_green().says("2 warnings", "[unused-fake]")
    strict = run(project, tests, "--haulwork-strict").says("2 failed, 1 passed")
    strict.fails("test_shadowed", "test_it.py:12: no request used this fake, because an earlier one answered")
    strict.fails("test_never_asked", "test_it.py:16: no request used this fake [unused-fake]")
    ignoring = {"/routes/haulwork.test.yaml": {"ignore": ["unused-fake"]}}
    run(project, tests, "--haulwork-strict", files=ignoring).is_quiet()


def test_a_responses_mock_answers(project, api):
    tests = f"""
from responses import matchers

@responses.activate
def test_decorator(haulwork_run):
    form = matchers.urlencoded_params_matcher({{"a": "õ"}})
    responses.post(URL, body=requests.ReadTimeout())
    responses.post(URL, json=ONE, match=[matchers.query_param_matcher({{"q": "1"}}), form])
    assert haulwork_run(ITEMS).rows == ONE
    assert len(responses.calls) == 2

def test_own_mock(haulwork_run, haulwork_api):
    with responses.RequestsMock() as mock:
        mock.add_callback("POST", URL, lambda request: (200, {{}}, '[{{"id": %s, "name": "a"}}]' % request.params["q"]))
        assert haulwork_run(ITEMS).rows == ONE
        assert len(mock.calls) == len(haulwork_api.requests) == 1

def test_no_match(haulwork_run):
    with responses.mock, pytest.raises(HaulworkError, match="(?s)no fake matches.*`responses` mock"):
        responses.post(URL, json=ONE, match=[matchers.query_param_matcher({{"q": "2"}})])
        haulwork_run(ITEMS)

@responses.activate
def test_stays_offline(haulwork_run):
    responses.add_passthru("{api.url}")
    with pytest.raises(HaulworkError, match="though the test is offline"):
        haulwork_run(ITEMS, env={{"SHOP_URL": "{api.url}"}})

@pytest.fixture(autouse=True)
def url(haulwork_api):
    haulwork_api.env["SHOP_URL"] = "{URL}"
"""
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    definition = task(fetch(method="POST", params={"q": 1}, headers=form, body={"a": "õ"}, retry=1), load())
    project.run(target="test_it.py", task=definition, files={"/test_it.py": HEAD + tests}).is_quiet()
    assert api.seen == []


LOOK = """
import pytest

@pytest.fixture(autouse=True)
def look(haulwork_db, haulwork_task_dir, request):
    {before}
    yield
    if request.node.name != "definition":
        wanted = {{"s": [1, 2], "t": [3]}}[request.node.parent.name] + {seeded}
        assert [id for (id,) in haulwork_db.execute("SELECT id FROM items ORDER BY id")] == wanted
        assert str(wanted[0]) in (haulwork_task_dir / "r.json").read_text()
        (haulwork_task_dir / "r.json").unlink()
        {after}
"""
SEEDING = {
    "before": "haulwork_db.execute('INSERT INTO items VALUES (9); CREATE TABLE helper ()')",
    "after": "haulwork_db.execute('DROP TABLE helper; DELETE FROM items')",
    "seeded": [9],
}


@pytest.mark.parametrize(
    ("fixture", "ddl"),
    [({"before": "", "after": "", "seeded": []}, ddl) for ddl in ({}, {"ddl": DDL})] + [(SEEDING, {"ddl": DDL})],
    ids=["in_process", "in_postgres", "seeding"],
)
def test_a_fixture_sees_the_scenario_in_each_item(project, fixture, ddl):
    test = scenario(fake(TWO), requests=2)
    test["scenarios"]["t"] = {"fakes": [fake([{"id": 3, "name": "c"}])], "expect": {"requests": 2}}
    definition = task(fetch(), load(), fetch())
    project.run(task=definition, test=test, files={"/conftest.py": LOOK.format(**fixture)}, **ddl).is_quiet()


def test_a_fixture_sees_a_live_run_that_is_not_repeated(project, api):
    api.routes["/items"] = reply(TWO)
    conftest = LOOK.format(before="", after="", seeded=[]).replace('"s"', '"live"')
    definition = task(fetch(), load(), fetch())
    project.run("--haulwork-live", task=definition, ddl=DDL, files={"/conftest.py": conftest}).is_green()
    assert len(api.seen) == 2


def test_the_public_names_import_nothing_heavy():
    code = "import sys, pytest; from pytest_haulwork import *; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "pytest_haulwork.plugin.taskrunner" in modules
    assert {"msgspec", "yaml", "requests", "responses", "psycopg", "jsonschema_rs"}.isdisjoint(modules)


def test_strict_mypy_accepts_a_test_file_and_finds_its_mistakes(tmp_path):
    sample = tmp_path / "test_sample.py"
    sample.write_text("""
import datetime
from typing import Any, assert_type
import pytest
from pytest_haulwork import FakeApi, FakeRequest, HaulworkError, HaulworkWarning, TaskResult, TaskRunner
from pytest_haulwork import TaskRuner  # type: ignore[attr-defined]

def answer(request: FakeRequest) -> dict[str, Any]:
    return {"json": request.query["day"]}

def test_it(haulwork_api: FakeApi, haulwork_run: TaskRunner) -> None:
    haulwork_api.add(path="/rates", reply=lambda request: {"json": {"day": request.query["day"], "usd": 2}})
    haulwork_api.add(reply=answer, query={"page": 1})
    haulwork_api.add(reply=[{"status": 503}, {"json": []}])
    result = haulwork_run("a.b.c", given=["a.b.d"], now=datetime.date.today(), window=("a", "b"), env={"A": "b"})
    assert_type(result, TaskResult)
    assert_type(result.rows, list[dict[str, Any]])
    assert_type(result.requests[0].path, str)
    with pytest.raises(HaulworkError) as caught, pytest.warns(HaulworkWarning):
        haulwork_run("a.b.c", scenario="recorded")
    finding = caught.value.findings[0]
    assert_type((finding.code, finding.message, finding.file, finding.line), tuple[str, str, str, int])
    haulwork_api.reset()
    haulwork_run.reset()
    haulwork_api.add(pth="/rates", reply={})  # type: ignore[call-arg]
    haulwork_run("a.b.c", now=5)  # type: ignore[arg-type]
""")
    checked = subprocess.run([sys.executable, "-m", "mypy", "--strict", sample], cwd=ROOT, capture_output=True)
    assert checked.returncode == 0, checked.stdout.decode()

import gc
import sys
from xml.etree import ElementTree

import pytest
from kit import DDL, OWN, SIMPLE, TASK, TWO, URL, fake, fetch, load, scenario, task

HAPPY = scenario(fake(TWO), rows=TWO)
BROKEN = scenario({"reply": {"status": 404}}, rows=TWO)
FILE = f"{TASK}/haulwork.yaml"


def test_node_ids(project):
    assert list(project.run(task=SIMPLE, test=HAPPY).is_quiet().items) == [
        f"{FILE}::{name}" for name in ("definition", "s::1-restapi", "s::2-json", "s::result")
    ]
    project.run("--collect-only", "-q").says(f"{FILE}::s::result", "4 tests collected")


@pytest.mark.parametrize("name", ["s::2-json", "s::result"])
def test_an_item_alone(project, name):
    project.run(target=f"{FILE}::{name}", task=SIMPLE, ddl=DDL, test=HAPPY).is_quiet()
    project.run(target=f"{FILE}::{name}", test=BROKEN).fails(name, "because 1-restapi fails", "404")


@pytest.mark.parametrize("options", [("-n", "2"), ("-p", "reverse")])
def test_any_order_and_any_worker(project, options):
    project.write(files={"/reverse.py": "def pytest_collection_modifyitems(items): items.reverse()"})
    project.pytester.syspathinsert()
    test = {"scenarios": {"good": HAPPY["scenarios"]["s"], "bad": BROKEN["scenarios"]["s"]}}
    run = project.run(*options, task=SIMPLE, ddl=DDL, test=test).fails(
        "bad::1-restapi", "1 task (1 failing), 2 scenarios"
    )
    assert [run[name] for name in ("good::result", "bad::2-json", "bad::result")] == ["passed", "skipped", "skipped"]


def test_last_failed_exit_first_and_junit(project):
    assert len(project.run("-x", "--junitxml=out.xml", task=SIMPLE, test=BROKEN).items) == 2
    assert "haulwork.yaml:5: GET" in ElementTree.parse(project.root / "out.xml").find(".//failure").text
    assert project.run("--lf", test=HAPPY).items == {f"{FILE}::s::1-restapi": "passed"}


def test_options_are_ini_keys_too(project):
    project.write(task=SIMPLE, test=scenario(fake(TWO), fake(TWO)))
    project.run(files={"/pytest.ini": "[pytest]\nhaulwork_strict = true"}).fails("s::2-json", "[unused-fake]")
    assert project.run("--haulwork-limit=-1").says("whole number from 0").status == pytest.ExitCode.USAGE_ERROR


def test_unrelated_run_is_left_alone(project):
    check = """
import sys

def test_plain():
    assert {name for name in sys.modules if "haulwork" in name} == {"pytest_haulwork", "pytest_haulwork.plugin"}
    assert not {"yaml", "msgspec", "urllib3", "psycopg", "jinja2", "hypothesis"} & set(sys.modules)
"""
    result = project.write(files={"/test_plain.py": check}).pytester.runpytest_subprocess(
        "-p", "no:randomly", "test_plain.py"
    )
    result.assert_outcomes(passed=1)
    result.stdout.no_fnmatch_line("*= haulwork =*")


def test_a_neighbouring_test_sees_no_shortcut(project):
    check = """
import gc, sys

def untouched():
    assert gc.isenabled() and not gc.get_freeze_count()
    assert not [finder for finder in sys.meta_path if "haulwork" in repr(finder)]

untouched()

def test_plain():
    untouched()
    assert "@pytest_ar" not in vars(sys.modules["pytest_haulwork.scenarios.checking"])
"""
    project.write(task=SIMPLE, files={"/test_plain.py": check})
    result = project.pytester.runpytest_subprocess("-p", "no:randomly", "routes", "test_plain.py")
    result.assert_outcomes(passed=4)


def test_a_run_in_this_process_leaves_nothing_behind(project):
    def state():
        return gc.get_freeze_count(), gc.isenabled(), list(sys.meta_path)

    before = state()
    project.run(task=SIMPLE).is_quiet()
    assert state() == before


@pytest.mark.parametrize(("rootdir", "start"), [(".", "routes/"), ("routes", ""), ("route", "../routes/")])
def test_an_items_location_is_relative_to_the_rootdir(project, rootdir, start):
    project.write(task=SIMPLE, files={"/route/notes.txt": ""})
    items, _ = project.pytester.inline_genitems(f"--rootdir={rootdir}", "routes")
    assert {item.location[0] for item in items} == {f"{start}shop/public/items/haulwork.yaml"}


@pytest.mark.parametrize("target", ["routes", "."])
def test_norecursedirs_hides_no_task(project, target):
    hidden = ["shop/public/build", "shop/dist/items", "venv/public/node_modules"]
    left_out = ["shop/public/dist", "shop/build/items", "shop/public/.old"]
    files = {f"/routes/{folder}/haulwork.yaml": "actionz: []" for folder in (*hidden, *left_out)}
    files["/routes/conftest.py"] = "collect_ignore = ['shop/build']"
    files["/build/test_other.py"] = "def test_other(): pass"
    run = project.run("-m", "haulwork_definition", "--ignore=routes/shop/public/dist", target=target, files=files)
    assert run.items == {f"routes/{folder}/haulwork.yaml::definition": "failed" for folder in hidden}
    project.run("--collect-only", target=target).never_says("test_other")


def test_a_run_that_starts_inside_a_route_misses_no_task(project):
    files = {"/routes/shop/public/build/haulwork.yaml": "actionz: []", "/routes/shop/public/pytest.ini": ""}
    project.run(target="routes/shop/public", files=files).fails("definition", "shop.public.build")


@pytest.mark.parametrize("link", [FILE, TASK, "routes/crm"])
def test_a_broken_link_in_place_of_a_task_fails(project, link):
    path = project.root / link
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to("moved")
    run = project.run().says(f"{link}:1: ", "link")
    assert run.items == {f"{link}::definition": "failed"}


@pytest.mark.parametrize(
    ("options", "text"),
    [
        (["--haulwork-audit="], "is empty"),
        (["--haulwork-audit=postgresql:///x", "--haulwork-record"], "leave out --haulwork-record"),
    ],
)
def test_options_that_make_no_sense(project, options, text):
    assert project.run(*options, task=SIMPLE).says(text).status == pytest.ExitCode.USAGE_ERROR


def test_conftest_adds_fakes_variables_files_and_sql(project):
    conftest = """
import pytest

@pytest.fixture
def haulwork_api(haulwork_api):
    haulwork_api.add(path="/items", headers={"A": "set", "B": "given"}, reply={"json": {"id": 1, "name": "api"}})
    haulwork_api.env["B"] = "given"
    return haulwork_api

@pytest.fixture(autouse=True)
def more(monkeypatch, haulwork_db, haulwork_task_dir):
    monkeypatch.setenv("A", "set")
    haulwork_db.execute("INSERT INTO public.items VALUES (%s, 'sql')", [2])
    assert (haulwork_task_dir / "in.json").exists()
    (haulwork_task_dir / "in.json").write_text('{"id": 3, "name": "file"}')
"""
    actions = task(fetch(headers={"A": "%A%", "B": "%B%"}), load(), load() | {"origin": {"file": "in.json"}})
    test = scenario(rows=[{"name": name} for name in ("api", "sql", "file")])
    project.run(route=OWN, task=actions, test=test, files={"/routes/conftest.py": conftest, "in.json": []}).is_quiet()


def test_python_tests(project):
    tests = """
import datetime, decimal, pytest
from pytest_haulwork import HaulworkError

def test_runs_share_their_tables(haulwork_run, haulwork_api, haulwork_db):
    haulwork_api.add(path="/items", reply=[{"json": {"id": 1, "name": "a"}}, {"json": {"id": 2, "name": "b"}}])
    assert haulwork_run("shop.public.items").rows == [{"id": 1, "name": "a"}]
    assert haulwork_db.execute("SELECT id FROM items").fetchall() == [(1,)]
    assert len(haulwork_run("shop.public.items").rows) == 2
    assert [(r.method, r.url) for r in haulwork_api.requests] == [("GET", "https://shop.example.com/v1/items")] * 2

def test_failures_raise(haulwork_run, haulwork_api):
    with pytest.raises(HaulworkError, match="no fake matches"):
        haulwork_run("shop.public.items")
    with pytest.raises(HaulworkError, match="did you mean `shop.public.items`"):
        haulwork_run("shop.public.itmes")
    with pytest.raises(HaulworkError, match="did you mean `status`"):
        haulwork_api.add(reply={"stauts": 500})
"""
    project.run(target="test_it.py", task=SIMPLE, files={"/test_it.py": tests}).is_quiet()


def test_a_plugins_crash_is_masked(project):
    conftest = """
from pytest_haulwork.actions.api import hookimpl

@hookimpl
def haulwork_action(name):
    if name == "json":
        return lambda context, action: {}["tok-98765-xyz"]
"""
    route = {"shop": {"url": URL, "auth": {"method": "bearer", "token": "tok-98765-xyz"}}}
    run = project.run("--showlocals", route=route, task=SIMPLE, files={"/conftest.py": conftest}).never_says("98765")
    assert (run["synthetic::2-json"], "unexpected KeyError" in run.output) == ("failed", True)

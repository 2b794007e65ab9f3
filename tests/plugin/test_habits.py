import sys

import pytest
from kit import DDL, OWN, SIMPLE, TASK, TWO, fake, load, repeat, reply, scenario, task

LIVE = "--haulwork-live"
UNUSED = scenario(fake(TWO), fake(TWO, "/never"))


def test_task_id_selects_the_task(project):
    project.write(task=SIMPLE, files={"/routes/shop/public/other/haulwork.yaml": SIMPLE})
    run = project.run("-k", "shop.public.items").is_green()
    assert {name.split("/")[3] for name in run.items} == {"items"}


@pytest.mark.parametrize("rule", ["error", "error::pytest_haulwork.HaulworkWarning"])
def test_filter_makes_a_warning_fail(project, rule):
    run = project.run("-W", rule, task=SIMPLE, test=UNUSED).fails("s::2-json", "unused-fake")
    run.never_says("warnings summary")


def test_filter_for_another_warning_does_not(project):
    project.run("-W", "error:other words", task=SIMPLE, test=UNUSED).is_green().says("unused-fake")


@pytest.mark.parametrize("ddl", [{}, {"ddl": DDL}])
@pytest.mark.parametrize("options", [(), (LIVE,)])
def test_debugger_has_rows_requests_and_db(project, api, ddl, options):
    api.routes["/items"] = reply(TWO)
    test = scenario(fake(TWO), contract={"min_rows": 3})
    project.write(route={**OWN, "shop": {"url": api.url}}, task=SIMPLE, test=test, **ddl)
    commands = b"""p [row["id"] * 11 for row in rows]
        p requests[0].method + str(len(requests))
        p db.execute("SELECT sum(id)::int * 111 FROM public.items").fetchall()
        c\n"""
    result = project.pytester.run(sys.executable, "-m", "pytest", "routes", "--pdb", *options, stdin=commands)
    assert [text for text in ("[11, 22]", "GET1", "[(333,)]") if text not in result.stdout.str()] == []


@pytest.mark.parametrize("body", ["pass", "haulwork_db.execute('SELECT')"])
def test_debugger_has_the_rows_beside_a_fixture_with_the_database(project, body):
    conftest = f"import pytest\n@pytest.fixture(autouse=True)\ndef prepare(haulwork_db):\n    {body}"
    test = scenario(fake(TWO), contract={"min_rows": 3})
    project.write(task=SIMPLE, ddl=DDL, test=test, files={"/conftest.py": conftest})
    commands = b'p db.execute("SELECT sum(id)::int * 111 FROM public.items").fetchall()\nc\n'
    result = project.pytester.run(sys.executable, "-m", "pytest", "routes", "--pdb", stdin=commands)
    assert "[(333,)]" in result.stdout.str()
    result.assert_outcomes(passed=3, failed=1)


def test_second_try_reports_a_load_that_another_worker_has_skipped(project, api):
    api.routes["/items"] = [reply(status=503), reply([{"id": 1}])]
    as_worker = "def pytest_collection(session):\n    session.config.workerinput = {'workerid': 'gw0'}"
    as_worker += "\ndef pytest_collection_finish(session):\n    del session.config.workerinput"
    project.write(route={**OWN, "shop": {"url": api.url}}, task=SIMPLE, files={"/conftest.py": as_worker})
    project.run(LIVE, "--reruns", "1").fails("live::1-restapi", "2-json was skipped after an earlier try")


def test_second_try_that_cannot_reach_its_step_fails(project, api):
    api.routes["/items"] = [reply([{"id": 1}]), reply(status=503)]
    project.write(route={**OWN, "shop": {"url": api.url}}, task=SIMPLE)
    project.run(LIVE, "--reruns", "1").fails("live::2-json", "2-json cannot run, because 1-restapi fails", "503")


DETAILS = {"do": "restapi", "api_source": {"api": "shop"}, "repeat_sql": {"file": "q.sql", "mapping": {"n": 1}}}


@pytest.mark.parametrize("action", [DETAILS, {"do": "shadow", "input": "q.sql"}], ids=["requests", "mart"])
@pytest.mark.parametrize("second_try", [reply(TWO), reply(status=503)], ids=["passes", "fails"])
def test_task_that_lacked_the_rows_of_a_first_try_fails_the_run(project, api, action, second_try):
    api.routes["/items"] = [reply(status=503), second_try]
    dependent_first = """import pytest
@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.nodeid.split("/")[3])
"""
    files = {
        "/routes/shop/public/details/haulwork.yaml": task(action, depends=["shop.public.items"]),
        "/routes/shop/public/details/q.sql": "SELECT id FROM public.items",
        "/conftest.py": dependent_first,
    }
    project.write(route={**OWN, "shop": {"url": api.url}}, task=SIMPLE, ddl=DDL, files=files)
    run = project.run(LIVE, "--reruns", "1")
    assert run.status == 1
    assert ("shop.public.details was not checked" in run.output) == (second_try == reply(TWO))


def test_workers_that_share_no_folder(project, api):
    api.routes["/items"] = [reply(TWO), reply(status=503)]
    elsewhere = """import pytest
@pytest.hookimpl(trylast=True)
def pytest_configure_node(node):
    node.workerinput["haulwork_folder"] = "/dev/null/absent"
"""
    project.write(route={**OWN, "shop": {"url": api.url}}, task=SIMPLE, files={"/conftest.py": elsewhere})
    run = project.run(LIVE, "-n", "2", "--dist", "each").says("503")
    assert run.status == 1


def test_path_of_the_test_file_selects_the_task(project):
    project.write(task=SIMPLE, test=scenario(fake(TWO)))
    assert len(project.run(target=f"{TASK}/haulwork.test.yaml").is_green().items) == 4
    assert len(project.run(target=f"{TASK}/haulwork.test.yaml::s::2-json").is_green().items) == 1


def marked(*marks, **expect):
    return {"marks": list(marks), "fakes": [fake(TWO)], "expect": expect}


def test_marks(project):
    scenarios = {
        "heavy": marked("slow", row_count=9),
        "off": marked({"skip": "not today"}, row_count=9),
        "known": marked({"xfail": "one too many"}, row_count=1),
        "mended": marked({"xfail": "was wrong"}, row_count=2),
    }
    project.write(task=SIMPLE, test={"scenarios": scenarios}, files={"/pytest.ini": "[pytest]\nmarkers = slow"})
    run = project.run("-m", "not slow", "--strict-markers").says("not today", "one too many", "1 xpassed", "1 xfailed")
    assert (run.status, run["off::1-restapi"], run["known::2-json"]) == (0, "skipped", "passed")
    project.run("-k", "known", "--runxfail").fails("known::result")
    project.run("-k", "mended", "-o", "xfail_strict=true").fails("mended::result", "XPASS")


def test_xfail_reports_no_fault_for_another_scenario(project, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    test = {"scenarios": {"known": marked("xfail"), "plain": marked()}}
    project.write(task=task({"do": "runsql", "file": "q.sql"}), test=test, files={"q.sql": "SELECT nothing"})
    assert project.run().fails("plain::1-runsql")["known::1-runsql"] == "xfailed"
    project.run("-k", "known").never_says("::error")


@pytest.mark.parametrize(
    "marks", ["slow", [3], [{"xfial": "why"}], ["not slow"], [{"skip": ["a"]}], [["a"]], ["skipif"], ["parametrize"]]
)
def test_wrong_marks(project, marks):
    project.run(task=SIMPLE, test=scenario(fake(TWO), stage={"marks": marks})).fails(
        "definition", "haulwork.test.yaml:"
    )


def test_unknown_mark_is_reported_at_its_line(project):
    run = project.run(
        task=SIMPLE, test="scenarios:\n  s:\n    marks: [slwo]\n    fakes: [{reply: {json: [{id: 1, name: a}]}}]"
    )
    run.says("haulwork.test.yaml:3: PytestUnknownMarkWarning")


def test_fault_of_two_scenarios_is_printed_once(project):
    same = {"fakes": [fake([{"id": "x", "name": "a"}])]}
    run = project.run("-rN", task=SIMPLE, test={"scenarios": {"a": same, "b": same}})
    run.fails("a::2-json").fails("b::2-json", "the same fault as in shop.public.items a 2-json")
    assert run.output.count("fix: ") == 1


@pytest.mark.parametrize("options", [(), ("--haulwork-strict",)])
def test_tolerated_params_share_a_message_for_each_cause(project, options):
    fakes = [fake(TWO, "/items/1"), {"path": "/items/2", "reply": {"status": 403}}, {"reply": {"status": 404}}]
    tolerant = task(repeat(1, 2, 3, 4, 5, continue_on_error=True), load(index=True))
    run = project.run("-rN", *options, task=tolerant, test=scenario(*fakes))
    run.says('2 more params failed in the same way: {"n": 4}, {"n": 5}', "4 tolerated params")
    assert (run.output.count("got 404"), run.output.count("got 403")) == (1, 1)


def test_a_tolerated_param_is_named_whole_whatever_its_text(project):
    fakes = [fake(TWO, "/items/1"), {"reply": {"status": 404}}]
    tolerant = task(repeat(1, 2, "it failed: twice", continue_on_error=True), load(index=True))
    run = project.run("-rN", task=tolerant, test=scenario(*fakes))
    run.says('1 more param failed in the same way: {"n": "it failed: twice"}')

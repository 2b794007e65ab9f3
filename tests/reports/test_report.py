import json
import shutil

import pytest
from gitkit import git
from kit import DDL, OWN, SIMPLE, TASK, TWO, col, fake, load, repeat, scenario, task

from pytest_haulwork.checks.upgrade.bases import Change, Review
from pytest_haulwork.reports.document import build_report, render_page
from pytest_haulwork.reports.results import RunFacts

HOSTILE = "</td><script>document.title='owned'</script>"


@pytest.fixture
def mixed(project):
    actions = task(repeat(1, 2, continue_on_error=True), load(col("id", "int"), col("name"), index=True))
    test = scenario(fake({"id": 1, "name": HOSTILE}, "/items/1"), {"reply": {"status": 404, "text": HOSTILE}})
    files = {
        "/routes/shop/public/made_up/haulwork.yaml": SIMPLE | {"depends": ["shop.public.items"]},
        "/routes/shop/public/zz_loop/haulwork.yaml": task(
            {"do": HOSTILE}, depends=["shop.public.zz_loop", "shop.public.made_up"]
        ),
    }
    return project.write(task=actions, test=test, files=files)


@pytest.mark.parametrize("options", [(), ("-n", "2")])
def test_json_report(mixed, options):
    mixed.run("--haulwork-report=out/report.json", *options)
    report = json.loads((mixed.root / "out/report.json").read_text())
    assert [task["status"] for task in report["tasks"]] == ["failed", "xfailed", "passed"]
    assert report["made_up_data_only"] == ["shop.public.made_up"]
    _, fetched, loaded, _ = report["tasks"][1]["items"]
    assert ([request["status"] for request in fetched["requests"]], fetched["tolerated_count"]) == (["200", "404"], 1)
    assert loaded["sample_rows"] == [{"id": "1", "name": HOSTILE}]
    assert report["tasks"][1]["columns"][0] == {
        "column": "id",
        "origin": "data",
        "data": "id",
        "type": "int",
        "is_key": True,
    }


def test_a_fault_is_shown_once_with_the_items_that_met_it(project):
    twice = [{"id": 1, "name": "a"}, {"id": 1, "name": "a"}]
    test = {"scenarios": {name: {"fakes": [fake(twice)]} for name in "st"}, "contract": {"min_rows": 2}}
    project.run("--haulwork-report=report.json", task=SIMPLE, test=test)
    report = json.loads((project.root / "report.json").read_text())
    (fault,) = report["faults"]
    assert [(item["scenario"], item["name"]) for item in fault["items"]] == [("s", "result"), ("t", "result")]
    page = render_page(report)
    assert page.count("fewer than") == 1
    assert page.count("1 row from 2 records") == 2


def test_a_scenario_that_is_given_a_broken_one_adds_no_fault(project):
    test = {"scenarios": {"s": {"fakes": [fake([{"id": "x", "name": "a"}])]}}}
    test["scenarios"]["t"] = {"given": ["shop.public.items::s"], **test["scenarios"]["s"]}
    project.run("--haulwork-report=report.json", task=SIMPLE, test=test)
    (fault,) = json.loads((project.root / "report.json").read_text())["faults"]
    assert [item["scenario"] for item in fault["items"]] == ["s", "t"]


def test_the_page_lists_what_readers_will_see():
    review = Review("the base is main", [Change("public.items", f"column {HOSTILE} is dropped")])
    page = render_page(build_report(RunFacts(), [], [review]))
    assert "<td>public.items<td>column &lt;/td&gt;" in page


def test_different_replies_are_different_causes(project):
    refusals = {name: {"fakes": [{"reply": {"status": 400, "text": f"bad {name}"}}]} for name in "abc"}
    project.run("--haulwork-report=report.json", task=SIMPLE, test={"scenarios": refusals})
    faults = json.loads((project.root / "report.json").read_text())["faults"]
    assert [fault["details"][-1] for fault in faults] == ["reply: bad a", "reply: bad b", "reply: bad c"]


def test_the_summary_sorts_tasks_by_their_rows(mixed):
    run = mixed.run()
    run.says("3 tasks (1 failing, 1 tested on written examples)", "1 task met only made-up data (shop.public.made_up)")
    run.says("with --haulwork-record, or write examples (`haulwork init`").never_says("not run on any row")
    run.says("1 task with no ver/, so the real table is unknown (shop.public.items)")


@pytest.mark.parametrize("files", [{}, {"test": scenario(fake(TWO))}, {"ddl": DDL, "test": scenario(fake(TWO))}])
def test_a_green_summary_has_three_lines_at_most(project, files):
    summary = project.run(task=SIMPLE, **files).is_quiet().output.partition("= haulwork =")[2]
    assert 2 <= len(summary.splitlines()[1:-2]) <= 3, summary


def report_of(project, *options, **more):
    project.run("--haulwork-report=report.json", *options, **more)
    return json.loads((project.root / "report.json").read_text())


def mart(name, parent):
    definition = task({"do": "shadow", "input": "q.sql"}, depends=[f"shop.public.{parent}"])
    folder = f"/routes/shop/public/{name}"
    return {f"{folder}/haulwork.yaml": definition, f"{folder}/q.sql": f"SELECT id FROM public.{parent}"}


@pytest.mark.parametrize("ddl", [DDL, "CREATE TABLE public.items (id nonsense)"])
def test_a_healthy_dependent_is_not_shown_as_failed_under_xdist(project, ddl):
    files = mart("a", "items") | mart("b", "items")
    given = {"scenarios": {"s": {"given": ["shop.public.items"]}}}
    files |= {f"/routes/shop/public/{name}/haulwork.test.yaml": given for name in "ab"}
    broken = scenario(fake([{"id": "x", "name": "a"}]))
    report = report_of(project, "-n2", "--dist=loadfile", route=OWN, task=SIMPLE, ddl=ddl, test=broken, files=files)
    assert [one["id"] for one in report["tasks"] if one["status"] == "failed"] == ["shop.public.items"]


def test_dependents_outside_the_run_are_counted(project):
    report = report_of(project, target=TASK, task={"actions": 1}, files=mart("a", "items") | mart("b", "a"))
    assert report["tasks"][0]["dependents_at_risk"] == ["shop.public.a", "shop.public.b"]
    assert "feeds 2 tasks" in render_page(report)


def test_two_projects_with_one_task_id_stay_apart(project):
    project.write(task=SIMPLE, files=mart("a", "items"), route=OWN, ddl=DDL)
    shutil.copytree(project.root / "routes", project.root / "other/routes")
    failed, *others = report_of(project, "other", task={"actions": 1})["tasks"]
    assert (failed["id"], failed["dependents_at_risk"]) == ("shop.public.items (routes)", ["shop.public.a (routes)"])
    assert {one["id"]: one["depends"] for one in others if "other" in one["id"]} == {
        "shop.public.a (other/routes)": ["shop.public.items (other/routes)"],
        "shop.public.items (other/routes)": [],
    }


def test_a_mistake_on_a_branch_is_listed_once(project):
    project.write(route=OWN, task=SIMPLE, ddl=DDL, test=scenario(fake(TWO)), files=mart("a", "items"))
    git(project.root, "init -b main", "add .", "commit -m base", "checkout -b change")
    (fault,) = report_of(project, files={"/routes/shop/public/a/q.sql": "SELECT nope FROM public.items"})["faults"]
    assert {item["name"] for item in fault["items"]} == {"1-shadow", "upgrade"}


@pytest.mark.parametrize("option", ["--no-such-option", "-orequired_plugins=pytest-nothing", "nowhere/"])
def test_a_run_that_cannot_start_replaces_the_green_report(project, option):
    assert report_of(project, task=SIMPLE)["run"]["verdict"] == "passed"
    assert report_of(project, option)["run"]["verdict"] == "could not start"


@pytest.mark.parametrize(
    ("name", "text", "line"),
    [
        ("rows.csv", 'id,name\n1,Tänav\n,\n2,"two\nlines"\n', 4),
        ("rows.json", '[\n {"id": 1,\n  "name": "Tänav"},\n {"id": 2, "name": "x"}]', 4),
        ("rows.yaml", "# rows\n- {id: 1}\n- {id: 2, name: x}\n", 3),
    ],
)
def test_a_wrong_expected_row_points_at_its_line_in_a_file(project, name, text, line):
    run = project.run(task=SIMPLE, test=scenario(fake(TWO), rows=name), files={name: text})
    run.fails("result", f"{name}:{line}: public.items differs")


@pytest.mark.parametrize(("rows", "line"), [("- {id: 1}\n      - {id: 3}", 7), ("- {id: 1}", 5)])
def test_a_wrong_expected_row_points_at_its_line_and_an_extra_one_at_the_list(project, rows, line):
    test = f"scenarios:\n  s:\n    fakes: [{json.dumps(fake(TWO))}]\n    expect:\n      rows:\n      {rows}\n"
    project.run(task=SIMPLE, test=test).fails("result", f"haulwork.test.yaml:{line}: public.items differs")


@pytest.mark.parametrize(
    ("name", "value", "is_hidden"),
    [("WETHER_TOKEN", "letmein", True), ("UNUSED", "Zx81kQ0pLm44Tt7Rw", True), ("SINCE", "2026-01-02T03:04", False)],
)
def test_a_secret_in_env_is_hidden_though_the_task_does_not_use_it(project, name, value, is_hidden):
    test = scenario(fake([{"id": 1, "name": value}]), stage={"env": {name: value}}, rows=[{"id": 1, "name": "a"}])
    run = project.run("--haulwork-report=report.json", task=SIMPLE, test=test).fails("result")
    shown = [value in run.output, value in (project.root / "report.json").read_text()]
    assert shown == [not is_hidden] * 2


@pytest.mark.parametrize("env_on_branch", [{"OTHER": "Zx81kQ0pLm44Tt7Rw"}, {}])
def test_the_list_of_changes_shows_no_secret_from_env(project, env_on_branch):
    def test_file(env):
        return scenario(fake([{"id": 1, "name": "/dl/Zx81kQ0pLm44Tt7Rw" if env else "a"}]), stage={"env": env})

    files = mart("a", "items") | {"/routes/shop/public/a/q.sql": "SELECT id, name FROM public.items"}
    ddl = "CREATE TABLE public.items (id int PRIMARY KEY, name text)"
    project.write(route=OWN, task=SIMPLE, ddl=ddl, test=test_file({"OTHER": "Zx81kQ0pLm44Tt7Rw"}), files=files)
    git(project.root, "init -b main", "add .", "commit -m base", "checkout -b change")
    files = {"/routes/shop/public/a/q.sql": "SELECT id, name || '!' AS name FROM public.items"}
    run = project.run("--haulwork-report=report.json", test=test_file(env_on_branch), files=files)
    run.says("readers of the warehouse will see", "/dl/").never_says("Zx81")
    assert "Zx81" not in (project.root / "report.json").read_text()


def test_listing_the_items_leaves_the_last_report(project):
    project.run("--haulwork-report=report.json", task=SIMPLE)
    before = (project.root / "report.json").read_text()
    project.run("--haulwork-report=report.json", "--collect-only")
    assert (project.root / "report.json").read_text() == before

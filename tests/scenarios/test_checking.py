"""What every item has in common: errors become findings, `ignore` applies, and secrets are hidden."""

import json
from contextlib import closing

import pytest
from gitkit import deploy
from kit import DDL, SIMPLE, TWO, URL, col, fake, fetch, load, reply, scenario, task

from pytest_haulwork.actions.engine import outcome_of_error
from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.core.findings import Fault, NoDatabase
from pytest_haulwork.definitions.project import Project
from pytest_haulwork.rules.codes import rule
from pytest_haulwork.scenarios.checking import run_check
from pytest_haulwork.scenarios.session import Options, Session

SECRET = "planted-Zq81xv04Lm"
SCHEMA = {"type": "array", "items": {"properties": {"id": {"type": "integer"}, "name": {"type": "string"}}}}
# Each kind of item, with the options that give a task that item, and something that only its work calls.
ITEMS = {
    "definition": ([], "scenarios.checking.check_task"),
    "ver": ([], "checks.items.start_scenario"),
    "1-restapi": ([], "scenarios.steps.start_scenario"),
    "result": ([], "scenarios.result.diff_rows"),
    "record": (["--haulwork-record"], "scenarios.recordings.record.Recorder.save"),
    "rerun": (["--haulwork-faults"], "checks.faults.item.run_rerun"),
    "faults": (["--haulwork-faults"], "checks.faults.item.run_faults"),
    "fuzz": (["--haulwork-fuzz"], "checks.fuzz.item.run_fuzz"),
    "dapu": (["--haulwork-dapu"], "checks.dapu.item.DapuRun"),
    "upgrade": (["--haulwork-base=main"], "checks.upgrade.item.run_upgrade"),
    "audit": (["--haulwork-audit={url}"], "checks.audit.item.run_audit"),
    "reconcile": (["--haulwork-audit={url}", "--haulwork-live"], "checks.audit.reconcile.run_reconcile"),
}


def refuse(*_, **__):
    raise RuntimeError(f"the key {SECRET} is refused")


def route(url=URL, token=SECRET):
    return {"shop": {"url": url, "auth": {"method": "bearer", "token": token}}}


def errors_in_report(project, name):
    text = (project.root / "report.json").read_text()
    assert SECRET not in text
    items = [item for one in json.loads(text)["tasks"] for item in one["items"] if item["name"] == name]
    return " ".join(str(item["errors"]) for item in items)


@pytest.mark.parametrize("name", ITEMS)
def test_every_kind_of_item_hides_a_secret(project, api, database_url, monkeypatch, name):
    options, callee = ITEMS[name]
    api.routes["/items"] = reply(TWO)
    test = scenario(fake(TWO), contract={"response_schema": SCHEMA}, rows=TWO)
    project.write(route=route(api.url), task=task(fetch()) if name == "ver" else SIMPLE, ddl=DDL)
    project.write(test={} if name == "ver" else test)
    if name == "upgrade":
        deploy(project).write({"ver/002.sql": "ALTER TABLE public.items ADD note text;"})
    monkeypatch.setattr(f"pytest_haulwork.{callee}", refuse)
    monkeypatch.setattr("pytest_haulwork.checks.dapu.process.find_dapu", lambda: None)
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    arguments = [option.format(url=database_url) for option in options]
    run = project.run("--haulwork-report=report.json", "--haulwork-base=none", "--showlocals", *arguments)
    assert run[name] == "failed"
    assert "the key *** is refused" in errors_in_report(project, name)
    assert "::error file=" in run.output
    assert SECRET not in run.output


def test_a_python_test_gets_an_error_without_the_secret(project, monkeypatch):
    check = """
import pytest
from pytest_haulwork import HaulworkError

def test_run(haulwork_run):
    with pytest.raises(HaulworkError, match=r"the key \\*\\*\\* is refused"):
        haulwork_run("shop.public.items")
"""
    monkeypatch.setattr("pytest_haulwork.plugin.pythontests.start_scenario", refuse)
    project.run(
        target="test_secret_in_error.py", route=route(), task=SIMPLE, files={"/test_secret_in_error.py": check}
    ).is_green()


def test_each_upgrade_hides_a_token_that_its_rows_hold(project):
    """One trial serves both items, so the second runs no scenario from which it could learn the token."""
    test = scenario(fake([{"id": 1, "name": SECRET}]), stage={"env": {"TOKEN": SECRET}})
    new_files = {}
    for table in ("one", "two"):
        folder = f"/routes/shop/public/{table}"
        ddl = f"CREATE TABLE public.{table} (id int PRIMARY KEY, name text);"
        definition = task(fetch(), load(col("id", "int"), col("name")))
        project.write(
            {f"{folder}/haulwork.yaml": definition, f"{folder}/haulwork.test.yaml": test, f"{folder}/ver/001.sql": ddl}
        )
        new_files[f"{folder}/ver/002.sql"] = f"SELECT name::int FROM public.{table};"
    deploy(project, route=route(token="%TOKEN%") | {"runner": "haulwork"})
    run = project.run("--haulwork-report=report.json", "--haulwork-base=main", "-k", "upgrade", files=new_files)
    run.fails("one/haulwork.yaml::upgrade").fails("two/haulwork.yaml::upgrade").never_says(SECRET)
    assert errors_in_report(project, "upgrade").count("invalid input syntax") == 2


@pytest.fixture
def files(project):
    project.write(task=SIMPLE, test={"ignore": ["source-differs"]})
    return Project(project.root / "routes").files("shop.public.items")


def test_ignore_drops_a_finding_but_not_the_error_that_stopped_the_work(files):
    finding = rule("source-differs", files.task.where, "rows differ", "load them")
    assert not finding.warning
    assert run_check("audit", files, lambda: Outcome("audit").add(finding)) == Outcome("audit")
    stopped = outcome_of_error("audit", Fault.of([finding]), files.task.where)
    assert run_check("audit", files, lambda: stopped).status == "failed"


def test_work_that_finds_no_database_is_skipped(files):
    def work():
        raise NoDatabase("no server")

    assert run_check("ver", files, work) == Outcome("ver", "skipped", "no server", needs_database=True)


def test_workers_share_the_result_of_work_until_it_is_forgotten(tmp_path):
    options = Options(shared_folder=str(tmp_path))
    with closing(Session(options)) as first, closing(Session(options)) as second:
        assert first.once("key", lambda: [1], shared_as=list[int]) == [1]
        assert second.once("key", lambda: [2], shared_as=list[int]) == [1]
        assert [first.once("own", lambda: 1), first.once("own", lambda: 2), second.once("own", lambda: 3)] == [1, 1, 3]
        second.forget("key")
        assert second.once("key", lambda: [4], shared_as=list[int]) == [4]

"""Finding the base, and what the summary says of it."""

import os
import shutil

import pytest
from gitkit import commit, deploy, git
from kit import DDL, SIMPLE, TASK

EDITED = DDL.replace("varchar(8)", "text")
GATE = ("-m", "haulwork_definition")


@pytest.fixture
def deployed(project):
    return deploy(project, task=SIMPLE, ddl=DDL)


@pytest.fixture
def elsewhere(tmp_path):
    return tmp_path / "elsewhere"


def test_the_base_is_where_the_branch_left_main(deployed):
    base = git(deployed.root, "rev-parse main")[:10]
    git(deployed.root, "checkout -q main")
    commit(deployed.write(files={"ver/002.sql": "SELECT 1"}).root)
    git(deployed.root, "checkout -q change")
    deployed.run(*GATE).is_quiet().says(f"base: main at {base}")


def test_committed_staged_and_detached_work_is_seen(deployed):
    deployed.write(ddl=EDITED)
    for step in ("add -A", "commit -q -m edit", "checkout -q --detach"):
        git(deployed.root, step)
        deployed.run(*GATE).fails("definition", "[deployed-version]")
    deployed.run(*GATE, ddl=DDL).is_quiet()


def test_a_merge_that_is_being_committed_brings_its_own_base(deployed):
    commit(deployed.write(files={"/README.md": ""}).root)
    git(deployed.root, "checkout -q main")
    commit(deployed.write(ddl=EDITED).root)
    git(deployed.root, "checkout -q change", "merge -q --no-commit main")
    deployed.run(*GATE).is_quiet()


def test_the_remotes_main_comes_before_a_local_one(deployed):
    commit(deployed.write(files={"ver/002.sql": "SELECT 1"}).root)
    git(deployed.root, "update-ref refs/remotes/origin/main HEAD")
    deployed.run(*GATE, files={"ver/002.sql": "SELECT 2"}).fails("definition", "base: origin/main at")
    deployed.run(*GATE, "--haulwork-base=main").is_quiet().says("base: main at")


def test_origins_default_branch_then_main_then_master(deployed):
    git(deployed.root, "branch -m main trunk")
    deployed.run(*GATE).is_quiet().says("no base", "--haulwork-base")
    git(deployed.root, "branch master")
    deployed.run(*GATE).says("base: master at")
    git(deployed.root, "update-ref refs/remotes/origin/trunk trunk")
    git(deployed.root, "symbolic-ref refs/remotes/origin/HEAD refs/remotes/origin/trunk")
    deployed.run(*GATE).says("base: origin/trunk at")


@pytest.mark.parametrize("arguments", [["=mian"], ["=--all"], ["=main\nmain"], ["=mian", "-n", "1"]])
def test_an_unknown_ref_is_a_usage_error(deployed, arguments):
    run = deployed.run(f"--haulwork-base{arguments[0]}", *arguments[1:]).says("git knows no")
    assert run.status == pytest.ExitCode.USAGE_ERROR


def test_a_run_that_tries_no_upgrade_misses_no_base(project):
    project.run("--haulwork-update", task=SIMPLE).is_quiet().never_says("no base")
    project.run("--haulwork-update", "--haulwork-changed").is_quiet().says("no base", "every task is tested")


def test_each_reason_for_no_base_has_its_remedy(project, monkeypatch):
    project.run(*GATE, task=SIMPLE).is_quiet().says("no base", "not in a git repository; commit it")
    git(project.root, "init -q -b main")
    project.run(*GATE).is_quiet().says("no commit yet")
    commit(project.root)
    project.run(*GATE).is_quiet().says("base: main at")
    project.run(*GATE, "--haulwork-base=none").is_quiet().says("no base")
    git(project.root, "checkout -q --orphan other", "commit -q -m other")
    project.run(*GATE).is_quiet().says("shares no history with main")
    monkeypatch.setenv("PATH", str(project.root))
    project.run(*GATE).is_quiet().says("install git")


@pytest.mark.parametrize("branches", ["--single-branch", "--no-single-branch"])
def test_a_shallow_clone_says_how_to_deepen_it(deployed, elsewhere, branches):
    commit(deployed.write(ddl=EDITED).root)
    git(
        deployed.root, "checkout -q main", f"clone -q --depth 1 {branches} -b change file://{deployed.root} {elsewhere}"
    )
    deployed.run(*GATE, target=elsewhere / "routes").is_quiet().says("no base", "shallow", "fetch-depth: 0")
    git(elsewhere, "fetch -q --unshallow origin main:refs/remotes/origin/main")
    deployed.run(*GATE, target=elsewhere / "routes").fails("definition", "[deployed-version]")


def test_a_subfolder_of_a_worktree_in_a_commit_hook(project, elsewhere, monkeypatch):
    project.write(task=SIMPLE, ddl=DDL)
    shutil.move(project.root / "routes", project.root / "data é" / "routes")
    git(deploy(project).root, f"worktree add -q -b other {elsewhere}")
    monkeypatch.setenv("GIT_DIR", git(elsewhere, "rev-parse --absolute-git-dir"))
    routes = elsewhere / "data é" / "routes"
    project.run(*GATE, target=routes).is_quiet().says("base: main at")
    (routes.parent / TASK / "ver/001.sql").write_text(EDITED)
    project.run(*GATE, target=routes).fails("definition", "[deployed-version]")


def test_the_repository_is_only_read(deployed):
    os.utime(deployed.task_dir / "haulwork.yaml", (0, 0))  # `git status` would note this in the index
    before = deployed.contents()
    assert deployed.run("--haulwork-changed").items == {}
    assert deployed.contents() == before
    before = deployed.write(files={"ver/002.sql": "SELECT 1"}).contents()
    deployed.run().is_quiet()
    assert deployed.contents() == before


def test_tasks_that_production_goes_on_running(project, monkeypatch):
    other = {f"/routes/shop/public/{name}/haulwork.yaml": SIMPLE for name in ("gone", "listed", "moved")}
    deploy(project, task=SIMPLE, ddl=DDL, files=other)
    (project.root / "routes/crm/public").mkdir(parents=True)
    git(project.root, "rm -rq routes/shop/public/gone routes/shop/public/listed")
    git(project.root, "mv routes/shop/public/moved routes/crm/public/moved")
    shutil.copy(project.root / "routes/shop/route.yaml", project.root / "routes/crm")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(project.root / "step.md"))
    run = project.run(
        *GATE, task=SIMPLE | {"status": "old"}, files={"/routes/tasks_to_delete.txt": "shop.public.listed"}
    )
    lines = [
        "shop.public.items: the task is no longer active, but dapu goes on running it",
        "public.items: the table is left without a task",
        "shop.public.gone: the task is removed, but dapu goes on running it",
        "shop.public.listed: the task is removed\n",
    ]
    run.skips("items/haulwork.yaml::definition", *lines).never_says("public.moved: the table")
    assert all(line in (project.root / "step.md").read_text() for line in lines)

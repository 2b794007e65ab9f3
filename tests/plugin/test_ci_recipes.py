"""The commands of docs/ci.md and of the pre-commit hook, run as they are written."""

import os
import re
import shlex
import subprocess

import pytest
import yaml
from gitkit import deploy
from kit import DDL, ROOT, SIMPLE


def test_the_hook_reads_none_of_the_projects_python(project):
    (hook,) = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    files = {
        "/pytest.ini": "[pytest]\ntestpaths = tests\nrequired_plugins = absent\nfilterwarnings = error::absent.Warning",
        "/routes/conftest.py": "import absent",
        "test_own.py": "import absent",
    }
    deploy(project, task=SIMPLE, ddl=DDL, files=files)
    first, *options = shlex.split(hook["entry"])[1:]
    assert len(project.run(*options, target=first).is_quiet().items) == 1
    project.run(*options, target=first, ddl="SELECT 1").fails("definition", "[deployed-version]")


def shard(project, **variables):
    (command,) = re.findall(r"(?m)^find .*", (ROOT / "docs/ci.md").read_text())
    project.write(files={"/bin/pytest": '#!/bin/sh\necho "ran $*"'})
    (project.root / "bin/pytest").chmod(0o755)
    variables["PATH"] = f"{project.root / 'bin'}:{os.environ['PATH']}"
    return subprocess.check_output(["sh", "-c", command], env=variables, text=True)


def test_each_task_is_in_one_shard_and_an_empty_shard_runs_nothing(project):
    project.write(task=SIMPLE, files={"/routes/shop/public/build/haulwork.yaml": SIMPLE})
    outputs = [shard(project, CI_NODE_TOTAL="3", CI_NODE_INDEX=index) for index in "123"]
    assert outputs == ["", *(f"ran routes/shop/public/{name}/haulwork.yaml\n" for name in ("build", "items"))]


@pytest.mark.parametrize("variables", [{}, {"CI_NODE_TOTAL": "1"}])
def test_a_job_that_is_not_parallel_runs_every_task(project, variables):
    assert shard(project.write(task=SIMPLE), **variables) == "ran routes/shop/public/items/haulwork.yaml\n"


def test_a_job_that_finds_no_task_lets_pytest_say_so(project):
    assert shard(project) == "ran routes\n"

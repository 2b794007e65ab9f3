"""The commands of docs/ci.md and of the pre-commit hook, run as they are written."""

import os
import re
import shlex
import subprocess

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


def test_each_task_is_in_one_shard_and_an_empty_shard_runs_nothing(project):
    (command,) = re.findall(r"(?m)^find .*", (ROOT / "docs/ci.md").read_text())
    files = {"/routes/shop/public/build/haulwork.yaml": SIMPLE, "/bin/pytest": '#!/bin/sh\necho "ran $*"'}
    project.write(task=SIMPLE, files=files)
    (project.root / "bin/pytest").chmod(0o755)
    variables = {"PATH": f"{project.root / 'bin'}:{os.environ['PATH']}", "CI_NODE_TOTAL": "3"}
    outputs = [
        subprocess.check_output(["sh", "-c", command], env=variables | {"CI_NODE_INDEX": index}, text=True)
        for index in "123"
    ]
    assert outputs == ["", *(f"ran routes/shop/public/{name}/haulwork.yaml\n" for name in ("build", "items"))]

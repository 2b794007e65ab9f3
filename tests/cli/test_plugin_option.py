import pytest
from kit import SIMPLE

HOOKS = """from beside import NAME
from pytest_haulwork.actions.api import hookimpl

@hookimpl
def haulwork_action(name):
    return (lambda context, action: print("greeted")) if name == NAME else None
"""


def test_a_plugin_given_as_a_path(project, api, haulwork, database_url):
    files = {"/tools/my-hooks.py": HOOKS, "/tools/beside.py": "NAME = 'greet'"}
    project.write(task={"actions": [{"do": "greet"}]}, files=files)
    status, output = haulwork("run", "routes", "--db", database_url, "--plugin", "./tools/my-hooks.py")
    assert (status, "greeted" in output) == (0, True), output


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("./missing.py", "no such Python file"),
        ("missing", "No module named"),
        (".missing", "cannot import"),
        ("broken.py", "SyntaxError"),
    ],
)
def test_a_plugin_that_cannot_be_imported(project, haulwork, name, said):
    project.write(task=SIMPLE, files={"/broken.py": "def"})
    status, output = haulwork("init", "--plugin", name)
    assert (status, said in output) == (2, True), output

"""--haulwork-changed."""

import pytest
from gitkit import deploy, git
from hypothesis import given
from hypothesis import strategies as st
from kit import SIMPLE, TWO, URL, fake, scenario

from pytest_haulwork.checks.upgrade.revisions.base import Downstream

ROUTE = {"shop": {"url": URL}}
FILES = {
    "/routes/shop/public/child/haulwork.yaml": SIMPLE | {"depends": ["shop.public.items"]},
    "/routes/crm/route.yaml": ROUTE,
    "/routes/crm/public/grandchild/haulwork.yaml": SIMPLE | {"depends": ["shop.public.child"]},
    "/routes/crm/public/other/haulwork.yaml": SIMPLE,
    "/routes/crm/public/other/haulwork.test.yaml": {"contract": {"response_schema": "../../../../api/reply.json"}},
    "/api/reply.json": {"$ref": "parts/item.json#/list"},
    "/api/parts/item.json": {"list": {"type": "array"}},
    "/.gitignore": "*.log",
}
CHAIN = {"items", "child", "grandchild"}
EVERY = CHAIN | {"other"}


@pytest.fixture
def deployed(project):
    return deploy(project, task=SIMPLE, files=FILES)


def kept(project, *options, **files):
    run = project.run("--haulwork-changed", "-m", "haulwork_definition", *options, **files)
    return {name.split("/")[3] for name in run.items}, run


@pytest.mark.parametrize(
    ("files", "tasks"),
    [
        ({"haulwork.test.yaml": scenario(fake(TWO))}, CHAIN),
        ({"/routes/shop/public/child/notes.txt": ""}, {"child", "grandchild"}),
        ({"/routes/crm/route.yaml": ROUTE | {"name": "CRM"}}, {"grandchild", "other"}),
        ({"/routes/crm/conftest.py": ""}, {"grandchild", "other"}),
        ({"/api/parts/item.json": {"list": {}}}, {"other"}),
        ({"/routes/haulwork.test.yaml": {"ignore": ["unchecked"]}}, EVERY),
        ({"/ver/changes.yaml": {"alias": "a", "files": [{"file": "a.sql"}]}, "/ver/a.sql": "SELECT 1"}, EVERY),
        ({"/routes/shop/public/new/haulwork.yaml": SIMPLE, "/.gitignore": "new"}, {"new"}),
        ({"/README.md": "", "run.log": "", "haulwork.yaml": SIMPLE}, set()),
    ],
)
def test_which_tasks_are_kept(deployed, files, tasks):
    found, run = kept(deployed, files=files)
    assert (found, run.status) == (tasks, 0), run.output


def test_the_dependents_of_a_removed_task_are_kept(deployed):
    git(deployed.root, "rm -rq routes/shop/public/items")
    found, run = kept(deployed)
    run.fails("child/haulwork.yaml::definition", "there is no task")
    assert found == {"child", "grandchild"}


def test_nothing_changed_passes_under_xdist_too(deployed):
    found, run = kept(deployed, "-n", "2")
    assert (found, run.status) == (set(), 0)
    assert run.says("left out 4 tasks").output.count("base: main at") == 1


def test_other_tests_stay_and_no_base_keeps_all(deployed):
    assert kept(deployed, "--haulwork-base=none")[0] == EVERY
    run = deployed.run("--haulwork-changed", files={"/routes/test_own.py": "def test_own(): pass"})
    assert run.items == {"routes/test_own.py::test_own": "passed"}


NAMES = st.sampled_from("abcdefg")


@given(st.dictionaries(NAMES, st.lists(NAMES, max_size=3)), st.sets(NAMES, max_size=2), st.permutations("abcdefg"))
def test_downstream_in_any_order_and_with_cycles(parents, sources, order):
    expected = set(sources)
    for _ in order:
        expected |= {child for child, above in parents.items() if expected.intersection(above)}
    downstream = Downstream(sources.__contains__, lambda name: parents.get(name, []))
    assert {name for name in order if downstream.includes(name)} == expected

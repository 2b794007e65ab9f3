"""An upgrade in a large project builds only the tables that it can meet, and has the same verdict."""

import pytest
from gitkit import deploy
from kit import DDL, OWN, SIMPLE, TWO, fake, scenario, task

from pytest_haulwork.checks.upgrade.revisions.base import Base
from pytest_haulwork.checks.upgrade.scope import UpgradeScope
from pytest_haulwork.definitions.project import Project

ITEMS = "items/haulwork.yaml::upgrade"
WIDER = {"ver/002.sql": "ALTER TABLE public.items ALTER id TYPE bigint"}


def other(name, ddl=DDL, definition=SIMPLE, **files):
    folder = f"/routes/shop/public/{name}"
    own = {f"{folder}/{stem}.sql": sql for stem, sql in files.items()}
    return own | {f"{folder}/haulwork.yaml": definition, f"{folder}/ver/001.sql": ddl}


def large(project, files):
    for number in range(35):
        files = files | other(f"t{number}")
    return deploy(project, route=OWN, task=SIMPLE, ddl=DDL, test=scenario(fake(TWO)), files=files)


def built(project, tmp_path):
    base = Base(Project(project.root / "routes"), "main", lambda: tmp_path / "base")
    old, new = UpgradeScope(base, ["shop.public.items"]).projects
    assert old.built_task_ids == new.built_task_ids
    return {task_id.rpartition(".")[2] for task_id in new.built_task_ids}


def test_only_linked_tables_are_built(project, tmp_path):
    child = other("child", "CREATE TABLE public.child (id int REFERENCES items (id), t int REFERENCES public.t3 (id))")
    tools = other("tools", "CREATE FUNCTION n() RETURNS bigint LANGUAGE sql AS 'SELECT count(*) FROM t4'")
    large(project, child | tools).write(files=WIDER)
    assert built(project, tmp_path) == {"items", "child", "t3", "tools", "t4"}


@pytest.mark.parametrize("sql", ["DO $$ BEGIN END $$", "GRANT SELECT ON ALL TABLES IN SCHEMA public TO PUBLIC"])
def test_a_file_that_may_reach_any_table_meets_all(project, tmp_path, sql):
    assert len(built(large(project, {}).write(files={"ver/002.sql": sql}), tmp_path)) == 36


@pytest.mark.parametrize(
    "files",
    [
        other("names", DDL + "CREATE VIEW public.ids AS SELECT id FROM public.items"),
        other(
            "names",
            definition=task({"do": "runsql", "file": "q.sql"}, depends=["shop.public.items"]),
            q="CREATE OR REPLACE VIEW public.ids AS SELECT id FROM public.items",
        ),
    ],
)
def test_the_view_of_a_task_that_is_not_selected_is_there(project, files):
    large(project, files).run(target="routes/shop/public/items", files=WIDER).fails(ITEMS, "used by a view")


def test_a_file_that_empties_a_far_table(project):
    daily = {"do": "runsql", "file": "q.sql"}
    far = other("far", "CREATE TABLE public.far (day date)", task(daily), q="INSERT INTO far VALUES (current_date)")
    large(project, far).write(files={"ver/002.sql": "TRUNCATE far"})
    run = project.run("--haulwork-strict", target="routes/shop/public/items")
    run.fails(ITEMS, "public.far", "[data-loss]")

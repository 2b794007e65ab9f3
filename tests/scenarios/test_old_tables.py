"""A `shadow` with `status: old` keeps its table for those who read it."""

import pytest
from kit import OWN, task

SHADOW = {"do": "shadow", "input": "q.sql"}
OLD = {
    "/routes/shop/public/legacy/haulwork.yaml": {"status": "old", "actions": [SHADOW]},
    "/routes/shop/public/legacy/q.sql": "SELECT 1 AS id",
}


@pytest.mark.parametrize("seed", ["INSERT INTO legacy VALUES (7)", "CREATE TABLE public.legacy AS SELECT 7 AS id"])
def test_a_mart_reads_it(project, seed):
    files = {**OLD, "q.sql": "SELECT id FROM legacy", "seed.sql": seed}
    scenarios = {"seeded": {"setup": ["seed.sql"], "expect": {"rows": [{"id": 7}]}}}
    if seed.startswith("INSERT"):
        scenarios["empty"] = {"expect": {"row_count": 0}}
    run = project.run(route=OWN, task=task(SHADOW), files=files, test={"scenarios": scenarios})
    assert {run[f"{name}::result"] for name in scenarios} == {"passed"}


def test_a_column_that_it_lacks_is_an_error(project):
    run = project.run(route=OWN, task=task(SHADOW), files={**OLD, "q.sql": "SELECT nope FROM legacy"})
    run.fails("synthetic::1-shadow", "nope")

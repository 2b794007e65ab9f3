"""A path of a json action that fails on one record names its line and that record."""

import pytest
from kit import OWN, col, fake, fetch, load, scenario, task

RECORDS = [{"id": 1, "tags": [{"n": 1}]}, {"id": 2, "tags": 7}]
ID = col("id", "int")


@pytest.mark.parametrize(
    ("action", "said"),
    [
        (load(ID, col("size", "int", "length(tags)")), "the path of column `size` fails"),
        (load(ID, extract="tags"), "`extract` gives a number, 7, not a list of rows"),
        (load(ID, extract="reverse(tags)"), "`extract` fails"),
        (load(ID, deleted="length(tags) > `5`"), "`deleted` fails"),
    ],
)
def test_the_record_is_named(project, action, said):
    run = project.run(route=OWN, task=task(fetch(), action), test=scenario(fake(RECORDS)))
    run.fails("s::2-json", said, "in record 2 of r.json")


def test_an_object_under_extract_is_one_child(project):
    action = load(ID, col("n", "int", origin="extract"), extract="tag")
    test = scenario(fake([{"id": 1, "tag": {"n": 5}}]), rows=[{"id": 1, "n": 5}])
    project.run(task=task(fetch(), action), test=test).is_green()

import pytest
from kit import col, fetch, load, reply, task

LIVE, RECORD = "--haulwork-live", "--haulwork-record"


@pytest.mark.parametrize(
    ("record", "breaks", "said"),
    [
        ({"id": 9.5 - 0.5, "name": None, "size": 1, "old": 1}, False, "1 row"),
        (
            {"id": 9, "name": "z", "size": "big", "added": 1},
            False,
            "`size` was a number and is now text, `old` is gone, `added` is new",
        ),
        ({"id": 9, "name": {"et": "z"}}, True, "`name` was text and is now an object; it feeds `public.items.label`"),
        ({"id": "9", "name": "z"}, True, "`id` was a number and is now text"),
        ({"id": 9, "full_name": "z"}, True, "it is likely `full_name` now"),
        ({"id": 9, "title": "z"}, True, "it is likely `title` now"),
    ],
)
def test_drift(project, api, record, breaks, said):
    api.routes["/items"] = reply([{"id": 1, "name": "a", "size": 1, "old": 1}])
    project.run(RECORD, task=task(fetch(), load(col("id", "int"), col("label", data="name")))).is_green()
    api.routes["/items"] = reply([record])
    assert project.run(LIVE).says(said)["live::2-json"] == ("failed" if breaks else "passed")


@pytest.mark.parametrize(
    ("column", "before", "after", "said"),
    [
        (col("v", "text[]"), {"v": ["a"]}, {"v": [{"x": "a"}]}, "`v[]` was text and is now an object"),
        (col("v", data="name || 'x'"), {"name": "a"}, {"nom": "a"}, "likely `nom`"),
    ],
)
def test_drift_inside_lists_and_behind_defaults(project, api, column, before, after, said):
    api.routes = {"/items": reply({"id": 1, **before}), "/meta": reply([])}
    project.run(RECORD, task=task(fetch(), load(col("id", "int"), column))).is_green()
    api.routes["/items"] = reply({"id": 1, **after})
    project.run(LIVE, task=task(fetch("/meta"), fetch(), load(col("id", "int"), column))).fails("live::3-json", said)

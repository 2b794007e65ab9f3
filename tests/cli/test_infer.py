import pytest
import yaml
from kit import SIMPLE, fake, fetch, load, scenario, task

from pytest_haulwork.sql.database import connect

ITEMS = "shop.public.items"


@pytest.fixture
def sql(database_url):
    def run(statement):
        cursor = connection.execute(statement)
        return sorted(cursor.fetchall()) if cursor.description else None

    with connect(database_url) as connection:
        yield run


@pytest.fixture
def run(haulwork, database_url):
    return lambda *words: haulwork("run", *(words or [ITEMS]), "--db", database_url)


def test_inferred_cols_and_ddl_work_when_pasted(project, haulwork):
    record = {
        "Id": 1,
        "order": 1.5,
        "first-name": "a",
        "on": "2026-01-02",
        "who": {"eMail": "a@b"},
        "tags": ["a"],
        "kids": [{}],
        "no": None,
    }
    project.write(task=task(fetch()), test=scenario(fake([record])))
    cols, ddl = haulwork("infer", ITEMS)[1].split("-- ver/001.sql")
    assert [(c["name"], c["type"]) for c in yaml.safe_load(cols)["cols"]] == [
        ("id", "int"),
        ('"order"', "decimal"),
        ("first_name", "text"),
        ('"on"', "date"),
        ("who_e_mail", "text"),
        ("tags", "text[]"),
        ("kids", "jsonb"),
        ("no", "text"),
    ]
    project.run(task=task(fetch(), load() | yaml.safe_load(cols)), ddl=ddl).is_quiet()


def test_infer_lists_conflicts(project, haulwork):
    schema = {
        "type": "array",
        "items": {"properties": {"id": {"type": "string"}, "names": {"type": "string", "format": "date"}}},
    }
    project.write(task=SIMPLE, test={"contract": {"response_schema": schema}})
    status, output = haulwork("infer", ITEMS)
    assert status == 0
    assert [
        text
        for text in ("names date", "has `type: int`, but `id` is text", "did you mean `names`?")
        if text not in output
    ] == []

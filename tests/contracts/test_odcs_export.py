"""`haulwork odcs`, and reading back what it prints."""

import yaml
from kit import DDL, SIMPLE

from pytest_haulwork.sql.database import connect

TABLE = """CREATE TABLE public.items (
    id int NOT NULL, name varchar(8), code text, price numeric(6, 2), tags text[], seen timestamptz, raw jsonb,
    CONSTRAINT ak_items_4_uniq UNIQUE (id), UNIQUE (name, code));
COMMENT ON COLUMN public.items.name IS 'As the shop spells it';"""
CONTRACT = {
    "min_rows": 2,
    "max_rows": 3,
    "not_null": ["name"],
    "unique": ["code", ["price", "seen"]],
    "accepted_values": {"code": [1, "08", "no"], "price": ["1.50", 2]},
    "sql": "cheap.sql",
    "fresh": {"column": "seen", "within": "26 hours"},
}
FILES = {"cheap.sql": "-- Too cheap.\nSELECT id FROM {{target_schema}}.{{target_table}}\nWHERE price < 1; -- euros"}
SOUND = "INSERT INTO items VALUES (1, 'a', '08', 1.5, '{x}', now(), '{}'), (2, 'b', 'no', 2, NULL, NULL, NULL)"
# Each breaks one check of the sound table.
BREAKS = [
    "DELETE FROM items WHERE id = 2",
    "INSERT INTO items VALUES (3, 'c'), (4, 'd')",
    "UPDATE items SET name = NULL WHERE id = 2",
    "UPDATE items SET code = '1'",
    "UPDATE items SET price = 2, seen = now()",
    "UPDATE items SET code = 'yes' WHERE id = 2",
    "UPDATE items SET seen = seen - interval '27 hours'",
]


def printed(project, haulwork):
    project.write(task=SIMPLE, ddl=TABLE, test={"contract": CONTRACT}, files=FILES)
    status, text = haulwork("odcs", "shop.public.items")
    assert status == 0, text
    return text


def test_the_ddl_and_the_contract_are_printed(project, haulwork):
    document = yaml.safe_load(printed(project, haulwork))
    properties = {prop.pop("name"): prop for prop in document["schema"][0]["properties"]}
    assert properties["id"]["primaryKey"]
    assert properties["name"] == {
        "logicalType": "string",
        "physicalType": "character varying(8)",
        "description": "As the shop spells it",
        "required": True,
    }
    assert properties["code"]["quality"][0]["arguments"] == {"validValues": ["1", "08", "no"]}
    assert document["slaProperties"] == [{"property": "freshness", "element": "items.seen", "value": 26, "unit": "h"}]


def test_it_reads_back_to_the_same_checks(project, haulwork, database_url):
    text = printed(project, haulwork)
    project.write(test={"contract": {"odcs": "items.odcs.yaml"}}, files={"items.odcs.yaml": text})
    status, again = haulwork("odcs", "shop.public.items")
    assert (status, again.count("\n")) == (0, text.count("\n") - 1)  # without the name of the SQL file
    assert set(again.splitlines()) <= set(text.splitlines())
    with connect(database_url) as production:
        production.execute(f"{TABLE}; {SOUND}")
        project.run(f"--haulwork-audit={database_url}").is_quiet()
        production.execute("UPDATE items SET price = 0.5, name = NULL, seen = seen - interval '2 days'")
        project.run(f"--haulwork-audit={database_url}").fails("audit", "query gives 2", "is NULL", "outside", "stale")


def test_tables_of_one_name_are_told_apart(project, haulwork):
    files = {"/routes/shop/mart/items/haulwork.yaml": SIMPLE}
    project.write(task=SIMPLE, ddl=DDL, files=files)
    text = haulwork("odcs", "routes")[1]
    assert [one["physicalName"] for one in yaml.safe_load(text)["schema"]] == ["mart.items", "public.items"]
    test = {"contract": {"odcs": "../../../all.odcs.yaml"}}
    project.run(
        test=test, files={"/routes/all.odcs.yaml": text, "/routes/shop/mart/items/haulwork.test.yaml": test}
    ).is_quiet()


def test_nothing_is_printed_of_a_wrong_contract(project, haulwork):
    project.write(task=SIMPLE, test={"contract": {"not_null": ["nmae"]}})
    status, text = haulwork("odcs", "routes")
    assert (status, "did you mean `name`?" in text, "DataContract" in text) == (1, True, False)

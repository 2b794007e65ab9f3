"""`deleted`, `newest` and `within` in tables of every build."""

import pytest
from kit import OWN, col, fake, fetch, load, task

ID = col("id", "int")
COLUMNS = (ID, col("name"), col("version", "int"))
PLAIN = "id int, name text, version int"
KEPT = [{"id": 2, "name": "new"}, {"id": 3, "name": "c"}]
TABLES = {
    "no index": f"CREATE TABLE items ({PLAIN})",
    "partitions": f"""CREATE TABLE items ({PLAIN}, CONSTRAINT ak_items_4_uniq UNIQUE (id)) PARTITION BY HASH (id);
        CREATE TABLE part PARTITION OF items FOR VALUES WITH (MODULUS 1, REMAINDER 0)""",
    "a view": f"CREATE TABLE kept ({PLAIN}); CREATE VIEW items AS TABLE kept",
    "a domain that is never NULL": """CREATE DOMAIN word AS text NOT NULL;
        CREATE TABLE items (id int PRIMARY KEY, name word, version smallint)""",
    "a row trigger": f"""CREATE TABLE items ({PLAIN}, CONSTRAINT ak_items_4_uniq UNIQUE (id));
        CREATE FUNCTION same() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END';
        CREATE TRIGGER same BEFORE INSERT OR UPDATE ON items FOR EACH ROW EXECUTE FUNCTION same()""",
    "a raw part of the key": f"""CREATE TABLE items (shop varchar(9), {PLAIN},
        CONSTRAINT ak_items_4_uniq UNIQUE NULLS NOT DISTINCT (shop, id))""",
}


def two_nights(project, action, ddl, second, **expect):
    first = [{"id": 1, "name": "a", "version": 1}, {"id": 2, "name": "new", "version": 2}]
    nights = {
        "first": {"fakes": [fake(first)]},
        "second": {"given": ["shop.public.items::first"], "fakes": [fake(second)], "expect": expect},
    }
    return project.run(route=OWN, task=task(fetch(), action), ddl=ddl, test={"scenarios": nights})


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize("padding", [0, 1100], ids=["inline", "copied"])
def test_markers_and_versions(project, name, padding, needs_postgres):
    if "NULLS NOT DISTINCT" in TABLES[name]:
        needs_postgres(15, "NULLS NOT DISTINCT")
    shop = [col("shop", "raw", "'north'", "const")] if "shop" in TABLES[name] else []
    second = [{"id": 1, "gone": True}, {"id": 2, "name": "old", "version": 1}, {"id": 3, "name": "c", "version": 9999}]
    second += [{"id": 3, "name": "older", "version": number} for number in range(padding)]
    action = load(*COLUMNS, *shop, deleted="gone", newest="version")
    two_nights(project, action, TABLES[name], second, rows=KEPT).is_quiet()


def test_a_marker_for_a_row_that_has_children(project):
    ddl = f"""CREATE TABLE items ({PLAIN}, PRIMARY KEY (id)); CREATE TABLE lines (item int REFERENCES items);
        INSERT INTO items VALUES (1); INSERT INTO lines VALUES (1)"""
    run = two_nights(project, load(*COLUMNS, deleted="gone"), ddl, [{"id": 1, "gone": True}])
    run.fails("second::2-json", "`deleted` would delete a row that public.lines refers to", "ON DELETE")


def test_a_marker_whose_key_the_table_refuses(project):
    action = load(col("id"), col("name"), deleted="gone")
    run = two_nights(project, action, TABLES["no index"], [{"id": 1, "name": "a"}, {"id": "x", "gone": True}])
    run.fails("second::2-json", 'cannot hold "x"', "record 2 of r.json")


def test_a_key_column_that_cols_lacks(project):
    ddl = f"CREATE TABLE items ({PLAIN}, day date DEFAULT now(), CONSTRAINT ak_items_4_uniq UNIQUE (id, day))"
    two_nights(project, load(*COLUMNS, newest="version"), ddl, []).fails("first::2-json", "lacks the key column `day`")

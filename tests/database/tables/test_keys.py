"""Merge keys that would lose rows, and rows that must arrive as they would one by one."""

import pytest
from kit import DDL, OWN, SIMPLE, col, fake, fetch, load, repeat, scenario, task

from pytest_haulwork.database.tables.merging import FEW_ROWS

AK = "CONSTRAINT ak_items_4_uniq UNIQUE"
LOOSE = f"CREATE TABLE items (id int, name text, {AK} (id));"
TREE = f"CREATE TABLE items (id int, parent int REFERENCES items (id) {{}}, {AK} (id));"
TREE_TASK = task(fetch(), load(col("id", "int"), col("parent", "int")))
MANY = 2 * FEW_ROWS + 1


def rows(*pairs, second="name"):
    return [{"id": key, second: value} for key, value in pairs]


def filler(count, **values):
    return [{"id": 100 + number, **values} for number in range(count)]


def from_file(project, records, setup="", **expect):
    project.write(files={"reply.json": records, "setup.sql": setup})
    return scenario({"reply": {"file": "reply.json"}}, stage={"setup": ["setup.sql"]} if setup else (), **expect)


@pytest.mark.parametrize(("ddl", "others"), [(None, 0), (DDL, 0), (DDL, MANY)])
def test_records_of_one_reply_that_share_a_key(project, ddl, others):
    if ddl:
        project.write(ddl=ddl)
    records = [*rows((1, "a"), (2, "b")), *filler(others, name="x"), *rows((2, "b"), (1, "c"))]
    run = project.run(task=SIMPLE, test=from_file(project, records))
    run.fails("s::2-json", "key-collision", "share the key id = 1", 'record 1 of r.json has name = "a"')
    run.says(f'record {others + 4} of r.json has name = "c"').never_says("more key")
    project.run(test=from_file(project, records, row_count=others + 2)).is_green().says("key-collision")
    project.run(test=from_file(project, records[:-1])).is_quiet().says(f"{others + 2:,} rows")


def test_the_last_reply_wins(project):
    actions = task(repeat(1, 2), load(index=True))
    test = scenario(fake(rows((1, "a")), "/items/1"), fake(rows((1, "b")), "/items/2"), rows=rows((1, "b")))
    project.run(task=actions, test=test).is_quiet()
    project.run(ddl=DDL).is_quiet()


def test_keys_collide_as_the_table_sees_them(project):
    actions = task(fetch(), load(col("id", "date"), col("name")))
    test = scenario(fake(rows(("2026-01-02T10:00:00", "a"), ("2026-01-02T11:00:00", "b"))))
    project.run(task=actions, test=test).fails("s::2-json", "key-collision", "2026-01-02")
    project.run(ddl=f"CREATE TABLE items (id date, name text, {AK} (id))").fails("s::2-json", "key-collision")


def test_a_default_may_supply_a_part_of_the_key(project):
    ddl = f"CREATE TABLE items (id int, name text, day date DEFAULT current_date, {AK} (id, day))"
    project.run(task=SIMPLE, ddl=ddl, test=scenario(fake(rows((1, "a"), (2, "a"), (1, "a"))))).is_quiet().says("2 rows")
    project.run(test=scenario(fake(rows((1, "a"), (1, "b"))))).fails("s::2-json", "key-collision")
    project.run(ddl=ddl.replace("DEFAULT current_date", "")).fails("s::2-json", "null-key", "`day`")


def test_a_null_key(project, needs_postgres):
    test = scenario(fake(rows((1, "a"), (None, "b"))))
    project.run(route=OWN, task=SIMPLE, test=test).fails("s::2-json", "null-key", "record 2 of r.json")
    project.run(ddl=LOOSE).fails("s::2-json", "null-key")
    project.run(ddl=LOOSE, task=task(fetch(), load(strategy="replace"))).is_quiet()
    needs_postgres(15, "NULLS NOT DISTINCT")
    project.run(ddl=LOOSE.replace("UNIQUE", "UNIQUE NULLS NOT DISTINCT"), task=SIMPLE).is_quiet()


def test_pkcols_that_the_constraint_lacks(project):
    ddl = f"CREATE TABLE items (id int, name text, {AK} (name))"
    test = scenario(fake(rows((1, "a"))), row_count=1)
    project.run(task=SIMPLE, ddl=ddl, test=test).fails("s::2-json", "key-mismatch", "`id`", "ak_items_4_uniq (name)")
    project.run(ddl=ddl.replace("(name)", "(id, name)")).is_quiet()


def test_made_up_records_are_not_held_against_the_key(project):
    actions = task(repeat(1), load(col("id", "int", "n", "params"), col("name"), index=True))
    assert project.run(task=actions, ddl=LOOSE).status == 0


@pytest.mark.parametrize("others", [0, MANY])
@pytest.mark.parametrize("key", [f", {AK} (id)", ", PRIMARY KEY (id)"])
def test_triggers_see_each_row_in_turn(project, key, others):
    ddl = f"""CREATE TABLE items (id int, name text{key});
        CREATE TABLE seen (n serial, what text);
        CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN
            INSERT INTO seen (what) SELECT string_agg(name, '' ORDER BY id) FROM items WHERE id < 9;
            RETURN NULL;
        END$$;
        CREATE TRIGGER note AFTER INSERT OR UPDATE ON items FOR EACH ROW WHEN (NEW.id < 9) EXECUTE FUNCTION note();"""
    check = "SELECT string_agg(what, ' ' ORDER BY n) FROM seen HAVING string_agg(what, ' ' ORDER BY n) <> 'a b bc dc'"
    records = [*rows((1, "a"), (1, "b"), (2, "c")), *filler(others, name="x"), *rows((1, "d"))]
    test = from_file(project, records, row_count=others + 2, contract={"sql": ["check.sql"]})
    project.run(route=OWN, task=SIMPLE, ddl=ddl, test=test, files={"check.sql": check}).is_green()


def test_rows_that_a_trigger_drops_are_not_counted(project):
    ddl = f"""{LOOSE} CREATE FUNCTION skip() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
        CREATE TRIGGER skip BEFORE INSERT ON items FOR EACH ROW WHEN (NEW.id > 2) EXECUTE FUNCTION skip();"""
    project.run(task=SIMPLE, ddl=ddl, test=scenario(fake(rows((1, "a"), (2, "b"), (3, "c"))))).says("2 rows")
    project.run(test=scenario(fake(rows((3, "c"))))).fails("s::2-json", "items is empty")


def test_many_repeats_without_an_index(project):
    records = [{"id": number % 3, "name": str(number)} for number in range(MANY)]
    test = from_file(project, records, rows=records[-3:])
    project.run(route=OWN, task=SIMPLE, ddl="CREATE TABLE items (id int, name text)", test=test).is_green()


@pytest.mark.parametrize(("deferral", "others"), [("", 0), ("", MANY), ("DEFERRABLE INITIALLY DEFERRED", 0)])
def test_a_child_before_its_parent(project, deferral, others):
    records = [*filler(others, parent=None), *rows((2, 1), (1, None), second="parent")]
    run = project.run(task=TREE_TASK, ddl=TREE.format(deferral), test=from_file(project, records))
    run.fails("s::2-json", "dapu-row-order", f"record {others + 1} of r.json")
    project.run(test=from_file(project, records[::-1])).is_quiet()
    project.run(route=OWN, test=from_file(project, records)).is_quiet()
    project.run(test=from_file(project, records[:-1])).fails("s::2-json", "public.items has no row with id = 1")


@pytest.mark.parametrize(("deferral", "others"), [("", 0), ("", MANY), ("DEFERRABLE INITIALLY DEFERRED", 0)])
def test_a_missing_parent_names_its_table_and_task(project, deferral, others):
    ddl = f"CREATE TABLE items (id int, parent int REFERENCES owners {deferral}, {AK} (id))"
    owners = "/routes/shop/public/owners"
    files = {
        f"{owners}/haulwork.yaml": task({"do": "runsql", "file": "fill.sql"}),
        f"{owners}/fill.sql": "SELECT 1",
        f"{owners}/ver/001.sql": "CREATE TABLE owners (code int PRIMARY KEY)",
    }
    records = [*filler(others, parent=None), *rows((1, None), (2, 7), second="parent")]
    run = project.run(route=OWN, task=TREE_TASK, ddl=ddl, files=files, test=from_file(project, records))
    run.fails("s::2-json", "public.owners has no row with code = 7", f"record {others + 2} of r.json")
    run.says("shop.public.owners loads that table: list it in `depends`").never_says("cannot hold")


@pytest.mark.parametrize("others", [0, MANY])
def test_replace_deletes_only_the_rows_that_are_gone(project, others):
    ddl = """CREATE TABLE items (id int PRIMARY KEY, name text UNIQUE, kept int);
        CREATE TABLE notes (item int REFERENCES items ON DELETE CASCADE)"""
    setup = "INSERT INTO items VALUES (1, 'a', 5), (9, 'b', 5); INSERT INTO notes VALUES (1), (9)"
    records = [*rows((1, "new"), (2, "b")), *filler(others, name=None)]
    expected = [{**records[0], "kept": 5}, *records[1:]]
    test = from_file(project, records, setup, rows=expected, contract={"sql": ["check.sql"]})
    check = "SELECT sum(item) FROM notes HAVING sum(item) IS DISTINCT FROM 1"
    actions = task(fetch(), load(strategy="replace"))
    project.run(route=OWN, task=actions, ddl=ddl, test=test, files={"check.sql": check}).is_quiet()
    project.run(ddl=ddl.replace("ON DELETE CASCADE", "")).fails("s::2-json", "would delete a row that public.notes")


def test_replace_leaves_one_row_for_each_key(project):
    setup = "INSERT INTO items VALUES (1, 'a'), (1, 'b'), (NULL, 'c')"
    test = from_file(project, rows((1, "new")), setup, rows=rows((1, "new")))
    actions = task(fetch(), load(strategy="replace"))
    project.run(route=OWN, task=actions, ddl="CREATE TABLE items (id int, name text)", test=test).is_quiet()


def test_replace_moves_children_before_their_parent_goes(project):
    setup = "INSERT INTO items VALUES (1, NULL), (2, 1), (NULL, 1)"
    records = rows((2, 3), (3, None), (None, 3), second="parent")
    actions = task(fetch(), load(col("id", "int"), col("parent", "int"), strategy="replace"))
    project.run(
        route=OWN, task=actions, ddl=TREE.format(""), test=from_file(project, records, setup, rows=records)
    ).is_quiet()


def test_a_lost_connection_does_not_blame_the_ddl(project):
    ddl = f"""{LOOSE} CREATE FUNCTION quit() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER AS
        'BEGIN PERFORM pg_terminate_backend(pg_backend_pid()); PERFORM pg_sleep(5); RETURN NEW; END';
        CREATE TRIGGER quit BEFORE INSERT ON items FOR EACH ROW EXECUTE FUNCTION quit();"""
    run = project.run(task=SIMPLE, ddl=ddl, test=scenario(fake(rows((1, "a")))))
    run.fails("s::2-json", "connection to PostgreSQL was lost").never_says("DDL")


@pytest.mark.parametrize(("ddl", "others"), [(None, 0), (DDL, 0), (DDL, MANY)])
def test_an_absent_field_is_reported_before_a_value_that_does_not_fit(project, ddl, others):
    if ddl:
        project.write(ddl=ddl)
    records = [{"id": 2**70, "title": "a"}, *filler(others, title="x")]
    run = project.run(task=SIMPLE, test=from_file(project, records))
    run.fails("s::2-json", "`name`, which is absent from every record").never_says("cannot hold")
    project.run(test=from_file(project, [{**record, "name": "a"} for record in records])).fails(
        "s::2-json", "column `id` cannot hold", "record 1 of r.json"
    )

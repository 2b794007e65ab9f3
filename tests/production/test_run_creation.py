"""What `haulwork run` does where the table is missing."""

import pytest
from clikit import COLUMNS, LINES, TABLES, ends, firsts, other_task, project_files
from kit import SIMPLE, TWO, reply

TABLE = "CREATE TABLE items (id int PRIMARY KEY, name text);"
LABELLED = "CREATE TABLE items (id int PRIMARY KEY, name label);"
LABEL = "CREATE DOMAIN label AS text;"
OLD = """CREATE SCHEMA ref; CREATE TYPE kind AS ENUM ('a');
    CREATE TABLE ref.prices (n serial PRIMARY KEY, note text, kind kind); CREATE INDEX by_note ON ref.prices (note);
    INSERT INTO ref.prices (note) VALUES ('x');
    CREATE VIEW priced AS SELECT n FROM ref.prices; CREATE TABLE parts (id int) PARTITION BY LIST (id);
    CREATE FUNCTION wipe() RETURNS void LANGUAGE sql AS 'DELETE FROM ref.prices';
    CREATE FUNCTION same() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END'"""


@pytest.fixture(autouse=True)
def shop(project, api):
    api.routes["/items"] = reply(TWO)
    project.write(task=SIMPLE)


def test_no_file_changes_a_table_that_was_there(project, api, run, sql):
    sql(OLD)
    changes = [
        "SET search_path TO ref; DELETE FROM prices",
        "SELECT wipe(); COMMIT",
        "UPDATE priced SET n = 5",
        "TRUNCATE ref.prices",
        "DROP TABLE ref.prices CASCADE",
        "DROP TYPE kind CASCADE",
        "DROP INDEX ref.by_note",
        "CREATE UNIQUE INDEX ON ref.prices (note)",
        "ALTER TABLE ref.prices RENAME note TO remark",
        "ALTER TABLE ref.prices ALTER note SET DEFAULT ''",
        "ALTER TABLE ref.prices ADD FOREIGN KEY (n) REFERENCES items NOT VALID",
        "ALTER SEQUENCE ref.prices_n_seq RESTART",
        "CREATE TRIGGER t BEFORE INSERT ON ref.prices FOR EACH ROW EXECUTE FUNCTION same()",
        "ALTER SCHEMA ref RENAME TO elsewhere",
        "ALTER TYPE kind RENAME VALUE 'a' TO 'b'",
    ]
    for change in changes:
        project.write(ddl=f"{TABLE} {change}")
        status, output = run()
        assert (status, "001.sql:1: this file changes" in output) == (1, True), change + output
    assert (firsts(sql(TABLES)), sql("TABLE ref.prices"), api.seen) == (
        ["public.parts", "ref.prices"],
        [(1, "x", None)],
        [],
    )


def test_what_is_no_change(project, run, sql):
    sql(OLD)
    first = """CREATE TABLE items (id int PRIMARY KEY, name text, price int REFERENCES ref.prices);
        CREATE TABLE copy AS TABLE ref.prices; CREATE TABLE part PARTITION OF parts DEFAULT;
        INSERT INTO ref.prices (n) VALUES (1) ON CONFLICT DO NOTHING; CREATE TABLE IF NOT EXISTS ref.prices ();
        GRANT SELECT ON ALL TABLES IN SCHEMA ref TO PUBLIC; ALTER TYPE kind ADD VALUE 'b'"""
    second = """ALTER TABLE items ALTER price TYPE bigint; ALTER TABLE items DROP price; DELETE FROM copy;
        CREATE OR REPLACE VIEW priced AS SELECT id AS n FROM items"""
    project.write(ddl=first, files={"ver/002.sql": second})
    ends(run(), 0, "created public.items", "created public.copy")


def test_nothing_is_made_up(project, run, sql):
    for lacking in ("GRANT USAGE ON SCHEMA pubilc TO PUBLIC", "GRANT SELECT ON items TO absent", "SELECT ''::hstore"):
        project.write(ddl=f"-- CREATE EXTENSION hstore;\n{TABLE}\n{lacking}")
        ends(run(), 1, "001.sql:3", "does not exist")
    assert (sql(TABLES), sql("SELECT to_regnamespace('_haulwork')")) == ([], [(None,)])


def test_a_table_is_created_whole_or_not_at_all(project, run, sql):
    project.write(ddl=f"BEGIN; {TABLE} COMMIT;", files={"ver/002.sql": "ALTER TABLE items ADD z itn"})
    ends(run(), 1, "002.sql:1")
    assert sql(TABLES) == []
    project.write(files={"ver/002.sql": "ALTER TABLE items ADD z int"})
    ends(run(), 0)


def test_an_enum_that_grew(project, run, sql):
    stage = ("CREATE TYPE stage AS ENUM ('new')", "ALTER TYPE stage ADD VALUE 'seen'", "ALTER TYPE stage ADD VALUE 'x'")
    files = {
        "ver/002.sql": "ALTER TYPE stage ADD VALUE 'done'",
        "ver/003.sql": "ALTER TABLE items ADD last stage DEFAULT 'done'",
    }
    project.write(ddl=f"{TABLE} ALTER TABLE items ADD first stage DEFAULT 'seen'", files=files | project_files(*stage))
    ends(run(), 0)
    assert sql("SELECT DISTINCT first::text, last::text, 'x'::stage::text FROM items") == [("seen", "done", "x")]
    assert len(sql(LINES)) == 6


def test_the_projects_files_are_applied_only_where_the_table_needs_them(project, run, sql):
    texts = ["CREATE TABLE unrelated ()", LABEL, "CREATE VIEW names AS SELECT name FROM labelled"]
    files = project_files(*texts) | other_task("shop.public.labelled", "CREATE TABLE labelled (name label)")
    project.write(ddl=TABLE, files=files)
    ends(run(), 0)
    assert firsts(sql(LINES)) == ["001.sql"]
    ends(run("shop.public.labelled"), 0)
    assert firsts(sql(LINES)) == ["001.sql", "001.sql", "a.sql", "b.sql", "c.sql"]


def test_a_database_from_before_the_ledger_gets_none_of_the_projects_files(project, run, sql):
    sql("CREATE TABLE old (); CREATE SEQUENCE numbers")
    files = project_files(f"SELECT setval('numbers', 77); {LABEL}") | other_task("shop.public.old")
    project.write(ddl=LABELLED, files=files)
    ends(run(), 1, '"label" does not exist', "haulwork deploy")
    assert sql("SELECT nextval('numbers')") == [(1,)]


def test_a_needed_file_that_changes_an_old_table_is_named(project, run, sql):
    sql(OLD)
    project.write(ddl=LABELLED, files=project_files(f"{LABEL} DELETE FROM ref.prices"))
    ends(run(), 1, '"label" does not exist', "ver/a.sql:1: this file changes ref.prices")


def test_a_table_from_several_files_of_the_project(project, run, sql):
    sql("CREATE TABLE there (id int)")
    texts = [
        "CREATE TABLE items (id int PRIMARY KEY)",
        "ALTER TABLE items ADD name text",
        "ALTER TABLE there ADD item int; ALTER TABLE items ADD z int",
    ]
    project.write(files=project_files(*texts))
    ends(run(), 0, "ver/c.sql:1: warning: this file changes public.there", "haulwork deploy")
    assert firsts(sql(COLUMNS)) == ["id", "name"]
    ends(run(), 0, "ver/c.sql:1: warning: the database has not had this file")
    sql("DROP TABLE items")
    ends(run(), 1, "it was the project's ver/a.sql that created it")


def test_cols_do_not_stand_in_for_a_file_that_fails(project, run, sql):
    project.write(files=project_files("CREATE TABLE items (id itn)"))
    ends(run(), 1, "ver/a.sql:1")
    project.write(files=project_files("CREATE TABLE other (items itn)"))
    ends(run(), 0, "created public.items")


def test_other_tasks_tables_that_it_builds_on(project, run, sql):
    files = {
        **other_task("shop.a.unrelated", "CREATE TABLE a.unrelated ()"),
        **other_task("shop.public.types", LABEL),
        **other_task("shop.z.far", "CREATE TABLE z.far (id int PRIMARY KEY)"),
        **other_task(
            "shop.public.near", "CREATE TABLE near (id int PRIMARY KEY)", "ALTER TABLE near ADD f int REFERENCES z.far"
        ),
    }
    ddl = f"{LABELLED} DO $$ BEGIN EXECUTE 'ALTER TABLE items ADD n int REFERENCES ne' || 'ar'; END $$"
    project.write(ddl=ddl, files=files)
    ends(run(), 1, '"label" does not exist', "haulwork deploy")
    project.write(task={**SIMPLE, "depends": ["shop.public.types"]})
    ends(run(), 0)
    assert firsts(sql(TABLES)) == ["public.items", "public.near", "z.far"]
    ends(run("routes"), 0)


def test_a_schema_comes_from_the_file_that_creates_it(project, run, deploy, sql):
    files = {
        **project_files("CREATE SCHEMA a"),
        **other_task("shop.a.t", "CREATE TABLE a.t ()"),
        **other_task("shop.b.first", "CREATE SCHEMA b; CREATE TABLE b.first ()"),
        **other_task("shop.b.second", "CREATE TABLE b.second ()"),
    }
    project.write(files=files)
    ends(run("shop.a.t", "shop.b.second"), 0)
    ends(deploy(), 0, "1 file applied")


@pytest.mark.parametrize("command", ["run", "deploy"])
def test_the_projects_file_may_use_the_tasks_schema(project, run, deploy, command):
    files = {**project_files("CREATE DOMAIN a.label AS text"), **other_task("shop.a.t", "CREATE TABLE a.t (x a.label)")}
    project.write(files=files)
    ends(run("shop.a.t") if command == "run" else deploy(), 0)


def test_a_task_without_files_has_its_schema(project, run):
    project.write(files=other_task("shop.a.t") | {"/routes/shop/a/t/q.sql": "CREATE TABLE a.t ()"})
    ends(run("shop.a.t"), 0)


def test_another_route_adds_to_the_table(project, run, sql):
    files = {
        **other_task("more.public.items", "ALTER TABLE items ADD z int"),
        **other_task("twin.public.items", TABLE),
    }
    project.write(ddl=TABLE, files=files)
    ends(run("routes"), 0)
    assert firsts(sql(COLUMNS)) == ["id", "name", "z"]

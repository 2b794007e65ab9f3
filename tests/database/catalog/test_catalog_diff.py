import pytest

from pytest_haulwork.database.catalog.diff import diff_snapshots, mismatch
from pytest_haulwork.database.catalog.snapshot import take_snapshot
from pytest_haulwork.database.sql.database import connect

DDL = """CREATE SCHEMA s; CREATE TYPE s.mood AS ENUM ('ok');
CREATE TABLE s.t (id int PRIMARY KEY, name text CHECK (name <> ''), mood s.mood);
CREATE INDEX by_name ON s.t (name);
CREATE VIEW s.v AS SELECT id FROM s.t WHERE name = 'a';
CREATE FUNCTION s.f() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END';
CREATE TRIGGER g BEFORE INSERT ON s.t FOR EACH ROW EXECUTE FUNCTION s.f();
GRANT SELECT ON s.t TO pg_monitor;"""


def differences_after(url, change, **options):
    with connect(url) as connection:
        connection.execute(DDL)
        before = take_snapshot(connection)
        connection.execute(change)
        return diff_snapshots(before, take_snapshot(connection), **options)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("COMMENT ON TABLE s.t IS 'x'; TRUNCATE s.t", []),
        ("GRANT CREATE ON SCHEMA s TO pg_monitor", []),
        ("ALTER TABLE s.t RENAME TO u", [("", "u", "renamed")]),
        ("ALTER TABLE s.t RENAME name TO title", [("column", "title", "renamed")]),
        ("ALTER FUNCTION s.f RENAME TO h", [("", "h", "renamed")]),
        ("ALTER INDEX s.by_name RENAME TO i", [("index", "i", "renamed")]),
        ("ALTER TABLE s.t DROP mood, ADD mood s.mood", [("column", "mood", "recreated")]),
        (
            "DROP VIEW s.v; ALTER TABLE s.t RENAME id TO n; ALTER TABLE s.t ALTER n TYPE bigint",
            [("column", "n", "renamed"), ("column", "n", "type"), ("", "v", "dropped")],
        ),
        ("CREATE OR REPLACE VIEW s.v AS SELECT id FROM s.t", [("", "v", "definition")]),
        ("CREATE OR REPLACE VIEW s.v AS SELECT id FROM s.t WHERE name = 'a'", []),
        ("REVOKE ALL ON s.t FROM pg_monitor", [("grant", "SELECT to pg_monitor", "dropped")]),
    ],
)
def test_one_database_is_followed_through_renames(database_url, change, expected):
    found = differences_after(database_url, change, follow_renames=True)
    assert [(one.part, one.name, one.aspect) for one in found] == expected


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("DROP INDEX s.by_name", "there lacks the index `by_name`, USING btree (name)"),
        ("ALTER TABLE s.t DISABLE TRIGGER g", "`g` is disabled: BEFORE INSERT"),
        ("ALTER TYPE s.mood ADD VALUE 'sad'", "only in there, the type of `mood` has sad"),
        ("GRANT UPDATE (name) ON s.t TO PUBLIC", "only there has the grant of UPDATE (name) to PUBLIC on the table"),
        ("GRANT USAGE ON SCHEMA s TO pg_monitor", "grant of USAGE to pg_monitor on the schema s"),
        ("CREATE POLICY p ON s.t USING (id > 0)", "only there has the policy `p`"),
        ("CREATE OR REPLACE VIEW s.v AS SELECT id FROM s.t WHERE name = 'b'", "= 'b'::text)`, not `"),
        (
            "CREATE OR REPLACE FUNCTION s.f() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END'",
            "the function s.f() has another definition in there",
        ),
    ],
)
def test_each_difference_has_its_words(database_url, change, words):
    (difference,) = differences_after(database_url, change)
    assert words in mismatch(difference, "there")


def test_the_names_of_equal_rules_do_not_count_between_databases(database_url):
    renames = "ALTER INDEX s.by_name RENAME TO i; ALTER TABLE s.t RENAME CONSTRAINT t_name_check TO c"
    assert differences_after(database_url, renames) == []

"""--haulwork-audit, on a database that stands for production."""

import json
from pathlib import Path

import pytest
from kit import DDL, OWN, SIMPLE, task
from psycopg.conninfo import make_conninfo

from pytest_haulwork.database.sql import readonly
from pytest_haulwork.definitions.project import Conf
from pytest_haulwork.rules.dapu.meta import meta_ddl, registration_sql

META = Conf(Path(__file__).parent)  # no conf.yaml is there, so it has dapu's defaults
REGISTERED = meta_ddl(META) + registration_sql(META, ["shop.public.items"])


def test_a_sound_table_needs_only_a_reader(project, reader_url):
    contract = {"not_null": ["name"], "unique": ["name"], "max_rows": 2}
    run = project.run(f"--haulwork-audit={reader_url}", task=SIMPLE, ddl=DDL, test={"contract": contract}).is_quiet()
    assert [name.rpartition("::")[2] for name in run.items] == ["definition", "audit"]


def test_each_difference_names_its_file(audit, production):
    files = {
        "ver/002.sql": "CREATE TYPE mood AS ENUM ('ok');\nALTER TABLE items ADD phone text,\n ADD mood mood;",
        "ver/003.sql": "ALTER TABLE items ALTER name TYPE text, ALTER id DROP NOT NULL;",
        "ver/004.sql": "ALTER TYPE mood ADD VALUE 'sad'; ALTER TABLE items ADD CONSTRAINT positive CHECK (id > 0);",
        "ver/005.sql": "CREATE UNIQUE INDEX folded ON items (lower(name)); ALTER TABLE items ALTER name SET NOT NULL",
        "/routes/shop/public/notes/haulwork.yaml": SIMPLE,
        "/routes/shop/public/notes/ver/001.sql": DDL + "\nALTER TABLE items ADD noted int;",
    }
    production.execute("CREATE TYPE mood AS ENUM ('ok'); ALTER TABLE items ADD mood mood, ADD own int")
    audit(files=files).fails(
        "items/haulwork.yaml::audit",
        "ver/002.sql:2: production lacks the column `phone` of public.items [table-differs]",
        "ver/003.sql:1: `name` is character varying(8) in production, not text",
        "ver/003.sql:1: `id` is NOT NULL in production, but should allow NULL",
        "ver/004.sql:1: in production, the type of `mood` lacks sad",
        "ver/004.sql:1: production lacks the constraint `positive`, CHECK ((id > 0))",
        "ver/005.sql:1: production lacks the unique index `folded`",
        "ver/005.sql:1: `name` allows NULL in production",
        "notes/ver/001.sql:3: production lacks the column `noted`",
        "notes/ver/001.sql:1: production has no table public.notes",
        "HaulworkWarning: only production has the column `own` [production-differs]",
    )


def test_what_else_a_tasks_files_make_is_compared(audit, production):
    view = "CREATE VIEW names AS SELECT name FROM items"
    files = {
        "ver/002.sql": view,
        "/routes/haulwork.test.yaml": {"setup": ["dba.sql"]},
        "/routes/dba.sql": "CREATE TABLE stand_in (id int)",
    }
    audit(files=files).fails("audit", "002.sql:1: production has no view public.names").never_says("stand_in")
    production.execute(view)
    audit().is_quiet()


def test_the_projects_own_tables_and_domains(audit, production):
    made = "CREATE DOMAIN code AS varchar(20); CREATE TABLE lookup (id code, label text)"
    files = {"/ver/changes.yaml": {"alias": "shop", "files": [{"file": "a.sql"}]}, "/ver/a.sql": made}
    production.execute("CREATE DOMAIN code AS varchar(5); CREATE TABLE lookup (id code)")
    audit(files=files).fails("audit", "a.sql:1: production lacks the column `label`", "over character varying(5) in")


def test_a_view_that_the_task_itself_makes(project, database_url, production):
    view = "CREATE OR REPLACE VIEW public.items AS SELECT 1 AS id"
    project.write(task=task({"do": "runsql", "file": "view.sql"}), files={"view.sql": f"{view}, 2 AS more"})
    production.execute("DROP TABLE items")
    project.run(f"--haulwork-audit={database_url}").fails("audit", "production has no view public.items")
    production.execute(view)
    project.run(f"--haulwork-audit={database_url}").fails("audit", "production lacks the column `more`")
    project.run(f"--haulwork-audit={database_url}", files={"view.sql": view}).is_quiet()


def test_what_refuses_every_new_row_is_an_error(audit, production):
    production.execute("DELETE FROM items; ALTER TABLE items ADD own int NOT NULL, ADD seen date NOT NULL")
    audit(files={"ver/002.sql": "ALTER TABLE items ADD seen date NOT NULL DEFAULT now()"}).fails(
        "audit", "refuses every new row [table-differs]", "is none in production, not now() [table-differs]"
    )


def test_other_names_and_spellings_are_no_difference(audit, production):
    """The second CHECK is the first as a dump and a restore leave it."""
    restored = "name::text = ANY (ARRAY['a'::varchar::text, 'b'::varchar::text])"
    production.execute(f"ALTER TABLE items ADD CONSTRAINT own CHECK ({restored})")
    audit(files={"ver/002.sql": "ALTER TABLE items ADD CHECK (name IN ('a', 'b'))"}).is_quiet()
    production.execute("ALTER TABLE items RENAME CONSTRAINT ak_items_4_uniq TO renamed")
    audit(files={"ver/002.sql": "ALTER TABLE items ADD CHECK (name IN ('a'))"}).fails(
        "audit", "lacks the constraint `ak_items_4_uniq`", "lacks the constraint `items_name_check`"
    )


def test_without_ddl_the_loaded_columns_must_be_there(project, database_url, production):
    project.run(f"--haulwork-audit={database_url}", task=SIMPLE).is_quiet()
    production.execute("ALTER TABLE items DROP name, DROP CONSTRAINT ak_items_4_uniq")
    project.run(f"--haulwork-audit={database_url}").fails("audit", "lacks the column `name`", "on which dapu merges")


def test_a_failure_gives_the_count_and_five_keys(audit, production, project):
    production.execute("INSERT INTO items SELECT generate_series(101, 1100), NULL")
    test = {"contract": {"not_null": ["name"], "sql": "odd.sql"}}
    files = {"odd.sql": "SET search_path = public;\nSELECT id FROM {{target_table}} WHERE id % 2 = 1"}
    audit("--haulwork-report=report.json", test=test, files=files).fails(
        "audit", "NULL in 1,000 of 1,002 rows", "{name: null, id: 105}\n    and 995 more", "501 violations\n    {id: 1}"
    ).never_says("id: 106")
    (reported,) = json.loads((project.root / "report.json").read_text())["audit"]
    assert (reported["status"], reported["row_count"], reported["faults"]) == ("failed", 1002, [1, 2])


@pytest.mark.parametrize(("sql_type", "within"), [("timestamptz", "25 hours"), ("date", "1 day")])
def test_freshness(audit, production, project, sql_type, within):
    change = f"ALTER TABLE items ADD seen {sql_type}"
    production.execute(f"{change}; UPDATE items SET seen = CASE id WHEN 1 THEN now() - '2 days'::interval END")
    production.execute("INSERT INTO items VALUES (3, 'c', 'infinity')")
    project.write(test={"contract": {"fresh": {"column": "seen", "within": within}}}, files={"ver/002.sql": change})
    audit().fails("audit", "the table is stale: its newest `seen` is 20", f"more than {within} ago")
    production.execute("UPDATE items SET seen = now() - '1 day'::interval WHERE id = 2")
    audit().is_quiet()


def test_an_interval_needs_a_unit(project):
    test = {"contract": {"fresh": {"column": "seen", "within": "2"}}}
    project.run(task=SIMPLE, test=test).fails("definition", "`2` has no unit")


@pytest.mark.parametrize(
    ("check", "said"),
    [
        (
            "COMMIT; SET default_transaction_read_only = off; COMMIT;\nDELETE FROM items",
            ":2: an audit runs only queries",
        ),
        ("WITH gone AS (DELETE FROM items RETURNING id) SELECT * FROM gone", "data-modifying"),
        ("SET TRANSACTION READ WRITE; SELECT empty()", "read-write mode"),
        ("SELECT empty()", "in a read-only transaction"),
        ("SELECT nextval('numbers')", "in a read-only transaction"),
        ("SELECT 1\nFROM itmes", 'check.sql:2: PostgreSQL refuses this: relation "itmes"'),
    ],
)
def test_a_check_cannot_write(audit, production, check, said):
    production.execute(
        "CREATE SEQUENCE numbers; CREATE FUNCTION empty() RETURNS void LANGUAGE sql AS 'DELETE FROM items'"
    )
    audit(test={"contract": {"sql": "check.sql"}}, files={"check.sql": check}).fails("audit", said)
    assert production.execute("SELECT count(*), nextval('numbers') FROM items").fetchone() == (2, 1)


def test_a_lock_is_not_waited_for(audit, production, monkeypatch):
    monkeypatch.setattr(readonly, "LOCK_SECONDS", 0.05)
    with production.transaction():
        production.execute("LOCK items")
        audit(test={"contract": {"not_null": ["name"]}}).fails("audit", "lock timeout", "another session holds a lock")


def test_an_unreachable_database_is_one_error(project, server_url):
    url = make_conninfo(server_url, dbname="absent", password="hunter2hunter2")
    run = project.run(f"--haulwork-audit={url}", task=SIMPLE).says("cannot connect").never_says("hunter2")
    assert (run.status, run.items) == (pytest.ExitCode.USAGE_ERROR, {})


def test_dapus_registry(audit, production, project, reader_url):
    production.execute(REGISTERED + "UPDATE meta.registry SET table_version = 1, actions = '[]'")
    audit().is_quiet()
    project.write(files={"ver/002.sql": "ALTER TABLE items ADD phone text"})
    audit().fails("audit", "002.sql:1: dapu has not applied this file").never_says("recorded")
    production.execute("UPDATE meta.registry SET table_version = 2")
    audit().fails("audit", "dapu has recorded this file as applied").never_says("registry-differs")
    production.execute("ALTER TABLE items ADD phone text; DELETE FROM meta.registry")
    audit().fails("audit", "dapu has not registered this task")
    project.run(f"--haulwork-audit={reader_url}").is_green().says("registry cannot be read")


def test_the_ledger(audit, project, haulwork, database_url):
    project.write(route=OWN)
    assert haulwork("deploy", "routes", "--db", database_url, "--assume-applied")[0] == 0
    audit().is_quiet()
    audit(files={"ver/002.sql": "UPDATE items SET name = upper(name)"}).fails(
        "audit", "002.sql:1: this file has not been applied"
    )


def test_a_ledger_that_cannot_be_read_warns(project, production, reader_url, haulwork, database_url):
    project.write(task=SIMPLE, ddl=DDL, route=OWN)
    assert haulwork("deploy", "routes", "--db", database_url, "--assume-applied")[0] == 0
    production.execute("REVOKE SELECT ON _haulwork.ledger FROM PUBLIC")
    project.run(f"--haulwork-audit={reader_url}").is_green().says("may not read the ledger", "[unchecked]")


def test_what_only_warns(project, production, reader_url):
    production.execute(f"ALTER DATABASE {production.info.dbname} SET TimeZone = 'Europe/Tallinn'")
    production.execute("ALTER TABLE items ENABLE ROW LEVEL SECURITY")
    option = f"--haulwork-audit={reader_url}"
    ddl = f"{DDL}; ALTER TABLE items ENABLE ROW LEVEL SECURITY"
    project.run(option, task=SIMPLE, ddl=ddl).is_green().says("[other-time-zone]", "row security", "[emptied-table]")
    files = {"/routes/haulwork.test.yaml": {"setup": ["dba.sql"]}, "/routes/dba.sql": "SET TIME ZONE 'Europe/Riga'"}
    project.run(option, files=files, test={"contract": {"min_rows": 0}, "ignore": ["unchecked"]}).is_quiet()


def test_without_a_scratch_server_the_rows_are_still_checked(audit, monkeypatch, tmp_path):
    monkeypatch.delenv("HAULWORK_DB")
    monkeypatch.setenv("HAULWORK_PG_BIN", str(tmp_path))
    audit().skips("audit", "not compared with its DDL")
    audit(test={"contract": {"max_rows": 1}}).fails("audit", "more than `max_rows: 1`")


def test_productions_secrets_and_personal_data_are_not_shown(audit, production):
    change = "ALTER TABLE items ADD api_token text, ADD email text, ADD note text"
    production.execute(f"{change}; UPDATE items SET api_token = 'tok_8f3a9c1d77', email = 'kati@example.com'")
    production.execute("UPDATE items SET note = 'told-in-confidence'")
    files = {
        "ver/002.sql": change,
        "all.sql": "SELECT email AS a FROM items",
        "cast.sql": "SELECT note::int FROM items",
    }
    contract = {"unique": ["api_token", "note"], "sql": ["all.sql", "cast.sql"]}
    run = audit("--junitxml=junit.xml", test={"contract": contract, "live": {"redact": ["note"]}}, files=files)
    run.fails("audit", "`api_token` is not unique", "2 violations", "invalid input syntax")
    run.never_says("tok_8f3a9c1d77", "kati@", "told-in")

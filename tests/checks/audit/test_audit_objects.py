"""The audit of functions, triggers, views' queries and grants, and of other spellings of them."""

import uuid

import pytest
from kit import task

FUNCTION = "CREATE OR REPLACE FUNCTION stamp() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END';"
TRIGGER = "CREATE TRIGGER stamped BEFORE INSERT ON items FOR EACH ROW EXECUTE FUNCTION stamp();"
VIEW = "CREATE OR REPLACE VIEW names AS SELECT name FROM items WHERE id > 0;"


@pytest.fixture
def role(production):
    name = f"bi_{uuid.uuid4().hex}"
    production.execute(f"CREATE ROLE {name}")
    return name


@pytest.mark.parametrize(
    ("by_hand", "said"),
    [
        ("DROP TRIGGER stamped ON items", "002.sql:2: production lacks the trigger `stamped`"),
        ("ALTER TABLE items DISABLE TRIGGER stamped", "002.sql:2: `stamped` is disabled: BEFORE INSERT"),
        (FUNCTION.replace("NEW", "NULL"), "002.sql:1: the function public.stamp() has another definition"),
        ("ALTER TABLE items ENABLE ROW LEVEL SECURITY", "row security on public.items is on in production, not off"),
        ("DROP FUNCTION stamp CASCADE", "002.sql:1: production has no function public.stamp()"),
        (VIEW.replace("> 0", "> 5"), "003.sql:1: the view public.names has another query in production"),
    ],
)
def test_what_was_changed_by_hand_names_its_file(audit, production, by_hand, said):
    production.execute(FUNCTION + TRIGGER + VIEW + by_hand)
    audit(files={"ver/002.sql": f"{FUNCTION}\n{TRIGGER}", "ver/003.sql": VIEW}).fails("audit", said)


def test_productions_own_functions_and_grants_are_no_difference(audit, production, role):
    production.execute(FUNCTION + TRIGGER + VIEW + f"GRANT ALL ON items, names TO {role}")
    production.execute("CREATE FUNCTION own() RETURNS int LANGUAGE sql AS 'SELECT 1'")
    production.execute("REVOKE ALL ON FUNCTION stamp FROM PUBLIC")
    audit(files={"ver/002.sql": FUNCTION + TRIGGER + VIEW}).is_quiet()


def test_a_trigger_that_only_production_has_warns(audit, production):
    production.execute(FUNCTION + TRIGGER)
    audit().is_green().says("only production has the trigger `stamped`")


def test_the_grants_of_files_must_be_there(audit, production, role):
    grants = f"CREATE SCHEMA marts; GRANT USAGE ON SCHEMA marts TO {role};\nGRANT SELECT (id) ON items TO {role}"
    production.execute("CREATE SCHEMA marts")
    files = {"ver/002.sql": grants}
    audit(files=files).fails("audit", f"grant of USAGE to {role} on the schema marts", f"SELECT (id) to {role}")
    production.execute(grants.partition(";")[2])
    audit().is_quiet()


def test_a_revoked_right_must_be_gone(audit, production, role):
    production.execute(f"GRANT SELECT ON items TO {role}")
    files = {"ver/002.sql": f"GRANT SELECT ON items TO {role}", "ver/003.sql": f"REVOKE ALL ON items FROM {role}"}
    audit(files=files).fails("audit", "003.sql:1: only production has the grant of SELECT")


def test_an_owner_needs_no_grant(audit, production, role):
    production.execute(f"ALTER TABLE items OWNER TO {role}")
    audit(files={"ver/002.sql": f"GRANT SELECT ON items TO {role}"}).is_quiet()


def test_a_view_that_the_task_replaces_each_night(audit, production):
    view = "CREATE OR REPLACE VIEW items AS SELECT {} AS id"
    production.execute("DROP TABLE items;" + view.format(2))
    files = {"view.sql": view.format(2)}
    audit(task=task({"do": "runsql", "file": "view.sql"}), ddl=view.format(1), files=files).is_quiet()
    audit(files={"view.sql": view.format(3)}).fails("audit", "has another query")


SPELT = """ALTER TABLE items ADD at timestamptz, ADD day date DEFAULT {now}, ADD CHECK ({year} > 2000);
CREATE UNIQUE INDEX folded ON items (lower({trimmed})) WHERE {trimmed} IN ('a', 'b');
CREATE VIEW trimmed AS SELECT {trimmed} AS name FROM items;
CREATE POLICY own ON items USING ({trimmed} = 'a');
CREATE FUNCTION stamp() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN{line_end}RETURN NEW; END';
CREATE TRIGGER stamped BEFORE INSERT ON items FOR EACH ROW WHEN ({new} <> '') EXECUTE FUNCTION stamp();"""
TODAY = {
    "now": "(now() AT TIME ZONE 'utc')",
    "year": "extract(year FROM at)",
    "trimmed": "trim(name)",
    "new": "trim(NEW.name)",
    "line_end": "\n",
}
OLDER = {
    "now": "timezone('utc', now())",
    "year": "date_part('year', at)",
    "trimmed": "btrim(name)",
    "new": "btrim(NEW.name)",
    "line_end": "\r\n",
}


def test_an_older_servers_spelling_is_no_difference(audit, production):
    production.execute(SPELT.format(**OLDER))
    audit(files={"ver/002.sql": SPELT.format(**TODAY)}).is_quiet()


def test_another_meaning_in_an_older_spelling_is_one(audit, production):
    other = {"now": "timezone('cet', now())", "year": "date_part('month', at)", "trimmed": "ltrim(name)"}
    production.execute(SPELT.format(**OLDER | other | {"new": "ltrim(NEW.name)"}))
    run = audit(files={"ver/002.sql": SPELT.format(**TODAY)})
    run.fails("audit", "default of `day`", "`items_at_check` is", "`folded` is", "`own` is", "`stamped` is", "query")


def test_a_missing_partition_only_warns(audit, production):
    parent = "CREATE TABLE log (day int PRIMARY KEY) PARTITION BY LIST (day);"
    partition = "CREATE TABLE log_{0} PARTITION OF log FOR VALUES IN ({0});"
    production.execute(parent + partition.format(2) + partition.format(3))
    run = audit(files={"ver/002.sql": parent + partition.format(1) + partition.format(2)}).is_green()
    run.says("production has no table public.log_1 [production-differs]").never_says("log_2", "log_3")


def test_a_constraint_may_be_validated_but_not_left_invalid(audit, production):
    check = "ALTER TABLE items ADD CONSTRAINT positive CHECK (id > 0)"
    production.execute(f"{check} NOT VALID")
    audit(files={"ver/002.sql": check}).fails("audit", "NOT VALID in production")
    production.execute("ALTER TABLE items VALIDATE CONSTRAINT positive")
    audit(files={"ver/002.sql": f"{check} NOT VALID"}).is_quiet()

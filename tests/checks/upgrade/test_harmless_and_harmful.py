"""Changes that must stay green under strict, and changes that must not, on each kind of task and of rows."""

import pytest
from changekit import Change, judged
from kit import col

MEANT = "-- haulwork: ignore data-loss\n"
LOSS = "data-loss"
MAY_LOSE = "data-loss?"
BACKFILL = "needs-backfill?"
TOTALS = "SELECT id, qty * price AS total, now() AS made_at FROM {t}"
LOOKUP = (
    "CREATE TABLE {t}_kinds (code text PRIMARY KEY, label text); INSERT INTO {t}_kinds VALUES ('a', 'A'), ('b', 'B');"
)
STAMP = """CREATE FUNCTION {t}_stamp() RETURNS trigger LANGUAGE plpgsql
    AS 'BEGIN NEW.loaded_at := now(); RETURN NEW; END';
    CREATE TRIGGER stamp BEFORE UPDATE ON {t} FOR EACH ROW EXECUTE FUNCTION {t}_stamp();"""

HARMLESS = {
    "nullable_column": Change("ALTER TABLE {t} ADD shelf text"),
    "column_with_default": Change("ALTER TABLE {t} ADD shelf text NOT NULL DEFAULT 'A'"),
    "filled_then_required": Change(
        "ALTER TABLE {t} ADD bin text DEFAULT 'A'; UPDATE {t} SET bin = code; ALTER TABLE {t} ALTER bin SET NOT NULL"
    ),
    "backfilled_column": Change(
        "ALTER TABLE {t} ADD label text; UPDATE {t} SET label = name", {"label": col("label", data="name")}
    ),
    "backfilled_in_a_second_file": Change(
        ["ALTER TABLE {t} ADD label text", "UPDATE {t} SET label = name"],
        {"label": col("label", data="name")},
        contract={"not_null": ["label"]},
    ),
    "backfilled_under_a_trigger": Change(
        "ALTER TABLE {t} ADD label text; UPDATE {t} SET label = name", {"label": col("label", data="name")}, STAMP
    ),
    "time_of_load": Change(
        "ALTER TABLE {t} ADD seen timestamptz",
        {"seen": {"name": "seen", "from": "const", "data": "now()", "type": "raw"}},
    ),
    "renamed_column": Change("ALTER TABLE {t} RENAME name TO title", {"name": col("title", data="name")}),
    "renamed_key": Change("ALTER TABLE {t} RENAME CONSTRAINT {n}_pkey TO {n}_key"),
    "moved_column": Change(
        ["ALTER TABLE {t} ADD title text; UPDATE {t} SET title = name", "ALTER TABLE {t} DROP name"],
        {"name": col("title", data="name")},
    ),
    "swapped_column": Change(
        "ALTER TABLE {t} ADD wide text; UPDATE {t} SET wide = name; ALTER TABLE {t} DROP name;"
        "ALTER TABLE {t} RENAME wide TO name"
    ),
    "dropped_column": Change("ALTER TABLE {t} DROP code", {"code": None}),
    "wider_types": Change("ALTER TABLE {t} ALTER id TYPE bigint, ALTER name TYPE text, ALTER price TYPE numeric(12,4)"),
    "whole_numbers_to_fractions": Change(
        "ALTER TABLE {t} ALTER qty TYPE numeric(10,3)", {"qty": col("qty", "numeric")}, may_lose=True
    ),
    "text_to_number": Change(
        "ALTER TABLE {t} ALTER code TYPE int USING code::int", {"code": col("code", "int")}, may_lose=True
    ),
    "same_instants": Change(
        "ALTER TABLE {t} ALTER at TYPE timestamptz USING at AT TIME ZONE 'UTC'", {"at": col("at", "timestamptz")}
    ),
    "narrower_type_that_fits": Change("ALTER TABLE {t} ALTER name TYPE varchar(10)", may_lose=True),
    "filled_nulls": Change("UPDATE {t} SET qty = 0 WHERE qty IS NULL"),
    "update_that_changes_nothing": Change(
        "UPDATE {t} SET name = trim(name); DELETE FROM {t} WHERE id < 0", may_lose=True
    ),
    "cut_that_misses": Change("ALTER TABLE {t} ALTER name TYPE text USING left(name, 10)", may_lose=True),
    "nulls_filled_by_case": Change("UPDATE {t} SET name = CASE WHEN name IS NULL THEN '' ELSE name END"),
    "some_nulls_filled": Change("UPDATE {t} SET qty = 0 WHERE qty IS NULL AND (id < 5 OR id > 9)"),
    "more_than_nulls_filled": Change("UPDATE {t} SET name = '' WHERE name IS NULL OR name = '-'", may_lose=True),
    "nulls_filled_by_coalesce": Change("UPDATE {t} SET qty = coalesce(qty, 0), name = coalesce(name, '')"),
    "nulls_filled_from_a_join": Change("UPDATE {t} t SET qty = o.id FROM {t} o WHERE o.id = t.id AND t.qty IS NULL"),
    "converted_as_now_loaded": Change(
        "UPDATE {t} SET name = name || code", {"name": col("name", data="join('', [name, code])")}
    ),
    "constraints_that_hold": Change(
        "ALTER TABLE {t} ALTER name SET NOT NULL, ADD UNIQUE (code), ADD CHECK (price > 0); CREATE INDEX ON {t} (at)"
    ),
    "generated_column": Change("ALTER TABLE {t} ADD total numeric GENERATED ALWAYS AS (qty * price) STORED"),
    "other_default": Change("ALTER TABLE {t} ALTER note SET DEFAULT 'none'; COMMENT ON TABLE {t} IS 'Items'"),
    "rebuilt_table": Change(
        "CREATE TABLE {t}_new (LIKE {t} INCLUDING ALL); INSERT INTO {t}_new SELECT * FROM {t}; DROP TABLE {t};"
        "ALTER TABLE {t}_new RENAME TO {n}"
    ),
    "filtered_copy_that_misses_nothing": Change(
        "CREATE TABLE {t}_new (LIKE {t} INCLUDING ALL); INSERT INTO {t}_new SELECT * FROM {t} WHERE id > 0;"
        "DROP TABLE {t}; ALTER TABLE {t}_new RENAME TO {n}",
        may_lose=True,
    ),
    "copy_that_is_thinned_out": Change(
        "CREATE TABLE {t}_new (LIKE {t} INCLUDING ALL); INSERT INTO {t}_new SELECT * FROM {t};"
        "DELETE FROM {t}_new WHERE id < 0; DROP TABLE {t}; ALTER TABLE {t}_new RENAME TO {n}",
        may_lose=True,
    ),
    "copy_that_is_updated": Change(
        "CREATE TABLE {t}_new (LIKE {t} INCLUDING ALL); INSERT INTO {t}_new SELECT * FROM {t}; DROP TABLE {t};"
        "ALTER TABLE {t}_new RENAME TO {n}; UPDATE {t} SET name = 'x' WHERE id < 0",
        may_lose=True,
    ),
    "copy_that_is_emptied_first": Change(
        "CREATE TABLE {t}_new (LIKE {t} INCLUDING ALL); TRUNCATE {t}_new; INSERT INTO {t}_new SELECT * FROM {t};"
        "DROP TABLE {t}; ALTER TABLE {t}_new RENAME TO {n}"
    ),
    "new_view": Change("CREATE VIEW {t}_names AS SELECT name FROM {t}"),
    "more_kinds": Change("INSERT INTO {t}_kinds VALUES ('c', 'C')", deployed=LOOKUP),
    "changed_mart": Change(mart=(TOTALS, TOTALS.replace("price", "price * 1.2"))),
    "mart_on_a_wider_type": Change("ALTER TABLE {t} ALTER qty TYPE bigint", mart=(TOTALS, TOTALS)),
    "purge_that_is_meant": Change(MEANT + "DELETE FROM {t} WHERE id = 1", mart=(TOTALS, TOTALS)),
    "emptying_that_is_meant": Change(
        [MEANT + "UPDATE {t} SET name = NULL", "UPDATE {t} SET note = 'cleared' WHERE note IS NULL"]
    ),
    "drop_that_is_meant": Change(MEANT + "DROP TABLE {t}_kinds", deployed=LOOKUP),
}

HARMFUL = {
    "deleted": Change("DELETE FROM {t}", finds=LOSS),
    "truncated": Change("TRUNCATE {t}", finds=LOSS),
    "one_deleted": Change("DELETE FROM {t} WHERE qty IS NULL", finds=LOSS),
    "deleted_in_a_block": Change("DO $$ BEGIN EXECUTE 'DEL' || 'ETE FROM {t}'; END $$", finds=LOSS),
    "deleted_after_an_accepted_purge": Change([MEANT + "DELETE FROM {t} WHERE id = 1", "DELETE FROM {t}"], finds=LOSS),
    "made_anew": Change(
        "CREATE TABLE {t}_new (LIKE {t} INCLUDING ALL); DROP TABLE {t}; ALTER TABLE {t}_new RENAME TO {n}", finds=LOSS
    ),
    "update_without_where": Change("UPDATE {t} SET name = 'x'", finds=LOSS),
    "emptied_column": Change("UPDATE {t} SET code = NULL", finds=LOSS),
    "dropped_and_added": Change("ALTER TABLE {t} DROP name; ALTER TABLE {t} ADD name text", finds=LOSS),
    "cut_text": Change("ALTER TABLE {t} ALTER name TYPE text USING left(name, 4)", finds=LOSS),
    "in_cents": Change("UPDATE {t} SET price = price * 100", finds=LOSS),
    "rounded": Change("UPDATE {t} SET price = round(price)", finds=LOSS),
    "shifted_instants": Change(
        "ALTER TABLE {t} ALTER at TYPE timestamptz USING at AT TIME ZONE 'Europe/Oslo'",
        {"at": col("at", "timestamptz")},
        finds=LOSS,
    ),
    "swapped_values": Change("UPDATE {t} SET name = code, code = name", finds=LOSS),
    "half_copied": Change(
        "ALTER TABLE {t} ADD title text; UPDATE {t} SET title = name WHERE id = 1; ALTER TABLE {t} DROP name",
        {"name": col("title", data="name")},
        finds=f"{LOSS} {BACKFILL}",
    ),
    "other_keys": Change("UPDATE {t} SET id = id + 1000", finds=LOSS),
    "changed_kinds": Change("UPDATE {t}_kinds SET label = lower(label)", deployed=LOOKUP, finds=LOSS, finds_whole=LOSS),
    "deleted_kinds": Change("DELETE FROM {t}_kinds WHERE code = 'a'", deployed=LOOKUP, finds=LOSS, finds_whole=LOSS),
    "dropped_kinds": Change("DROP TABLE {t}_kinds", deployed=LOOKUP, finds=LOSS, finds_whole=LOSS),
    "new_column": Change("ALTER TABLE {t} ADD tag text", {"tag": col("tag")}, finds=BACKFILL),
    "new_field": Change("ALTER TABLE {t} ADD zone text", {"zone": col("zone")}, finds=BACKFILL),
    "newly_loaded_column": Change("", {"note": col("note", data="tag")}, finds=BACKFILL),
    "read_from_elsewhere": Change("", {"name": col("name", data="tag")}, finds=BACKFILL),
    "replaced_column": Change(
        "ALTER TABLE {t} DROP name, ADD title text", {"name": col("title", data="name")}, finds=BACKFILL
    ),
}

EACH_KIND = pytest.mark.parametrize("is_incremental", [True, False], ids=["incremental", "whole"])
EACH_ORIGIN = pytest.mark.parametrize("from_production", [False, True], ids=["usual", "production"])


@EACH_KIND
@EACH_ORIGIN
def test_harmless_changes_stay_green(project, database_url, is_incremental, from_production):
    run, found = judged(project, HARMLESS, is_incremental, database_url if from_production else None)
    expected = {name: MAY_LOSE for name, change in HARMLESS.items() if change.may_lose and not from_production}
    assert {name: said for name, said in found.items() if said} == expected, run.output
    run.is_green().never_says("made_at", "loaded_at")


@EACH_KIND
@EACH_ORIGIN
def test_harmful_changes_are_errors_unless_the_next_run_undoes_them(
    project, database_url, is_incremental, from_production
):
    run, found = judged(project, HARMFUL, is_incremental, database_url if from_production else None)
    expected = {name: change.finds for name, change in HARMFUL.items()}
    if not is_incremental:
        expected = {name: one.finds_whole or (MAY_LOSE if LOSS in one.finds else "") for name, one in HARMFUL.items()}
    assert found == expected, run.output

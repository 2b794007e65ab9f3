"""data-loss, needs-backfill, upgrade-differs, `unchecked` and the list of changes, beyond a plain load by a key."""

import json

import pytest
from gitkit import deploy, git
from kit import DDL, OWN, SIMPLE, TWO, col, fake, fetch, load, repeat, scenario, task

ITEMS = "items/haulwork.yaml::upgrade"
MART = "mart/haulwork.yaml::upgrade"
FOLDER = "/routes/shop/public/mart"
REAL = scenario(fake(TWO))
DAILY = fetch(params={"from": "{{ start_date }}", "to": "{{ end_date }}"})
INCREMENTAL = task(DAILY, load())
RUNSQL = {"do": "runsql", "file": "q.sql"}
SHADOW = {"do": "shadow", "input": "q.sql"}


def second(sql):
    return {"ver/002.sql": sql}


def mart(sql=None, action=RUNSQL, **versions):
    files = {f"{FOLDER}/ver/{name[1:]}.sql": text for name, text in versions.items()}
    if sql:
        files |= {f"{FOLDER}/haulwork.yaml": task(action, depends=["shop.public.items"]), f"{FOLDER}/q.sql": sql}
    return files


def upgrade(project, *options, **files):
    return project.run("-k", "upgrade", "--haulwork-strict", *options, **files)


def with_mart(project, files, **named):
    return deploy(project, **{"route": OWN, "task": SIMPLE, "ddl": DDL, "test": REAL, **named}, files=files)


DAYS = "CREATE TABLE public.mart (day date, id int, name text, UNIQUE (day, id))"
BY_ID = "CREATE TABLE public.mart (id int PRIMARY KEY, name text)"
COPY = "INSERT INTO public.mart SELECT id, name FROM public.items"
TODAY = "INSERT INTO public.mart SELECT current_date, id, name FROM public.items"
SALES = "INSERT INTO public.mart SELECT date '2026-03-01' + id, id, name FROM public.items"
UPSERT = "ON CONFLICT (day, id) DO UPDATE SET name = excluded.name"
AS_NUMBER = "to_char(current_date + {}, 'YYYYMMDD')::int"
MONTH = "to_char(current_date, 'YYYY-MM')"
KEEPING = {
    "appends": ("CREATE TABLE public.mart (id int, name text)", COPY),
    "one day at a time": (DAYS, f"DELETE FROM public.mart WHERE day = current_date; {TODAY}"),
    "merges by day": (DAYS, f"{TODAY} ON CONFLICT (day, id) DO UPDATE SET name = excluded.name"),
    "the last 30 days": (DAYS, f"DELETE FROM public.mart WHERE day > current_date - 30; {TODAY}"),
    "the last 30 days, as numbers": (
        "CREATE TABLE public.mart (day int, id int, name text)",
        f"DELETE FROM public.mart WHERE day > {AS_NUMBER.format(-30)};"
        + TODAY.replace("current_date", AS_NUMBER.format(0)),
    ),
    "this month, as text": (
        "CREATE TABLE public.mart (month text, id int, name text)",
        f"DELETE FROM public.mart WHERE month >= {MONTH}; {TODAY.replace('current_date', MONTH)}",
    ),
    "the last 30 days, within a check": (
        DAYS.replace("day date", "day date CHECK (day BETWEEN '2020-01-01' AND '2040-01-01')"),
        f"DELETE FROM public.mart WHERE day > current_date - 30; {TODAY}",
    ),
    "from its last day on": (
        DAYS,
        f"{SALES} WHERE id >= (SELECT coalesce(max(day) - '2026-03-07', 0) FROM public.mart) {UPSERT}",
    ),
    "its source's last day": (DAYS, f"{SALES} WHERE id = (SELECT max(id) FROM public.items) {UPSERT}"),
    "through a view": (
        f"{DAYS}; CREATE VIEW public.recent AS SELECT * FROM public.items WHERE current_date < '2100-01-01'",
        f"{SALES.replace('items', 'recent')} {UPSERT}",
    ),
    "while the clock allows": (DAYS, f"{SALES} WHERE current_date < '2100-01-01' {UPSERT}"),
    "first value wins": (BY_ID, f"{COPY} ON CONFLICT DO NOTHING"),
}
RENEWING = {
    "deletes first": (BY_ID, f"DELETE FROM public.mart; {COPY}"),
    "truncates first": (DAYS, f"TRUNCATE public.mart; {TODAY}"),
    "truncates beside a temporary table": (DAYS, f"CREATE TEMP TABLE t (); TRUNCATE public.mart; {TODAY}"),
    "merges every day": (DAYS, f"{SALES} {UPSERT}"),
    "merges by id": (BY_ID, f"{COPY} ON CONFLICT (id) DO UPDATE SET name = excluded.name"),
}


@pytest.mark.parametrize("kind", KEEPING)
def test_sql_that_keeps_earlier_rows_is_incremental(project, kind):
    ddl, sql = KEEPING[kind]
    with_mart(project, mart(sql, v001=ddl))
    upgrade(project, files=mart(v002="TRUNCATE public.mart")).fails(MART, "[data-loss]", "is incremental")
    wider = mart(sql.replace("name FROM", "name, id * 2 FROM"), v002="ALTER TABLE public.mart ADD twice int")
    upgrade(project, files=wider).fails(MART, "[needs-backfill]", "`twice`")
    filled = mart(v002="ALTER TABLE public.mart ADD twice int; UPDATE public.mart SET twice = id * 2")
    upgrade(project, files=filled).is_quiet().never_says("rows added")


@pytest.mark.parametrize("kind", RENEWING)
def test_sql_that_writes_all_rows_anew_is_not(project, kind):
    ddl, sql = RENEWING[kind]
    with_mart(project, mart(sql, v001=ddl))
    wider = sql.replace("name FROM", "name, id * 2 FROM").replace("SET name", "SET twice = excluded.twice, name")
    change = "UPDATE public.mart SET name = NULL; ALTER TABLE public.mart ADD twice int"
    run = upgrade(project, files=mart(wider, v002=change)).never_says("[needs-backfill]", "no later run")
    assert ("[data-loss]" in run.output, run.status) == (kind.startswith("merges"),) * 2, run.output


def test_a_purge_that_takes_all_test_rows_does_not_make_a_table_rebuilt(project):
    ddl = DDL + "ALTER TABLE public.items ADD at date DEFAULT '2020-01-01'"
    files = {"q.sql": "DELETE FROM public.items WHERE at < current_date - 90"}
    deploy(project, route=OWN, task=task(RUNSQL, DAILY, load()), ddl=ddl, test=REAL, files=files)
    upgrade(project, files=second("TRUNCATE public.items")).fails(ITEMS, "[data-loss]", "is incremental")


def test_a_load_that_fails_on_the_old_rows_is_not_called_unchanged(project):
    deploy(project, route=OWN, task=SIMPLE, ddl=DDL, test=REAL)
    run = upgrade(project, task=task(fetch(), load(pkcols=[], strategy="append")))
    run.fails(ITEMS, "duplicate key").says("rows are not compared").never_says("no change")


def test_a_column_that_a_shadow_no_longer_gives_is_not_sought_in_its_ver_files(project):
    reader = {"haulwork.yaml": task(SHADOW, depends=["shop.public.mart"]), "q.sql": "SELECT name FROM public.mart"}
    files = {f"/routes/shop/public/top/{name}": content for name, content in reader.items()}
    with_mart(project, files | mart("SELECT id, name FROM public.items", SHADOW))
    run = upgrade(project, files=mart("SELECT id FROM public.items", SHADOW))
    run.fails("top/haulwork.yaml::upgrade", "no file in routes/shop/public/mart adds that column")


def test_incremental_sql_that_now_computes_otherwise(project):
    ddl, sql = KEEPING["one day at a time"]
    with_mart(project, mart(sql, v001=ddl))
    run = upgrade(project, files=mart(sql.replace("name FROM", "upper(name) FROM")))
    run.fails(MART, "q.sql:1: ", "reads `name` differently", "would now give 2 rows changed in name")
    upgrade(
        project, files=mart("-- haulwork: ignore needs-backfill\n" + sql.replace("name F", "upper(name) F"))
    ).is_quiet()


def test_a_history_keeps_earlier_rows(project):
    ddl = """CREATE TABLE public.mart (id int, name text, dwh_hash_pk text, dwh_hash_data text,
        dwh_effective_current bool, dwh_effective_from timestamptz, dwh_effective_to timestamptz, dwh_reason_start text,
        dwh_reason_end text, dwh_worker_start int, dwh_worker_end int, UNIQUE (id, dwh_effective_from));
        CREATE VIEW public.today AS
            SELECT *, md5(id::text) AS dwh_hash_pk, md5(name) AS dwh_hash_data FROM public.items"""
    history = {"do": "history", "imp": "today", "key_columns": ["id"], "data_columns": ["name"]}
    with_mart(project, mart("SELECT 1", history, v001=ddl))
    upgrade(project, files=mart(v002="CREATE INDEX ON public.mart (name)")).is_quiet().never_says("rows added")
    upgrade(project, files=mart(v002="DELETE FROM public.mart")).fails(MART, "[data-loss]")


def test_an_appending_load_without_a_key(project):
    appends = task(fetch(), load(pkcols=[], strategy="append"))
    deploy(project, route=OWN, task=appends, ddl="CREATE TABLE public.items (id int, name text)", test=REAL)
    upgrade(project, files=second("DELETE FROM public.items WHERE id = 1")).fails(ITEMS, "removes 1 of 2 rows")
    upgrade(project, files=second("UPDATE public.items SET name = 'x'")).fails(ITEMS, "changes `name` in 2 of 2")
    upgrade(project, files=second("ALTER TABLE public.items ALTER id TYPE bigint")).is_quiet().never_says("rows added")


@pytest.mark.parametrize(("key", "is_lost"), [("id", False), ("id, day", True)])
def test_a_load_merges_on_the_tables_constraint(project, key, is_lost):
    ddl = DDL.replace("UNIQUE (id)", f"UNIQUE ({key}), day date DEFAULT current_date")
    deploy(project, route=OWN, task=task(fetch(), load(pkcols=[])), ddl=ddl, test=REAL)
    run = project.run("-k", "upgrade", files=second("TRUNCATE public.items")).says("[data-loss]")
    assert run.status == is_lost, run.output


def test_a_whole_read_brings_back_only_what_it_loads(project):
    seeds = {"seed.sql": "INSERT INTO public.items VALUES (1, 'a', 'typed in')"}
    test = scenario(fake(TWO), stage={"setup": "seed.sql"})
    deploy(project, task=SIMPLE, ddl=DDL + "ALTER TABLE public.items ADD note text", test=test, files=seeds)
    upgrade(project, files=second("TRUNCATE public.items")).fails(ITEMS, "empties `note`", "[data-loss]")
    run = project.run("-k", "upgrade", files=second("UPDATE public.items SET name = NULL"))
    run.is_green().says("The next run has brought back", "[data-loss]").never_says("rows changed")


def test_rows_that_the_task_now_leaves_out_are_lost_all_the_same(project):
    deploy(project, route=OWN, task=INCREMENTAL, ddl=DDL, test=REAL)
    filtered = task(DAILY | {"api_source": DAILY["api_source"] | {"records_path": "[?id > `1`]"}}, load())
    upgrade(project, task=filtered, files=second("DELETE FROM public.items WHERE id = 1")).fails(ITEMS, "1 of 2")


def test_a_cascade_into_another_tasks_table(project):
    ddl = "CREATE TABLE public.mart (day date, id int REFERENCES public.items (id) ON DELETE CASCADE, name text)"
    with_mart(project, mart(TODAY, v001=ddl))
    upgrade(project, files=second("DELETE FROM public.items")).fails(ITEMS, "2 of 2 rows of public.mart")


def test_a_file_of_the_project_is_judged_once(project):
    with_mart(project, mart("SELECT id FROM public.items", SHADOW), task=INCREMENTAL)
    files = {"/ver/changes.yaml": {"files": [{"file": "purge.sql"}]}, "/ver/purge.sql": "DELETE FROM public.items"}
    assert upgrade(project, files=files).fails(ITEMS, "purge.sql:1: ", "public.mart: 2 rows removed")[MART] == "passed"


def test_a_file_that_dapu_applies_again(project):
    top = {"upgrade_after": 1}
    ddl = DDL + "CREATE TABLE public.rates (n int); INSERT INTO public.rates VALUES (1)"
    deploy(project, task=SIMPLE | top, ddl=ddl, test=REAL, files=second("UPDATE public.rates SET n = n * 100"))
    upgrade(project, files={"notes.txt": ""}).fails(ITEMS, "002.sql:1: ", "[data-loss]")


def test_the_table_of_a_removed_task_is_dropped(project):
    with_mart(project, mart(TODAY, v001=DAYS))
    git(project.root, "rm -rq routes/shop/public/mart")
    upgrade(project, files=second("DROP TABLE IF EXISTS public.mart")).fails(ITEMS, "drops public.mart with its rows")


def test_the_same_replies_reach_a_task_that_asks_for_one_more_field(project):
    records = [{"id": 1, "name": "a", "tag": "b"}]
    deploy(project, route=OWN, task=INCREMENTAL, ddl=DDL, test=scenario(fake(records)))
    asks = fetch(params=DAILY["api_source"]["params"] | {"fields": "tag"})
    run = upgrade(project, task=task(asks, load(col("id", "int"), col("name", data="tag"))))
    run.fails(ITEMS, "[needs-backfill]", 'name: "a" → "b"')


def test_a_task_without_ver_files_is_compared_too(project):
    deploy(project, route=OWN, task=INCREMENTAL, test=scenario(fake([{"id": 1, "name": "a", "tag": "b"}])))
    run = upgrade(project, task=task(DAILY, load(col("id", "int"), col("name", data="tag"))))
    run.fails(ITEMS, "[needs-backfill]", "`ignore: [needs-backfill]`")


def test_other_requests_are_not_compared(project):
    with_mart(project, mart("SELECT id FROM public.items", SHADOW))
    other = task(fetch("/goods"), load(col("id", "int"), col("name", data="title")))
    run = upgrade(project, task=other, test=scenario(fake([{"id": 5, "title": "x"}], "/goods")))
    run.fails(ITEMS, "[unchecked]")
    run.says("public.mart: not compared, as shop.public.items cannot be given the base's replies")


def test_a_task_that_asks_for_more_of_the_same_is_only_listed(project):
    def asking(*numbers):
        fetches = {
            "do": "restapi",
            "api_source": repeat()["api_source"],
            "repeat": [{"params": {"n": n}} for n in numbers],
        }
        fakes = [fake({"id": number, "name": "x"}, f"/items/{number}") for number in numbers]
        return {"task": task(fetches, load(index=True)), "test": scenario(*fakes)}

    deploy(project, route=OWN, ddl=DDL, **asking(1))
    upgrade(project, **asking(1, 2)).is_quiet().says("its next rows are not compared").never_says("no change")


EXPORT = {"do": "export", "file": "s.sql", "to": "direct", "pkcols": ["id"], "changedetection": "ts", "ts_col": "at"}
QUERY = "SELECT id, at FROM item WHERE at > '{{last_ts_value}}' ORDER BY at"
SOURCE = "CREATE TABLE item (id int, at timestamp, city text); INSERT INTO item VALUES (1, '2026-01-01', 'Tartu')"
PROFILE = {"driver": "pg", "host": "erp.example.com", "port": 5432, "username": "u", "password": "", "database": "d"}


@pytest.mark.parametrize("has_source", [True, False])
def test_an_export_with_changedetection_is_incremental(project, has_source):
    files = {"s.sql": QUERY, "/conf/sql.yaml": {"target": PROFILE, "erp": PROFILE}, "/routes/erp.sql": SOURCE}
    if has_source:
        files["/routes/haulwork.test.yaml"] = {"sources": {"erp": ["erp.sql"]}}
    ddl = DDL.replace("name varchar(8)", "at timestamp")
    route = {"type": "sql", "alias": "erp"}
    deploy(project, route=route, task=task(EXPORT | {"cols": ["id", "at"]}), ddl=ddl, files=files)
    upgrade(project, files=second("DELETE FROM public.items")).fails(ITEMS, "[data-loss]")
    project.write(
        task=task(EXPORT | {"cols": ["id", "at", "city"]}), files={"s.sql": QUERY.replace("at F", "at, city F")}
    )
    added = "ALTER TABLE public.items ADD city text;"
    upgrade(project, files=second(added)).fails(ITEMS, "[needs-backfill]", "reset the watermark")
    reset = "UPDATE meta.registry SET synced_until_ts = NULL WHERE task_id = 'shop.public.items';"
    upgrade(project, files=second(added + reset)).is_quiet()
    run = project.run("-k", "upgrade", files=second(added + reset + "TRUNCATE public.items"))
    run.is_green().says("may lose stored data")


@pytest.mark.parametrize(
    ("sql", "says"),
    [
        ("ALTER TABLE public.items ALTER name SET NOT NULL", "makes `name` NOT NULL"),
        ("ALTER TABLE public.items ADD CHECK (name <> '')", "adds CHECK"),
        ("ALTER TABLE public.items ADD CHECK (name = 'small')", "this fails, but"),
        ("CREATE UNIQUE INDEX ON public.items (lower(name))", "adds a unique index"),
        ("ALTER TABLE public.items ADD FOREIGN KEY (id) REFERENCES public.items (id)", "adds FOREIGN KEY"),
        ("ALTER TABLE items ADD a text; UPDATE items SET a = name; ALTER TABLE items ALTER a SET NOT NULL", "`a` NOT"),
    ],
)
def test_what_made_up_rows_cannot_settle_is_unchecked(project, sql, says):
    deploy(project, route=OWN, task=INCREMENTAL, ddl=DDL, files={"/routes/haulwork.test.yaml": {}})
    run = upgrade(project, files=second(sql)).fails(ITEMS, "002.sql:1: ", says, "[unchecked]", "--haulwork-rows-from")
    run.never_says("[data-loss]")


@pytest.mark.parametrize(
    "sql",
    [
        "ALTER TABLE public.items ALTER id TYPE numeric, ALTER name TYPE text, ADD a text NOT NULL DEFAULT ''",
        "ALTER TABLE public.items ADD CHECK (name = 'small') NOT VALID, ADD PRIMARY KEY (id), ADD a int UNIQUE",
        "ALTER TABLE items ADD a text; UPDATE items SET a = 'x'; ALTER TABLE items ADD CHECK (a = 'x')",
        "ALTER TABLE public.items ADD a text; UPDATE public.items SET a = name; CREATE INDEX ON public.items (a)",
        "-- haulwork: ignore data-loss, since these were tests\nDELETE FROM public.items WHERE name = 'small'",
        "/* haulwork: ignore unchecked */ ALTER TABLE public.items ALTER name SET NOT NULL",
    ],
)
def test_what_any_rows_would_pass_is_not(project, sql, needs_postgres):
    if "UPDATE" in sql:
        needs_postgres(14, "plan that shows only the updated columns")
    deploy(project, route=OWN, task=INCREMENTAL, ddl=DDL)
    upgrade(project, files=second(sql)).is_quiet()


@pytest.mark.parametrize("sql", ["DELETE FROM public.items", "TRUNCATE public.items", "UPDATE items SET name = NULL"])
def test_a_loss_that_no_value_causes_is_an_error_on_made_up_rows(project, sql):
    deploy(project, route=OWN, task=INCREMENTAL, ddl=DDL)
    project.run("-k", "upgrade", files=second(sql)).fails(ITEMS, "every row", "[data-loss]")


@pytest.mark.parametrize(
    ("sql", "says"),
    [
        ("ALTER TABLE public.items ALTER id TYPE smallint", "narrows `id`"),
        ("DELETE FROM public.items WHERE name = 'small'", "deletes from public.items"),
        ("DELETE FROM public.items WHERE name <> 'small'", "removes some rows of public.items"),
        ("UPDATE public.items SET name = trim(name)", "updates `name`"),
    ],
)
def test_a_loss_that_made_up_rows_cannot_show_is_a_warning(project, sql, says):
    deploy(project, route=OWN, task=INCREMENTAL, ddl=DDL)
    run = project.run("-k", "upgrade", files=second(sql)).is_green().never_says("[unchecked]")
    run.says("002.sql:1: ", says, "[data-loss]", "fix: pass --haulwork-rows-from")


@pytest.mark.parametrize(
    ("sql", "code"),
    [
        ("TRUNCATE typed_in", "[data-loss]"),
        ("DELETE FROM typed_in", "[data-loss]"),
        ("ALTER TABLE typed_in ADD b int NOT NULL", "[unchecked]"),
    ],
)
def test_a_table_that_no_task_loads_has_unknown_rows(project, sql, code):
    deploy(project, task=SIMPLE, ddl=DDL + "CREATE TABLE public.typed_in (a int)", test=REAL)
    upgrade(project, files=second(sql)).fails(ITEMS, "public.typed_in", code)


def test_the_comment_holds_for_its_own_file_and_must_name_a_rule(project):
    deploy(project, route=OWN, task=INCREMENTAL, ddl=DDL, test=REAL)
    files = {"ver/002.sql": "-- haulwork: ignore data-loss\nSELECT 1", "ver/003.sql": "DELETE FROM public.items"}
    upgrade(project, files=files).fails(ITEMS, "003.sql:1: ", "`-- haulwork: ignore data-loss`")
    upgrade(project, files={"ver/003.sql": "SELECT '-- haulwork: ignore data-loss'; TRUNCATE items"}).fails(ITEMS)
    project.run(files=second("\n-- haulwork: ignore dataloss\nSELECT 1")).fails(
        "definition", "002.sql:2: ", "`data-loss`?"
    )


def test_a_shadow_with_a_key_is_swapped(project):
    keyed = SHADOW | {"pkcol": ["id"]}
    with_mart(project, mart("SELECT id, name FROM public.items", keyed))
    renamed = mart("SELECT id, name AS title FROM public.items", keyed)
    run = upgrade(project, files=renamed).is_quiet().never_says("dapu")
    run.says("column name is dropped, and held 2 values", "column title is added", "filled in 2 of 2 rows")
    upgrade(project, files=mart(v001="DROP TABLE IF EXISTS public.mart")).is_quiet()


def test_a_view_that_a_cascade_takes_from_an_earlier_file(project):
    view = "CREATE VIEW public.names AS SELECT name FROM public.items"
    with_mart(project, mart(TODAY, v001=DAYS, v002="SELECT 1", v003=view))
    swap = "ALTER TABLE items RENAME name TO old; ALTER TABLE items ADD name text; ALTER TABLE items DROP old CASCADE"
    upgrade(project, files=second(swap)).fails(ITEMS, "has no view public.names", "[upgrade-differs]")


def test_the_contract_holds_with_the_old_rows(project):
    deploy(project, route=OWN, task=INCREMENTAL, ddl=DDL, test=REAL)
    contract = {"accepted_values": {"name": ["Mug"]}}
    test = scenario(fake([{"id": 1, "name": "Mug"}, {"id": 2, "name": "Mug"}]), contract=contract)
    upgrade(project, test=test, files=second("SELECT 1")).fails(ITEMS, "with its old rows, public.items breaks")


def test_a_query_of_the_contract_holds_with_the_old_rows(project):
    deploy(project, route=OWN, task=INCREMENTAL, ddl=DDL, test=REAL)
    test = scenario(fake([{"id": 1, "name": "Mug"}]), contract={"sql": ["odd.sql"]})
    files = second("SELECT 1") | {"odd.sql": "SELECT id FROM public.items WHERE name <> 'Mug'"}
    upgrade(project, test=test, files=files).fails(ITEMS, "with its old rows", "odd.sql finds 2 violations")


def test_a_whole_read_fills_a_required_column_on_its_next_run(project):
    with_mart(project, mart("SELECT * FROM public.items", SHADOW))
    wider = task(fetch(), load(col("id", "int"), col("name"), col("code")))
    contract = {"not_null": ["code"]}
    files = second("ALTER TABLE public.items ADD code text") | {f"{FOLDER}/haulwork.test.yaml": {"contract": contract}}
    test = scenario(fake([{"id": 3, "name": "Pot", "code": "p"}]), contract=contract)
    upgrade(project, task=wider, test=test, files=files).is_quiet()


def test_a_role_that_the_base_never_names(project):
    deploy(project, task=SIMPLE, ddl=DDL + "GRANT SELECT ON public.items TO bi_reader", test=REAL)
    run = project.run("--haulwork-strict", files=second("SELECT 1;\nGRANT UPDATE ON public.items TO bi_raeder"))
    run.fails(ITEMS, "002.sql:2: ", "[unknown-role]", "did you mean `bi_reader`")
    upgrade(project, files=second("GRANT UPDATE ON public.items TO bi_reader, PUBLIC")).is_quiet()
    upgrade(project, files=second("CREATE ROLE clerk; GRANT UPDATE ON public.items TO clerk")).is_quiet()


def test_a_failure_inside_a_trigger_names_it_and_its_file(project):
    trigger = """ALTER TABLE public.items ADD seen date;
        CREATE FUNCTION public.stamp() RETURNS trigger LANGUAGE plpgsql
            AS $$ BEGIN NEW.seen := now(); RETURN NEW; END $$;
        CREATE TRIGGER stamping BEFORE INSERT OR UPDATE ON public.items FOR EACH ROW EXECUTE FUNCTION public.stamp()"""
    deploy(project, task=SIMPLE, ddl=DDL, test=REAL, files=second(trigger))
    run = project.run("--haulwork-base=none", files={"ver/003.sql": "ALTER TABLE public.items DROP seen"})
    run.fails("s::2-json", "inside the function stamp, which", "002.sql:2 defines", "the trigger stamping of")


def test_the_list_shows_a_marts_rows_in_each_output(project, monkeypatch):
    sql = "SELECT id, id * 30 AS total, now() AS made_at, random() AS luck FROM public.items"
    view = "CREATE VIEW public.twice AS SELECT id, name FROM public.items"
    with_mart(project, mart(sql, SHADOW), ddl=DDL + view)
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(project.root / "step.md"))
    other_view = second(view.replace("CREATE", "CREATE OR REPLACE") + " WHERE id = 1")
    run = upgrade(project, "--haulwork-report=r.json", files=mart(sql.replace("30", "3000"), SHADOW) | other_view)
    lines = ["public.mart: 2 rows changed in total\n", "total: 30 → 3000", "public.twice: 1 row removed"]
    run.is_quiet().says(*lines).never_says("made_at", "luck")
    assert all(line in (project.root / "step.md").read_text() for line in lines)
    changes = json.loads((project.root / "r.json").read_text())["upgrade"][0]["changes"]
    (change,) = (one for one in changes if one["subject"] == "public.mart")
    assert (change["changed"], change["columns"], len(change["examples"])) == (2, ["total"], 2)


def test_numbers_from_a_sequence_are_no_change(project):
    sql = "DELETE FROM public.mart; INSERT INTO public.mart (name) SELECT name FROM public.items"
    with_mart(project, mart(sql, v001="CREATE TABLE public.mart (n serial PRIMARY KEY, name text)"))
    upgrade(project, files=mart(sql + " WHERE true")).is_quiet().says("no change for readers")
    project.run("-m", "haulwork_definition").is_quiet().never_says("rows are not compared", "no change")


def test_the_list_names_what_readers_lose(project):
    ddl = DDL + "CREATE INDEX by_name ON public.items (name); GRANT SELECT ON public.items TO bi_reader"
    deploy(project, task=SIMPLE, ddl=ddl, test=REAL)
    sql = "DROP INDEX by_name; REVOKE ALL ON public.items FROM bi_reader; ALTER TABLE public.items ALTER id TYPE bigint"
    run = upgrade(project, files=second(sql)).is_quiet()
    run.says("index by_name", "SELECT to bi_reader is lost", "rewritten under an exclusive lock, by 002.sql")


def test_columns_of_any_name_and_type(project):
    ddl = """CREATE TYPE mood AS ENUM ('ok');
        CREATE TABLE "Odd {t}" (n int, o json, f point, side mood, "a {b}%" int[]);
        INSERT INTO "Odd {t}" VALUES (1, '{"a": 1}', '(1,2)', 'ok', '{1}'), (1, '{"a": 1}', '(1,2)', 'ok', '{1}');"""
    deploy(project, task=SIMPLE, ddl=DDL + ddl, test=REAL)
    kept = 'ALTER TABLE "Odd {t}" ALTER o TYPE jsonb, ALTER side TYPE text; DROP TYPE mood'
    upgrade(project, files=second(kept)).is_quiet().never_says("rows changed")
    upgrade(project, files=second("""UPDATE "Odd {t}" SET "a {b}%" = '{2}'""")).fails(ITEMS, "changes `a {b}%`")


def test_an_export_that_reads_everything_and_its_mart_on_made_up_rows(project):
    export = {"do": "export", "file": "s.sql", "to": "direct", "pkcols": ["id"], "cols": ["id", "name"]}
    files = {"s.sql": "SELECT id, name FROM item", "/conf/sql.yaml": {"target": PROFILE, "erp": PROFILE}}
    sql = "SELECT count(*) AS n FROM public.items"
    deploy(project, route={"type": "sql", "alias": "erp"}, task=task(export), ddl=DDL, files=files | mart(sql, SHADOW))
    upgrade(project, files=second("TRUNCATE public.items")).fails(ITEMS, "may lose", "public.mart: not compared")
    run = upgrade(project, files=second("ALTER TABLE items ADD a text") | mart(sql.replace("(*)", "(*) * 100"), SHADOW))
    run.is_quiet().says("public.mart: 1 row changed in n, on made-up rows", "n: 2 → 200")


def test_a_table_that_is_renamed_with_its_folder_has_the_same_rows(project):
    ddl = DDL.replace("{{target_schema}}", "public").replace("{{target_table}}", "items")
    deploy(project, task=task(fetch(), load(pkcols=["id"])), ddl=ddl, test=REAL)
    git(project.root, "mv routes/shop/public/items routes/shop/public/goods")
    sql = "ALTER TABLE public.items RENAME TO goods; ALTER INDEX public.ak_items_4_uniq RENAME TO ak_goods_4_uniq"
    upgrade(project, files={"/routes/shop/public/goods/ver/002.sql": sql}).is_quiet().never_says(
        "rows added", "not compared"
    )

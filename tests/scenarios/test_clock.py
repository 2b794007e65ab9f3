from kit import OWN, SIMPLE, TWO, fake, fetch, load, scenario, task

NOW = {"now": "2026-03-02T02:00:00.75Z"}
SHADOW = task({"do": "shadow", "input": "q.sql"})
READINGS = """SELECT now(), CURRENT_DATE, pg_catalog.clock_timestamp() AS clock, localtimestamp(0) AS rounded,
    localtime::text AS hour, age(date '2026-01-01') AS age, age(date '2026-01-03', date '2026-01-01') AS two,
    'yesterday'::date AS before, date 'tomorrow' AS after, 'today' AS word, 'now()' AS text, t.current_date AS own,
    CAST('today' AS date) AS today, current_date - t.day AS late -- now()
FROM (SELECT 1 AS current_date, date '2026-02-20' AS day) t GROUP BY t.current_date, current_date - t.day"""


def test_sql_sees_now_under_the_same_column_names(project):
    row = {
        "now": NOW["now"],
        "current_date": "2026-03-02",
        "clock": NOW["now"],
        "rounded": "2026-03-02T02:00:01",
        "hour": "02:00:00.75",
        "age": "2 mons 1 day",
        "two": "2 days",
        "before": "2026-03-01",
        "after": "2026-03-03",
        "today": "2026-03-02",
        "word": "today",
        "text": "now()",
        "own": 1,
        "late": 10,
    }
    project.run(route=OWN, task=SHADOW, test=scenario(stage=NOW, rows=[row]), files={"q.sql": READINGS}).is_quiet()


def test_setup_blocks_and_checks_see_now_and_a_default_from_ver_does_not(project):
    files = {
        "seed.sql": "INSERT INTO items (id, day) VALUES (1, current_date);",
        "q.sql": """CREATE TEMP TABLE days (day date DEFAULT current_date); INSERT INTO days DEFAULT VALUES;
            INSERT INTO items (id, day) SELECT 2, day FROM days; DROP TABLE days;
            DO $$ BEGIN INSERT INTO items (id, day) VALUES (3, now()); END $$;""",
        "check.sql": "SELECT id FROM items WHERE day <> current_date OR loaded = now()",
    }
    rows = [{"id": number, "day": "2026-03-02"} for number in (1, 2, 3)]
    project.run(
        route=OWN,
        task=task({"do": "runsql", "file": "q.sql"}),
        ddl="CREATE TABLE public.items (id int, day date, loaded timestamptz DEFAULT now());",
        test=scenario(stage={**NOW, "setup": "seed.sql"}, contract={"sql": "check.sql"}, rows=rows),
        files=files,
    ).is_green()


def test_default_window_counts_back_from_now(project):
    asks = task(fetch(params={"day": "{{ start_date }}"}), load())
    project.run(route=OWN, task=asks, test=scenario(fake(TWO, query={"day": "2026-03-01"}), stage=NOW)).is_green()


def test_error_shows_the_line_as_written(project):
    files = {"q.sql": "SELECT now(\n) AS a,\n  now() + nothing AS b"}
    run = project.run(route=OWN, task=SHADOW, test=scenario(stage=NOW), files=files)
    run.says("q.sql:3:", "now() + nothing AS b")


def test_now_that_is_no_time(project):
    run = project.run(task=SIMPLE, test=scenario(fake(TWO), stage={"now": "noon"}))
    run.fails("definition", "`now` is not a date or a time")


def test_the_clock_may_stand_in_from_and_in_a_comparison(project):
    sql = """SELECT today - day AS late, extract(hour FROM now())::int AS hour, '{"today": 1}'::jsonb ->> 'today' AS own
        FROM (SELECT date '2026-03-01' AS day) t CROSS JOIN current_date AS today
        WHERE day >= 'yesterday' AND day < 'today' AND day BETWEEN 'yesterday' AND 'today'
            AND day + 2 NOT BETWEEN 'yesterday' AND 'today' AND 'a' <> 'today'"""
    test = scenario(stage=NOW, rows=[{"late": 1, "hour": 2, "own": "1"}])
    project.run(route=OWN, task=SHADOW, test=test, files={"q.sql": sql}).is_quiet()

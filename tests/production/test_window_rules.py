"""`bad-window`, and the window in tests."""

import pytest
from kit import OWN, col, fetch, load, task
from windowkit import APPEND, DATES, windowed

START = "{{ start_timestamp }}"
QUERY = {"do": "runsql", "file": "q.sql"}


def shifted(start, end, **load_keys):
    return windowed({"from": start, "to": end}, **load_keys)


def definition_of(project, definition):
    return project.run("-k", "definition", route=OWN, task=definition)


@pytest.mark.parametrize(
    ("definition", "said"),
    [
        (windowed(strategy="replace"), "every other window"),
        (shifted(START, "{{ end_timestamp | shift(seconds=-2) }}"), "ends 2 s before"),
        (shifted("{{ start_date }}", "{{ end_date | shift(days=-2) }}"), "ends 2 days before"),
        (shifted("{{ start_timestamp | epoch }}", "{{ (end_date | shift(days=-1) | epoch) * 1000 }}"), "1 day"),
        (shifted("{{ start_timestamp | shift(minutes=5) }}", "{{ end_timestamp }}"), "5 minutes"),
        (shifted("{{ start_date }}", "{{ end_date | shift(days=1) }}", **APPEND), "overlaps the last by 1 day"),
        (windowed({"q": "at > {{ start_date | shift(days=-1) }} AND at < {{ end_date }}"}, **APPEND), "overlaps"),
        (windowed({"created_at_min": START}, **APPEND), "`created_at_min` has no end"),
        (windowed({"q": f"created:>={START}"}, **APPEND), "`created:>=` has no end"),
        (windowed({"updatedSince": START}, **APPEND), "`updatedSince` has no end"),
        (windowed({}, path="/events/after/{{ start_date }}", **APPEND), "`after` has no end"),
        (windowed({"created[gte]": "{{ end_date | shift(days=-1) }}"}, **APPEND), "has no end"),
        (windowed(keys={"window": {"since": "last May"}}), "not a date or time"),
    ],
)
def test_a_bad_window(project, definition, said):
    definition_of(project, definition).fails("definition", "[bad-window]", said)


@pytest.mark.parametrize(
    "definition",
    [
        windowed(strategy="replace", within=["id"]),
        task(fetch(), load(strategy="replace")),
        shifted(START, "{{ end_timestamp | shift(seconds=-1) }}", **APPEND),
        shifted("{{ start_date }}", "{{ end_date | shift(days=-1) }}T23:59:59", **APPEND),
        shifted("{{ start_date }}", "{{ end_timestamp | shift(days=-1) | strftime('%d.%m.%Y') }}", **APPEND),
        shifted("{{ start_timestamp | shift(hours=-1) }}", "{{ end_timestamp | shift(hours=-1) }}", **APPEND),
        shifted("{{ start_timestamp | tz('Europe/Tallinn') }}", "{{ end_timestamp }}", **APPEND),
        shifted("{{ start_date | shift(days=-3) }}", "{{ end_date }}"),
        windowed(DATES | {"compared_with": "{{ start_date | shift(years=-1) }}"}, **APPEND),
        windowed(keys={"window": None}),
        windowed({"since": START}),
        windowed({"day": "{{ start_date }}"}, **APPEND),
        windowed({"from": "{{ start_date }}", "days": 1}, **APPEND),
        shifted("{{ start_date }}", "{{ start_date }}", **APPEND),
    ],
)
def test_a_sound_window(project, definition):
    definition_of(project, definition).is_quiet()


def test_a_param_with_a_windows_name_is_no_window(project):
    repeated = {
        "do": "restapi",
        "api_source": {"api": "shop", "path": "/{{ start_date }}"},
        "repeat": [{"params": {"start_date": "2026-01-01"}}],
    }
    definition_of(project, task(repeated, load(col("id", "int"), index=True, strategy="replace"))).is_quiet()


def test_a_step_that_is_no_length(project):
    definition_of(project, windowed(keys={"window": {"step": "0 days"}})).fails("definition", "`7 days`")


def test_the_key_on_a_task_without_a_window(project):
    project.write(files={"q.sql": "SELECT 1 -- {{start_date}}"})
    definition_of(project, task(QUERY, window={})).is_green().says("does nothing here")


def test_a_scenario_fills_its_window_into_sql(project):
    stage = {"window": {"start": "2026-03-01", "end": "2026-03-02T08:00:00Z"}}
    test = {"scenarios": {"s": {**stage, "expect": {"rows": [{"a": "2026-03-01", "b": "2026-03-02T08:00:00Z"}]}}}}
    files = {"q.sql": "INSERT INTO items VALUES ('{{start_date}}', '{{ end_timestamp }}')"}
    ddl = "CREATE TABLE items (a date, b timestamptz)"
    project.run(route=OWN, task=task(QUERY), ddl=ddl, test=test, files=files).is_quiet()


def test_a_ver_file_has_no_window(project):
    project.write(ddl="CREATE TABLE items (id int UNIQUE, day date DEFAULT '{{start_date}}')")
    definition_of(project, windowed()).fails("definition", "[sql-placeholder]", "only in the files of")


@pytest.mark.parametrize(
    ("name", "remedy"), [("start_date | shift(days=-1)", "takes no filters"), ("end_time", "end_timestamp")]
)
def test_sql_that_misspells_the_window(project, name, remedy):
    project.write(files={"q.sql": f"SELECT '{{{{{name}}}}}', '{{{{a}}}}'::text[]"})
    definition_of(project, task(QUERY)).fails("definition", "[sql-placeholder]", remedy)

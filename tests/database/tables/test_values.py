"""Values that would change their meaning, a column's `format`, and values that only PostgreSQL can judge."""

import random

import pytest
from kit import OWN, col, fake, fetch, load, scenario, task

from pytest_haulwork.definitions.columns.types import column_type

AK = "CONSTRAINT ak_items_4_uniq UNIQUE (id)"


def column(kind, **more):
    return task(fetch(), load(col("id", "int"), col("v", kind) | more))


def sent(*values, **expect):
    return scenario(fake([{"id": number, "v": value} for number, value in enumerate(values)]), **expect)


def table(kind):
    return f"CREATE TABLE items (id int, v {kind}, {AK})"


@pytest.mark.parametrize(
    ("kind", "values", "is_lossy"),
    [
        ("decimal", ["980.50", "1,250"], True),
        ("decimal[]", [["-12,000"]], True),
        ("decimal", ["1,250", "4,5"], False),
        ("decimal", ["1,250", "0,250"], False),
        ("timestamp", ["2026-03-01T10:00:00+02:00", None, "2026-04-01T10:00:00+03:00"], True),
        ("timestamp", ["2026-03-01T10:00:00Z", "2026-03-01 10:00-0500"], True),
        ("timestamp", ["2026-03-01T10:00:00Z", "2026-03-01T10:00:00.5+00:00", "2026-03-01"], False),
        ("timestamp", ["2026-03-01", "2026-03-02", "2026-03-01T10:00"], False),
        ("decimal", ["1.250", "4,5"], True),
        ("decimal", ["1.250", "4,5", "2.5"], False),
        ("time", ["02:00+02", "02:00Z"], True),
        ("timestamptz", ["2026-03-01T10:00:00+02:00", "2026-04-01T10:00:00+03:00"], False),
    ],
)
def test_lossy_values(project, kind, values, is_lossy):
    run = project.run(route=OWN, task=column(kind), test=sent(*values, row_count=len(values)))
    if is_lossy:
        run.fails("s::2-json", "lossy-value")
    else:
        run.is_quiet()


def test_seconds_that_are_read_as_milliseconds(project):
    run = project.run(route=OWN, task=column("timestamptz", format="epoch_ms"), test=sent(1774742400, 0))
    run.fails("s::2-json", "lossy-value", "use `format: epoch`")
    project.run(test=sent(1774742400, 1774742400000)).is_quiet()


def test_dates_follow_the_style_and_zone_of_the_database(project):
    project.run(task=column("date"), ddl=table("date"), test=sent("01.02.2026")).fails("s::2-json", "swapped")
    dba = "ALTER ROLE {owner} SET datestyle = 'German'; ALTER ROLE {owner} SET timezone = 'Europe/Amsterdam'"
    project.write(files={"/routes/haulwork.test.yaml": {"setup": ["dba.sql"]}, "/routes/dba.sql": dba})
    project.run(test=sent("01.02.2026", rows=[{"v": "2026-02-01"}])).is_quiet()
    values = ["1900-01-01T00:00:00Z", "2026-07-01 12:00:00", "2026-10-25 02:30:00", "2026-03-29 02:30:00"]
    test = sent(*values, rows=[{"v": value} for value in values])
    project.run(task=column("timestamptz"), ddl=table("timestamptz"), test=test).is_quiet()


@pytest.mark.parametrize("value", ["01/02/2026", "12/31/2026", "1-2-26", "01/02/2026 10:30"])
def test_a_date_needs_its_order(project, value):
    project.run(route=OWN, task=column("timestamp"), test=sent(value)).fails(
        "s::2-json", "[lossy-value]", 'format: "%m'
    )
    project.run(test=sent(value, rows=[{"id": 0}])).fails("s::2-json", "[lossy-value]")
    project.write(test=sent(value))
    dba = "SET DateStyle = 'ISO, MDY'"
    project.run(files={"/routes/haulwork.test.yaml": {"setup": ["dba.sql"]}, "/routes/dba.sql": dba}).is_quiet()


@pytest.mark.parametrize("ddl", [None, table("float8")])
def test_a_float_may_be_no_number(project, ddl, needs_postgres):
    if ddl:
        needs_postgres(14, "Infinity in numeric")
    values = [1.5, "NaN", "-inf", None]
    project.write(**({"ddl": ddl} if ddl else {}))
    test = sent(*values, rows=[{"v": value} for value in (1.5, "NaN", "-Infinity", None)])
    project.run(route=OWN, task=column("float"), test=test).is_quiet()
    project.run(task=column("decimal")).fails("s::2-json", "`type: float8`")
    project.run(route={"shop": OWN["shop"]}, task=column("float")).fails("s::2-json", "[dapu-number-text]", "float8")


def test_a_doubtful_value_goes_to_postgres_with_the_rows_before_it(project):
    nights = {
        "first": {"fakes": [fake([{"id": 1, "v": "2026-01-01"}])]},
        "second": {
            "given": ["shop.public.items::first"],
            "fakes": [fake([{"id": 2, "v": "2026/01/02"}])],
            "expect": {"rows": [{"v": "2026-01-01"}, {"v": "2026-01-02"}]},
        },
    }
    project.run(task=column("date"), test={"scenarios": nights}).is_quiet().says("on PostgreSQL")
    project.run(test=sent("2026-01-01")).is_quiet().never_says("on PostgreSQL")


def test_a_doubtful_value_is_unchecked_without_postgres(project, monkeypatch, tmp_path):
    monkeypatch.setenv("HAULWORK_PG_BIN", str(tmp_path))
    monkeypatch.delenv("HAULWORK_DB", raising=False)
    run = project.run(task=column("date"), test=sent("2026/01/02"))
    run.skips("s::2-json", "[unchecked]", "only PostgreSQL can say")


def test_instants_in_a_timestamp_column(project):
    value = "2026-07-01T23:30:00-05:00"
    project.run(task=column("timestamptz"), ddl=table("timestamp"), test=sent(value)).fails("s::2-json", "lossy-value")
    project.run(test=sent(value, rows=[{"v": "2026-07-01T23:30:00"}])).is_green().says("lossy-value")
    project.run(task=column("text"), test=sent(value, "2026-07-01T23:30:00Z")).fails("s::2-json", "lossy-value")


@pytest.mark.parametrize("in_postgres", [False, True])
def test_formats(project, in_postgres):
    cases = [
        ("timestamptz", "epoch", 1767225600.5, "2026-01-01T00:00:00.5Z"),
        ("timestamp", "epoch_ms", "-1000", "1969-12-31T23:59:59"),
        ("date", "epoch_ms", 1767311999999, "2026-01-01"),
        ("date", "%d.%m.%Y", "01.02.2026", "2026-02-01"),
        ("date", "%Y%m%d", 20260201, "2026-02-01"),
        ("date[]", "%d.%m.%Y", ["01.02.2026", None], ["2026-02-01", None]),
        ("time", "%I:%M %p", "1:05 PM", "13:05"),
        ("timestamptz", "%d/%m/%Y %H:%M %z", "01/02/2026 10:00 +0200", "2026-02-01T08:00:00Z"),
        ("timestamptz", "%a, %d %b %Y %H:%M:%S %Z", "Sun, 01 Feb 2026 10:00:00 GMT", "2026-02-01T10:00:00Z"),
    ]
    columns = [col(f"v{place}", case[0]) | {"format": case[1]} for place, case in enumerate(cases)]
    record = {f"v{place}": case[2] for place, case in enumerate(cases)}
    row = {f"v{place}": case[3] for place, case in enumerate(cases)}
    project.write(route=OWN, task=task(fetch(), load(col("id", "int"), *columns)), files={"nothing.sql": ""})
    if not in_postgres:
        project.run().is_green()  # made-up values fit each format
    stage = {"setup": ["nothing.sql"]} if in_postgres else ()
    project.run(test=scenario(fake([{"id": 1, **record}]), stage=stage, rows=[row])).is_quiet()


def test_a_value_that_does_not_fit_its_format(project):
    run = project.run(route=OWN, task=column("timestamptz", format="epoch"), test=sent(1767225600000))
    run.fails("s::2-json", "cannot hold 1767225600000", "`format: epoch_ms`")
    run = project.run(task=column("date", format="%m/%d/%Y"), test=sent("31/12/2026"))
    run.fails("s::2-json", "does not fit `format: %m/%d/%Y`", '"%d/%m/%Y"')


def test_the_remedy_names_the_format(project):
    run = project.run(task=column("date"), test=sent("31.12.2026"))
    run.fails("s::2-json", "set `runner: haulwork` and", '`format: "%d.%m.%Y"`')
    run = project.run(route=OWN, task=column("text"), ddl=table("date"), test=sent(1767221201))
    run.fails("s::2-json", "`format: epoch` and `type: date`").never_says("runner")
    project.run(test=sent("31.12.2026")).fails("s::2-json", '`format: "%d.%m.%Y"`')


@pytest.mark.parametrize(
    ("kind", "written", "said"),
    [("int", "epoch", "is for dates and times"), ("date", "DD.MM.YYYY", "no directive"), ("date", "%d.%m", "no year")],
)
def test_a_format_that_cannot_work(project, kind, written, said):
    project.run(route=OWN, task=column(kind, format=written)).fails("definition", said)


@pytest.mark.parametrize("pattern", ["%Y-%Q", "%Y %Y", "%Y-%m-%d %I:%M", "%Y-%M-%d"])
def test_patterns_that_would_misread_every_value(pattern):
    assert column_type("timestamp", pattern).format.flaw(needs_day=True)


def test_a_whole_fraction_fits_an_integer(project):
    test = scenario({"reply": {"text": '[{"id": 1, "v": 3.0}]'}}, rows=[{"v": 3}])
    project.run(task=column("bigint"), test=test).is_quiet()
    project.run(task=column("text"), ddl=table("bigint")).is_quiet()
    project.run(test=sent(3.5)).fails("s::2-json", "cannot hold")


def letters(count):
    return "".join(random.Random(count).choices("0123456789abcdef", k=count))


WIDE = [col(f"c{place}", "int", "id") for place in range(1601)]
TEXT_KEY = task(fetch(), load(col("id")))


@pytest.mark.parametrize(
    ("definition", "reply", "is_refused"),
    [
        pytest.param(column("jsonb"), '{"id": 1, "v": [1e131072]}', True, id="jsonb overflows"),
        pytest.param(column("json"), '{"id": 1, "v": [1e131072]}', False, id="json is text"),
        pytest.param(column("decimal"), '{"id": 1, "v": 1.5e-16383}', True, id="too many places"),
        pytest.param(column("decimal"), '{"id": 1, "v": 1e-16383}', False, id="the last place"),
        pytest.param(column("int"), '{"id": 1, "v": 1e9999999}', True, id="a vast integer"),
        pytest.param(TEXT_KEY, f'{{"id": "{letters(2693)}"}}', True, id="a long key"),
        pytest.param(TEXT_KEY, f'{{"id": "{letters(2692)}"}}', False, id="the longest key"),
        pytest.param(TEXT_KEY, f'{{"id": "{letters(500) * 20}"}}', False, id="a key that compresses"),
        pytest.param(task(fetch(), load(col("id", "int"), *WIDE[:1017])), '{"id": 1}', True, id="a big row"),
        pytest.param(task(fetch(), load(col("id", "int"), *WIDE[:1016])), '{"id": 1}', False, id="the biggest row"),
        pytest.param(task(fetch(), load(col("id", "int"), *WIDE)), '{"id": 1}', True, id="too many columns"),
    ],
)
def test_both_tables_have_the_same_limits(project, definition, reply, is_refused):
    project.write(route=OWN, task=definition, files={"nothing.sql": ""})
    for stage in ((), {"setup": ["nothing.sql"]}):
        run = project.run(test=scenario({"reply": {"text": reply}}, stage=stage)).says()
        assert run.status == int(is_refused), run.output

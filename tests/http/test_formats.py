"""Replies in CSV and NDJSON, from the wire to the table, and those in formats that cannot be read."""

import gzip

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from kit import OWN, SIMPLE, TWO, col, fetch, load, repeat, reply, scenario, task

from pytest_haulwork.definitions.keys import RESTAPI
from pytest_haulwork.http.decoding import FORMATS, Undecodable, decode

LIVE, RECORD = "--haulwork-live", "--haulwork-record"
CSV = "id,name\n1,Tänav\n2,O'Neil\n"
NDJSON = '{"id": 1, "name": "Tänav"}\r\n\n{"id": 2, "name": "O\'Neil"}'
AS_CSV = task(fetch(format="csv"), load())
REPLACING = task(fetch(format="csv"), load(strategy="replace"))


def answer(text, content_type=None, contract=None, **expect):
    return scenario({"reply": {"text": text, "headers": {"Content-Type": content_type}}}, contract=contract, **expect)


@pytest.mark.parametrize(
    "body",
    [
        b"id,name\n1,a\n2,",
        b"\xef\xbb\xbfid;name\r\n1;a\r\n2;\r\n;\r\n\r\n",
        b"sep=|\nid|name\r1|a\r2|\r",
        b'\n\n"id", "name"\n"1", "a"\n"2", ""\n',
        b"id,name,,\n1,a,,\n2,,,\n",
        "id\tname\n1\ta\n2\t\n".encode("utf-16"),
    ],
    ids=["plain", "spreadsheet", "hint", "spaced", "empty columns", "utf-16"],
)
def test_forms_of_csv(body):
    assert decode(body, "text/csv").value == [{"id": "1", "name": "a"}, {"id": "2", "name": None}]


def test_a_separator_inside_a_quoted_name_does_not_count():
    assert decode(b'"a, b, c";d\n 1;2', "text/csv").value == [{"a, b, c": " 1", "d": "2"}]


_CELLS = st.text(alphabet='a,;"\\:\n\r \tõ{', min_size=1)


@given(st.lists(st.fixed_dictionaries({"id": st.just("1"), 'a";b': _CELLS | st.none(), "c": _CELLS}), min_size=1))
def test_csv_keeps_every_text(records):
    assert decode(decode(b"", declared="csv").encode(records), "text/csv").value == records


@pytest.mark.parametrize(
    ("body", "declared", "reason", "line"),
    [
        (b"id,name\n" + b'1,"a\nb"\n' * 1500 + b"2\n", "csv", "the row has 1 cell, but line 1 names 2", 3002),
        (b"Monthly report\nid,name\n", "csv", "the row has 2 cells, but line 1 names 1", 2),
        (b'id,name\n1,"cut of', "csv", "invalid CSV", 2),
        (b"id,id\n", "csv", "does not name each column once", 1),
        (b"id\nT\xe4nav\n", "csv", "not UTF-8", 1),
        (b'{"error": "quota"}', "csv", "it is JSON", 1),
        (b'{"id": 1}\n' * 40_000 + b'{"id": }\n', "ndjson", "invalid character", 40_001),
        (b'{"id": 1}\n{"id": ', "ndjson", "cut off", 2),
        *((b"<!DOCTYPE html><html>", declared, "an HTML page", 1) for declared in ("json", "ndjson", "csv")),
        *((b'<?xml version="1.0"?>\n<a/>', declared, "XML", 1) for declared in ("json", "ndjson", "csv")),
        *((gzip.compress(b"[]"), declared, "an archive", 1) for declared in ("json", "ndjson", "csv")),
        (b"PK\x03\x04\x14\x00", "json", "ZIP archive", 1),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_what_cannot_be_read_says_why(body, declared, reason, line):
    with pytest.raises(Undecodable, match=reason) as raised:
        _ = decode(body, declared=declared).value
    assert raised.value.line == line


def test_angle_brackets_in_a_header_are_no_xml():
    assert decode(b"<DATE>,<OPEN>\n1,2\n", "text/csv").value == [{"<DATE>": "1", "<OPEN>": "2"}]


@pytest.mark.parametrize(
    ("text", "content_type", "source"),
    [
        (CSV, "text/csv; charset=utf-8", {}),
        (CSV, "application/octet-stream", {"format": "csv"}),
        (NDJSON, "application/x-ndjson", {}),
        (NDJSON, "application/json", {"format": "ndjson"}),
        ('[{"id": 1, "name": "Tänav"}, {"id": 2, "name": "O\'Neil"}]', "text/csv", {}),
    ],
)
def test_a_reply_is_loaded(project, text, content_type, source):
    project.run(route=OWN, task=task(fetch(**source), load()), test=answer(text, content_type, rows=TWO)).is_quiet()


@pytest.mark.parametrize(("name", "text"), [("items.csv", CSV), ("items.jsonl", NDJSON)])
def test_a_fake_file_has_the_type_of_its_suffix(project, name, text):
    test = scenario({"reply": {"file": name}}, rows=TWO)
    project.run(route=OWN, task=SIMPLE, test=test, files={name: text}).is_quiet()


@pytest.mark.parametrize(("text", "said"), [(CSV, "add `format: csv`"), (NDJSON, "add `format: ndjson`")])
def test_an_unlabelled_reply_names_the_key(project, text, said):
    project.run(route=OWN, task=SIMPLE, test=answer(text)).fails("s::1-restapi", "is not JSON", said)


def test_a_broken_row_is_named_and_no_row_is_shown(project):
    run = project.run(route=OWN, task=AS_CSV, test=answer("id,name\n1,Maasikas\n2\n"))
    run.fails("s::1-restapi", "is not CSV: in line 3, the row has 1 cell").never_says("Maasikas")


@pytest.mark.parametrize(
    ("body", "content_type"),
    [
        (b"id,first_name\r1,Maarika", "text/plain"),
        (b"Report\nid;first_name\n1;Maarika", "application/octet-stream"),
        (b"first_name\nMaarika", "text/csv"),
    ],
)
@pytest.mark.parametrize("status", [202, 500])
def test_a_failed_request_shows_no_cell(project, api, body, content_type, status):
    api.routes["/items"] = reply(status=status, body=body, Content_Type=content_type)
    project.run(LIVE, task=AS_CSV).fails("live::1-restapi", "reply: ").never_says("Maarika")


def test_dapu_reads_only_json(project):
    project.run(task=SIMPLE, test=answer(CSV, "text/csv")).fails("s::1-restapi", "is not JSON", "runner: haulwork")


@pytest.mark.parametrize(
    ("text", "said"), [("Rate limit exceeded", "[error-reply]"), ("", "is empty"), ("<html></html>", "HTML")]
)
def test_a_refusal_is_no_csv_without_rows(project, text, said):
    test = answer(text, contract={"min_rows": 0})
    project.run(route=OWN, task=REPLACING, test=test).fails("s::1-restapi", said)


def test_a_header_alone_is_a_day_without_rows(project):
    project.run(route=OWN, task=REPLACING, test=answer("id,name\n", contract={"min_rows": 0}, row_count=0)).is_green()


def test_an_error_in_json_is_no_line_of_ndjson(project):
    test = answer('{"error": "quota"}', "application/json")
    project.run(route=OWN, task=task(fetch(format="ndjson"), load()), test=test).fails("s::1-restapi", "[error-reply]")


def test_csv_is_paged_and_filtered(project):
    action = fetch(format="csv", records_path="[?name != 'x']", pagination={"type": "offset"})
    test = scenario({"reply": [{"text": CSV}, {"text": "id,name\n3,x\n"}, {"text": ""}]}, rows=TWO, requests=3)
    project.run(route=OWN, task=task(action, load()), test=test).is_quiet()


@pytest.mark.parametrize("declared", ["csv", "ndjson"])
@pytest.mark.parametrize("source", [{}, {"pagination": {"type": "page_number"}}], ids=["one reply", "paged"])
def test_replies_are_made_up(project, declared, source):
    columns = col("id", "int"), col("at", "timestamptz", '"Seen at"'), col("paid", "bool"), col("sum", "decimal")
    actions = task(repeat(1, 2, source={"format": declared, **source}), load(*columns, index=True))
    project.run(route=OWN, task=actions).is_quiet().says("2 rows")


@pytest.mark.parametrize("rows", [2, 2000], ids=["inline", "in a file"])
@pytest.mark.parametrize("declared", ["csv", "ndjson"])
def test_a_recording_keeps_the_format_and_hides_personal_data(project, api, declared, rows):
    records = [{"id": n, "name": f"n{n}", "Phone Number": f"+372 5550 {n:04}"} for n in range(1, rows + 1)]
    body = decode(b"", declared=declared).encode(records)
    api.routes["/items"] = reply(body=body, Content_Type="text/plain")
    project.run(RECORD, task=task(fetch(format=declared), load())).is_quiet()
    assert not any(b"5550 0001" in content for content in project.contents().values())
    assert yaml.safe_load((project.task_dir / "haulwork.recorded.yaml").read_text())["expect"]["rows"]
    project.run().is_quiet().says(f"{rows:,} rows")
    project.run(task=SIMPLE).fails("recorded::1-restapi", "is not JSON")


def test_a_renamed_column_of_a_csv_is_drift(project, api):
    api.routes["/items"] = reply(body=CSV.encode(), Content_Type="text/plain")
    project.run(RECORD, task=AS_CSV).is_quiet()
    api.routes["/items"] = reply(body=CSV.replace("name", "full_name").encode(), Content_Type="text/plain")
    project.run(LIVE).fails("live::2-json", "`name` is gone", "likely `full_name`")


_RECORD = {"type": "object", "required": ["id"], "properties": {"id": {"type": "integer"}, "name": {"type": "string"}}}


@pytest.mark.parametrize("schema", [_RECORD, {"type": "array", "items": _RECORD}], ids=["a record", "the list"])
@pytest.mark.parametrize(
    ("text", "content_type", "status"),
    [
        ("id,name\n1,\n2,7\n", "text/csv", "passed"),
        ("id,name\n1,a\nx,b\n", "text/csv", "failed"),
        ("id,name\n1,a\n,b\n", "text/csv", "failed"),
        (NDJSON, "application/x-ndjson", "passed"),
        ('{"id": 1}\n{"id": "2"}', "application/x-ndjson", "failed"),
    ],
)
def test_a_schema_judges_the_records(project, schema, text, content_type, status):
    run = project.run(route=OWN, task=SIMPLE, test=answer(text, content_type, contract={"response_schema": schema}))
    assert run.never_says("[unchecked]")["s::1-restapi"] == status


@pytest.mark.parametrize(
    ("declared", "cells", "values"),
    [
        ("int", ["1", None, "-20"], [1, None, -20]),
        ("int", ["007", "1"], [7, 1]),
        ("decimal", ["1.50", "2", None], [1.5, 2, None]),
        ("decimal", ["1,5", "null"], [1.5, None]),
        ("bool", ["TRUE", None, "0"], [True, None, False]),
    ],
)
def test_cells_become_values_of_their_column_s_type(project, declared, cells, values):
    text = "id;v\n" + "".join(f"{n};{cell or ''}\n" for n, cell in enumerate(cells))
    rows = [{"id": n, "v": value} for n, value in enumerate(values)]
    actions = task(fetch(format="csv"), load(col("id", "int"), col("v", declared)))
    project.run(route=OWN, task=actions, test=answer(text, rows=rows)).is_quiet()


def test_a_task_may_name_just_the_formats_that_can_be_read():
    assert RESTAPI["properties"]["api_source"]["properties"]["format"]["enum"] == list(FORMATS)

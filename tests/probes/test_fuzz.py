import re
import textwrap

import jsonschema_rs
import pytest
import yaml
from kit import SIMPLE, col, fetch, load, task

FUZZ, FAULTS = "--haulwork-fuzz", "--haulwork-faults"
ID = {"type": "integer", "format": "int32"}


def fuzzed(project, field, sql, kind="text", required=("id", "v"), **more):
    schema = {
        "type": "array",
        "items": {"type": "object", "required": required, "properties": {"id": ID, "v": field}},
        **more,
    }
    ddl = f"CREATE TABLE items (id int, v {sql}, CONSTRAINT ak_items_4_uniq UNIQUE (id))"
    actions = task(fetch(), load(col("id", "int"), col("v", kind)))
    return project.run(
        FUZZ, "-k", "fuzz", task=actions, ddl=ddl, test={"contract": {"response_schema": schema}}
    ), schema


@pytest.mark.parametrize(
    ("field", "sql", "kind", "said"),
    [
        ({"type": ["string", "null"]}, "text NOT NULL", "text", "cannot hold null"),
        ({"type": "integer", "format": "int64"}, "int", "int", "cannot hold 2147483648"),
        ({"type": "string", "maxLength": 4}, "varchar(3)", "text", 'cannot hold "aaaa"'),
        ({"type": "string", "pattern": "^[A-Z]{2,4}$"}, "varchar(3)", "text", "too long"),
        ({"type": "string", "format": "uuid"}, "varchar(20)", "text", "too long"),
        ({"type": "number", "minimum": 0, "maximum": 9}, "int", "int", "cannot hold 0.5"),
        ({"enum": ["a", "b", "c"]}, "text CHECK (v IN ('a', 'b'))", "text", 'cannot hold "c"'),
        ({"type": "integer", "minimum": 0, "maximum": 9}, "int CHECK (v > 0)", "int", "cannot hold 0"),
        ({"type": "integer", "minimum": 1, "maximum": 500}, "int CHECK (v % 7 <> 5)", "int", "cannot hold 5"),
        ({"type": "string"}, "date", "date", "type date"),
        ({}, "text NOT NULL", "text", "cannot hold null"),
        ({"type": "string", "format": "date-time"}, "varchar(20)", "text", "+02:00"),
        ({"type": "number", "minimum": 0, "exclusiveMaximum": 1000}, "numeric(5, 2)", "decimal", "999.999"),
        ({"type": "array", "items": {"type": "number", "minimum": 0, "maximum": 1}}, "int[]", "int[]", "[0.5]"),
    ],
)
def test_fuzz_prints_a_valid_reply_that_fails_when_pasted(project, field, sql, kind, said):
    run, schema = fuzzed(project, field, sql, kind)
    run.fails("fuzz", "column `v`", said)
    pasted = yaml.safe_load(textwrap.dedent(re.search(r"(?ms)^    scenarios:.*?(?=^    fix)", run.output)[0]))
    assert jsonschema_rs.is_valid(schema, pasted["scenarios"]["breaks_v"]["fakes"][0]["reply"]["json"])
    project.run(test=pasted).fails("breaks_v::2-json", said)


@pytest.mark.parametrize(
    ("field", "sql", "kind"),
    [
        ({"type": "string"}, "text NOT NULL", "text"),
        ({"type": "string", "maxLength": 3}, "varchar(3)", "text"),
        ({"type": "string", "format": "date"}, "date", "date"),
        ({"type": "string", "pattern": r"^\d{1,4}$"}, "int", "int"),
        ({"type": "integer", "format": "int64"}, "bigint", "int"),
        ({"$ref": "#"}, "jsonb", "jsonb"),
        (ID, "int REFERENCES items (id)", "int"),
    ],
)
def test_fuzz_raises_no_false_alarm(project, field, sql, kind):
    fuzzed(project, field, sql, kind)[0].is_quiet()


@pytest.mark.parametrize(
    ("field", "sql"), [({"type": "string"}, "varchar(3)"), ({"type": "integer", "minimum": 0}, "smallint")]
)
def test_unbounded_field_is_a_warning(project, field, sql):
    fuzzed(project, field, sql)[0].is_green().says("gives `v` no bound", "[unbounded-field]")


def test_distinct_faults_come_together_and_the_same_each_time(project):
    first, second = (
        fuzzed(project, {"type": "string", "maxLength": 4}, "varchar(3) NOT NULL", required=["id"])[0] for _ in "12"
    )
    first.fails("fuzz", "cannot hold null", 'cannot hold "aaaa"', '[{"id": 1}]')
    assert first.output.splitlines()[:-1] == second.output.splitlines()[:-1]


def test_fuzz_honours_the_profile(project, monkeypatch):
    from hypothesis import settings

    from pytest_haulwork.probes.fuzz import _Fuzzer

    tried, real = [], _Fuzzer._try_loading
    monkeypatch.setattr(_Fuzzer, "_try_loading", lambda self, reply: tried.append(reply) or real(self, reply))
    project.write(
        task=SIMPLE, test={"contract": {"response_schema": {"properties": {"id": ID, "name": {"type": "string"}}}}}
    )
    monkeypatch.setattr("hypothesis.core.global_force_seed", None)  # so that it is undone afterwards
    settings.register_profile("few", settings.get_profile("seeded"), max_examples=2)

    def replies(*options):
        tried.clear()
        project.run(FUZZ, *options).is_quiet()
        return list(tried)

    try:
        usual, seeded, few = replies(), replies("--hypothesis-seed=5"), replies("--hypothesis-profile=few")
    finally:
        settings.load_profile("seeded")
    assert usual != seeded
    assert len(few) * 2 < len(usual)

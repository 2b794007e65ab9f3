import json
import re

import jsonschema_rs
import pytest
import yaml
from kit import DDL, ROOT, SIMPLE, TASK, TWO, URL, col, fake, fetch, load, repeat, scenario, task

from pytest_haulwork.rules.codes import LEVELS, Level

WARNINGS = [code for code, level in LEVELS.items() if level is Level.WARNING]
JSON_TYPE = {"Content-Type": "application/json"}
RUN = {"do": "runsql", "file": "a.sql"}
ID = col("id", "int")
EXPORT = {"do": "export", "file": "a.sql", "cols": ["id", "name"], "pkcols": ["id"], "to": "direct"}
EXCEL = {"do": "excel", "source": {"name": "a.xlsx"}, "cols": [{"name": "id", "from": "a"}]}
QUERY = {"a.sql": "SELECT 1"}
API = {
    "openapi": "3.0.0",
    "paths": {
        "/items": {"get": {"responses": {"200": {"content": {"application/json": {"schema": {"type": "array"}}}}}}}
    },
}
CHECKED = {"shop": {"url": URL, "openapi": {"file": "api.json"}}}


def alias(**keys):
    return {"route": {"shop": {"url": URL, **keys}}}


def one(*actions, **more):
    return {"task": task(*actions), **more}


def loading(value, kind, **more):
    test = scenario({"reply": {"text": f'{{"id": 1, "v": {value}}}', **more}})
    return one(fetch(), load(ID, col("v", kind)), test=test)


def changes(sql="SELECT 1", **keys):
    listing = {"alias": "a", "files": [{"file": "a.sql"}]} | keys
    return {"files": {"/ver/changes.yaml": listing, "/ver/a.sql": sql}}


def scheduled(**keys):
    return {"task": SIMPLE | {"run": keys}}


def queried(sql, path="/items/{{ n }}"):
    return one(repeat(path=path, repeat_sql={"file": "a.sql", "mapping": {"n": 1}}), files={"a.sql": sql})


# Each rule, with a project that breaks it and a text that the finding must hold.
BROKEN = [
    ("yaml", {"task": "actions:\n\t- do: x\n"}, "haulwork.yaml:2"),
    ("yaml", {"task": "actions: [õ]".encode("cp1257")}, "not UTF-8"),
    ("yaml", {"task": "actions: " + "[" * 50_000}, "limit of 100"),
    (
        "yaml",
        {
            "task": "a: &a [1,1,1,1,1,1,1,1,1,1]\n"
            + "".join(f"{b}: &{b} [{f'*{a},' * 10}]\n" for a, b in zip("abcdefgh", "bcdefghi", strict=True))
        },
        "aliases expand",
    ),
    ("yaml", {"task": f"a: &a {'[' * 60}{']' * 60}\nb: {'[' * 60}*a{']' * 60}"}, "aliases expand"),
    ("yaml", {"task": "actions: !!python/name:os.getcwd ''"}, "tags"),
    ("duplicate-key", {"task": "actions: []\nactions: []\n"}, "haulwork.yaml:2"),
    ("unknown-key", one(fetch(retyr=1)), "did you mean `retry`?"),
    ("unknown-key", {"test": "scenarios:\n  404:\n    expcet: {}\n"}, "haulwork.test.yaml:3"),
    ("missing-key", {"task": ""}, "lacks `actions`"),
    ("missing-key", alias(auth={"method": "basic", "username": "a"}), "lacks `password`"),
    ("missing-key", one({"do": "restapi", "api_source": {"api": "shop"}}), "single_destination"),
    ("wrong-type", {"task": "actions:\n- {do: runsql, file: no}"}, "reads no as false"),
    ("wrong-value", one(repeat(1, repeat_index={"mode": "overwrite"})), "did you mean `override`?"),
    ("task-folder", {"files": {"/routes/shop/public/haulwork.yaml": SIMPLE}}, "wrong depth"),
    ("task-folder", {"files": {"/routes/shop/public/My-Items/haulwork.yaml": SIMPLE}}, "My-Items"),
    ("task-folder", {"files": {"haulwork.test.yml": ""}}, "never read"),
    ("unknown-action", one({"do": "restpai"}), "did you mean `restapi`?"),
    ("unknown-alias", one(fetch(api="shpo")), "did you mean `shop`?"),
    ("unknown-auth", alias(auth={"method": "baerer"}), "did you mean `bearer`?"),
    ("unknown-dependency", {"task": SIMPLE | {"depends": ["shop.public.itmes"]}}, "did you mean"),
    ("unknown-rule", {"test": {"ignore": ["unused-fakes"]}}, "did you mean `unused-fake`?"),
    ("dependency-cycle", {"task": SIMPLE | {"depends": ["shop.public.items"]}}, "items -> shop.public.items"),
    ("bad-url", alias(url="shop.example.com"), "https://"),
    ("bad-template", one(repeat(1, path="/{{ n | nope }}")), "nope"),
    ("missing-param", one(repeat(1, path="/{{ nn }}")), "did you mean `n`?"),
    ("missing-param", one(repeat(1), load(ID, col("v", data="m", origin="params"), index=True)), "no repeat gives"),
    ("bad-jmespath", one(fetch(), load(ID, col("v", data="first-name"))), "double quotes"),
    ("bad-jmespath", one(fetch(), load(extract="lenght(a)")), "did you mean `length`?"),
    ("bad-pagination", one(fetch(pagination={"type": "offset", "cursor_path": "a"})), "belongs to"),
    ("nested-form", one(fetch(method="POST", body={"a": {"b": 1}})), "Content-Type"),
    ("no-params", one(repeat()), "is empty"),
    ("duplicate-column", one(fetch(), load(ID, col("v"), col("V"))), "twice"),
    ("column-source", one(fetch(), load(ID, col("v", origin="extract"))), "no `extract`"),
    ("column-source", one(fetch(), load(ID, col("v", origin="params"))), "only an index"),
    ("bad-type", one(fetch(), load(ID, col("v", "int); DROP"))), "not a type"),
    ("raw-from-data", one(fetch(), load(ID, col("v", "SQL"))), "as SQL"),
    ("pkcol-not-in-cols", one(fetch(), load(pkcols=["idd"])), "did you mean `id`?"),
    ("missing-file", one(RUN, files={"aa.sql": ""}), "did you mean `aa.sql`?"),
    ("sql-placeholder", one(RUN, files={"a.sql": "SELECT '{{a}}';\nTABLE {{ target_table }}"}), "a.sql:2"),
    ("missing-origin", one(fetch(), load() | {"origin": {"file": "rr.json"}}), "did you mean `r.json`?"),
    ("missing-origin", one(fetch(), load(), load()), "deletes it"),
    ("index-mismatch", one(fetch(), load() | {"origin": {"file": "r.json", "file_is_index": True}}), "single reply"),
    ("pointer-escapes", one(fetch() | {"single_destination": {"file": "a/../../r.json"}}), "leaves its folder"),
    ("duplicate-version", {"files": {"ver/1.sql": "", "ver/01_b.sql": ""}}, "same number"),
    ("bad-scenario", {"test": scenario(error={"action": 3})}, "has 2 actions"),
    ("bad-scenario", {"test": {"scenarios": {"a[1]": {}}}}, "name"),
    ("bad-scenario", {"test": scenario(stage={"window": {"start": "soon", "end": "later"}})}, "window"),
    ("bad-schema", {"test": {"contract": {"response_schema": {"type": "strnig"}}}}, "invalid"),
    ("bad-schema", {"test": {"contract": {"response_schema": {"$ref": "#/nope"}}}}, "leads nowhere"),
    *(
        ("dapu-unsupported", one(fetch(**keys)), said)
        for keys, said in [
            ({"records_path": "a"}, "whole reply"),
            ({"pagination": {"type": "offset"}}, "first page"),
            ({"concurrency": 2}, "one request at a time"),
            ({"method": "PUT"}, "fail the action"),
            ({"body": "a"}, "send no body"),
            ({"params": {"a": "%KEY%"}}, "as typed"),
            ({"headers": {"a": "{{ end_date }}"}}, "as typed"),
            ({"path": "/{{ end_date }}"}, "send it empty"),
        ]
    ),
    ("dapu-unsupported", alias(auth={"method": "api_key", "name": "k", "value": "%K%"}), "api_key"),
    ("dapu-unsupported", one(fetch(), load(strategy="append")), "merge the rows"),
    ("dapu-all-pkcols", one(fetch(), load(ID)), "load no row"),
    ("dapu-json-body", one(fetch(method="POST", headers=JSON_TYPE, body={"a": 1})), "as a form"),
    ("dapu-date", {"task": "actions:\n- {do: restapi, x-since: 2026-01-02}"}, "haulwork.yaml:2"),
    ("dapu-percent-escape", alias(url=f"{URL}/%C3%B5un"), "%C3%"),
    ("dapu-array-type", one(fetch(), load(ID, col("v", "date[]"))), "date[]"),
    ("dapu-version-order", {"files": {"ver/2.sql": "", "ver/10.sql": ""}}, "10.sql before 2.sql"),
    ("dapu-header-type", alias(headers={"X-Version": 2}), "X-Version"),
    ("dapu-sql-name", one(fetch(), load(ID, col("order"))), "unquoted"),
    (
        "dapu-repeat-sql",
        one(repeat(1, repeat_sql={"file": "a.sql", "mapping": {"n": 1}}), files={"a.sql": "TABLE {{target_table}}"}),
        "a.sql:1",
    ),
    ("dapu-constraint", {"ddl": "CREATE TABLE items (id int PRIMARY KEY, name text)"}, "ak_items_4_uniq UNIQUE (id)"),
    ("dapu-number-text", loading('"3.0"', "int"), '"3.0"'),
    ("dapu-bom", {"test": scenario({"reply": {"text": '\ufeff{"id": 1, "name": "a"}'}})}, "BOM"),
    ("dapu-bom", {"ddl": "\ufeff" + DDL}, "001.sql:1"),
    (
        "yaml-surprise",
        {"task": "actions:\n- {do: restapi, api_source: {api: shop}, repeat: [params: {zip: 0123}]}"},
        "0123 as 83",
    ),
    ("unknown-status", {"task": SIMPLE | {"status": "actve"}}, "did you mean `active`?"),
    ("literal-secret", alias(headers={"X-Api-Key": "abcd-1234"}), "X-Api-Key"),
    ("no-route", {"files": {"/routes/other/public/a/haulwork.yaml": task()}}, "route.yaml"),
    ("unused-key", one(fetch() | {"continue_on_error": True}), "does nothing"),
    ("unknown-type", one(fetch(), load(ID, col("name", "varchr")), ddl=DDL), "`varchar`"),
    ("unnumbered-version", {"files": {"ver/v2.sql": ""}}, "never applied"),
    (
        "unknown-operation",
        one(fetch("/item"), route=CHECKED, files={"/routes/shop/api.json": API}),
        "did you mean `GET /items`?",
    ),
    (
        "path-not-in-schema",
        {"test": {"contract": {"response_schema": {"properties": {"id": {}, "names": {}}}}}},
        "did you mean `names`?",
    ),
    ("unchecked", alias(openapi={"url": "https://shop.example.com/api.json"}), "only with --haulwork-live"),
    (
        "reply-mismatch",
        {"route": CHECKED, "files": {"/routes/shop/api.json": API}, "test": scenario(fake(TWO[0]))},
        "array",
    ),
    (
        "whole-record",
        one(fetch(), load(ID, {"name": "name", "from": "data"}), test=scenario(fake(TWO))),
        "`data: name`",
    ),
    ("column-source", one(fetch(), load(ID, {"name": "n", "from": "data", "type": "date"})), "whole object"),
    ("unused-fake", {"test": scenario(fake(TWO), fake(TWO))}, "no request"),
    ("dapu-alias-retry", alias(retry=2), "try once"),
    ("dapu-index-dir", one(repeat(1, repeat_index={"type": "fs", "dir": "/data"})), "ignores"),
    ("dapu-upgrade", {"task": SIMPLE | {"upgrade": 1}, "ddl": DDL, "files": {"ver/002.sql": ""}}, "002.sql"),
    ("dapu-unencoded", one(repeat("a/b")), "a%2Fb"),
    ("dapu-boolean", one(fetch(params={"all": True})), "True"),
    ("dapu-rounding", loading("0.12345678901234567890", "decimal"), "0.12345678901234568"),
    ("dapu-charset", loading('"õ"', "text", headers={"Content-Type": "text/plain"}), "latin-1"),
    (
        "dapu-param-type",
        one(repeat(1, repeat_sql={"file": "a.sql", "mapping": {"n": 1}}), files={"a.sql": "SELECT 1.5"}),
        "a decimal",
    ),
    ("dapu-value-type", loading("20260102", "date"), "without quotes"),
    ("dapu-value-type", loading("[1099511627776]", "int[]"), "decimal[]"),
    ("dapu-empty-key", one(fetch(), load(pkcols=None)), "empty `pkcols:`"),
    ("dapu-differs", one(fetch(timeout=0.5)), "down to 0"),
    ("dapu-differs", loading("[true]", "text[]"), "as Python spells it"),
    ("dapu-version-order", {"files": {"ver/000.sql": ""}}, "never apply"),
    ("task-folder", {"files": {f"/routes/shop/public/{'õ' * 32}/haulwork.yaml": task()}}, "64 bytes"),
    ("unknown-action", one({"do": "stream", "file": "a.sql"}), "does not compile"),
    ("missing-key", one({"do": "shadow", "inptu": "a.sql"}), "did you mean `input` for `inptu`?"),
    ("missing-key", one({"do": "history", "key_columns": ["id"]}), "lacks `imp`"),
    ("wrong-type", one({"do": "shadow", "input": "a.sql", "pkcol": "id"}, files=QUERY), "not a list"),
    ("wrong-value", one(EXCEL | {"delete_date_column": "day"}), "no old row"),
    ("wrong-value", one(EXCEL | {"cols": [{"name": "id", "from": "a1"}]}), "letters"),
    ("wrong-value", {"files": {"/conf/conf.yaml": {"DAPU_SCHEMA": "my meta"}}}, "conf.yaml:1"),
    ("missing-file", one({"do": "shadow", "input": "a.sql", "after": "b.sql"}, files=QUERY), "b.sql"),
    ("missing-file", one(EXPORT), "a.sql"),
    ("sql-placeholder", one(EXPORT, files={"a.sql": "SELECT '{{last_ts_value}}'"}), "changedetection: ts"),
    ("pkcol-not-in-cols", one(EXPORT | {"pkcols": ["idd"]}, files=QUERY), "did you mean `id`?"),
    ("unused-key", one(EXCEL | {"cols": [{"name": "id", "from": "a", "action": "hash"}]}), "to_hash"),
    ("dapu-differs", one(EXPORT | {"to": "file"}, files=QUERY), "`to: direct`"),
    ("dapu-differs", {"route": {"type": {"url": URL}, "shop": {"url": URL}}}, "another name"),
    ("dapu-differs", one(fetch() | {"single_destination": {"file": "a/r.json"}}), "a does not exist"),
    (
        "dapu-may-differ",
        one(fetch() | {"single_destination": {"type": "fs", "dir": "data", "file": "a/r.json"}}),
        "wherever the folder",
    ),
    ("dapu-may-differ", loading("1.10", "text"), "as the text 1.1"),
    ("dapu-changes", changes(alias=" "), "without an `alias`"),
    ("dapu-changes", changes(files=[{"file": "a.sql", "remarks": None}]), "`remarks` is empty"),
    ("dapu-changes", changes("-- later"), "holds no statement"),
    ("dapu-too-large", scheduled(priority=32768), "`priority`"),
    ("dapu-too-large", {"files": {"ver/20260102.sql": ""}}, "cannot record"),
    ("dapu-interval", scheduled(keep_pause="15 minuts"), "23 hours instead"),
    ("dapu-interval", scheduled(keep_pause=15), "has no unit"),
    ("dapu-never-runs", scheduled(morning=False, workhours="nope", evening=0), "no part of the day"),
    ("dapu-never-runs", {"task": SIMPLE | {"depends": []}}, "empty `depends`"),
    ("dapu-date", {"route": f"shop: {{url: '{URL}', params: {{a: 2026-01-02T03:04:05Z}}}}"}, "03:04:05+00:00"),
    ("dapu-param-type", queried("SELECT false", "/{{ 'a' if n else 'b' }}"), "takes for true"),
    ("dapu-param-type", queried("SELECT to_jsonb('a'::text)"), "as JSON text"),
    ("dapu-unsupported", one(fetch(error_path="error")), "holds an error"),
    ("dapu-unsupported", alias(retry_on=[409]), "fail at once"),
    ("dapu-unsupported", one(fetch("/{{ end_date | epoch }}")), "the filter `epoch`"),
    ("dapu-unsupported", one(fetch(), load(extract="items(@)")), "items()"),
    ("dapu-unsupported", one(fetch(), load(ID, col("v", "date") | {"format": "epoch"})), "`format`"),
    ("dapu-unsupported", one({"do": "restapi", "api_source": {"api": "shop", "method": "POST"}}), "single_destination"),
]
ONE_OF_EACH = {code: files for code, files, _ in BROKEN}


@pytest.mark.parametrize(("code", "files", "said"), BROKEN, ids=[row[0] for row in BROKEN])
def test_rule(project, code, files, said):
    run = project.write(task=SIMPLE).run(**files).says(f"[{code}]", said)
    assert run.status == (code not in WARNINGS), run.output
    if code.startswith("dapu-"):
        route = (project.root / "routes/shop/route.yaml").read_text()
        project.run(route=f"runner: haulwork\n{route}").never_says("[dapu-")


@pytest.mark.parametrize("code", ONE_OF_EACH)
def test_a_rule_is_switched_off(project, code):
    project.write(task=SIMPLE).write(**ONE_OF_EACH[code])
    project.run(files={"/routes/haulwork.test.yaml": {"ignore": [code]}}).never_says(f"[{code}]").says()


def test_a_warning_fails_under_strict(project):
    project.run("--haulwork-strict", task=SIMPLE, **alias(retry=2)).fails("definition", "[dapu-alias-retry]")


def test_every_rule_is_tested():
    """In any file, by a test that names its code."""
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    named = set(re.findall(r"""[\["']([a-z-]+)[\]"']""", tests))
    assert sorted(LEVELS.keys() - named) == []


def test_every_rule_has_one_row_in_the_docs_under_its_level():
    rows = []
    for section in re.split(r"(?m)^#+ ", (ROOT / "docs/reference/rules.md").read_text()):
        rows += [(code, section.startswith("Warnings")) for code in re.findall(r"(?m)^\| `([a-z-]+)`", section)]
    assert sorted(rows) == sorted((code, code in WARNINGS) for code in LEVELS)


def test_a_rule_is_switched_off_for_one_task(project):
    other = {"/routes/shop/public/other/haulwork.yaml": task(fetch(), load(ID))}
    run = project.run(task=task(fetch(), load(ID)), test={"ignore": ["dapu-all-pkcols"]}, files=other)
    assert (run["items/haulwork.yaml::synthetic::2-json"], run["other/haulwork.yaml::definition"]) == (
        "passed",
        "failed",
    )


def test_faults_of_shape_and_meaning_come_together(project):
    run = project.run(
        task=task(fetch(api="shpo", retry="x"), load(pkcols=["uid"], extra=1), RUN), test={"scenarois": {}}
    )
    run.fails(
        "definition",
        *(f"[{code}]" for code in ("unknown-alias", "wrong-type", "pkcol-not-in-cols", "missing-file")),
        "scenarios",
    )
    assert run["synthetic::1-restapi"] == "skipped"
    project.run("-k", "restapi").fails("synthetic::1-restapi", "unknown-alias")


def test_sound_oddities_raise_no_alarm(project):
    definition = """
x-id: &id {name: id, from: data, data: id, type: INT}
status: active
run: {keep_pause: 2 hours, morning: yes, priority: 2}
actions:
  - do: restapi
    api_source:
      api: shop
      path: /a/{{ n }}/{{ m | default('x') }}
      params: {page_token: abcdefghi, q: "50%"}
      timeout: {read: 5}
      retry: "2"
    repeat: [params: {n: a b}]
    continue_on_error: yes
  - {do: json, origin: {dir: shop.public.items, file: unprocessed_files.json, file_is_index: on}, cols: [*id]}
  - {do: json, origin: {dir: shop.public.feeder, file: r.json}, cols: [*id]}
  - {do: mine, anything: 1}
"""
    files = {"/conf/agents.yaml": {"mine": {}}, "/routes/shop/public/feeder/haulwork.yaml": task(fetch())}
    route = {"name": "Shop", "type": "http", "shop": {"url": URL}}
    project.run("--haulwork-strict", task=definition, route=route, files=files).skips("synthetic::4-mine")


def test_inactive_task_is_skipped(project):
    assert list(project.run(task={"status": "old", "actions": [{"do": "x"}]}).items.values()) == ["skipped"]


def test_annotations_are_escaped(project, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    run = project.run("-n", "2", task=task({"do": "100%\n::error::x"}))
    assert [line for line in run.output.splitlines() if line.lstrip().startswith("::")] == [
        "::error file=routes/shop/public/items/haulwork.yaml,line=2,title=haulwork::"
        "unknown action `100%25\\n::error::x` "
        "[unknown-action]%0A    fix: use one of restapi, json, runsql, filecopy, shadow, history, export, excel"
    ]


@pytest.mark.parametrize(
    ("name", "pattern"),
    [("definition", "haulwork.yaml"), ("route", "route.yaml"), ("test", "*/*/*/haulwork.test.yaml")],
)
def test_editor_schemas_accept_the_examples(haulwork, name, pattern):
    validator = jsonschema_rs.validator_for(json.loads(haulwork("schema", name)[1]))
    examples = [
        json.loads(json.dumps(yaml.safe_load(path.read_text()), default=str))
        for path in (ROOT / "routes").rglob(pattern)
    ]
    assert {validator.is_valid(example) for example in examples} == {True}
    assert not validator.is_valid(examples[0] | {"nope": 1})


def test_pre_commit_hook(project):
    (hook,) = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    project.write(task=task({"do": "restpai"}))
    result = project.pytester.runpytest_inprocess(*hook["entry"].split()[1:])
    result.assert_outcomes(failed=1, deselected=1)


def test_a_status_that_is_switched_off_still_skips(project):
    project.run(task="status: no\nactions: [do: x]", test={"ignore": ["unknown-status"]}).skips("definition")


@pytest.mark.parametrize("link", [f"{TASK}/ver", f"{TASK}/haulwork.test.yaml", "routes/haulwork.test.yaml"])
def test_a_broken_link_is_no_absent_file(project, link):
    project.write(task=SIMPLE)
    (project.root / link).symlink_to("gone")
    project.run().fails("definition", f"{link}:1", "a broken link to gone [broken-link]")


def test_the_projects_setup_belongs_to_no_task(project):
    files = {"/routes/haulwork.test.yaml": {"setup": ["dba.sql"]}, "/routes/dba.sql": "CREATE SCHEMA {{target_schema}}"}
    project.run(task=SIMPLE, files=files).fails("definition", "dba.sql:1", "only {owner}")


def test_sound_links_are_followed_once(project):
    project.write(task=SIMPLE, files={"/shared/001.sql": DDL})
    (project.task_dir / "ver").symlink_to(project.root / "shared")
    (project.root / "shared/again").symlink_to(".")
    project.run().is_quiet()


@pytest.mark.parametrize(
    ("keys", "is_error"),
    [
        ("params: *shared", True),
        ("params: {<<: [*shared], b: 1}", True),
        ("params: {<<: *shared, zip: '0123'}", False),
        ("retry: 0123", False),
    ],
)
def test_a_yaml_surprise_is_an_error_only_where_it_is_sent(project, keys, is_error):
    action = f"{{do: restapi, api_source: {{api: shop, {keys}}}, single_destination: {{file: r.json}}}}"
    run = project.run(task=f"x-shared: &shared {{zip: 0123}}\nactions: [{action}]").says("0123 as 83 [yaml-surprise]")
    assert run.status == is_error


@pytest.mark.parametrize(("type", "is_error"), [("text", True), ("decimal", False)])
def test_a_yaml_surprise_in_a_constant(project, type, is_error):
    definition = yaml.safe_dump(task(fetch(), load(ID, col("v", type, "CONSTANT", "const"))))
    assert project.run(task=definition.replace("CONSTANT", "1.10")).says("[yaml-surprise]").status == is_error


def test_tasks_that_dapu_does_start_raise_no_alarm(project):
    others = {
        "follower": task(depends=["shop.public.items"]),
        "evenings": task(run={"morning": False, "workhours": False, "keep_pause": "1 day 2:30"}),
        "alone": task(depends=[], run={"morning": "jah", "priority": 32767}),
    }
    files = {f"/routes/shop/public/{name}/haulwork.yaml": definition for name, definition in others.items()}
    project.run("--haulwork-strict", task=SIMPLE, files=files).is_quiet()
    project.run(task=SIMPLE | {"status": "draft"}).says("shop.public.items has the status draft", "[dapu-never-runs]")


@pytest.mark.parametrize("column", ["double precision", "numeric(4, 2)"])
def test_rounding_that_the_column_hides_raises_no_alarm(project, column):
    ddl = DDL.replace("name varchar(8)", f"v {column}")
    project.run(ddl=ddl, **loading("0.12345678901234567890", "decimal")).is_quiet()

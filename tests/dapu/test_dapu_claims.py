"""Each claim about dapu, from both sides: what dapu does with a task, and what the plugin says of the same task."""

import datetime
import re
from dataclasses import dataclass, field
from decimal import Decimal

import pytest
from dapu_lab import Reply, Task, col, create_table, one_value, repeat

from pytest_haulwork.rules.codes import LEVELS, Level

pytestmark = pytest.mark.dapu

BOM = b"\xef\xbb\xbf"
ROW = [(1, "a")]
FIRST_ONLY = [(1, None)]
GET = ["GET /items"]
TABLE = "{{target_schema}}.{{target_table}}"
UPDATE = f"UPDATE {TABLE} SET v = 'updated';\n"
LONG_DECIMAL = b"1234567890.123456789012345"
JSON_HEADER = {"Content-Type": "application/json"}


@dataclass
class Claim:
    task: Task
    code: str | None  # None where the engine fails, and no rule is needed
    says: str  # a part of our message
    ending: str = "success"
    rows: list | None = field(default_factory=lambda: ROW)
    sent: list = field(default_factory=lambda: GET)
    headers: dict = field(default_factory=dict)  # of dapu's first request
    leftovers: list = field(default_factory=list)


def refused(task, code, says):
    """dapu fails the task before any request."""
    return Claim(task, code, says, "failure", rows=[], sent=[])


def unloaded(task, code, says):
    """dapu fails at the value, after it has stored the row before."""
    return Claim(task, code, says, "failure", rows=FIRST_ONLY, leftovers=["reply.json"])


def unsupported(task, says, **dapu):
    return Claim(task, "dapu-unsupported", says, **dapu)


def by_key(key, path="/items/{{ key }}", **more):
    return Task(source={"path": path}, fetch=repeat({"key": key}), **{"faked": ("/items/{key}",)} | more)


def by_query(sql, **fetch):
    fetch["repeat_sql"] = {"file": "keys.sql", "mapping": {"key": 1}}
    return Task(source={"path": "/items/{{ key }}"}, fetch=fetch, files={"keys.sql": sql}, faked=("/items/{key}",))


def then_sql(sql):
    return Task(then=[{"do": "runsql", "file": "after.sql"}], files={"after.sql": sql})


def named(name):
    cols = [col("id", "int"), col(name, data="v")]
    return Task(load={"cols": cols}, ddl=create_table(f'id int, "{name}" text'))


def with_auth(method, **keys):
    task = Task(alias={"auth": {"method": method, **keys}})
    return refused(task, "dapu-unsupported", f"`{method}`: it would fail the action")


def with_index(**pointer):
    return Task(fetch=repeat({"key": 1}) | {"repeat_index": {"file": "index.json", **pointer}}, load=None)


UNSUPPORTED = {
    "records_path": unsupported(
        Task(source={"records_path": "items"}, replies=[Reply({"items": [{"id": 1, "v": "a"}, {"id": 2}]})]),
        "save the whole reply as one record",
        rows=[(None, None)],
    ),
    "pagination": unsupported(
        Task(
            source={"pagination": {"type": "page_number"}},
            replies=[Reply([{"id": 1, "v": "a"}]), Reply([{"id": 2, "v": "b"}]), Reply([])],
        ),
        "read the first page only",
    ),
    "concurrency": unsupported(
        Task(source={"concurrency": 2}, fetch=repeat({"key": 1}, {"key": 2}), delay=0.1),
        "send one request at a time",
        sent=GET * 2,
    ),
    **{
        f"method_{method.lower()}": refused(
            Task(source={"method": method}), "dapu-unsupported", f"{method}: it would fail the action"
        )
        for method in ("PUT", "PATCH", "DELETE")
    },
    "method_on_alias": refused(Task(alias={"method": "put"}), "dapu-unsupported", "PUT: it would fail the action"),
    "body_with_get": unsupported(Task(source={"body": "a=1"}), "send no body"),
    "auth_api_key": with_auth("api_key", name="X-Key", value="%TOKEN%"),
    "auth_oauth2": with_auth("oauth2", token_url="%API%/auth_oauth2/token", client_id="a", client_secret="%TOKEN%"),
    "auth_session": with_auth("session", login={"path": "/login"}),
    "value_in_params": unsupported(
        Task(source={"params": {"q": "{{key}}"}}, fetch=repeat({"key": 1})),
        "in `params`: it would send it as typed",
        sent=["GET /items?q=%7B%7Bkey%7D%7D"],
    ),
    "value_in_header": unsupported(
        Task(source={"headers": {"X-Key": "{{key}}"}}, fetch=repeat({"key": 1})),
        "send it as typed",
        headers={"x-key": "{{key}}"},
    ),
    "value_in_body": unsupported(
        Task(source={"method": "POST", "body": "q={{key}}"}, fetch=repeat({"key": 1})),
        "in `body`: it would send it as typed",
        sent=["POST /items q={{key}}"],
    ),
    **{
        name: unsupported(
            Task(source={"path": f"/items?t={{{{ {name} }}}}"}),
            f"{name} }}}}: it would send it empty",
            sent=["GET /items?t="],
        )
        for name in ("start_timestamp", "end_timestamp", "start_date", "end_date")
    },
    "variable_in_path": unsupported(
        Task(source={"path": "/items/%TOKEN%"}),
        "%TOKEN% in `path`: it would send it as typed",
        sent=["GET /items/%25TOKEN%25"],
    ),
    "variable_in_params": unsupported(
        Task(source={"params": {"key": "%TOKEN%"}}),
        "%TOKEN% in `params`: it would send it as typed",
        sent=["GET /items?key=%25TOKEN%25"],
    ),
    "variable_in_alias_params": unsupported(
        Task(alias={"params": {"key": "%TOKEN%"}}),
        "%TOKEN% in `params`: it would send it as typed",
        sent=["GET /items?key=%25TOKEN%25"],
    ),
    "variable_in_header": unsupported(
        Task(source={"headers": {"X-Key": "%TOKEN%"}}), "send it as typed", headers={"x-key": "%TOKEN%"}
    ),
    **{
        f"strategy_{strategy}": unsupported(
            Task(load={"strategy": strategy}, ddl=create_table() + f"INSERT INTO {TABLE} VALUES (1, 'x'), (2, 'y');"),
            "merge the rows",
            rows=[(1, "a"), (2, "y")],
        )
        for strategy in ("append", "replace")
    },
    "plugin_action": unsupported(Task(then=[{"do": "from_plugin"}]), "only a plugin supplies", ending="failure"),
}

DEFINITIONS = {
    "no_route": Claim(
        Task(alias=None, fetch=None, load=None), "no-route", "registers none", "not registered", rows=None, sent=[]
    ),
    "all_pkcols": Claim(Task(load={"pkcols": ["id", "v"]}), "dapu-all-pkcols", "load no row", rows=[]),
    "json_body": Claim(
        Task(source={"method": "POST", "headers": JSON_HEADER, "body": {"a": 1, "b": "c"}}),
        "dapu-json-body",
        "as a form",
        sent=["POST /items a=1&b=c"],
        headers={"content-type": "application/json"},
    ),
    "yaml_date": Claim(
        Task(source={"params": {"since": datetime.date(2026, 1, 2)}}),
        "dapu-date",
        "fail to register the task's actions",
        "stops the worker",
        rows=[],
        sent=[],
    ),
    "escape_in_url": refused(Task(alias={"url": "%API%/escape_in_url/%C3%B5"}), "dapu-percent-escape", "%C3%"),
    "escape_in_body": refused(Task(source={"method": "POST", "body": "q=%C3%B5"}), "dapu-percent-escape", "%C3%"),
    "array_of_dates": unloaded(one_value(["2026-01-02"], "date[]", "date[]"), "dapu-array-type", "fail the action"),
    "array_of_bigints": unloaded(one_value([1], "bigint[]", "bigint[]"), "dapu-array-type", "fail the action"),
    "version_order": Claim(
        Task(
            files={
                "ver/2.sql": f"ALTER TABLE {TABLE} ADD second int DEFAULT 2;",
                "ver/10.sql": f"ALTER TABLE {TABLE} ADD tenth int DEFAULT 10;",
            }
        ),
        "dapu-version-order",
        "10.sql before 2.sql",
        rows=[(1, "a", 10, 2)],
    ),
    "upgrade": Claim(
        Task(top={"upgrade": 1}, files={"ver/002.sql": f"ALTER TABLE {TABLE} ADD second int DEFAULT 2;"}),
        "dapu-upgrade",
        "would not stop at 1",
        rows=[(1, "a", 2)],
    ),
    "header_number": refused(Task(source={"headers": {"X-Version": 2}}), "dapu-header-type", "X-Version"),
    "header_boolean": refused(Task(alias={"headers": {"X-Test": True}}), "dapu-header-type", "X-Test"),
    "name_reserved": Claim(named("order"), "dapu-sql-name", "load no row", rows=[]),
    "name_with_dash": Claim(named("e-mail"), "dapu-sql-name", "load no row", rows=[]),
    "target_in_repeat_sql": refused(
        by_query(f"SELECT count(*)::int FROM {TABLE}"), "dapu-repeat-sql", "would give no params"
    ),
    "bom_in_runsql": Claim(then_sql(BOM + UPDATE.encode()), "dapu-bom", "after.sql starts with a BOM"),
    "bom_in_ver": Claim(Task(ddl="\ufeff" + create_table()), "dapu-bom", "001.sql starts with a BOM", rows=None),
    "bom_in_repeat_sql": refused(by_query(BOM + b"SELECT 1"), "dapu-bom", "keys.sql starts with a BOM"),
    "alias_retry": Claim(
        Task(alias={"retry": 2}, replies=[Reply({}, 503), Reply([{"id": 1, "v": "a"}])]),
        "dapu-alias-retry",
        "would try once",
        "failure",
        rows=[],
    ),
    "index_in_other_task": Claim(
        with_index(dir="upgrade.public.upgrade"),
        "dapu-index-dir",
        "write the index in this task's folder",
        rows=[],
        leftovers=["index.json", "restapi_*.json"],
    ),
    "index_in_fs": refused(with_index(type="fs", dir="elsewhere"), "dapu-index-dir", "fail the action"),
    "unencoded_slash": Claim(by_key("a/b"), "dapu-unencoded", "a%2Fb", sent=["GET /items/a/b"]),
    "unencoded_hash": Claim(by_key("a#b"), "dapu-unencoded", "a%23b", sent=["GET /items/a"]),
    "unencoded_in_query": Claim(
        by_key("a&b+c", "/items?q={{ key }}", faked=("/items",)),
        "dapu-unencoded",
        "a%26b%2Bc",
        sent=["GET /items?q=a&b+c"],
    ),
    "boolean_in_params": Claim(
        Task(source={"params": {"all": True}}), "dapu-boolean", "as True", sent=["GET /items?all=True"]
    ),
    "boolean_in_form": Claim(
        Task(source={"method": "POST", "body": {"all": False}}),
        "dapu-boolean",
        "as False",
        sent=["POST /items all=False"],
    ),
}

WHILE_RUNNING = {
    "no_constraint": Claim(Task(ddl=create_table(key=None)), "dapu-constraint", "load no row", rows=[]),
    "other_constraint": Claim(
        Task(ddl=create_table("id int PRIMARY KEY, v text", key=None)), "dapu-constraint", "load no row", rows=[]
    ),
    "int_text_with_point": unloaded(one_value("3.0", "int", "int"), "dapu-number-text", '"3.0"'),
    "int_text_in_array": unloaded(one_value([""], "int[]", "int[]"), "dapu-number-text", '""'),
    "empty_in_decimals": Claim(one_value(["1", ""], "dec[]", "numeric[]"), "dapu-number-text", '""', rows=FIRST_ONLY),
    "comma_in_decimals": Claim(
        one_value(["1,5"], "dec[]", "numeric[]"), "dapu-number-text", '"1,5"', rows=[(1, None), (2, [1, 5])]
    ),
    "rounding": Claim(
        one_value(LONG_DECIMAL, "decimal", "numeric"),
        "dapu-rounding",
        "to 1234567890.1234567 ",
        rows=[(1, None), (2, Decimal("1234567890.1234567"))],
    ),
    "bom_in_reply": Claim(
        Task(replies=[Reply(BOM + b'[{"id": 1, "v": "a"}]')]), "dapu-bom", "refuse it as not JSON", "failure", rows=[]
    ),
    "bom_in_file": Claim(
        Task(fetch=None, files={"reply.json": BOM + b'[{"id": 1, "v": "a"}]'}),
        "dapu-bom",
        "refuse it as not JSON",
        "failure",
        rows=[],
        sent=[],
        leftovers=["reply.json"],
    ),
    **{
        name: Claim(
            Task(replies=[Reply([{"id": 1, "v": "õ"}], content_type=content_type)]),
            "dapu-charset",
            "garble it",
            rows=[(1, "Ãµ")],
        )
        for name, content_type in {
            "charset_absent": "text/plain",
            "charset_wrong": "application/json; charset=iso-8859-1",
        }.items()
    },
    "numeric_param": Claim(
        by_query("SELECT 1.5"),
        "dapu-param-type",
        "a decimal, to its index",
        "failure",
        rows=[],
        sent=["GET /items/1.5"],
        leftovers=["restapi_*.json"],
    ),
    "unencoded_after_filter": Claim(
        by_key("A/B", "/items/{{ key | lower }}"), "dapu-unencoded", "a%2Fb", sent=["GET /items/a/b"]
    ),
    "boolean_in_path": Claim(by_key(True), "dapu-boolean", "in the URL", sent=["GET /items/True"]),
    "number_for_date": Claim(one_value(20260102, "date", "date"), "dapu-value-type", "drop the row", rows=FIRST_ONLY),
    "big_in_int_array": Claim(
        one_value([2**40], "int[]", "bigint[]"), "dapu-value-type", "drop the row", rows=FIRST_ONLY
    ),
    "python_in_text_array": Claim(
        one_value([True], "text[]", "text[]"), "dapu-differs", "as Python", rows=[(1, None), (2, ["True"])]
    ),
    "empty_pkcols": Claim(
        Task(load={"pkcols": None}), "dapu-empty-key", "would fail", "failure", rows=[], leftovers=["reply.json"]
    ),
    "short_timeout": refused(Task(source={"timeout": 0.5}), "dapu-differs", "down to 0"),
    "spaced_header": refused(Task(source={"headers": {"X-A": " b"}}), "dapu-header-type", "starts with a space"),
    "unencoded_from_sql": Claim(by_query("SELECT 'a/b'"), "dapu-unencoded", "a%2Fb", sent=["GET /items/a/b"]),
}

# Silent losses that need no rule about dapu. It reports success and leaves no file.
SILENT_LOSSES = {
    "too_long": Claim(one_value("abcd", "text", "varchar(3)"), None, "too long", rows=FIRST_ONLY),
    "nul": Claim(one_value("a\0b", "text", "text"), None, "NUL", rows=FIRST_ONLY),
    "empty_date": Claim(one_value("", "date", "date"), None, "date", rows=FIRST_ONLY),
    "mistyped_col": Claim(
        Task(load={"cols": [col("id", "int"), col("v", data="w")]}), None, "absent from every record", rows=FIRST_ONLY
    ),
    "mistyped_extract": Claim(
        Task(
            load={"extract": "chidren[]", "cols": [col("id", "int"), col("v", origin="extract")]},
            replies=[Reply({"id": 1, "children": [{"v": "a"}]})],
        ),
        None,
        "gives no children",
        rows=[],
    ),
    "fraction_for_int": Claim(one_value(3.7, "int", "int"), None, "not a whole number", rows=[(1, None), (2, 3)]),
    "maybe_for_bool": Claim(one_value("maybe", "bool", "bool"), None, "not a boolean", rows=[(1, None), (2, False)]),
    "runsql_syntax": Claim(then_sql(f"UPDAT {TABLE} SET v = 'updated';"), None, "syntax error"),
    "repeat_sql_syntax": Claim(by_query("SELEC 2", **repeat({"key": 1})), None, "syntax error", sent=["GET /items/1"]),
    "no_value": Claim(by_key(1, "/items/{{ other }}"), "missing-param", "other", sent=["GET /items/"]),
}

ONE_TRANSACTION = {
    "undone_by_later_error": Claim(then_sql(UPDATE + "SELECT 1/0;"), None, "division by zero"),
    "lone_vacuum": Claim(then_sql(f"VACUUM ANALYZE {TABLE};"), None, "inside a transaction block"),
    "kept_by_commit": Claim(then_sql(UPDATE + "COMMIT;\nSELECT 1/0;"), None, "division by zero", rows=[(1, "updated")]),
}

CLAIMS = UNSUPPORTED | DEFINITIONS | WHILE_RUNNING | SILENT_LOSSES | ONE_TRANSACTION
TASKS = {name: claim.task for name, claim in CLAIMS.items()}


@pytest.fixture(scope="module")
def runs(dapu_lab):
    return dapu_lab.dapu(TASKS)


@pytest.fixture(scope="module")
def verdicts(dapu_lab):
    return dapu_lab.plugin(TASKS)


@pytest.mark.parametrize("name", CLAIMS)
def test_dapu_does_what_we_say(name, runs):
    claim, run = CLAIMS[name], runs[name]
    leftovers = [re.sub(r"(?<=restapi_)[\d_]+", "*", file) for file in run.leftovers]
    assert (run.ending, run.sent, run.rows, leftovers) == (claim.ending, claim.sent, claim.rows, claim.leftovers)
    assert {key: run.requests[0].headers.get(key) for key in claim.headers} == claim.headers


@pytest.mark.parametrize("name", CLAIMS)
def test_the_plugin_says_so(name, verdicts):
    claim, verdict = CLAIMS[name], verdicts[name]
    warns = LEVELS[claim.code] is Level.WARNING
    ending = f"[{claim.code}]" if claim.code else ""
    findings = verdict.warnings if warns else verdict.errors
    matching = [finding for finding in findings if claim.says in finding and finding.endswith(ending)]
    assert matching, verdict
    assert matching[0] in verdict.output
    assert verdict.status == ("passed" if warns else "failed"), verdict


def test_every_rule_about_dapu_has_a_claim():
    about_dapu = {code for code in LEVELS if code.startswith("dapu-")} | {"no-route"}
    assert about_dapu - {claim.code for claim in CLAIMS.values()} == set()


def test_concurrency_is_ignored(runs):
    first, second = runs["concurrency"].requests
    assert second.arrived - first.arrived >= TASKS["concurrency"].delay


def test_a_lone_vacuum_is_refused_for_its_transaction(runs):
    """The table looks the same either way, so only the log can tell."""
    assert "VACUUM cannot run inside a transaction block" in runs["lone_vacuum"].log

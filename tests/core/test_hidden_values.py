"""Marked values are planted in an API, and looked for in all that a run prints or writes."""

import itertools
import json
import random
import re
import uuid

import pytest
from kit import TASK, col, fake, fetch, load, reply, scenario, task
from psycopg.conninfo import make_conninfo

from pytest_haulwork.core.hiding import HiddenFields
from pytest_haulwork.core.masking import Secrets, excerpt, show_value
from pytest_haulwork.core.sensitive import Holds, held_by
from pytest_haulwork.database.sql.database import connect

ITEMS = "shop.public.items"
MART = "/routes/shop/public/mart"
MARK = re.compile(r"(?i)zq7x|5550\W{0,3}(20)?7777|1977-77|1111\W{0,3}(20)?1111")

# Why a value is hidden: its field's path, its column, the value, and `live.redact`.
PLANTED = {
    "credential": ("access_token", "held", "Zq7xLiveValue012345", []),
    "column": ("custom_21", "phone", "+372 5550 7777", []),
    "place": ("cells[1]", "password", "Tr0ub4dor-zq7x", []),
    "listed": ("remark", "held", "owes Zq7x money", ["remark"]),
    "listed parent": ("contact.city", "held", "Zq7xville", ["contact"]),
    "name": ("buyer.lastName", "held", "Zq7xberg", []),
    "birth": ("dob", "held", "1977-77-07", []),
    "street": ("address.line1", "held", "12 Zq7x Lane", []),
    "mail": ("note", "held", "kati.zq7x@example.com", []),
    "mistyped mail": ("email", "held", "kati.zq7x(at)example.com", []),
    "card": ("note", "held", "4111 1111 1111 1111", []),
    "secret": ("link", "held", "a.pdf?v=Zq7xOwnKey0123456789", []),
}


def table(column, kind="text", more=""):
    return f"CREATE TABLE public.items (id int PRIMARY KEY, {column} {kind} {more})"


def mart(query, **test):
    definition = task({"do": "shadow", "input": "q.sql"}, depends=[ITEMS])
    return {f"{MART}/haulwork.yaml": definition, f"{MART}/q.sql": query, f"{MART}/haulwork.test.yaml": test}


def lookup(column):
    request = {"do": "restapi", "api_source": {"api": "shop", "path": "/people/{{ v }}"}, "repeat_sql": "q.sql"}
    return {
        f"{MART}/haulwork.yaml": task(request, depends=[ITEMS]),
        f"{MART}/q.sql": f"SELECT {column} AS v FROM public.items",
    }


# How a run comes to speak of the value: the files, by its column.
TROUBLES = {
    "none": lambda column: {"files": mart(f"SELECT {column} AS renamed FROM public.items")},
    "too long": lambda column: {"ddl": table(column, "varchar(4)")},
    "wrong type": lambda column: {"ddl": table(column, "uuid")},
    "check": lambda column: {"ddl": table(column, more="CHECK (id < 0)")},
    "duplicate": lambda column: {"ddl": table(column, more="UNIQUE")},
    "contract": lambda column: {"contract": {"unique": [column]}},
    "mart's contract": lambda column: {
        "files": mart(f"SELECT {column} AS renamed FROM public.items", contract={"unique": ["renamed"]})
    },
    "mart's cast": lambda column: {"files": mart(f"SELECT {column}::int AS renamed FROM public.items")},
    "params": lambda column: {"files": lookup(column)},
    "refusal": lambda column: {"status": 400},
}
MODES = ("--haulwork-live", "--haulwork-record", "run", "audit")
ALL_CASES = [
    (planted, trouble, mode)
    for planted, trouble, mode in itertools.product(PLANTED, TROUBLES, MODES)
    if mode != "audit" or "contract" in trouble
    if mode != "run" or trouble not in ("none", "contract", "mart's contract")
]


def record_with(path, value):
    for key in reversed(path.replace("[1]", ".[]").split(".")):
        value = ["plain", value] if key == "[]" else {key: value}
    return value


@pytest.mark.parametrize(("planted", "trouble", "mode"), random.Random(1).sample(ALL_CASES, 40))
def test_a_planted_value_reaches_no_output(project, api, haulwork, database_url, monkeypatch, planted, trouble, mode):
    path, column, value, listed = PLANTED[planted]
    setting = TROUBLES[trouble](column)
    monkeypatch.setenv("SHOP_KEY", "Zq7xOwnKey0123456789")
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    records = [{"id": number, **record_with(path, value)} for number in (1, 2)]
    api.routes["/items"] = reply(records, setting.get("status", 200))
    auth = {"method": "api_key", "in": "header", "name": "X-App", "value": "%SHOP_KEY%"}
    project.write(
        route={"runner": "haulwork", "shop": {"url": "%SHOP_URL%", "auth": auth}},
        task=task(fetch(), load(col("id", "int"), col(column, data=path))),
        ddl=setting.get("ddl", table(column)),
        test={"live": {"redact": listed}},
        files={name: content for name, content in setting.get("files", {}).items() if content},
    )
    if mode == "audit":
        assert haulwork("run", "routes", "--db", database_url)[0] == 0
    project.write(test={"live": {"redact": listed}, "contract": setting.get("contract", {})})
    before = project.contents()
    if mode == "run":
        status, output = haulwork("run", "routes", "--db", database_url)
    else:
        option = f"--haulwork-audit={database_url}" if mode == "audit" else mode
        run = project.run(option, "--haulwork-report=report.json", "--junitxml=junit.xml", "--log-level=DEBUG")
        status, output = run.status, run.says().output
    written = [content.decode() for name, content in project.contents().items() if content != before.get(name)]
    lines = "\n".join([output, *written]).replace(str(project.root), "").splitlines()
    assert [line for line in lines if MARK.search(line)] == []
    assert status == (0 if trouble == "none" else 1), output


def test_a_mart_may_spell_a_hidden_value_differently(project, api):
    person = {"surname": "Zq7xb", "dob": "1984-05-17", "phone": "+372 5550 7777", "first_name": "Drop"}
    api.routes["/items"] = reply([{"id": number, **person} for number in (1, 2)])
    columns = [col("id", "int"), col("surname"), col("dob", "timestamp"), col("phone"), col("first_name")]
    query = "SELECT upper(surname) a, dob b, dob::date c, translate(phone, '+ ', '') d FROM public.items"
    files = mart(query, contract={"unique": list("abcd")})
    run = project.run("--haulwork-live", task=task(fetch(), load(*columns)), files=files)
    run.fails("mart/haulwork.yaml::live::result", "or drop it from").never_says("ZQ7X", "1984", "7777")


def test_a_table_that_is_closed_to_the_auditor_may_hold_any_value(project, database_url):
    with connect(database_url) as production:
        reader = f"reader_{uuid.uuid4().hex}"
        production.execute(f"""CREATE TABLE items (id int, surname text); CREATE ROLE {reader} LOGIN;
            CREATE TABLE mart AS SELECT 'Zq7xberg' AS who FROM generate_series(1, 2);
            GRANT SELECT ON mart TO {reader}""")
    project.write(task=task(fetch(), load(col("id", "int"), col("surname"))))
    files = mart("SELECT surname AS who FROM public.items", contract={"unique": ["who"]})
    run = project.run(f"--haulwork-audit={make_conninfo(database_url, user=reader)}", "-k", "mart", files=files)
    run.fails("mart/haulwork.yaml::audit", "is not unique").never_says("Zq7x")


def test_a_secret_of_a_given_scenario_stays_hidden(project):
    secret = "Zq7xOwnKey0123456789"
    auth = {"method": "bearer", "token": "%SHOP_KEY%"}
    files = mart("SELECT name FROM public.items", scenarios={"s": {"given": [f"{ITEMS}::s"], "expect": {"rows": []}}})
    files[f"{MART}/haulwork.yaml"]["depends"] = []
    run = project.run(
        "--haulwork-report=report.json",
        route={"runner": "haulwork", "shop": {"url": "https://shop.example.com", "auth": auth}},
        task=task(fetch(), load()),
        test=scenario(fake([{"id": 1, "name": f"a.pdf?v={secret}"}]), stage={"env": {"SHOP_KEY": secret}}),
        files=files,
    )
    run.fails("mart/haulwork.yaml::s::result", "a.pdf?v=***").never_says(secret)
    assert secret not in (project.root / "report.json").read_text()


def test_what_a_test_file_gives_is_shown(project):
    twice = [{"id": number, "email": "kati@example.com"} for number in (1, 2)]
    definition = task(fetch(), load(col("id", "int"), col("email")))
    run = project.run(task=definition, test=scenario(fake(twice), contract={"unique": ["email"]}))
    run.fails("s::result", "kati@example.com")


def test_keep_exempts_a_field_in_its_task_and_in_those_that_read_it(project, api):
    api.routes["/items"] = reply([{"id": number, "office": {"phone": "+372 5550 1234"}} for number in (1, 2)])
    run = project.run(
        "--haulwork-live",
        task=task(fetch(), load(col("id", "int"), col("phone", data="office.phone"))),
        test={"live": {"keep": ["office"]}},
        files=mart("SELECT phone FROM public.items", contract={"unique": ["phone"]}),
    )
    run.fails("mart/haulwork.yaml::live::result", "+372 5550 1234")


def test_a_live_report_has_no_sample_rows(project, api):
    api.routes["/items"] = reply([{"id": 1, "name": "Kettle"}])
    project.run("--haulwork-live", "--haulwork-report=report.json", task=task(fetch(), load())).is_green()
    assert "Kettle" not in (project.root / "report.json").read_text()


def test_a_recording_keeps_what_is_ordinary_beside_what_is_not(project, api):
    plain = {"customer_key": "CUST00012", "plan": "Basic Plan2024", "full_name": "octo/hello", "city": "Tartu"}
    plain |= {"ip_address": "10.1.2.3", "order": "4111111111111112", "vat": "EE100247019", "shop": {"label": "Rose"}}
    plain |= {"mobile": 3400, "account_number": "4010", "microphone": "SM58", "email": "bounced"}
    plain |= {"region_key": "EU-NORTH-1", "category_key": "garden-tools2"}
    person = {"first_name": "Rose", "last_name": "Zq7x", "payload": json.dumps({"ssn": 900127777})}
    person |= {"name": "Rose Zq7x", "note": "pay to GB82 WEST 1234 5698 7654 32 NOW"}
    api.routes["/items"] = reply([{"id": 1, "cells": ["Tartu", "zq7x"], **plain, **person}])
    definition = task(fetch(), load(col("id", "int"), col("password", data="cells[1]")))
    project.run("--haulwork-record", task=definition).is_green()
    text = (project.root / TASK / "haulwork.recorded.yaml").read_text()
    assert not re.search("(?i)zq7x|7777|WEST", text)
    assert json.dumps(plain)[1:-1] in text
    assert '"cells": ["Tartu", ' in text


@pytest.mark.parametrize(
    ("holds", "names"),
    [
        (Holds.PERSON_NAME, ["first_name", "lastName", "First Name", "surname", "name_last", "customer_name"]),
        (Holds.BIRTH_DATE, ["date_of_birth", "DOB", "birthDate", "birthday", "owner_birth_date"]),
        (Holds.STREET, ["street", "street_address", "address_line_1", "billingStreet"]),
        (Holds.DATA, ["name", "file_name", "product_name", "hostname", "street_id", "birth_rate", "last_seen"]),
    ],
)
def test_what_a_name_says_of_a_person(holds, names):
    assert [name for name in names if held_by(name) is not holds] == []


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("Key (id, ssn)=(1, 900-12) already exists.", "Key (id, ssn)=(***) already exists."),
        ("Key (id)=(900-12) already exists.", "Key (id)=(900-12) already exists."),
        ("/find?phone=55501234&page=2", "/find?phone=***&page=2"),
        ("<e><surname>Karu</surname><code>7</code></e>", "<e><surname>***</surname><code>7</code></e>"),
        ('{"pin_secret": 5213.75, "phone": 5550.25}', '{"pin_secret": ***, "phone": ***}'),
        ("paid by 3782 822463 10005.", "paid by ***."),
        ("at 1714557600000000 for 4111111111111112", "at 1714557600000000 for 4111111111111112"),
    ],
)
def test_a_foreign_text(text, shown):
    secrets = Secrets()
    secrets.hide_fields(HiddenFields)
    with secrets.active():
        assert excerpt(text) == shown


def test_a_document_keeps_its_ordinary_parts():
    secrets = Secrets()
    secrets.hide_fields(HiddenFields)
    document = {"id": 7, "owner": {"surname": "Karu"}, "x": [{"type": "s", "name": "phone", "value": "5550 1234"}]}
    with secrets.active():
        shown = show_value(document, "payload")
    assert shown == '{"id": 7, "owner": {"surname": "***"}, "x": [{"type": "s", "name": "phone", "value": "***"}]}'


@pytest.mark.parametrize(
    ("document", "start"),
    [
        ({"value": "5550 1234", "long": list(range(5000)), "name": "phone"}, '{"value": "***", "long": [0, 1, '),
        ({"name": "phone", "value": {"number": "5550 1234"}}, '{"name": "phone", "value": {"number": "***"}}'),
        ({"kati@example.com": ({"ssn": 900127777},)}, '{"***": [{"ssn": "***"}]}'),
    ],
)
def test_a_document_is_hidden_in_a_copy(document, start):
    secrets = Secrets()
    secrets.hide_fields(HiddenFields)
    before = repr(document)
    with secrets.active():
        assert show_value(document).startswith(start)
    assert repr(document) == before

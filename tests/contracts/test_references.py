"""`contract.references` and ODCS `relationships`, in scenarios and in the audit."""

import pytest
import yaml
from kit import DDL, OWN, SIMPLE, TWO, col, fake, fetch, load, repeat, reply, scenario, task

from pytest_haulwork.database.sql.database import connect

LINES = "/routes/shop/public/lines/"
ITEM = {"item_id": "shop.public.items.id"}
RESULT = "lines/haulwork.yaml::s::result"


def lines(*values, contract=None, given=("shop.public.items",), type="int"):
    records = [{"id": number, "item_id": value} for number, value in enumerate(values, 1)]
    test = scenario(fake(records, path="/lines"), contract=contract or {"references": ITEM}, stage={"given": given})
    actions = task(fetch("/lines"), load(col("id", "int"), col("item_id", type)), depends=["shop.public.items"])
    return {f"{LINES}haulwork.yaml": actions, f"{LINES}haulwork.test.yaml": test}


def odcs(of_property=(), of_object=()):
    key = {"id": "key", "name": "Key", "physicalName": "id"}
    items = {"id": "things", "name": "Things", "physicalName": "items", "properties": [key]}
    own = {"name": "lines", "properties": [{"name": "item_id", "relationships": list(of_property)}]}
    head = {"apiVersion": "v3.1.0", "kind": "DataContract", "id": "a", "version": "1", "status": "active"}
    return {f"{LINES}c.yaml": head | {"schema": [items, own | {"relationships": list(of_object)}]}}


@pytest.fixture
def shop(project):
    return project.write(route=OWN, task=SIMPLE, test=scenario(fake(TWO)))


@pytest.mark.parametrize(
    ("type", "sound", "broken"), [("int", 2, 707), ("text", "2", "707"), ("int[]", [1, None, 2], [1, 707])]
)
def test_each_value_is_in_the_other_table(shop, type, sound, broken):
    shop.run("--haulwork-strict", files=lines(sound, None, type=type)).is_quiet()
    run = shop.run(files=lines(sound, broken, type=type))
    run.fails(RESULT, "haulwork.test.yaml:", "is not in `id` of public.items, in 1 row", "707")


def test_rows_that_are_not_given_or_not_whole_are_not_judged(shop):
    shop.run(files=lines(707, given=())).is_quiet()
    shop.run(files=lines(707), task=task(fetch(params={"day": "{{ start_date }}"}), load())).is_quiet()
    shop.run(task=SIMPLE, test={}).is_green()
    shop.run(test=scenario(fake(TWO))).fails(RESULT)


def test_a_sample_is_not_judged_live_or_recorded(shop, api):
    api.routes = {f"/items/{one['id']}": reply(one) for one in TWO} | {"/lines": reply([{"id": 1, "item_id": 707}])}
    shop.write(task=task(repeat(1, 2), load(index=True)), test={}, files=lines(707))
    shop.run("--haulwork-record", "--haulwork-limit=1").is_green()
    shop.run().is_green()
    shop.run("--haulwork-record").fails("lines/haulwork.yaml::live::result", "707")
    shop.run().fails(RESULT)


def test_stand_ins_are_not_judged(shop, api):
    api.routes["/items"] = reply([{"id": 1, "name": "kim@corp.example"}])
    shop.run("--haulwork-record", test={}).is_green()
    contract = {"references": {"item_id": "shop.public.items.name"}}
    shop.run(files=lines("kim@corp.example", contract=contract, type="text")).is_quiet()


def test_a_table_may_refer_to_itself(shop):
    contract = {"references": {"item_id": "shop.public.lines.id"}}
    shop.run(files=lines(None, 1, contract=contract, given=())).is_quiet()
    shop.run(files=lines(None, 3, contract=contract, given=())).fails(RESULT, "item_id: 3")


@pytest.mark.parametrize(
    ("references", "said"),
    [
        ({"item_id": "shop.public.itmes.id"}, "did you mean `shop.public.items`?"),
        ({"item_id": "items.id"}, "route.schema.table.column"),
        ({"item_id": "shop.public.items"}, "route.schema.table.column"),
        ({"item_id": "shop.public.items.nmae"}, "did you mean `name`?"),
        ({"itme_id": "shop.public.items.id"}, "did you mean `item_id`?"),
    ],
)
def test_the_gate_finds_what_names_nothing(shop, references, said):
    shop.run(files=lines(1, contract={"references": references})).fails("lines/haulwork.yaml::definition", said)


def test_postgresql_is_asked_for_a_column_of_ddl(shop):
    files = lines(1, contract={"references": {"item_id": "shop.public.items.nmae"}}, given=())
    shop.run(ddl=DDL, files=files).fails(RESULT, "shop.public.items has no column `nmae`", "did you mean `name`?")


@pytest.mark.parametrize(
    "stated",
    [
        odcs([{"to": "Things.Key"}]),
        odcs([{"to": "public.items.id"}]),
        odcs([{"to": "schema/things/properties/key"}]),
        odcs(of_object=[{"from": ["lines.item_id", "lines.id"], "to": ["items.id", "items.id"]}]),
    ],
)
def test_odcs_relationships(shop, stated):
    shop.run("--haulwork-strict", files=lines(1, contract={"odcs": "c.yaml"}) | stated).is_quiet()
    shop.run(files=lines(707, contract={"odcs": "c.yaml"})).fails(RESULT, "c.yaml:", "707")


def test_a_relationship_to_another_file_is_unchecked(shop):
    files = lines(707, contract={"odcs": "c.yaml"}) | odcs([{"to": "crm.yaml#/schema/things/properties/key"}])
    shop.run(files=files).is_green().says("this is not checked: `to` is in another file")


@pytest.mark.parametrize(("tasks", "to"), [("routes", "items.id"), ("shop.public.lines", "public.items.id")])
def test_it_is_exported_and_reads_back(shop, haulwork, tasks, to):
    shop.write(files=lines(1))
    status, text = haulwork("odcs", tasks)
    prop = yaml.safe_load(text)["schema"][-1]["properties"][1]
    assert (status, prop["relationships"]) == (0, [{"type": "foreignKey", "to": to}])
    shop.run(files=lines(707, contract={"odcs": "c.yaml"}) | {f"{LINES}c.yaml": text}).fails(RESULT, "707")


def test_the_audit_judges_production(shop, database_url):
    def audit():
        return shop.run(f"--haulwork-audit={database_url}", target="routes/shop/public/lines")

    shop.write(files=lines(1))
    with connect(database_url) as production:
        production.execute("CREATE TABLE lines (id bigint PRIMARY KEY, item_id bigint)")
        production.execute("INSERT INTO lines VALUES (1, 1), (2, NULL)")
        audit().fails("audit", "public.items, and there is no such table")
        production.execute("CREATE TABLE items (id int, name text); INSERT INTO items VALUES (1), (NULL)")
        audit().is_green()
        production.execute("INSERT INTO lines SELECT n, n FROM generate_series(701, 707) n")
        audit().fails("audit", "in 7 rows", "and 2 more")


def test_a_python_test_is_held_to_them(shop):
    body = """import pytest
from pytest_haulwork import HaulworkError

def test_it(haulwork_run):
    with pytest.raises(HaulworkError, match="707"):
        haulwork_run("shop.public.lines", scenario="s")

def test_rows_last(haulwork_api, haulwork_run):
    haulwork_api.add(path="/lines", reply=[{"json": [{"id": n, "item_id": 1}]} for n in (1, 2)])
    haulwork_run("shop.public.lines")
    assert len(haulwork_run("shop.public.lines").rows) == 2
"""
    shop.run(target="test_it.py", files=lines(707) | {"/test_it.py": body}).is_green()


def test_a_python_test_is_held_to_the_rows_that_it_has_loaded_itself(shop):
    source = """
import pytest
from pytest_haulwork import HaulworkError

def test_orphan(haulwork_run):
    haulwork_run("shop.public.items", scenario="s")
    with pytest.raises(HaulworkError, match="707"):
        haulwork_run("shop.public.lines", scenario="s")

def test_without_the_other_rows(haulwork_run):
    haulwork_run("shop.public.lines", scenario="s")
"""
    shop.run("-k", "test_lines", files=lines(1, 707, given=()) | {"/routes/test_lines.py": source}).is_green()

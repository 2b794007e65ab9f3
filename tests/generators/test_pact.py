"""`haulwork pact`. test_pact_peers.py gives its files to Pact's own verifier."""

import json

from kit import CURSOR, SIMPLE, TWO, col, fake, fetch, load, repeat, reply, scenario, task

TYPE = {"combine": "AND", "matchers": [{"match": "type"}]}
TYPE_OR_NULL = {"combine": "OR", "matchers": [{"match": "type"}, {"match": "null"}]}


def interactions(project, haulwork, *tasks):
    status, said = haulwork("pact", *tasks or ["routes"], "--dir", "pacts")
    assert status == 0, said
    return json.loads((project.root / "pacts/shop-shop.json").read_text())["interactions"]


def test_only_what_is_read_and_always_there_is_asked_for(project, haulwork):
    first = {"id": 1, "price": 2.5, "size": {"w h": 1}, "coupon": "X", "note": "a", "shelf": "A", "odd": 1, "a": "x"}
    second = {"id": 2, "price": None, "size": {"w h": 2}, "note": "b", "shelf": "B", "odd": "1", "a": "y"}
    cols = [col("id", "int"), col("price", "dec"), col("w", data='size."w h"'), col("coupon"), col("note"), col("odd")]
    fakes = [fake({"items": [second], "next": None}, query={"cursor": "c"}), fake({"items": [first], "next": "c"})]
    project.write(
        route={"runner": "haulwork", "shop": {"url": "https://shop.example.com/v1"}},
        task=task(fetch(records_path="items", pagination=CURSOR), load(*cols, col("either", data="a || b"))),
        test=scenario(*fakes, contract={"optional": ["note"]}),
    )
    status, text = haulwork("pact", "shop.public.items")
    pact = json.loads(text)
    assert (status, pact["metadata"]["pactSpecification"]["version"]) == (0, "3.0.0")
    (interaction,) = pact["interactions"]
    assert interaction["request"] == {"method": "GET", "path": "/v1/items"}
    assert interaction["response"]["body"] == {"items": [{"id": 1, "price": 1, "size": {"w h": 1}}], "next": "text"}
    rules = interaction["response"]["matchingRules"]["body"]
    assert (rules["$.items[*].size['w h']"], rules["$.items[*].price"]) == (TYPE, TYPE_OR_NULL)
    assert rules["$.items"]["matchers"] == [{"match": "type", "min": 1}]


def test_the_recording_is_preferred_to_a_scenario(project, api, haulwork, monkeypatch):
    monkeypatch.setenv("SHOP_URL", f"{api.url}/hidden-tenant")
    api.routes["*"] = reply([{"id": 1, "name": 5}])
    project.run("--haulwork-record", task=SIMPLE, test=scenario(fake(TWO))).is_green()
    (interaction,) = interactions(project, haulwork)
    assert (interaction["request"]["path"], interaction["response"]["body"]) == ("/items", [{"id": 1, "name": 1}])


def test_a_field_that_was_sparse_is_left_out(project, api, haulwork):
    api.routes["/items"] = reply([TWO[0], {"id": 2}])
    project.run("--haulwork-record", task=SIMPLE).is_green()
    api.routes["/items"] = reply(TWO)
    project.run("--haulwork-record").is_green()
    assert interactions(project, haulwork)[0]["response"]["body"] == [{"id": 1}]


def test_no_secret_and_no_personal_value_is_in_it(project, haulwork):
    auth = {"method": "api_key", "in": "query", "name": "key", "value": "%KEY%"}
    source = {"method": "POST", "params": {"token": "zq7x-literal", "sort": "id"}}
    source["headers"] = {"Content-Type": "application/json", "X-Tenant": "%TENANT%", "X-Api-Key": "zq7x-header"}
    source["body"] = {"state": "open", "password": "zq7x-body", "contact": "zq7x@corp.example"}
    env = {"KEY": "zq7x-key-1234", "TENANT": "zq7x-tenant"}
    test = scenario(fake({"id": 1, "name": "Zq7x Tamm"}, path="/items/{n}"), stage={"env": env})
    project.write(
        route={"runner": "haulwork", "shop": {"url": "https://me:zq7x-word@shop.example.com", "auth": auth}},
        task=task(repeat("zq7x.kim@corp.example", source=source), load(index=True)),
        test=test | {"live": {"keep": ["contact"]}},
    )
    status, text = haulwork("pact", "routes")
    assert (status, "zq7x" in text.lower(), "corp" in text) == (0, False, False), text
    assert "the verifier must add what is secret: " in text
    (interaction,) = interactions(project, haulwork)
    assert (interaction["request"]["query"], interaction["request"]["body"]) == ({"sort": ["id"]}, {"state": "open"})
    assert interaction["request"]["path"].startswith("/items/zz")


def test_each_alias_gets_a_file_and_each_action_an_interaction(project, haulwork):
    other = fetch("/rates", api="bank", format="csv") | {"single_destination": {"file": "rates.json"}}
    more = fetch("/more") | {"single_destination": {"file": "more.json"}}
    project.write(
        route={"runner": "haulwork", "shop": {"url": "https://a.example"}, "bank": {"url": "https://b.example"}},
        task=task(fetch(), load(), other, more),
        test=scenario(fake(TWO), fake([], path="/more"), {"path": "/rates", "reply": {"text": "a,b\n1,2"}}),
    )
    status, said = haulwork("pact", "routes")
    assert (status, "add --dir" in said, "only the status is checked" in said) == (2, True, True)
    assert [one["request"]["path"] for one in interactions(project, haulwork)] == ["/items", "/more"]
    assert json.loads((project.root / "pacts/shop-bank.json").read_text())["interactions"][0]["response"] == {
        "status": 200
    }


def test_replies_without_a_record_get_a_note(project, haulwork):
    project.write(task=SIMPLE, test=scenario(fake([]), row_count=0))
    assert "its replies hold no record" in haulwork("pact", "routes")[1]
    project.write(test=scenario(fake(TWO)))
    assert "hold no record" not in haulwork("pact", "routes")[1]


def test_made_up_replies_and_failing_tasks_give_no_pact(project, haulwork):
    project.write(task=SIMPLE)
    status, said = haulwork("pact", "routes")
    assert (status, "its replies are made up" in said, "interactions" in said) == (1, True, False)
    project.write(test=scenario(fake(TWO, path="/other")))
    status, said = haulwork("pact", "routes")
    assert (status, "faults to correct" in said, "interactions" in said) == (1, True, False)

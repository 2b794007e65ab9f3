import json

import pytest
import yaml
from gitkit import deploy
from kit import URL, col, fake, fetch, load, repeat, reply, scenario, task

from pytest_haulwork.contracts.drift.sunset import announcement_in
from pytest_haulwork.http.messages import Reply

FILE = "/routes/shop/api.json"
TEXT, NUMBER, OBJECT = {"type": "string"}, {"type": "integer"}, {"type": "object"}
ITEMS = task(fetch(), load())


def document(fields=(), path="/items", required=("id",), record=(), **operation):
    properties = {"id": NUMBER, "name": TEXT, **dict(fields)}
    schema = {"type": "array", "items": {"required": list(required), "properties": properties, **dict(record)}}
    responses = {"200": {"content": {"application/json": {"schema": schema}}}}
    return {"openapi": "3.0.3", "paths": {path: {"get": {"operationId": "list", "responses": responses, **operation}}}}


def route(base=URL, **openapi):
    return {"runner": "haulwork", "shop": {"url": base, "openapi": {"file": "api.json", **openapi}}}


@pytest.mark.parametrize(
    ("headers", "said"),
    [
        ({"Deprecation": "@1688169599"}, "is deprecated as of 2023-06-30"),
        ({"Deprecation": "Sun, 11 Nov 2018 23:59:59 GMT"}, "is deprecated as of 2018-11-11"),
        ({"Deprecation": "true", "Sunset": "2031-06-30"}, "is deprecated, and may stop answering on 2031-06-30"),
        ({"Sunset": "Sat, 31 Dec 2018 23:59:59 GMT"}, "may stop answering on 2018-12-31"),
        ({"Deprecation": "@" + "9" * 30}, "is deprecated as of @" + "9" * 30),
        ({"Deprecation": "false", "Sunset": ""}, ""),
    ],
)
def test_what_headers_announce(headers, said):
    assert announcement_in(Reply(200, headers.items(), b"")) == said


def test_a_header_warns_live_and_in_production(project, api, haulwork, database_url):
    link = '<https://shop.example.com/v2>; rel="deprecation"'
    api.routes["/items"] = reply([{"id": 1, "name": "a"}], Deprecation="@1688169599", Link=link)
    said = "GET /items is deprecated as of 2023-06-30 [deprecated]"
    project.run("--haulwork-record", task=ITEMS).is_green().says(said, "more at https://shop.example.com/v2")
    project.run().is_quiet()
    status, output = haulwork("run", "routes", "--db", database_url)
    assert (status, output.count(said)) == (0, 1)
    project.run("--haulwork-live", test={"ignore": ["deprecated"]}).is_quiet()


def test_the_document_deprecates_only_what_the_task_uses(project):
    old = {"deprecated": True}
    places = {"sent": "query", "unsent": "query", "X-Sent": "header", "X-Unsent": "header"}
    parameters = [{"name": name, "in": place, **old} for name, place in places.items()]
    fields = {
        "name": {**TEXT, "nullable": True, **old},
        "owner": {"$ref": "#/components/schemas/Owner", **old},
        "unread": old,
        "either": {"oneOf": [TEXT, {**NUMBER, **old}]},
    }
    components = {"components": {"schemas": {"Owner": {"properties": {"id": NUMBER}}}}}
    columns = [col("id", "int"), col("name"), col("owner_id", "int", "owner.id"), col("either")]
    definition = task(fetch(params={"sent": 1}, headers={"x-sent": "1"}), load(*columns))
    files = {FILE: document(fields, parameters=parameters, **old) | components}
    run = project.run(route=route(validation="error"), task=definition, files=files).is_green()
    run.says("marks GET /items as", "parameter `sent`", "parameter `X-Sent`", "reads `name`", "reads `owner`, which")
    run.never_says("unsent", "X-Unsent", "unread", "either")


@pytest.mark.parametrize(
    ("base", "action", "path", "has_moved"),
    [
        (URL, fetch(), "/carts", True),
        (URL, fetch(), "/v2/items", True),
        (URL, fetch(), "/v1/items", False),
        ("%SHOP_URL%", fetch(), "/v2/items", False),
        (URL, repeat(1), "/items/{id}", False),
        (URL, repeat(1), "/carts/{id}", True),
        (URL, fetch("/%KIND%/all"), "/items/all", False),
    ],
)
def test_a_named_operation_must_have_the_path(project, base, action, path, has_moved):
    files = {FILE: document(path=path)}
    run = project.run("-k", "definition", route=route(base, operation_id="list"), task=task(action), files=files)
    assert (f"`list` is GET {path}, but" in run.is_green().output) == has_moved


def test_a_live_run_knows_the_prefix_in_a_variable(project, api):
    api.routes["/items"] = reply([{"id": 1, "name": "a"}])
    project.write(route=route("%SHOP_URL%", operation_id="list"), task=ITEMS, files={FILE: document(path="/v2/items")})
    project.run("--haulwork-live").is_green().says("`list` is GET /v2/items, but")


def test_a_mismatch_in_an_unread_field_is_only_listed(project):
    owner = {"anyOf": [{"properties": {"icon": TEXT, "id": NUMBER}, **OBJECT}, {"type": "null"}]}
    fields = {"icon": TEXT, "owner": owner, "extra": {"properties": {"a": TEXT}}}
    files = {FILE: document(fields, required=["id", "icon", "name"], record={"additionalProperties": False})}
    columns = [col("id", "int"), col("name"), col("owner_id", data="owner.id"), col("extra", "jsonb")]
    project.write(route=route(), task=task(fetch(), load(*columns)), files=files)
    good = {"id": 1, "name": "a", "owner": {"id": 1, "icon": 5}, "extra": {}, "new": 1}

    def sent(*records):
        return scenario(fake(list(records)))

    project.run(test=sent(good)).is_quiet().says("fields that nothing reads do not match", '"icon" is a required')
    wrong = [good | {"id": 2, "owner": {"icon": 5, "id": "x"}, "extra": {"a": 1}}, {"id": 3}]
    run = project.run(test=sent(good, *wrong)).is_green().never_says("icon")
    run.says("[reply-mismatch]", "[1].owner.id:", "[1].extra.a:", '"name" is a required')
    project.run(route=route(validation="error"), test=sent(good)).fails("s::1-restapi", "icon")


DATE = {**TEXT, "format": "date-time"}
UNFIT = {
    "to_object": ("text", TEXT, OBJECT),
    "to_epoch": ("timestamptz", DATE, NUMBER),
    "to_any_text": ("int", NUMBER, TEXT),
    "to_serial": ("text", {**TEXT, "pattern": "^U[0-9]+$"}, NUMBER),
    "to_code": ("text", {"enum": ["a"]}, {"enum": [1]}),
    "of_items": ("text[]", {"type": "array", "items": TEXT}, {"type": "array", "items": OBJECT}),
}
LISTED = {
    "in_json": ("jsonb", TEXT, OBJECT, "was text and is now an object"),
    "respelled": ("text", NUMBER, TEXT, "was a number and is now text"),
    "quoted": ("int", NUMBER, {**TEXT, "format": "int64"}, "was a number and is now text"),
    "split": ("int", NUMBER, {"type": "number"}, "may now have a fraction"),
    "nulled": ("text", TEXT, {**TEXT, "nullable": True}, "may now be null"),
    "widened": ("text", {"enum": ["a"]}, {"enum": ["a", "b"]}, 'has new values ("b")'),
}


def test_a_changed_schema_is_compared_with_the_base(project):
    cases = UNFIT | LISTED | {"narrowed": ("text", {"enum": ["a", "b"]}, {"enum": ["a"]})}
    columns = [col("id", "int"), col("name"), *(col(name, case[0]) for name, case in cases.items())]
    old, new = ({name: case[side] for name, case in cases.items()} for side in (1, 2))
    files = {FILE: document(old | {"unread": TEXT}, required=["id", "name"])}
    deploy(project, route=route(), task=task(fetch(), load(*columns)), files=files)
    run = project.run("-k", "definition", files={FILE: document(new | {"unread": OBJECT})})
    run.fails("definition", "`name` may now be absent", *(f"`{name}` {case[3]};" for name, case in LISTED.items()))
    assert {name for name in cases if f"column `{name}` [field-drift]" in run.output} == set(UNFIT)
    run.never_says("unread", "narrowed", "no change")


def test_a_column_that_is_adapted_with_its_response_schema_fits(project):
    def contract(name):
        return {"contract": {"response_schema": {"properties": {"id": NUMBER, "name": name}}}}

    deploy(project, task=ITEMS, test=contract(TEXT))
    project.run("-k", "definition", test=contract(OBJECT)).fails("definition", "[field-drift]")
    adapted = task(fetch(), load(col("id", "int"), col("name", "jsonb")))
    project.run("-k", "definition", task=adapted).is_quiet().says("`name` was text and is now an object")


def test_a_live_run_compares_the_url_with_the_file_and_recording_refreshes_it(project, api):
    api.routes |= {"/items": reply([{"id": 1, "name": "a"}]), "/api": reply(document())}
    project.write(route=route("%SHOP_URL%", url="%SHOP_URL%/api"), task=ITEMS)
    project.run("--haulwork-record").is_quiet().says("refreshed routes/shop/api.json")
    project.run("--haulwork-record").is_quiet().never_says("refreshed")
    newer = document({"name": {"oneOf": [TEXT, OBJECT]}})
    api.routes["/api"] = reply(body=yaml.safe_dump(newer).encode())
    project.run("--haulwork-live").fails("definition", "in the vendor's present document, `name` was text")
    saved = project.root / FILE[1:]
    assert json.loads(saved.read_text()) == document()
    project.run("--haulwork-record").is_quiet().says("`name` was text", "refreshed")
    api.routes["/api"] = reply(status=404)
    project.run("--haulwork-record").is_green().says("was not refreshed", "check `openapi.url`")
    assert json.loads(saved.read_text()) == newer


def test_recording_one_task_hides_no_drift_from_another(project, api):
    old, new = document({"team": TEXT}), document({"team": {"oneOf": [TEXT, OBJECT]}})
    api.routes |= {"/items": reply([{"id": 1, "name": "a", "team": "b"}]), "/api": reply(new)}
    teams = "routes/shop/public/teams"
    files = {FILE: old, f"/{teams}/haulwork.yaml": task(fetch(), load(col("id", "int"), col("team")))}
    project.write(route=route("%SHOP_URL%", url="%SHOP_URL%/api"), task=ITEMS, files=files)
    items = "routes/shop/public/items"
    project.run("--haulwork-record", target=items).is_green().says("would hide `field-drift` in shop.public.teams")
    project.run("--haulwork-live", target=teams).fails("definition", "`team` was text")
    project.run("--haulwork-record").is_green().says("`team` was text", "refreshed routes/shop/api.json")
    project.write(files={FILE: old, f"/{teams}/haulwork.test.yaml": {"ignore": ["field-drift"]}})
    project.run("--haulwork-record", target=items).is_green().says("refreshed routes/shop/api.json")


@pytest.mark.parametrize(
    ("fields", "is_refreshed"),
    [
        ({"name": {"$ref": "schemas/Name"}}, False),
        ({"name": {"$ref": "/own/name"}, "alias": {"$id": "/own/name", **TEXT}}, True),
        ({"group": {"example": {"$ref": "../Groups/1"}}}, True),
    ],
)
def test_recording_keeps_the_file_where_the_vendors_document_needs_others(project, api, fields, is_refreshed):
    newer = document(fields) | {"openapi": "3.1.0"}
    listed = newer["paths"]["/items"]["get"]["responses"]["200"]["content"]["application/json"]["schema"]
    newer["components"] = {"schemas": {"Items": listed}}
    api.routes |= {"/items": reply([{"id": 1, "name": "a"}]), "/api": reply(newer), "/schemas/Name": reply(TEXT)}
    project.write(route=route("%SHOP_URL%", url="%SHOP_URL%/api"), task=ITEMS, files={FILE: document()})
    run = project.run("--haulwork-record").is_green()
    assert ("refers to other files" not in run.output) == is_refreshed
    assert json.loads((project.root / FILE[1:]).read_text()) == (newer if is_refreshed else document())
    project.run().is_green()


def test_a_live_run_fuzzes_with_the_present_document(project, api):
    short = {**TEXT, "maxLength": 8}
    api.routes["/items"] = reply([{"id": 1, "name": "a"}])
    api.routes["/api"] = reply(document({"name": short | {"nullable": True}}))
    ddl = "CREATE TABLE items (id numeric PRIMARY KEY, name text NOT NULL);"
    files = {FILE: document({"name": short}, required=["id", "name"])}
    project.write(route=route("%SHOP_URL%", url="%SHOP_URL%/api"), task=ITEMS, ddl=ddl, files=files)
    project.run("--haulwork-fuzz").is_green()
    project.run("--haulwork-live", "--haulwork-fuzz").fails("fuzz", "column `name`")
    assert [request.path for request in api.seen] == ["/api", "/items"]


def test_new_keeps_the_url_of_a_document_without_its_secret(project, api, haulwork):
    api.routes["/api"] = reply(document())
    address = f"{api.url}/api?v=2&token="
    assert haulwork("new", "web.raw.items", "--openapi", f"{address}s3cret-of-mine", "--operation", "list")[0] == 0
    written = yaml.safe_load((project.root / "routes/web/raw/items/haulwork.yaml").read_text())
    assert written["actions"][0]["api_source"]["openapi"]["url"] == f"{address}%WEB_TOKEN%"

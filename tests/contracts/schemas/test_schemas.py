import pytest
from kit import OWN, SIMPLE, TWO, URL, col, fake, fetch, load, repeat, reply, scenario, task

from pytest_haulwork.contracts.schemas.pathmatching import PathFinder

ITEM = {"type": "object", "required": ["id"], "properties": {"id": {"type": "integer"}, "name": {"type": "string"}}}
BAD = {"id": 1, "name": 5}


def answers(schema, media="application/json"):
    return {"content": {media: {"schema": schema}}}


def document(responses, path="/items", **more):
    return {"openapi": "3.0.3", "paths": {path: {"get": {"responses": responses}}}, **more}


def checked(project, api, *fakes, actions=SIMPLE, files=(), **settings):
    route = {
        "runner": "haulwork",
        "shop": {"url": URL, "openapi": {"file": "api.yaml", "validation": "error", **settings}},
    }
    return project.run(
        route=route, task=actions, test=scenario(*fakes), files={"/routes/shop/api.yaml": api, **dict(files)}
    )


@pytest.mark.parametrize(
    "api",
    [
        document({"200": answers(ITEM)}),
        document({"2XX": answers(ITEM, "application/geo+json; charset=utf-8"), "default": answers({})}),
        document({"default": {"$ref": "#/x/a~1b"}}, x={"a/b": answers({"$ref": "parts/item.json#/Item"})}),
        document({"200": answers(ITEM)}, "/v1/items"),
        document(
            {"200": answers(ITEM)}, servers=[{"url": "https://{host}/{v}", "variables": {"v": {"default": "v2"}}}]
        ),
        {"swagger": "2.0", "basePath": "/v1", "paths": {"/items": {"get": {"responses": {"200": {"schema": ITEM}}}}}},
        document({"200": answers({"oneOf": [{"type": "array"}, ITEM]})}) | {"openapi": "3.1.0"},
    ],
)
def test_dialects(project, api):
    files = {"/routes/shop/parts/item.json": {"Item": {"$ref": "#/Real"}, "Real": ITEM}}
    checked(project, api, fake(TWO[0]), files=files).is_quiet()
    checked(project, api, fake(BAD)).fails("s::1-restapi", 'name: 5 is not of type "string"')


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ({"$ref": "#/s", "nullable": True}, None, 5),
        ({"allOf": [{"$ref": "#/s"}], "nullable": True}, None, 5),
        ({"enum": ["NO", "2026-01-02"], "nullable": True}, None, "x"),
        ({"type": "string", "x-nullable": True}, None, 5),
        ({"allOf": [{"$ref": "#/s"}, {"nullable": True}]}, None, 5),
        ({"oneOf": [{"type": "string", "nullable": True}, {"type": "array", "nullable": True}]}, None, 5),
        ({"oneOf": [{"type": "object"}, {"type": "object"}], "discriminator": {"propertyName": "a"}}, {}, 5),
        ({"pattern": r"^[\w-.]+$"}, "a-b.c", "a b"),
        ({"type": "number", "minimum": 1, "exclusiveMinimum": True}, 1.5, 1),
        ({"type": "number", "multipleOf": 0.01}, 19.99, 19.999),
        ({"properties": {"nullable": {"type": "string"}, "$ref": {"type": "string"}}}, {"nullable": "a"}, {"$ref": 1}),
        ({"required": ["a", "b"], "properties": {"a": {"writeOnly": True}}}, {"b": 1}, {"a": 1}),
    ],
)
def test_keywords(project, name, good, bad):
    api = document({"200": answers({"properties": {"id": {}, "name": name}})}, s={"type": "string"})
    checked(project, api, fake({"id": 1, "name": good})).is_quiet()
    checked(project, api, fake({"id": 1, "name": bad})).fails("s::1-restapi", "[reply-mismatch]")


def test_exact_path_wins_and_the_real_status_counts(project):
    api = document({"200": answers(ITEM), "404": answers({"required": ["error"]})}, "/items/{id}")
    api["paths"]["/items/count"] = {"get": {"responses": {"200": answers({"required": ["count"]})}}}
    actions = task(repeat(1, "count", continue_on_error=True))
    checked(
        project, api, fake({"count": 1, "id": "all"}, "/items/count"), fake(TWO[0], "/items/1"), actions=actions
    ).is_quiet()
    checked(project, api, {"reply": {"status": 404, "json": {}}}, actions=actions).fails(
        "s::1-restapi", '"error" is a required'
    )
    checked(project, api, {"reply": {"status": 201, "json": {}}}, actions=actions).fails(
        "s::1-restapi", "does not list"
    )


def test_operation_id(project):
    api = document({"200": answers(ITEM)}, "/{kind}")
    api["paths"]["/{kind}"]["get"]["operationId"] = "listItems"
    api["paths"]["/items"] = {"get": {"responses": {"200": answers({})}}}
    checked(project, api, fake(BAD), operation_id="listItems").fails("s::1-restapi", "name: 5")
    checked(project, api, fake(BAD), operation_id="listItem").fails("definition", "did you mean `listItems`?")


@pytest.mark.parametrize(
    "response", [{"description": "no schema"}, answers({"$ref": "https://elsewhere.example.com/a.json"})]
)
def test_a_check_that_cannot_be_made_is_reported(project, response):
    checked(project, document({"200": response}), fake(BAD)).is_green().says("[unchecked]")


def test_paths_are_followed_through_pages_and_children(project):
    page = {
        "properties": {"items": {"type": "array", "items": {"properties": {"kids": {"type": "array", "items": ITEM}}}}}
    }
    source = fetch(records_path="items", pagination={"type": "page_number"})

    def with_columns(path):
        return task(
            source, load(col("id", "int", origin="extract"), col("name", data=path, origin="extract"), extract="kids")
        )

    pages = {"reply": [{"json": {"items": [{"kids": TWO}]}}, {"json": {"items": [{"kids": [BAD]}]}}]}
    api = document({"200": answers(page)})
    api["paths"]["/items"]["parameters"] = [{"name": "page", "in": "query"}]
    checked(project, api, pages, actions=with_columns("name")).fails("s::1-restapi", "page=2", "items[0].kids[0].name")
    checked(project, api, pages, actions=with_columns("nmae")).fails("definition", "did you mean `name`?")


COUNT_OPENS = """import sys
opened = []
sys.addaudithook(lambda event, arguments: opened.append(str(arguments[0])) if event == "open" else None)
def pytest_unconfigure():
    print("opened:", sum(path.endswith("api.yaml") for path in opened))
"""


def test_a_document_is_read_once_for_all_tasks(project):
    others = {f"/routes/shop/public/t{n}/haulwork.yaml": SIMPLE for n in range(3)}
    checked(project, document({"200": answers(ITEM)}), fake(TWO[0]), files=others).is_quiet()
    project.pytester.makeconftest(COUNT_OPENS)
    assert "opened: 1\n" in project.pytester.runpytest_subprocess("routes").stdout.str() + "\n"


def test_a_documents_url_is_fetched_once_and_only_live(project, api):
    others = {f"/routes/shop/public/t{n}/haulwork.yaml": SIMPLE for n in range(3)}
    checked(project, document({"200": answers(ITEM)}), fake(TWO[0]), files=others).is_quiet()
    api.routes = {"/api.json": reply(document({"200": answers(ITEM)})), "/items": reply(BAD)}
    route = {"shop": {"url": "%SHOP_URL%", "openapi": {"url": f"{api.url}/api.json", "validation": "error"}}}
    project.run(route=route).is_green()
    assert api.seen == []
    project.run("--haulwork-live").fails("items/haulwork.yaml::live::1-restapi", "name: 5")
    assert [request.path for request in api.seen].count("/api.json") == 1


def test_a_response_schema_for_each_action(project):
    test = scenario(fake(1, "/a"), fake(BAD), contract={"response_schema": [None, "item.json"]})
    draft = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "$ref": "#/definitions/a",
        "definitions": {"a": ITEM},
    }
    run = project.run(route=OWN, task=task(fetch("/a"), fetch()), test=test, files={"item.json": draft})
    assert run.fails("s::2-restapi", "name: 5")["s::1-restapi"] == "passed"
    project.run(files={"item.json": TWO[0]}).fails("definition", "would check nothing")


def test_a_reference_to_itself_checks_nothing(project):
    checked(project, document({"200": answers({"$ref": "#/a"})}, a={"$ref": "#/a"})).fails(
        "definition", "back to itself"
    )


def test_items_without_a_type_may_describe_an_object(project):
    api = document({"200": answers({"type": "array", "items": {"items": [ITEM, {"type": "null"}]}})})
    checked(project, api, fake(TWO)).is_quiet()


def plain(project, schema, value, **files):
    test = scenario(fake(value), contract={"response_schema": "s.json"})
    return project.run(task=task(fetch()), test=test, files={"s.json": schema, **files})


TREE = {"$id": "tree", "$recursiveAnchor": True, "properties": {"kid": {"$recursiveRef": "#"}}}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (
            {"$id": "https://a.example.com/s/item", "items": {"$ref": "name"}}
            | {"$defs": {"n": {"$id": "https://a.example.com/s/name", "type": "string"}}},
            ["a"],
            [1],
        ),
        (
            {"$id": "https://a.example.com/strict", "$recursiveAnchor": True, "$ref": "tree"}
            | {"unevaluatedProperties": False, "$defs": {"tree": TREE}},
            {"kid": {"kid": {}}},
            {"kid": {"kdi": {}}},
        ),
        ({"items": [{"type": "string"}], "unevaluatedItems": False}, ["a"], ["a", 1]),
        ({"items": {"pattern": r"^\p{Lu}$"}}, ["Õ"], ["õ"]),
        ({"items": {"type": "integer", "maximum": 5}}, [3.0], [3.0, 6]),
        ({"items": {"type": "string", "nullable": True}}, [None], [1]),
    ],
)
def test_json_schema_means_what_the_standard_says(project, schema, good, bad):
    plain(project, schema, good).is_quiet()
    plain(project, schema, bad).fails("s::1-restapi", "[reply-mismatch]").never_says("3.0 is not")


def test_a_file_with_an_id_still_finds_its_neighbour(project):
    schema = {"$id": "https://a.example.com/s/list.json", "items": {"$ref": "item.json#/$defs/a"}}
    plain(project, schema, [BAD], **{"item.json": {"$defs": {"a": ITEM}}}).fails("s::1-restapi", "[0].name: 5")
    plain(project, {"items": {"$ref": "itme.json"}}, []).fails("definition", "did you mean `item.json`?")
    plain(project, {"items": {"$ref": "#/nowhere"}}, []).fails("definition", "leads nowhere")


def test_a_long_reply_is_explained_by_its_first_fault(project):
    records = [{"id": number, "name": "a" * 100} for number in range(3000)]
    plain(project, {"items": ITEM}, [*records, BAD]).fails("s::1-restapi", "[3000].name: 5 is not of type")


@pytest.mark.parametrize(
    "schema",
    [
        {"required": ["id", "pin"], "properties": {"pin": {"allOf": [{"$ref": "#/pin"}]}}},
        {"allOf": [{"$ref": "#/secret"}, {"required": ["id", "pin"]}]},
        {"allOf": [{"$ref": "#/needs"}], "properties": {"pin": {"$ref": "#/pin"}}},
    ],
)
def test_no_reply_needs_a_write_only_field(project, schema):
    parts = {"pin": {"writeOnly": True}, "secret": {"properties": {"pin": {"$ref": "#/pin"}}}}
    api = document({"200": answers(schema)}, needs={"required": ["id", "pin"]}, **parts)
    checked(project, api, fake({"id": 1}), actions=task(fetch())).is_quiet()
    checked(project, api, fake({"pin": 1}), actions=task(fetch())).fails("s::1-restapi", '"id" is a required')


def test_jsonschema_is_imported_only_to_explain(project):
    report = "import sys\ndef pytest_unconfigure():\n    print('imported:', 'jsonschema' in sys.modules)\n"
    for value, is_imported in ((TWO[0], False), (BAD, True)):
        test = scenario(fake(value), contract={"response_schema": ITEM})
        project.write(task=SIMPLE, test=test, files={"/conftest.py": report})
        assert f"imported: {is_imported}" in project.pytester.runpytest_subprocess("routes").stdout.str()


def test_paging_paths_are_looked_up(project):
    api = document({"200": answers({"properties": {"items": {"type": "array"}, "next": {}}})})

    def with_next(path):
        return task(fetch(records_path="items", pagination={"type": "next_url", "next_url_path": path}))

    last = fake({"items": TWO, "next": None})
    checked(project, api, last, actions=with_next("next")).is_quiet()
    checked(project, api, last, actions=with_next("nxt")).fails("definition", "`next_url_path` reads `nxt`", "`next`?")


@pytest.mark.parametrize(
    ("accept", "sent", "needs"),
    [
        ("application/ld+json", "application/json", "ld"),
        ("application/json; version=2", "application/json", "two"),
        ("application/ld+json;q=0.5, application/json;version=2", "text/plain", "two"),
        ("application/ld+json, application/json;q=0.5", "text/plain", "ld"),
        ("*/*", "application/json; charset=utf-8; version=2", "two"),
        ("application/vnd.shop+json", "application/json", "plain"),
    ],
)
def test_the_media_type_chooses_the_schema(project, accept, sent, needs):
    names = {"application/json; version=2": "two", "application/ld+json": "ld", "application/json": "plain"}
    api = document({"200": {"content": {media: {"schema": {"required": [name]}} for media, name in names.items()}}})
    answer = {"reply": {"json": {"a": 1}, "headers": {"Content-Type": sent}}}
    run = checked(project, api, answer, actions=task(fetch(headers={"Accept": accept})))
    run.fails("s::1-restapi", f'"{needs}" is a required')


@pytest.mark.parametrize(
    ("base", "path", "found"),
    [
        ("/v1", "/issues", "/issues"),
        ("/repos/a/b", "/issues", "/repos/{owner}/{repo}/issues"),
        ("/v1", "/files/a/b/c.txt", "/files/{path}"),
        ("/v1", "/files/a/b/raw", "/files/{path}/raw"),
        ("", "/files/a", "/files/{path}"),
        ("", "/other/a", "/{kind}/{id}"),
        ("", "/reports/7.json", "/reports/{id}.json"),
        ("", "/other/a/b", None),
    ],
)
def test_the_closest_path_is_found(base, path, found):
    paths = ["/{kind}/{id}", "/issues", "/repos/{owner}/{repo}/issues", "/files/{path}", "/files/{path}/raw"]
    assert PathFinder({name: [name] for name in [*paths, "/reports/{id}.json"]}).find(base, path) == found


def test_a_documents_url_may_hold_variables_and_is_unchecked_offline(project, api, monkeypatch):
    api.routes = {"/api.json": reply(document({"200": answers(ITEM)})), "/items": reply(BAD)}
    route = {"shop": {"url": "%SHOP_URL%", "openapi": {"url": "%SHOP_URL%/api.json?k=%DOC%", "validation": "error"}}}
    run = project.run(route=route, task=SIMPLE)
    run.is_green().says("api.json?k=%DOC% is fetched only with --haulwork-live [unchecked]")
    project.run("--haulwork-live").says("the variable DOC is not set [unchecked]")
    monkeypatch.setenv("DOC", "open-sesame")
    project.run("--haulwork-live").fails("live::1-restapi", "name: 5").never_says("open-sesame")
    del api.routes["/api.json"]
    project.run("--haulwork-live").says("404", "[unchecked]").never_says("open-sesame")


def test_a_variable_may_hold_the_start_of_the_path(project):
    files = {"/routes/shop/api.yaml": document({"200": answers(ITEM)}, "/api/v2/items/")}

    def with_url(url):
        route = {"shop": {"url": url, "openapi": {"file": "api.yaml", "validation": "error"}}}
        return project.run(route=route, task=SIMPLE, test=scenario(fake(BAD)), files=files)

    with_url("%SHOP_URL%").fails("s::1-restapi", "name: 5")
    with_url("https://shop.example.com").fails("definition", "[unknown-operation]")


def test_a_schema_that_passes_over_the_reply_is_unchecked(project):
    plain(project, {"required": ["id"]}, [{}]).is_green().says("the reply is a list", "[unchecked]")
    plain(project, {"items": {"requried": ["id"], "x-requires": 1}}, [{}]).is_green().says("did you mean `required`?")
    plain(project, {"items": {"required": ["id"], "readOnly": True, "unit": "kg"}}, TWO).is_quiet()


@pytest.mark.parametrize("padding", [0, 300_000], ids=["explained", "too long to explain"])
def test_a_mismatch_hides_real_personal_data(project, api, padding):
    record = {"id": 1, "name": "x" * padding, "owner": {"lastName": "Karulaane", "note": "kept-secret"}, "size": "huge"}
    api.routes["/items"] = reply([record])
    number = {"type": "integer"}
    fields = {"owner": {"properties": {"lastName": number, "note": number}}, "size": number}
    test = {"contract": {"response_schema": {"items": {"properties": fields}}}, "live": {"redact": ["owner.note"]}}
    run = project.run("--haulwork-live", task=SIMPLE, test=test).fails("live::1-restapi", "owner.lastName")
    run.never_says("Karulaane", "kept-secret")
    assert padding or '"huge"' in run.output

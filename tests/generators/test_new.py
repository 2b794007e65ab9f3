import json
import shutil

import pytest
import yaml
from kit import Api, reply

from pytest_haulwork.database.sql.database import connect
from pytest_haulwork.generators.new.records import find_records

THINGS = "web.raw.things"
ROWS = [{"id": number, "title": f"t{number}"} for number in range(1, 6)]
SECRET = "s3cr3t-K3y-9911"


class Folder:
    """An empty folder, and an API."""

    def __init__(self, project, haulwork, api):
        self.project, self.haulwork, self.api = project, haulwork, api

    def new(self, *words, status=0, says=()):
        given, output = self.haulwork("new", THINGS, *words)
        assert (given, [text for text in says if text not in output]) == (status, []), output
        return output

    def from_url(self, target="/things", *words, **expected):
        return self.new("--url", self.api.url + target, *words, **expected)

    def read(self, name):
        return yaml.safe_load((self.project.root / "routes/web" / name).read_text())

    @property
    def source(self):
        return self.read("raw/things/haulwork.yaml")["actions"][0]["api_source"]

    @property
    def load(self):
        return self.read("raw/things/haulwork.yaml")["actions"][1]

    def is_green(self):
        self.api.seen.clear()
        run = self.project.run("--haulwork-strict").is_green()
        assert self.api.seen == []
        return run

    def holds(self, text):
        return any(text.encode() in content for content in self.project.contents().values())


@pytest.fixture
def folder(project, haulwork):
    shutil.rmtree(project.root / "routes")
    with Api() as api:
        yield Folder(project, haulwork, api)


def by_next_url(request):
    start = int(request.query.get("after", 0))
    return reply({"data": ROWS[start : start + 2], "next": f"/things?after={start + 2}" if start < 3 else None})


def by_cursor(request):
    start = int(request.query.get("cursor", "c0")[1:])
    return reply({"items": ROWS[start : start + 2], "next_cursor": f"c{start + 2}" if start < 3 else None})


def by_offset(request):
    start = int(request.query.get("offset", 0))
    return reply({"offset": start, "total": 5, "things": ROWS[start : start + 2], "facets": [{"n": 1}]})


def by_link(request):
    page = int(request.query.get("page", 1))
    headers = {"Link": f'</things?page={page + 1}>; rel="next"'} if page < 3 else {}
    return reply(ROWS[2 * page - 2 : 2 * page], **headers)


def by_bare_cursor(request):
    start = int(request.query.get("cursor", "c0")[1:])
    return reply({"items": ROWS[start : start + 2], "cursor": f"c{start + 2}" if start < 3 else None})


def by_next_number(request):
    page = int(request.query.get("page", 1))
    return reply({"items": ROWS[2 * page - 2 : 2 * page], "next": page + 1 if page < 3 else None})


@pytest.mark.parametrize("answer", [by_next_url, by_cursor, by_offset, by_link, by_bare_cursor, by_next_number])
def test_from_a_url_to_a_loaded_table(folder, haulwork, database_url, answer):
    folder.api.routes["/things"] = answer
    folder.from_url(says=["It pages by", "The key is `id`"])
    targets = [request.target for request in folder.api.seen]
    assert len(targets) == len(set(targets))
    assert folder.is_green().says("5 rows")["recorded::result"] == "passed"
    assert haulwork("deploy", "routes", "--db", database_url)[0] == 0
    assert haulwork("run", THINGS, "--db", database_url)[0] == 0
    with connect(database_url) as database:
        assert database.execute("TABLE raw.things ORDER BY id").fetchall() == [tuple(row.values()) for row in ROWS]


@pytest.mark.parametrize(
    ("target", "answer"),
    [
        ("/things", reply(body=b"id;price\n1;2.5\n2;\n", Content_Type="text/csv")),
        ("/things.csv", reply(body=b"id,price\n1,2.5\n2,\n", Content_Type="application/octet-stream")),
        ("/things", reply(body=b'{"id": 1, "price": 2.5}\n{"id": 2}\n', Content_Type="application/x-ndjson")),
    ],
)
def test_other_formats(folder, target, answer):
    folder.api.routes["*"] = answer
    folder.from_url(target)
    assert [column["type"] for column in folder.load["cols"]] == ["int", "decimal"]
    folder.is_green().says("2 rows")


def test_json_is_asked_for_where_it_must_be(folder):
    wanted = "application/vnd.api+json"
    refusal = reply({"detail": f"Accept must be {wanted}"}, status=406)
    folder.api.routes["*"] = lambda request: reply(ROWS) if request.headers["Accept"] == wanted else refusal
    folder.from_url()
    assert folder.source["headers"] == {"Accept": wanted}


@pytest.mark.parametrize(
    ("value", "path"),
    [
        ({"meta": {"n": 1}, "links": [{"rel": "self"}], "stops": ROWS}, "stops"),
        ({"data": ROWS, "authors": ROWS}, "data"),
        ({"things": ROWS, "data": ROWS}, "things"),
        ({"hits": {"hits": ROWS}}, "hits.hits"),
        ({"hydra:member": ROWS, "views": ROWS}, '"hydra:member"'),
        ({"id": "request-1", "results": ROWS}, "results"),
        ({"id": 7, "items": ROWS}, None),
        ({"ok": True, "team": {"id": 1, "admins": ROWS}}, "team"),
    ],
)
def test_the_records_are_found(value, path):
    found = find_records(value, ["things"])
    assert (found.path, found.doubt) == (path, "")


@pytest.mark.parametrize(
    "value", [[], [[1]], {"data": [], "users": ROWS}, {"things": [1]}, {"a": {"x": 1}, "b": {"x": 2}}, {}]
)
def test_the_records_are_not_guessed(value):
    assert find_records(value, ["things"]).doubt


def test_unknown_records_leave_a_task_that_only_fetches(folder):
    folder.api.routes["*"] = reply({"cats": ROWS, "dogs": ROWS})
    folder.from_url(status=1, says=["the records could not be found", "`cats`, `dogs`"])
    assert len(folder.read("raw/things/haulwork.yaml")["actions"]) == 1
    folder.is_green()


@pytest.mark.parametrize("more", [{"has_more": True}, {"next_cursor": "the-same"}])
def test_unknown_paging_is_said_and_never_loads_a_part(folder, haulwork, database_url, more):
    folder.api.routes["*"] = reply({"data": ROWS, **more})
    folder.from_url(status=1, says=["the paging could not be worked out"])
    assert ("pagination" in folder.source, folder.holds("# TODO")) == (False, True)
    folder.is_green()
    status, output = haulwork("run", THINGS, "--db", database_url)
    assert (status, "paging-cut-short" in output) == (1, True)


def test_replies_that_do_not_load_leave_the_files_to_correct(folder):
    folder.api.routes["*"] = reply([{"id": 1, "note": "a\0b"}])
    folder.from_url(status=1, says=["nothing was recorded", "things/haulwork.yaml:", "`type: json`"])
    folder.is_green()


@pytest.mark.parametrize("with_a_param", [ROWS, []])
def test_what_only_looks_like_a_cursor_is_named(folder, with_a_param):
    folder.api.routes["*"] = lambda request: reply({"data": with_a_param if request.query else ROWS, "marker": "blue"})
    folder.from_url(status=1, says=["`marker` may mean more", "`ignore`"])
    assert "pagination" not in folder.source


def test_a_full_page_without_a_sign_is_named(folder):
    folder.api.routes["*"] = reply(ROWS)
    folder.from_url("/things?limit=5", status=1, says=["`limit` may mean more"])


def by_silent(param, first=0, step=1, **beside):
    """An API that gives two records at a time, and ignores every other param."""

    def answer(request):
        sent = request.query | json.loads(request.body or "{}")
        start = max(int(sent.get(param, first)) - first, 0) * step
        return reply({"results": ROWS[start : start + 2], **beside})

    return answer


@pytest.mark.parametrize(
    "answer",
    [
        by_silent("offset", count=5),
        by_silent("skip"),
        by_silent("from"),
        by_silent("$skip", total=5, skip=0),
        by_silent("page", first=1, step=2),
        by_silent("page", first=0, step=2),
    ],
)
def test_the_usual_params_are_tried(folder, answer):
    folder.api.routes["*"] = answer
    folder.from_url(says=["It pages by", "merge leaves deleted records"])
    folder.is_green().says("5 rows")


def test_more_records_that_cannot_all_be_read_are_a_failure(folder):
    folder.api.routes["*"] = lambda request: reply(ROWS[:3] if request.query.get("page", "1") == "1" else ROWS[3:])
    folder.from_url(status=1, says=["{type: page_number}` was tried, but", "equals the one before"])


def test_the_status_past_the_end_of_a_long_list_is_found(folder, haulwork, database_url):
    def answer(request):
        number = int(request.query.get("page", 1))
        return reply([{"id": number}]) if number <= 27 else reply(status=404)

    folder.api.routes["*"] = answer
    folder.from_url(says=["end_status: [404]"])
    status, output = haulwork("run", THINGS, "--db", database_url)
    assert (status, "27 added" in output) == (0, True)


def test_a_param_that_filters_is_not_taken_for_paging(folder):
    folder.api.routes["*"] = lambda request: reply(ROWS[3:] if request.query else ROWS[:3])
    folder.from_url(says=["shows no next page"])


def test_a_search_by_post_with_headers(folder):
    folder.api.routes["*"] = by_silent("from", total=5)
    body = {"name": "%kettle%", "shop": None, "api_key": SECRET}
    headers = ["--header", "X-Api-Version: 3", "-H", f"Authorization: Token {SECRET}2"]
    output = folder.from_url("/things", "--json", json.dumps(body), *headers, says=["in: body", "Export WEB_TOKEN"])
    first = folder.api.seen[0]
    assert (first.method, json.loads(first.body), first.headers["Content-Type"]) == ("POST", body, "application/json")
    assert (first.headers["X-Api-Version"], first.headers["Authorization"]) == ("3", f"Token {SECRET}2")
    assert (SECRET in output, folder.holds(SECRET)) == (False, False)
    folder.is_green().says("5 rows")


def test_a_body_from_a_file_keeps_its_nulls(folder):
    folder.project.write(files={"/body.json": {"shop": None, "least": 1.5}})
    folder.api.routes["*"] = reply(ROWS)
    folder.from_url("/things", "--json", "@body.json")
    assert folder.source["body"] == json.loads(folder.api.seen[0].body) == {"shop": None, "least": 1.5}


def test_rows_without_a_key_are_not_doubled(folder, haulwork, database_url):
    folder.api.routes["*"] = reply([{"colour": "red"}, {"colour": "blue"}])
    folder.from_url(says=["There is no key"])
    for _ in range(2):
        assert haulwork("run", THINGS, "--db", database_url)[0] == 0
    with connect(database_url) as database:
        assert database.execute("SELECT count(*) FROM raw.things").fetchall() == [(2,)]


def echoing(request):
    first = "page" not in request.query
    link = f"{request.target}{'&' if request.query else '?'}page=2" if first else None
    return reply({"data": [{"id": int(first), "asked": request.target}], "next": link})


@pytest.mark.parametrize(
    ("url", "variable"),
    [
        (f"http://HOST/things?api_key={SECRET}", "WEB_API_KEY"),
        (f"http://HOST/things?a=1&client_secret={SECRET}&token={SECRET}x", "WEB_CLIENT_SECRET"),
        (f"http://me:{SECRET}@HOST/things", "WEB_PASSWORD"),
        (f"http://HOST/ghp_{SECRET}0000/things", "WEB_SECRET"),
    ],
)
def test_a_secret_in_the_url_is_sent_and_reaches_no_file(folder, url, variable):
    folder.api.routes["*"] = echoing
    output = folder.new("--url", url.replace("http://HOST", folder.api.url).replace("HOST", folder.api.url[7:]))
    first = folder.api.seen[0]
    assert SECRET in first.target or first.headers["Authorization"].startswith("Basic ")
    assert (f"Export {variable}" in output, SECRET in output, folder.holds(SECRET)) == (True, False, False)
    folder.is_green()


def test_the_users_own_variable_stands_for_its_secret(folder, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", SECRET)
    folder.api.routes["*"] = reply(ROWS)
    folder.from_url(f"/bot{SECRET}/things")
    assert (folder.source["path"], folder.holds(SECRET)) == ("/bot%MY_TOKEN%/things", False)


def test_a_bearer_token(folder, monkeypatch):
    folder.api.routes["*"] = lambda request: reply([{"id": 1, "seen": request.headers["Authorization"]}])
    folder.from_url("/things", "--token-env", "WEB_AUTH", status=2, says=["is not set"])
    monkeypatch.setenv("WEB_AUTH", SECRET)
    assert SECRET not in folder.from_url("/things", "--token-env", SECRET, status=2)
    folder.from_url("/things", "--token-env", "WEB_AUTH")
    assert folder.read("route.yaml")["web"]["auth"] == {"method": "bearer", "token": "%WEB_AUTH%"}
    assert (folder.api.seen[0].headers["Authorization"], folder.holds(SECRET)) == (f"Bearer {SECRET}", False)


def test_the_query_is_sent_as_it_was_given(folder):
    folder.api.routes["*"] = reply(ROWS)
    folder.from_url("/a%20b/%C3%B5?q=x%26y%20z&t=1&t=2&on=007&raw=%7B%7B%20x%20%7D%7D&v=%25HOME%25&flag#top")
    path, _, query = folder.api.seen[0].target.partition("?")
    assert path == "/a%20b/%C3%B5"
    assert sorted(query.split("&")) == sorted(
        ["q=x%26y%20z", "t=1", "t=2", "on=007", "raw=%7B%7B%20x%20%7D%7D", "v=%25HOME%25", "flag"]
    )


def test_an_alias_that_exists_is_used_with_its_auth(folder, monkeypatch):
    monkeypatch.setenv("WEB_URL", folder.api.url)
    monkeypatch.setenv("WEB_TOKEN", SECRET)
    alias = {"url": "%WEB_URL%/v1/", "params": {"lang": "et"}, "auth": {"method": "bearer", "token": "%WEB_TOKEN%"}}
    route = {"runner": "haulwork", "root": {"url": "%WEB_URL%"}, "v1": alias}
    folder.project.write(files={"/routes/web/route.yaml": route})
    folder.api.routes["/v1/things"] = reply(ROWS)
    folder.from_url("/v1/things?a=1")
    assert (folder.source["api"], folder.source["path"], folder.read("route.yaml")) == ("v1", "/things", route)
    request = folder.api.seen[0]
    assert (request.query, request.headers["Authorization"]) == ({"a": "1", "lang": "et"}, f"Bearer {SECRET}")


@pytest.mark.parametrize("style", ["# mine\nrunner: haulwork\nweb: ALIAS", "{runner: haulwork, web: ALIAS}  # mine\n"])
def test_another_alias_gets_none_of_its_neighbours_auth(folder, style):
    alias = {"url": f"{folder.api.url}/v1", "auth": {"method": "bearer", "token": "%WEB_TOKEN%"}}
    folder.project.write(files={"/routes/web/route.yaml": style.replace("ALIAS", json.dumps(alias))})
    folder.api.routes["*"] = reply(ROWS)
    folder.from_url("/v10/things")
    assert folder.read("route.yaml") == {"runner": "haulwork", "web": alias, "web_2": {"url": folder.api.url}}
    assert ("Authorization" in folder.api.seen[0].headers, folder.holds("# mine")) == (False, True)


def test_a_dapu_route_gets_only_dapus_keys(folder):
    folder.project.write(files={"/routes/web/route.yaml": {"web": {"url": folder.api.url}}})
    folder.api.routes["*"] = reply({"count": 1, "data": [{"id": 1, "updated_at": "2026-01-01T00:00:00Z"}]})
    folder.from_url()
    assert (set(folder.source), set(folder.load)) == (
        {"api", "path", "retry"},
        {"do", "origin", "extract", "cols", "pkcols"},
    )
    folder.is_green().says("1 row")


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        (reply(status=401), "--token-env"),
        (reply(body=b"<html></html>", Content_Type="text/html"), "HTML"),
        (reply({"error": "no such list"}), "no such list"),
    ],
)
def test_a_refusal_leaves_every_file_as_it_was(folder, answer, said):
    before = folder.project.write(files={"/routes/web/route.yaml": "runner: haulwork\n"}).contents()
    folder.api.routes["*"] = answer
    folder.from_url(status=1, says=[said, "nothing was written"])
    assert (folder.project.contents(), (folder.project.root / "routes/web/raw").exists()) == (before, False)


@pytest.mark.parametrize(
    "words",
    [
        ["things", "--url", "URL"],
        ["web.raw.Things", "--url", "URL"],
        ["web/...raw.things", "--url", "URL"],
        [THINGS],
        [THINGS, "--url", "URL", "--json", "{state: open}"],
        [THINGS, "--url", "URL", "--json", "@absent.json"],
        [THINGS, "--url", "URL", "--header", "no colon"],
        [THINGS, "--url", "example.com/things"],
        [THINGS, "--url", "URL", "--openapi", "api.yaml"],
        [THINGS, "--openapi", "absent.yaml", "--operation", "x"],
    ],
)
def test_a_wrong_command(folder, haulwork, words):
    status, output = haulwork("new", *(folder.api.url if word == "URL" else word for word in words))
    assert (status, folder.api.seen, (folder.project.root / "routes").exists()) == (2, [], False), output


@pytest.mark.parametrize("other", [THINGS, "shop.raw.things"])
def test_a_task_or_table_that_exists_is_a_wrong_command(folder, haulwork, other):
    folder.api.routes["*"] = reply(ROWS)
    assert haulwork("new", other, "--url", folder.api.url)[0] == 0
    before = folder.project.contents()
    folder.from_url(status=2, says=[other])
    assert folder.project.contents() == before


def document(parameters=(), beside=(), **more):
    thing = {"required": ["id"], "properties": {"id": {"type": "integer"}, "title": {"type": "string"}}}
    schema = {"type": "object", "properties": {"data": {"type": "array", "items": thing}, **dict(beside)}}
    get = {
        "operationId": "listThings",
        "parameters": [{"in": "query", "schema": {"type": "string"}, **parameter} for parameter in parameters],
        "responses": {"200": {"content": {"application/json": {"schema": schema}}}},
    }
    paths = {"/things": {"get": get, "post": get | {"operationId": "addThing"}}}
    return {"openapi": "3.0.3", "servers": [{"url": "https://web.example.com/v1"}], "paths": paths, **more}


FROM_DOCUMENT = ("--openapi", "api.yaml", "--operation", "listThings")


@pytest.mark.parametrize(
    ("parameter", "beside", "paging"),
    [
        ({"name": "q"}, {}, None),
        ({"name": "q"}, {"next": {"type": "string", "format": "uri"}}, {"type": "next_url", "next_url_path": "next"}),
        (
            {"name": "pageToken"},
            {"nextPageToken": {"type": "string"}},
            {"type": "cursor", "cursor_path": "nextPageToken", "cursor_param": "pageToken"},
        ),
        (
            {"name": "skip"},
            {"total": {"type": "integer"}},
            {"type": "offset", "offset_param": "skip", "total_path": "total"},
        ),
        (
            {"name": "page", "schema": {"type": "integer", "default": 0}},
            {},
            {"type": "page_number", "page_param": "page", "start_page": 0},
        ),
    ],
)
def test_from_a_document(folder, parameter, beside, paging):
    folder.project.write(files={"/api.yaml": document([parameter], beside)})
    folder.new(*FROM_DOCUMENT)
    assert (folder.source["records_path"], folder.source.get("pagination")) == ("data", paging)
    assert folder.read("route.yaml") == {"runner": "haulwork", "web": {"url": "https://web.example.com/v1"}}
    assert folder.read("raw/things/haulwork.test.yaml") == {"contract": {"optional": ["title"]}}
    folder.is_green()


def test_a_document_that_does_not_show_how_to_page(folder):
    folder.project.write(files={"/api.yaml": document([{"name": "cursor"}])})
    output = folder.new(*FROM_DOCUMENT, says=["the paging could not be worked out", "`cursor`"])
    assert output.lower().count("add `pagination`") == 1


def test_what_an_operation_requires_is_supplied(folder):
    required = [{"name": "shopId", "required": True}, {"name": "n", "required": True, "schema": {"default": 5}}]
    schemes = {"securitySchemes": {"key": {"type": "apiKey", "in": "header", "name": "X-Key"}}}
    folder.project.write(files={"/api.yaml": document(required, components=schemes, security=[{"key": []}])})
    folder.new(*FROM_DOCUMENT, says=["WEB_API_KEY, WEB_SHOP_ID"])
    assert folder.source["params"] == {"shopId": "%WEB_SHOP_ID%", "n": 5}
    assert folder.read("route.yaml")["web"]["auth"]["name"] == "X-Key"
    folder.is_green()


def test_a_document_at_a_url_is_saved_and_no_data_is_asked_for(folder):
    folder.api.routes["/docs/api.json"] = reply(document(servers=[{"url": "/v2"}]))
    folder.new("--openapi", f"{folder.api.url}/docs/api.json?token={SECRET}", "--operation", "/things")
    assert [request.path for request in folder.api.seen] == ["/docs/api.json"]
    assert (folder.read("route.yaml")["web"], folder.holds(SECRET)) == ({"url": f"{folder.api.url}/v2"}, False)
    folder.is_green()


@pytest.mark.parametrize(
    ("words", "said"),
    [(["--operation", "addThing"], "is a POST"), (["--operation", "listThing"], "`listThings`?"), ([], "listThings")],
)
def test_a_wrong_operation(folder, words, said):
    folder.project.write(files={"/api.yaml": document()})
    folder.new("--openapi", "api.yaml", *words, status=2, says=[said])

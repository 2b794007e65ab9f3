"""2xx replies that report an error, or a next page that nothing asks for."""

import pytest
from kit import OWN, SIMPLE, TWO, URL, col, fake, fetch, load, repeat, reply, scenario, task

BY_PARAM = load(col("id", "int", "n", "params"), col("name"), index=True)
FROM_RESULTS = load(col("id", "int", origin="extract"), col("name", origin="extract"), extract="results")
ONE = {"id": 1, "name": "a"}
LARGE = [{"id": n, "name": "x" * 100} for n in range(1000)]


def each(*values):
    return scenario(*(fake(value, f"/items/{n}") for n, value in enumerate(values, 1)))


@pytest.mark.parametrize(
    ("beside", "said"),
    [
        ({"errors": [{"message": "name service is down"}]}, "name service is down"),
        ({"error": "quota", "large": LARGE}, "quota"),
        ({"ok": False, "why": "locked"}, "locked"),
        ({"success": False}, "`success` is false"),
    ],
)
def test_error_beside_the_data(project, beside, said):
    project.run(task=SIMPLE, test=scenario(fake(ONE | beside))).fails("s::1-restapi", "[error-reply]", said)


def test_what_is_no_error(project):
    calm = ONE | {"errors": [], "error": {"code": 0, "message": ""}, "ok": True, "success": None, "job": {"error": "x"}}
    project.run(task=SIMPLE, test=scenario(fake(calm))).is_quiet()
    project.run(test=scenario(fake([ONE | {"error": "in a record"}]))).is_quiet()
    project.run(test=scenario(fake(ONE | {"error": "x"})) | {"ignore": ["error-reply"]}).is_quiet()


def test_a_field_that_is_read_is_data(project):
    project.write(route=OWN, test=scenario(fake({"errors": TWO}), row_count=2))
    project.run(task=task(fetch(records_path="errors"), load())).is_quiet()
    elsewhere = task(FROM_RESULTS | {"extract": "errors", "origin": {"file": "r.json", "dir": "shop.public.items"}})
    project.write(files={"/routes/shop/public/other/haulwork.yaml": elsewhere}, test=scenario(fake({"errors": TWO})))
    project.run(task=task(fetch())).is_green()


def test_only_error_path_makes_an_error_tolerable(project):
    actions = task(repeat(1, 2, 3, continue_on_error=True), BY_PARAM)
    project.write(task=actions, test=each(ONE, {"error": {"text": "locked"}}, ONE | {"error": {"hint": "old"}}))
    project.run().fails("s::1-restapi", "[error-reply]", "set `runner: haulwork` and add `error_path: error`")
    run = project.run(route={"runner": "haulwork", "shop": {"url": URL, "error_path": "error.text"}})
    assert run.says("/items/2 failed: locked", "2 rows")["s::1-restapi"] == "xfailed"


def test_a_reply_unlike_the_others(project):
    busy = {"message": "busy"}
    project.write(task=task(repeat(1, 2, 3, continue_on_error=True), BY_PARAM))
    project.run(test=each(busy, busy, ONE)).fails("s::1-restapi", "/items/1 shares no field", "its fields: message")
    project.run(test=each(ONE, {}, {"id": 3})).is_quiet()
    project.run(task=task(repeat(1, 2)), test=each(ONE, {"count": 1})).is_quiet()
    whole = load(col("id", "int", "n", "params"), col("whole", "jsonb", "@"), index=True)
    project.run(task=task(repeat(1, 2, 3), whole), test=each(busy, ONE, ONE)).fails("s::1-restapi", "/items/1 shares")


def test_replies_keyed_by_id_share_nothing_and_are_fine(project):
    by_key = load(col("id", "int", "[0]", "extract"), col("name", data="[1]", origin="extract"), index=True)
    actions = task(repeat(1, 2), by_key | {"extract": "items(@)"})
    project.run(route=OWN, task=actions, test=each({"1": "a"}, {"2": "b"})).is_quiet()


def test_null_is_a_failed_request(project):
    project.run(task=SIMPLE, test=scenario(fake(None))).fails("s::1-restapi", "is null")


@pytest.mark.parametrize(
    ("listed", "said"),
    [
        ({"json": {"results": TWO, "next": f"{URL}/items?page=2"}}, "type: next_url, next_url_path: next"),
        ({"json": {"results": LARGE, "@odata.nextLink": "/2"}}, 'next_url_path: "\\"@odata.nextLink\\""'),
        ({"json": {"results": TWO, "links": [{"rel": "next", "href": "/2"}]}}, "links[?rel == 'next'].href"),
        ({"json": {"results": TWO, "meta": {"nextCursor": "a"}}}, "cursor_path: meta.nextCursor"),
        ({"json": {"results": TWO, "has_more": True}}, "has_more_path: has_more"),
        ({"json": {"results": TWO}, "headers": {"Link": "<?p=2>; rel=next"}}, "next_url_header: Link"),
        ({"json": {"results": TWO}, "status": 206}, "the status 206"),
    ],
)
def test_a_next_page_that_is_never_asked_for(project, listed, said):
    run = project.run(task=task(fetch(), FROM_RESULTS), test=scenario({"reply": listed}))
    run.fails("s::1-restapi", "[paging-cut-short]", "or set `runner: haulwork` and add `pagination", said)


def test_what_names_no_next_page(project):
    page = {"results": TWO, "next": None, "next_update": "/soon", "next_cursor": "a", "has_more": False}
    listed = {"json": page, "status": 206, "headers": {"Content-Range": "items 0-1/2", "Link": "</a>; rel=prev"}}
    project.run(task=task(fetch(), FROM_RESULTS), test=scenario({"reply": listed})).is_quiet()
    album = ONE | {"next": "/albums/2", "tracks": {"items": TWO, "next": "/tracks?page=2"}}
    project.run(task=SIMPLE, test=scenario(fake(album))).is_quiet()
    project.run(test=scenario(fake(album | {"next": "/albums?page=2"}))).fails("s::1-restapi", "never asked for")


@pytest.mark.parametrize(
    ("path", "next_page"),
    [
        ("/items?page={{ n }}&sort=id", "/elsewhere?per_page=30&page={}"),
        ("/items/page/{{ n }}", "/items/page/{}"),
        ("/items?p={{ n }}", None),
    ],
)
def test_a_repeat_may_walk_the_pages(project, api, path, next_page):
    def page(request):
        number = int(request.query.get("page") or request.query.get("p") or request.path[-1])
        more = {"next": next_page.format(number + 1)} if next_page else {"has_more": True}
        return reply({"results": [{"id": number, "name": "a"}], **(more if number < 3 else {})})

    def run(*numbers, limit=0):
        actions = task(repeat(*numbers, path=path), FROM_RESULTS | {"origin": BY_PARAM["origin"]})
        return project.run("--haulwork-live", f"--haulwork-limit={limit}", task=actions)

    api.routes["*"] = page
    run(3, 1, 2).is_quiet()
    run(1, 2, 3, limit=2).is_quiet()
    run(1, 2).fails("live::1-restapi", "never asked for")


def test_a_repeat_over_other_things_walks_no_pages(project):
    actions = task(repeat(1, 2), FROM_RESULTS | {"origin": BY_PARAM["origin"]})
    run = project.run(task=actions, test=each({"results": TWO, "has_more": True}, {"results": TWO, "has_more": False}))
    run.fails("s::1-restapi", "never asked for", 'params: {"n": 1}')


def test_made_up_replies_report_no_error_and_no_next_page(project):
    properties = {"error": {"const": "x"}, "has_more": {"const": True}}
    schema = {"type": "object", "required": list(properties), "properties": properties | {"results": {}}}
    project.run(task=task(fetch(), FROM_RESULTS), test={"contract": {"response_schema": schema}}).is_green()


def test_error_path_fails_a_login(project):
    alias = {"url": URL, "error_path": "fault", "auth": {"method": "session", "login": {"path": "/in"}}}
    test = scenario(fake({"fault": "wrong password"}, "/in"))
    run = project.run(route={"runner": "haulwork", "shop": alias}, task=SIMPLE, test=test)
    run.fails("s::1-restapi", "/in failed: wrong password")

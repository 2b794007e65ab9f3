"""Totals, next pages and refusals in the shapes that real APIs give them, and in shapes that only look alike."""

import json

import pytest
from kit import CURSOR, OWN, URL, col, fake, fetch, load, repeat, scenario, task

from pytest_haulwork.http.messages import Reply, Request
from pytest_haulwork.http.paging.envelope import envelope_at
from pytest_haulwork.http.paging.unpaged import KnownParams, is_complete, propose_pagination

ROWS = [{"id": 1}, {"id": 2}]
MERGE = load(col("id", "int"))
REPLACE = MERGE | {"strategy": "replace"}
MAY_BE_EMPTY = {"min_rows": 0}
OFFSET = {"type": "offset"}
SHARDS = {"total": 5, "successful": 5, "failed": 0}


def read_once(project, path, value, headers=None, **source):
    test = scenario({"reply": {"json": value, "headers": headers}}, contract=MAY_BE_EMPTY)
    return project.run(route=OWN, task=task(fetch(records_path=path, **source), MERGE), test=test)


def read_pages(project, pagination, *values, loader=MERGE, **expect):
    test = scenario({"reply": [{"json": value} for value in values]}, **expect)
    return project.run(route=OWN, task=task(fetch(records_path="items", pagination=pagination), loader), test=test)


def envelope_of(path, value):
    return envelope_at(Request("GET", URL, {}), Reply(200, [], json.dumps(value).encode()), path)


def page(*ids, **beside):
    return {"items": [{"id": number} for number in ids], **beside}


PAGES_OF_MORE = {
    "jira": ("issues", {"startAt": 0, "maxResults": 2, "total": 310, "issues": ROWS}),
    "openalex": ("results", {"meta": {"count": 310, "page": 1, "per_page": 2}, "results": ROWS, "group_by": []}),
    "world bank": ("[1]", [{"page": 1, "pages": 155, "per_page": "2", "total": 310}, ROWS]),
    "ckan datastore": ("result.records", {"success": True, "result": {"records": ROWS, "limit": 2, "total": 310}}),
    "solr": (
        "response.docs",
        {"responseHeader": {"status": 0}, "response": {"numFound": 310, "start": 0, "docs": ROWS}},
    ),
    "spring": ("content", {"content": ROWS, "page": {"size": 2, "totalElements": 310, "totalPages": 155, "number": 0}}),
    "laravel": ("data", {"data": ROWS, "meta": {"current_page": 1, "last_page": 310, "links": [{"label": "1"}]}}),
    "cloudflare": ("result", {"result": ROWS, "result_info": {"page": 1, "count": 2, "total_count": 310}}),
    "openfda": ("results", {"meta": {"results": {"skip": 0, "limit": 2, "total": 310}}, "results": ROWS}),
    "algolia": ("hits", {"hits": ROWS, "nbHits": 310, "page": 0, "nbPages": 155, "hitsPerPage": 2}),
    "arcgis": ("features", {"features": ROWS, "exceededTransferLimit": True}),
    "a total named after its list": ("users", {"users": ROWS, "totalUsers": 310, "limit": 2}),
    "none came": ("items", {"items": [], "offset": 0, "total": 310}),
    "a number under next": ("items", {"items": ROWS, "next": 310}),
    "a relative link": ("items", {"items": ROWS, "nextLink": "items?$skip=2"}),
    "no end yet": ("results", {"results": ROWS, "endOfRecords": False}),
    "a link under another name": ("items", {"items": ROWS, "nextBatchUrl": "/items?from=310"}),
}
TOTALS_ALONE = {
    "github search": ("items", {"total_count": 310, "incomplete_results": False, "items": ROWS}),
    "one list of two": ("commits", {"total_commits": 310, "commits": ROWS, "files": [{"id": 1}]}),
    "odata": ("value", {"@odata.count": 310, "value": ROWS}),
    "ckan search": ("result.results", {"success": True, "result": {"count": 310, "facets": {}, "results": ROWS}}),
    "elasticsearch": (
        "hits.hits",
        {"_shards": SHARDS, "hits": {"total": {"value": 310, "relation": "eq"}, "hits": ROWS}},
    ),
    "inside a record": ("repo.issues.nodes", {"repo": {"id": 7, "issues": {"totalCount": 310, "nodes": ROWS}}}),
    "graphql": ("data.orders.nodes", {"data": {"orders": {"totalCount": 310, "nodes": ROWS}}}),
}
DOUBTS = {
    "square": ({"items": ROWS, "cursor": "9hT2"}, None, "a value in `cursor`"),
    "a marker in the envelope": ({"items": ROWS, "meta": {"marker": 7}}, None, "`meta.marker`"),
    "airtable": ({"items": ROWS, "offset": "itr1/rec2"}, None, "cursor_path: offset"),
    "a count of the page": ({"items": ROWS, "count": 2, "cursor": "9hT2"}, None, "`cursor`"),
    "a full page": ({"items": ROWS, "offset": 0, "limit": 2}, None, "as its `limit` allows, 2"),
    "all that was asked for": (ROWS, {"per_page": 2}, "as its `per_page` allows, 2"),
}
WHOLE_READS = {
    "a cursor on the last page": ("items", {"items": ROWS, "cursor": "a", "has_more": False}),
    "a total on the last page": ("items", {"items": ROWS, "total": 900, "has_more": False}),
    "a cursor at the total": ("items", {"items": ROWS, "cursor": "a", "limit": 2, "total": 2}),
    "a full page with no next": ("items", {"items": ROWS, "limit": 2, "next": None}),
    "a short page": ("items", {"items": ROWS, "limit": 3, "offset": "0", "cursor": ""}),
    "a time zone": ("items", {"items": ROWS, "offset": "+02:00"}),
    "a record's own fields": ("lines", {"id": 7, "item_count": 9, "limit": 2, "marker": "red", "lines": ROWS}),
    "a record around the list": ("cart.lines", {"uuid": "a", "total": 900, "cart": {"lines": ROWS}}),
    "django rest framework": ("results", {"count": 2, "next": None, "previous": None, "results": ROWS}),
    "stripe": ("data", {"object": "list", "url": "/v1/customers", "has_more": False, "data": ROWS}),
    "slack": (
        "members",
        {"ok": True, "members": ROWS, "cache_ts": 1498777272, "response_metadata": {"next_cursor": ""}},
    ),
    "elasticsearch": ("hits.hits", {"took": 30, "_shards": SHARDS, "hits": {"total": {"value": 2}, "hits": ROWS}}),
    "world bank": ("[1]", [{"page": 1, "pages": 1, "per_page": 50, "total": 2}, ROWS]),
    "linkedin": ("elements", {"elements": ROWS, "paging": {"count": 10, "start": 0, "total": 2}}),
    "github graphql": ("repo.issues.nodes", {"repo": {"stars": {"totalCount": 310}, "issues": {"nodes": ROWS}}}),
    "a rate limit": ("items", {"items": ROWS, "meta": {"rate_limit": {"limit": 60, "total": 5000}}}),
    "usage": ("data", {"data": ROWS, "usage": {"total_tokens": 310}, "summary": {"total": 310}}),
    "money": ("items", {"items": ROWS, "total": 310.5, "totalAmount": 900, "totalValue": 900}),
    "an invoice": ("lines", {"id": 7, "number": 12, "total": 900, "lines": ROWS}),
    "a disk image": ("regions", {"id": 7, "size": 650, "total_size": 1300, "regions": ROWS}),
    "another list's total": ("included", {"total": 3, "data": [*ROWS, {"id": 3}], "included": ROWS}),
    "datatables": ("data", {"recordsTotal": 57, "recordsFiltered": 2, "data": ROWS}),
    "a total of other things": ("users", {"users": ROWS, "totalGroups": 310, "view_count": 310, "limit": 5}),
    "a filter": ("items[?id > `1`]", {"items": ROWS, "total": 2, "limit": 50}),
    "a next offset at the end": ("items", {"items": ROWS, "total": 2, "next": 2}),
    "a next time": ("items", {"items": ROWS, "next_update": "2026-01-01", "nextcloud_url": "https://c.example.com"}),
    "an empty list on one page": ("items", {"items": [], "page": 1, "pages": 1}),
}
REFUSALS = {
    "google maps": {"status": "OVER_QUERY_LIMIT"},
    "google maps with text": {"status": "UNKNOWN", "error_message": "No calls are left today"},
    "jira": {"errorMessages": ["The field does not exist"]},
    "coinmarketcap": {"status": {"error_code": 1008, "error_message": None}},
    "a status in the envelope": {"meta": {"code": 429}},
    "newsapi": {"code": "rateLimited"},
    "wechat": {"errcode": 40013},
    "overpass": {"remark": "runtime error: Query timed out"},
    "elasticsearch": {"timed_out": True},
    "a message": {"message": "API rate limit exceeded"},
    "no key": {"error_message": "No API key found"},
    "a false status": {"status": False},
    "flickr": {"stat": "fail"},
    "a nested verdict": {"header": {"success": False}},
}
QUIET_DAYS = {
    "google maps": {"status": "ZERO_RESULTS"},
    "wechat": {"errcode": 0, "errmsg": "ok"},
    "coinmarketcap": {"status": {"error_code": 0, "error_message": None, "credit_count": 1}},
    "etherscan": {"status": "0", "message": "No transactions found"},
    "not found": {"code": 404, "errorMessage": "No matching records"},
    "no error": {"status": 200, "message": "Completed without errors", "errorCode": "NO_ERROR"},
    "a notice": {"message": "Results are limited to 1000 rows", "error_count": 0},
    "a message beside success": {"status": "OK", "message": "No failed payments today"},
    "a failed payment": {"id": 7, "status": "failed", "failure_message": "card declined"},
    "something else has failed": {"last_import": {"status": "failed"}},
}


@pytest.mark.parametrize("shape", PAGES_OF_MORE)
def test_a_first_page_of_many_is_an_error(project, shape):
    read_once(project, *PAGES_OF_MORE[shape]).fails("s::1-restapi", "[paging-cut-short]", "add `pagination: {")


@pytest.mark.parametrize("shape", TOTALS_ALONE)
def test_a_total_alone_is_an_error(project, shape):
    read_once(project, *TOTALS_ALONE[shape]).fails("s::1-restapi", "says 310, but only 2 items came [paging-cut-short]")


@pytest.mark.parametrize("shape", DOUBTS)
def test_a_doubt_warns_and_replace_refuses_the_read(project, shape):
    value, params, said = DOUBTS[shape]
    actions = task(fetch(records_path="items" if isinstance(value, dict) else "@", params=params), REPLACE)
    run = project.run(route=OWN, task=actions, test=scenario(fake(value)))
    assert (
        run.fails("s::2-json", said, "[paging-cut-short]", "the read may have a next page")["s::1-restapi"] == "passed"
    )


def test_a_limit_in_a_form_raises_a_doubt(project):
    actions = task(fetch(method="POST", body={"limit": 2}), REPLACE)
    project.run(route=OWN, task=actions, test=scenario(fake(ROWS))).fails("s::2-json", "as its `limit` allows, 2")


def test_asking_for_the_latest_record_raises_no_doubt(project):
    actions = task(fetch(params={"sort": "-id", "limit": 1}), REPLACE)
    project.run(route=OWN, task=actions, test=scenario(fake(ROWS[:1]))).is_quiet()


def test_ignore_overrules_a_doubt(project):
    test = scenario(fake(page(1, cursor="a"))) | {"ignore": ["paging-cut-short"]}
    project.run(route=OWN, task=task(fetch(records_path="items"), REPLACE), test=test).is_quiet()


@pytest.mark.parametrize(
    ("pages", "status"),
    [
        ([page(1, 2), page(3)], "passed"),
        ([page(1, 2, total=4), page(3, 4, total=4)], "passed"),
        ([page(1, 2), page(3, 4)], "failed"),
    ],
)
def test_a_repeat_of_full_pages_must_come_to_an_end(project, pages, status):
    fetching = repeat(1, 2, path="/items?limit=2&page={{ n }}", source={"records_path": "items"})
    actions = task(fetching, load(col("id", "int"), index=True, strategy="replace"))
    run = project.run(route=OWN, task=actions, test=scenario({"reply": [{"json": value} for value in pages]}))
    assert run["s::2-json"] == status


@pytest.mark.parametrize("shape", WHOLE_READS)
def test_a_whole_read_is_quiet(project, shape):
    headers = {"X-RateLimit-Limit": 60, "X-Nextjs-Matched-Path": "/api/items", "X-Request-Count": 310}
    read_once(project, *WHOLE_READS[shape], headers=headers).is_green().never_says("paging-cut-short")


def test_a_total_in_a_header(project):
    run = read_once(project, "@", ROWS, headers={"X-Total": 310, "X-Per-Page": 2})
    run.fails("s::1-restapi", "the header `X-Total`", "says 310")


def test_a_total_is_held_against_all_of_a_large_reply(project):
    records = [{"id": number, "text": "x" * 100} for number in range(300)]
    from_items = load(col("id", "int", origin="extract"), extract="items")
    test = scenario(fake({"total": 300, "limit": 500, "items": records}))
    project.run(route=OWN, task=task(fetch(), from_items), test=test).is_quiet()


@pytest.mark.parametrize(("beside", "status"), [({"offset": 0}, "failed"), ({}, "passed")])
def test_a_reply_that_is_stored_whole_may_be_a_first_page(project, beside, status):
    whole = load(col("body", "jsonb", "@"), pkcols=[], strategy="append")
    run = project.run(route=OWN, task=task(fetch(), whole), test=scenario(fake(page(1, total=310, **beside))))
    assert run.never_says("HaulworkWarning")["s::1-restapi"] == status


def test_an_echo_of_a_param_is_no_sign(project):
    read_once(
        project, "items", {"count": 50, "status": "failed", "items": []}, params="count=50&status=failed"
    ).is_green().never_says("paging-cut-short")


@pytest.mark.parametrize(
    ("path", "beside"),
    [("/items?page={{ n }}", lambda n: {}), ("/items/{{ n }}", lambda n: {"offset": 2 * n - 2})],
    ids=["by the requests", "by the replies"],
)
@pytest.mark.parametrize(("total", "status"), [(4, "passed"), (6, "failed")])
def test_a_repeat_may_reach_the_total(project, path, beside, total, status):
    values = [page(2 * n - 1, 2 * n, total=total, limit=2, **beside(n)) for n in (1, 2)]
    actions = task(repeat(1, 2, path=path, source={"records_path": "items"}), load(col("id", "int"), index=True))
    run = project.run(route=OWN, task=actions, test=scenario({"reply": [{"json": value} for value in values]}))
    assert run["s::1-restapi"] == status


@pytest.mark.parametrize(
    ("pagination", "values", "said"),
    [
        (OFFSET, [page(1, 2, total=900), page(total=900)], "it has 2 items, but `total` says 900"),
        (CURSOR, [page(1, count=3, next="a"), page(2, count=3, next=None)], "`count` says 3"),
        ({"type": "page_number"}, [page(1, totalPages=2), page(totalPages=2)], "`totalPages` says 2"),
    ],
)
def test_a_paged_read_must_reach_a_total_that_no_key_names(project, pagination, values, said):
    read_pages(project, pagination, *values).fails("s::1-restapi", "[paging-cut-short]", said)


@pytest.mark.parametrize(
    ("pagination", "values"),
    [
        (OFFSET, [page(1, 2, count=2), page(3, count=1), page(count=0)]),
        (OFFSET, [page(1, 2, total=2), page(3, total=1), page(total=0)]),
        (CURSOR, [page(1, 2, total=3, next="a"), page(3, total=4)]),
        (CURSOR, [page(1, 2, total=3, next="a"), page(3, total=1)]),
        (CURSOR, [page(1, pages=4, next="a"), page(next="b"), page(next="c"), page(2, 3, pages=4)]),
        ({"type": "page_number", "start_page": 2}, [page(3, 4, total=5), page(5, total=5), page(total=5)]),
    ],
    ids=["page's count", "page's total", "grows", "counts down", "empty pages", "starts later"],
)
def test_totals_that_leave_nothing_open(project, pagination, values):
    read_pages(project, pagination, *values, loader=REPLACE, row_count=3).is_quiet()


@pytest.mark.parametrize("beside", [{"count": 2, "total": 4}, {"count": 2, "pages": 2}, {"totalPages": 2}], ids=str)
def test_a_named_total_that_counts_something_else_ends_no_read(project, beside):
    pagination = {"type": "page_number", "total_path": next(iter(beside))}
    values = [page(1, 2, **beside), page(3, 4, **beside), page()]
    read_pages(project, pagination, *values, loader=REPLACE, row_count=4).is_green().says("correct `total_path`")


def test_a_count_of_the_page_beside_a_cursor_ends_no_read(project):
    pagination = {"type": "cursor", "cursor_path": "next", "total_path": "count"}
    values = [page(1, 2, count=2, next="a"), page(3, count=1, next=None)]
    read_pages(project, pagination, *values, loader=REPLACE, row_count=3).is_green().says("correct `total_path`")


def test_a_right_count_may_stand_beside_a_total_of_other_items(project):
    values = [page(1, 2, count=2, total=50), page(count=2, total=50)]
    read_pages(project, OFFSET | {"total_path": "count"}, *values, loader=REPLACE, row_count=2).is_quiet()


def test_a_named_count_that_is_the_total_ends_the_read(project):
    read_pages(project, OFFSET | {"total_path": "count"}, page(1, 2, count=2, total=2), requests=1).is_quiet()


def test_ignore_overrules_a_total(project):
    test = scenario({"reply": [{"json": page(1, total=9)}, {"json": page()}]}) | {"ignore": ["paging-cut-short"]}
    project.run(route=OWN, task=task(fetch(records_path="items", pagination=OFFSET), REPLACE), test=test).is_quiet()


@pytest.mark.parametrize("pagination", [OFFSET, OFFSET | {"total_path": "total"}], ids=["found", "named"])
@pytest.mark.parametrize(
    ("second", "said"),
    [
        (page(4, total=3), "its total shrank from 4 to 3"),
        (page(total=2), "its total shrank from 4 to 2"),
        ({"items": [{"id": 4}, {"id": 1, "edited": True}], "total": 4}, "with 1 item that came twice"),
    ],
)
@pytest.mark.parametrize(("loader", "status"), [(MERGE, "passed"), (REPLACE, "failed")], ids=["merge", "replace"])
def test_a_list_that_changes_under_a_numbered_read(project, pagination, second, said, loader, status):
    run = read_pages(project, pagination, page(1, 2, total=4), second, page(total=second["total"]), loader=loader)
    assert run.says(said)["s::2-json"] == status


@pytest.mark.parametrize("last_total", [0, 3])
def test_an_empty_page_excuses_no_items_that_are_missing(project, last_total):
    run = read_pages(project, OFFSET | {"total_path": "total"}, page(1, 2, total=4), page(total=last_total))
    run.fails("s::1-restapi", "it has 2 items, but `total` says")


def test_a_key_that_the_items_share_is_no_change(project):
    values = [{"items": [{"id": n, "shop": 7}], "total": 2} for n in (1, 2)]
    shops = load(col("id", "int", "shop"))
    read_pages(project, OFFSET | {"total_path": "total"}, *values, loader=shops).is_quiet()


def test_a_cursor_that_stays_goes_on_while_its_pages_differ(project):
    values = [page(1, next="k"), page(2, next="k"), page(3, next="k"), page(next="k")]
    read_pages(project, CURSOR, *values, loader=REPLACE, row_count=3).is_quiet()


@pytest.mark.parametrize(("loader", "status"), [(MERGE, "passed"), (REPLACE, "failed")], ids=["merge", "replace"])
def test_a_cycle_is_a_partial_read_and_names_the_total(project, loader, status):
    run = read_pages(project, CURSOR, page(1, total=3, next="a"), loader=loader)
    assert run.says("for the second time, and it has 1 item, but `total` says 3")["s::2-json"] == status


def test_a_page_that_comes_again_is_not_loaded_twice(project):
    values = [{"items": [{"id": n, "read_at": at}], "next": "k"} for at, n in enumerate([1, 2, 1, 9])]
    append = MERGE | {"pkcols": [], "strategy": "append"}
    read_pages(project, CURSOR, *values, loader=append, row_count=2, requests=3).is_green().says("for the second time")


@pytest.mark.parametrize("shape", REFUSALS)
def test_a_refusal_beside_an_empty_list(project, shape):
    read_once(project, "results", {"results": [], **REFUSALS[shape]}).fails("s::1-restapi", "[error-reply]")


@pytest.mark.parametrize("shape", QUIET_DAYS)
def test_a_quiet_day(project, shape):
    read_once(project, "results", {"results": [], **QUIET_DAYS[shape]}).is_green().never_says("error-reply")


def test_a_status_beside_records_is_no_refusal(project):
    read_once(project, "results", {"results": ROWS, "status": "failed", "message": "quota is nearly used"}).is_quiet()


def test_a_refusal_does_not_pass_for_the_last_page(project):
    run = read_pages(project, OFFSET, page(1), page(status="error", message="busy"))
    run.fails("s::1-restapi", "[error-reply]", "busy")


@pytest.mark.parametrize(
    ("path", "value", "keys"),
    [
        (*PAGES_OF_MORE["jira"], {"type": "offset", "offset_param": "startAt", "total_path": "total"}),
        (*PAGES_OF_MORE["world bank"], {"type": "page_number", "page_param": "page", "total_path": "[0].total"}),
        (
            *PAGES_OF_MORE["spring"],
            {"type": "page_number", "page_param": "page", "start_page": 0, "total_path": "page.totalElements"},
        ),
        ("results", {"count": 9, "next": "/?page=2", "results": ROWS}, {"type": "next_url", "next_url_path": "next"}),
        (
            "items",
            {"nextPageToken": "a", "items": ROWS},
            {"type": "cursor", "cursor_path": "nextPageToken", "cursor_param": "pageToken"},
        ),
    ],
)
def test_pagination_is_proposed(path, value, keys):
    envelope = envelope_of(path, value)
    assert envelope.shows_more
    assert propose_pagination(envelope, KnownParams([])) == keys


@pytest.mark.parametrize("shape", ["stripe", "slack", "django rest framework", "world bank"])
def test_a_whole_read_shows_no_more_to_a_new_task(shape):
    assert envelope_of(*WHOLE_READS[shape]).shows_more is None


@pytest.mark.parametrize("beside", [{"has_more": True}, {"total": 9}, {"next_token": "a"}])
def test_pagination_is_not_guessed(beside):
    envelope = envelope_of("items", page(1, **beside))
    assert envelope.shows_more.name in beside
    assert not is_complete(propose_pagination(envelope, KnownParams([])))


def test_a_page_may_come_again_once_the_named_number_of_pages_has_come(project):
    pagination = {"type": "page_number", "total_path": "total_pages"}
    read_pages(project, pagination, page(1, 2, total_pages=1), loader=REPLACE, row_count=2).is_green()
    read_pages(project, pagination, page(1, 2, total_pages=3), loader=REPLACE).says("equals the one before")

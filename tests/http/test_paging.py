import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kit import CURSOR, KINDS, OWN, col, fake, fetch, load, repeat, reply, scenario, task

APPEND = load(col("id", "int"), pkcols=[], strategy="append")


def paged(pagination, loader=APPEND):
    return task(fetch(records_path="items", pagination=pagination), loader)


def pages(*values):
    return {"path": "/items", "reply": [{"json": value} for value in values]}


@pytest.mark.parametrize("kind", KINDS)
def test_each_record_is_loaded_exactly_once(project, api, kind):
    @settings(max_examples=8)
    @given(st.lists(st.integers(1, 6), max_size=6), st.booleans())
    def check(sizes, inside_a_repeat):
        starts = [sum(sizes[:number]) for number in range(len(sizes) + 1)]

        def page(request):
            query = request.query
            number = (
                starts.index(int(query["offset"]))
                if kind == "offset"
                else int(query.get("cursor", query.get("page", 0)))
            )
            items = [{"id": n} for n in range(starts[number], starts[number + 1])] if number < len(sizes) else []
            url = f"/items?cursor={number + 1}" if number + 1 < len(sizes) else None
            link = f'<{url}>; title="a, b"; rel="next"' if url else '</items>; rel="first"'
            return reply({"items": items, "next": url and number + 1, "url": url}, Link=link)

        api.routes["/items"] = page
        source = {"records_path": "items", "pagination": KINDS[kind]}
        definition = paged(KINDS[kind])
        if inside_a_repeat:
            definition = task(repeat(1, path="/items", source=source), APPEND | {"origin": load(index=True)["origin"]})
        total = sum(sizes)
        contract = {
            "min_rows": total,
            "max_rows": total,
            "unique": ["id"],
            "accepted_values": {"id": list(range(total))},
        }
        project.run("--haulwork-live", task=definition, test={"contract": contract}).is_quiet()

    check()


@pytest.mark.parametrize(
    ("pagination", "values", "warning"),
    [
        (CURSOR, [{"items": [{"id": 1}], "next": "a"}], "for the second time"),
        (CURSOR, [{"items": [{"id": 1}], "next_cursor": "a"}], "the first page has no `next`"),
        (CURSOR | {"has_more_path": "more"}, [{"items": [{"id": 1}], "more": True}], "no way to the next page"),
        ({"type": "page_number", "max_pages": 2}, [{"items": [{"id": 1}]}], "`max_pages` is reached"),
    ],
)
def test_stopping_early_warns_and_replace_refuses(project, pagination, values, warning):
    project.run(route=OWN, task=paged(pagination), test=scenario(pages(*values))).is_green().says(warning)
    project.run(task=paged(pagination, APPEND | {"strategy": "replace"})).fails("s::2-json", "was cut short")


def test_max_pages_is_silent_at_the_real_end(project):
    test = scenario(pages({"items": [{"id": 1}], "next": 0}, {"items": None, "next": ""}), requests=2, row_count=1)
    project.run(route=OWN, task=paged(CURSOR | {"max_pages": 2}), test=test).is_quiet()


def test_an_error_dressed_as_a_page_does_not_end_the_read(project):
    test = scenario(pages({"items": [{"id": 1}]}, {"error": "quota"}))
    project.run(route=OWN, task=paged({"type": "page_number"}), test=test).fails(
        "s::1-restapi", "has no `items`", "quota"
    )


def test_endless_pages_fail(project):
    run = project.run(route=OWN, task=paged({"type": "offset"}), test=scenario(pages({"items": [{"id": 1}]})))
    run.fails("s::1-restapi", "10,000 pages")


@pytest.mark.parametrize(
    "url",
    [
        "https://other.example.net/2",
        "http://shop.example.com/2",
        "//other.example.net",
        "https://shop.example.com:444/",
        "https://shop.example.com@other.example.net/",
    ],
)
def test_next_url_stays_on_the_origin(project, url):
    run = project.run(route=OWN, task=paged(KINDS["next_url"]), test=scenario(pages({"items": [], "url": url})))
    run.fails("s::1-restapi", "leaves the alias's origin", "1 request,")


def test_failed_page_saves_none_of_its_request(project):
    action = repeat(1, 2, source={"records_path": "items", "pagination": CURSOR}, continue_on_error=True)
    broken = {"path": "/items/1", "reply": [{"json": {"items": [{"id": 1}], "next": "a"}}, {"status": 500}]}
    test = scenario(
        broken, fake({"items": [{"id": 2}], "next": None}, "/items/2"), rows=[{"id": 2}], failed_params=[{"n": 1}]
    )
    project.run(route=OWN, task=task(action, load(col("id", "int"), index=True)), test=test).is_quiet()
    project.run(task=task(action, load(col("id", "int"), index=True, strategy="replace"))).fails(
        "s::2-json", "1 tolerated failure"
    )


@pytest.mark.parametrize(
    ("pagination", "page", "said"),
    [
        ({"type": "next_url", "next_url_header": "Lnik"}, {}, "did you mean `Link`?"),
        ({"type": "cursor", "cursor_path": "meta.cursor"}, {"paging": {"after": "a"}}, "did you mean `paging.after`?"),
        (CURSOR | {"has_more_path": "more"}, {"more": 1}, "says that there is more"),
    ],
)
def test_a_mistyped_way_on_is_not_the_end(project, pagination, page, said):
    headers = {"Link": '</2>; rel="next"'} if not page else {}
    test = scenario({"reply": {"json": {"items": [{"id": 1}], **page}, "headers": headers}})
    project.run(route=OWN, task=paged(pagination), test=test).says("[paging-cut-short]", said)


def test_a_lone_page_needs_no_cursor(project):
    project.run(
        route=OWN, task=paged(CURSOR), test=scenario(pages({"items": [{"id": 1, "next": 2}], "total": 1}))
    ).is_quiet()


def test_a_filter_ends_nothing(project):
    action = fetch(records_path="items[?id > `1`]", pagination={"type": "offset"})
    fakes = [fake({"items": items}, query={"offset": n}) for n, items in enumerate([[{"id": 1}], [{"id": 2}], []])]
    project.run(route=OWN, task=task(action, APPEND), test=scenario(*fakes, rows=[{"id": 2}])).is_quiet()


def test_a_page_in_params_is_where_the_read_starts(project):
    actions = task(fetch(records_path="items", params={"page": 0}, pagination={"type": "page_number"}), APPEND)
    project.run(route=OWN, task=actions).is_quiet()
    fakes = (fake({"items": [{"id": 1}]}, query={"page": 0}), fake({"items": []}, query={"page": 1}))
    project.run(test=scenario(*fakes, row_count=1)).is_quiet()

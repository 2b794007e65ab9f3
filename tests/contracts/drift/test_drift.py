import pytest
from kit import TWO, col, fake, fetch, load, repeat, reply, scenario, task

LIVE, RECORD = "--haulwork-live", "--haulwork-record"


@pytest.mark.parametrize(
    ("record", "breaks", "said"),
    [
        ({"id": 9.5 - 0.5, "name": None, "size": 1, "old": 1}, False, "1 row"),
        (
            {"id": 9, "name": "z", "size": "big", "added": 1},
            False,
            "`size` was a number and is now text, `old` is gone, `added` is new",
        ),
        ({"id": 9, "name": {"et": "z"}}, True, "`name` was text and is now an object; it feeds `public.items.label`"),
        ({"id": "9", "name": "z"}, False, "breaks nothing: `id` was a number and is now text"),
        ({"id": "A9", "name": "z"}, True, "`id` was a number and is now text"),
        ({"id": 9, "full_name": "z"}, True, "it is likely `full_name` now"),
        ({"id": 9, "title": "z"}, True, "it is likely `title` now"),
    ],
)
def test_drift(project, api, record, breaks, said):
    api.routes["/items"] = reply([{"id": 1, "name": "a", "size": 1, "old": 1}])
    project.run(RECORD, task=task(fetch(), load(col("id", "int"), col("label", data="name")))).is_green()
    api.routes["/items"] = reply([record])
    assert project.run(LIVE).says(said)["live::2-json"] == ("failed" if breaks else "passed")


@pytest.mark.parametrize(
    ("column", "before", "after", "said"),
    [
        (col("v", "text[]"), {"v": ["a"]}, {"v": [{"x": "a"}]}, "`v[]` was text and is now an object"),
        (col("v", data="v == `1`"), {"v": 1}, {"v": "1"}, "`v` was a number and is now text"),
        (col("v", data="name || 'x'"), {"name": "a"}, {"nom": "a"}, "likely `nom`"),
    ],
)
def test_drift_inside_lists_and_behind_defaults(project, api, column, before, after, said):
    api.routes = {"/items": reply({"id": 1, **before}), "/meta": reply([])}
    project.run(RECORD, task=task(fetch(), load(col("id", "int"), column))).is_green()
    api.routes["/items"] = reply({"id": 1, **after})
    project.run(LIVE, task=task(fetch("/meta"), fetch(), load(col("id", "int"), column))).fails("live::3-json", said)


def test_drift_in_what_paging_reads(project, api):
    actions = task(fetch(records_path="items", pagination={"type": "cursor", "cursor_path": "on"}), load())
    api.routes["/items"] = [reply({"items": TWO[:1], "on": "a"}), reply({"items": TWO[1:]})]
    project.run(RECORD, task=actions).is_green()
    api.routes["/items"] = reply({"items": [TWO[0] | {"on_sale": "no"}]})
    project.run(LIVE).is_green()
    api.routes["/items"] = reply({"items": TWO[:1], "resume": "a"})
    project.run(LIVE).fails("live::1-restapi", "`on` is gone; it feeds `cursor_path`", "likely `resume`")


def test_keys_that_a_recording_hides_are_no_drift(project, api):
    api.routes["/items"] = reply([TWO[0] | {"seen_by": {"mari@kool.example": 1}}])
    project.run(RECORD, task=task(fetch(), load())).is_green()
    project.run(LIVE).is_green().never_says("breaks nothing", "mari@")


def test_drift_behind_records_that_a_path_builds(project, api):
    actions = task(fetch(records_path="[].{id: n, name: who.name}"), load())
    api.routes["/items"] = reply([{"n": 1, "who": {"name": "a"}}])
    project.run(RECORD, task=actions).is_green()
    api.routes["/items"] = reply([{"n": 1, "who": {"full_name": "a"}}])
    project.run(LIVE).fails("live::1-restapi", "`[].who.name` is gone; it feeds `public.items.name`")


def test_the_keys_of_a_map_are_data_and_its_values_have_a_shape(project, api):
    cols = (col("id", data="[0]", origin="extract"), col("rate", "decimal", "[1].rate", "extract"))
    api.routes["/items"] = reply({"rates": {"USD": {"rate": 1.1}}})
    project.run(RECORD, task=task(fetch(), load(*cols, extract="items(rates)"))).is_green()
    api.routes["/items"] = reply({"rates": {"SEK": {"rate": 11}}})
    project.run(LIVE).is_green().never_says("drift")
    api.routes["/items"] = reply({"rates": {"SEK": {"mid_rate": 11}}})
    project.run(LIVE).fails("live::2-json", "`rates.*.rate` is gone", "likely `rates.*.mid_rate`")


def named(*names):
    return [{"id": number, "name": name} for number, name in enumerate(names)]


def compared(project, api, recorded, live, *cols, test=None, **keys):
    """Record some records, and meet others live."""
    api.routes["/items"] = reply(recorded)
    project.run(RECORD, task=task(fetch(), load(*cols, **keys)), test=test or {}).is_green()
    api.routes["/items"] = reply(live)
    return project.run(LIVE)


@pytest.mark.parametrize(
    ("recorded", "live", "is_drift"),
    [
        (named(*"abc"), named(None, None, None), True),
        (named(*"abc"), named("a", *[None] * 9), True),
        (named(*"abc"), named("a", *[None] * 8), False),
        (named(*"abc"), named(None, None), False),
        (named(*"ab"), named(None, None, None), False),
        (named(*"abc", None), named(None, None, None), False),
    ],
)
def test_a_field_that_has_gone_null(project, api, recorded, live, is_drift):
    assert ("[null-drift]" in compared(project, api, recorded, live).is_green().output) == is_drift


def test_a_field_that_nothing_reads_is_only_listed(project, api):
    run = compared(project, api, named(*"abc"), named(None, None, None), col("id", "int"))
    run.is_quiet().says("breaks nothing: `name` is now null")


def test_a_json_column_takes_any_type(project, api):
    compared(project, api, named(1), named({"a": "1"}), col("id", "int"), col("name", "jsonb")).is_quiet()


def test_a_sparse_field_may_be_absent_until_it_is_replaced(project, api):
    compared(project, api, [*named(*"abc"), {"id": 3}], [{"id": 7, "title": "a"}, {"id": 8}]).is_quiet()
    api.routes["/items"] = reply([{"id": number, "title": "a"} for number in range(3)])
    project.run(LIVE).fails("live::2-json", "`name` is gone", "likely `title`", "[field-drift]")
    project.run(LIVE, test={"ignore": ["field-drift"]}).is_quiet()


def test_new_recordings_remember_a_sparse_field(project, api):
    recording = project.task_dir / "haulwork.recorded.yaml"
    api.routes["/items"] = reply([*named("a"), {"id": 3}])
    project.run(RECORD, task=task(fetch(), load())).is_green()
    project.run(RECORD).is_green()
    assert "sparse" not in recording.read_text()  # its own records show it
    for records in (named("a"), [{"id": 3}]):
        api.routes["/items"] = reply(records)
        project.run(RECORD).is_green()
        assert 'sparse: ["name"]' in recording.read_text()
    project.run(test=scenario(fake([{"id": 1}]))).is_quiet()


def test_deletion_markers_count_on_neither_side(project, api):
    project.write({"/routes/shop/route.yaml": {"runner": "haulwork", "shop": {"url": "%SHOP_URL%"}}})
    markers = [{"id": number, "gone": True} for number in range(10, 60)]
    compared(project, api, named(*"abc") + markers, named(*"abc") + markers[:1], deleted="gone").is_quiet()
    api.routes["/items"] = reply([{"id": 9, "size": 1}])
    project.run(LIVE).fails("live::2-json", "`name` is gone")


def test_records_are_paired_by_a_key_from_the_params(project, api):
    cols = (col("id", "int", "n", "params"), col("price", "decimal"))
    api.routes = {f"/items/{n}": reply({"price": n * 100}) for n in (1, 2, 3)}
    project.run(RECORD, task=task(repeat(1, 2, 3), load(*cols, index=True))).is_green()
    api.routes = {f"/items/{n}": reply({"price": n}) for n in (1, 2, 3)}
    project.run(LIVE).is_green().says("price: 100 → 1, a hundredth in 3 of 3 records [value-drift]")
    project.run(RECORD).is_quiet().says("drift: price: 100 → 1")
    project.run(LIVE).is_quiet()


def test_records_without_a_key_are_paired_by_another_column(project, api):
    cols = (col("id", "int"), col("name"))
    run = compared(project, api, named(*"abc"), named(*"ABC")[::-1], *cols, pkcols=[], strategy="replace")
    run.says('name: "a" → "A", another letter case in 3 of 3')
    api.routes["/items"] = reply([{"id": number, "name": name} for number, name in enumerate("ABC", 7)])
    project.run(LIVE).is_quiet()


def test_hidden_values_are_neither_compared_nor_shown(project, api):
    recorded, live = named("Mari", "Mari", "Juku"), named("Zelda", "Zelda", "Quentin")
    run = compared(project, api, recorded, live, test={"live": {"redact": ["name"]}})
    run.is_quiet().never_says("Zelda", "Mari", "new values")


def test_under_half_as_many_records(project, api):
    compared(project, api, named(*"abcdefghij"), named(*"abcd")).says("only 4 records came, and the recording has 10")
    project.run(LIVE, "--haulwork-limit=1").is_quiet()


def test_a_large_load_is_sampled_but_no_odd_record_is_missed(project, api):
    many = [{"id": n, "name": "a" if n % 20 == 0 else None} for n in range(40_000, -1, -1)]
    compared(project, api, named(*"abc"), many).says("sampled records; it feeds `public.items.name` [null-drift]")
    api.routes["/items"] = reply([*many[:-9], {"id": 5, "name": {"et": "a"}}])
    project.run(LIVE).fails("live::2-json", "`name` was text and is now an object")


def test_one_late_value_of_the_columns_own_type_is_not_missed(project, api):
    run = compared(project, api, named({"et": "a"}), named(*[None] * 20_000, "a"))
    run.fails("live::2-json", "`name` was an object and is now text")


def test_fakes_are_held_to_the_api(project, api):
    api.routes["/items"] = reply(named({"et": "a"}))
    run = project.run(LIVE, task=task(fetch(), load()), test=scenario(fake(named("a"))))
    run.fails("live::2-json", "`name` was text and is now an object", "the scenario `s`")
    project.run(RECORD).is_green()
    run = project.run().is_green()
    run.says("`name` is a plain value in these fakes, and an object in the recording", "[fake-differs]")
    project.run(test=scenario(fake(named({"en": 1})))).is_quiet()


def test_a_null_on_the_way_does_not_make_a_mistyped_path_sparse(project, api):
    api.routes["/items"] = reply([{"id": 1, "team": None}, {"id": 2, "team": {"name": "a"}}])
    project.run(RECORD, task=task(fetch(), load(col("id", "int"), col("name", data="team.name")))).is_green()
    run = project.run(task=task(fetch(), load(col("id", "int"), col("name", data="team.nmae"))))
    run.fails("recorded::2-json", "did you mean `team.name`")


def test_a_tolerated_error_is_no_record(project, api):
    api.routes = {"/items/1": reply(named("a")[0]), "/items/2": reply({"error": "no such item"})}
    project.write({"/routes/shop/route.yaml": {"runner": "haulwork", "shop": {"url": "%SHOP_URL%"}}})
    fetching = repeat(1, 2, source={"error_path": "error"}, continue_on_error=True)
    project.run(RECORD, task=task(fetching, load(index=True))).says("recorded 2 requests")
    api.routes["/items/1"] = reply({"id": 0, "size": 1})
    project.run(LIVE).fails("live::2-json", "`name` is gone")


def test_csv_is_compared_by_what_its_cells_spell(project, api):
    def table(*prices):
        lines = ["id,price", *(f"{number},{price}" for number, price in enumerate(prices))]
        return reply(body="\n".join(lines).encode(), Content_Type="text/csv")

    project.write({"/routes/shop/route.yaml": {"runner": "haulwork", "shop": {"url": "%SHOP_URL%"}}})
    api.routes["/items"] = [table(100, 250, 995), table(105, 262, 1045), table(1, 2.5, 9.95), table("", "", "")]
    project.run(RECORD, task=task(fetch(), load(col("id", "int"), col("price", "decimal")))).is_green()
    project.run(LIVE).is_quiet()
    project.run(LIVE).says("a hundredth in 3 of 3")
    project.run(LIVE).says("[null-drift]")


def test_a_parent_counts_once_and_its_children_are_compared(project, api):
    def orders(total, unit):
        return [{"total": total, "lines": [{"id": number, "price": number * unit} for number in (1, 2, 3)]}]

    cols = (col("id", "int", origin="extract"), col("price", "int", origin="extract"), col("total", "int"))
    run = compared(project, api, orders(6, 1), orders(None, 100), *cols, extract="lines")
    run.says("price: 1 → 100, 100 times as much in 3 of 3").never_says("null-drift")


@pytest.mark.parametrize(("type", "is_drift"), [("int", True), ("text", False)])
def test_an_empty_text_is_null_where_its_column_stores_null(project, api, type, is_drift):
    live = [{"id": number, "name": ""} for number in (7, 8, 9)]
    run = compared(project, api, named(*"123"), live, col("id", "int"), col("name", type)).is_green()
    (run.says if is_drift else run.never_says)('is now null or "" in 3 of 3 records')


def test_a_short_page_needs_no_cursor_beside_a_new_field(project, api):
    actions = task(fetch(records_path="items", pagination={"type": "cursor", "cursor_path": "on"}), load())
    api.routes["/items"] = [reply({"items": TWO, "on": "a"}), reply({"items": [{"id": 3, "name": "c"}]})]
    project.run(RECORD, task=actions).is_green()
    api.routes["/items"] = reply({"items": TWO[:1], "request_id": "abc"})
    project.run(LIVE).is_quiet()
    api.routes["/items"] = reply({"items": TWO[:1], "next_cursor": "abc"})
    project.run(LIVE).says("next_cursor", "[paging-cut-short]")


@pytest.mark.parametrize(
    ("flags", "is_drift"),
    [
        (["never", "never"], True),
        ([{"value": False}] * 2, True),
        ([0, 1], False),
        ([False, "2026-03-01"], False),
        (["false", "No"], False),
    ],
)
def test_the_field_of_deleted_keeps_its_type(project, api, flags, is_drift):
    api.routes["/items"] = reply([record | {"gone": False} for record in TWO])
    project.run(RECORD, task=task(fetch(), load(deleted="gone"))).is_green()
    api.routes["/items"] = reply([record | {"gone": flag} for record, flag in zip(TWO, flags, strict=True)])
    run = project.run(LIVE)
    run.fails("live::2-json", "`gone` was a boolean and is now", "[field-drift]") if is_drift else run.is_quiet()


def test_a_record_with_other_fields_is_no_marker(project, api):
    plain = [{"id": number, "total": 5, "state": "open"} for number in range(6)]
    recorded = [record | {"coupon": "A", "note": "n"} for record in plain[:3]] + plain[3:]
    compared(project, api, recorded, plain, col("id", "int"), col("coupon"), col("note")).is_quiet()


def test_markers_count_on_neither_side(project, api):
    records = [{"id": number, "name": "a"} for number in range(3)]
    records += [{"id": number, "deleted": True} for number in range(3, 40)]
    compared(project, api, records, records).never_says("null-drift")


@pytest.mark.parametrize(
    "source",
    [{"params": {"q": "id:{{ n }}"}}, {"params": {"q": ["{{ n }}", "open"]}}, {"headers": {"X-Item": "{{ n }}"}}],
)
def test_a_key_is_found_in_any_part_of_the_request(project, api, source):
    cols = (col("id", "int", "n", "params"), col("price", "decimal"))
    api.routes["/items"] = [reply({"price": price}) for price in (995, 250, 70)]
    project.run(RECORD, task=task(repeat(1, 2, 3, path="/items", source=source), load(*cols, index=True))).is_green()
    api.routes["/items"] = [reply({"price": price}) for price in (9.95, 2.5, 0.7)]
    project.run(LIVE).says("a hundredth in 3 of 3 records")


PLACES = [{"id": number, "name": "a", "city": "c", "deleted_at": None} for number in range(20)]
PLACE_COLS = (col("id", "int"), col("name"), col("city"))


def test_a_marker_without_the_word_makes_no_field_sparse(project, api):
    recorded = [*PLACES[:5], {"id": 9, "hidden": True, "updated": "2026-01-01"}]
    live = [{"id": number, "title": "a", "city": "c"} for number in range(30, 36)]
    compared(project, api, recorded, live, *PLACE_COLS).fails("live::2-json", "`name` is gone", "[field-drift]")


@pytest.mark.parametrize("rest", [{"url": "/1"}, {"deleted_at": None, "title": "a"}], ids=str)
def test_present_records_that_have_lost_their_fields_are_no_markers(project, api, rest):
    live = [PLACES[0], *({"id": number} | rest for number in range(1, 20))]
    compared(project, api, PLACES, live, *PLACE_COLS).says("[null-drift]")

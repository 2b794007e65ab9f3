"""`deleted`, `newest` and `within` as users write them, and the findings that ask for them."""

import pytest
from kit import OWN, col, fake, fetch, load, repeat, reply, scenario, task

from pytest_haulwork.actions.load.checks import is_version_name
from pytest_haulwork.database.sql.database import connect

ID = col("id", "int")
AT = col("updated_at", "timestamptz")
JANUARY = "2026-01-01T00:00:00Z"
FEBRUARY = "2026-02-01T00:00:00Z"
LINES = {"extract": "lines[]", "pkcols": ["id", "sku"]}
SKU = col("sku", origin="extract")


@pytest.fixture(params=["in process", "in PostgreSQL"])
def two_nights(request, project):
    stage = {"setup": ["nothing.sql"]} if request.param == "in PostgreSQL" else {}

    def run(action, first, second, contract=None, **expect):
        nights = {
            "first": {"fakes": [fake(first)], **stage},
            "second": {"given": ["shop.public.items::first"], "fakes": [fake(second)], "expect": expect, **stage},
        }
        test = {"scenarios": nights, "contract": contract}
        return project.run(route=OWN, task=task(fetch(), action), test=test, files={"nothing.sql": ""})

    return run


def test_a_night_of_only_markers_deletes_their_rows(two_nights):
    first = [{"id": 1, "name": "a"}, {"id": 2, "name": "b"}]
    two_nights(
        load(deleted="gone"), first, [{"id": 1, "gone": True}, {"id": 9, "gone": True}], rows=first[1:]
    ).is_quiet()


def test_what_counts_as_deleted(two_nights):
    kept = [None, False, 0, "", "0", "false", "N", "0001-01-01T00:00:00Z", []]
    gone = [True, 1, "true", "Y", JANUARY]
    first = [{"id": number, "name": "a"} for number in range(len(kept + gone))]
    second = [{"id": number, "name": "a", "gone": value} for number, value in enumerate(kept + gone)]
    two_nights(load(deleted="gone"), first, second, rows=first[: len(kept)]).is_quiet()


def test_a_marker_without_its_key(two_nights):
    run = two_nights(load(deleted="gone"), [{"id": 1, "name": "a"}], [{"gone": True, "gone_id": 1}])
    run.fails("second::2-json", "[null-key]", "no row is deleted")


def test_a_deleted_parent_takes_its_children_and_a_deleted_child_only_itself(two_nights):
    first = [{"id": number, "lines": [{"sku": "a"}, {"sku": "b"}]} for number in (1, 2)]
    second = [{"id": 1, "gone": True}, {"id": 2, "lines": [{"sku": "a", "gone": True}]}]
    two_nights(load(ID, SKU, **LINES, deleted="gone"), first, second, rows=[{"id": 2, "sku": "b"}]).is_quiet()


@pytest.mark.parametrize("kind", ["timestamptz", "text"])
def test_newest_compares_instants(two_nights, kind):
    action = load(ID, col("name"), col("updated_at", kind), newest="updated_at")
    first = [{"id": 1, "name": "new", "updated_at": "2026-01-01T10:00:00Z"}]
    second = [{"id": 1, "name": "old", "updated_at": "2026-01-01T11:00:00+02:00"}, {"id": 1, "name": "undated"}]
    two_nights(action, first, second, rows=[{"name": "new"}]).is_quiet()


def test_newest_refuses_text_that_has_no_order(project):
    action = load(ID, col("version"), newest="version")
    run = project.run(route=OWN, task=task(fetch(), action), test=scenario(fake([{"id": 1, "version": "9"}])))
    run.fails("s::2-json", "[lossy-value]", "has no order")


def test_within_replaces_the_children_of_the_parents_that_came(two_nights):
    action = load(ID, SKU, **LINES, strategy="replace", within=["id"])
    first = [{"id": number, "lines": [{"sku": "a"}, {"sku": "b"}]} for number in (1, 2)]
    two_nights(action, first, [{"id": 1, "lines": []}], rows=[{"id": 2}, {"id": 2}]).is_quiet()
    two_nights(action, first, [{"id": 1, "items": []}]).fails("second::2-json", "no row was loaded")
    quiet_days = {"min_rows": 0}
    two_nights(action, first, [{"id": 1, "items": []}], quiet_days).fails("second::2-json", "[empty-record]")
    two_nights(action, first, [{"id": 1}], rows=[{"id": 2}, {"id": 2}]).is_quiet()
    many = [{"id": number} for number in range(20)]
    two_nights(action, first, many, quiet_days).fails("second::2-json", "[empty-record]")


def test_an_older_parent_leaves_its_children_alone(two_nights):
    action = load(ID, SKU, AT, **LINES, strategy="replace", within=["id"], newest="updated_at")

    def order(number, at, skus):
        return {"id": number, "updated_at": at, "lines": [{"sku": sku} for sku in skus]}

    first = [order(1, FEBRUARY, "ab"), order(2, JANUARY, "cd"), order(3, FEBRUARY, "e")]
    second = [order(1, JANUARY, "ax"), order(2, FEBRUARY, "cy"), order(3, JANUARY, "")]
    two_nights(action, first, second, rows=[{"sku": sku} for sku in "abcye"]).is_quiet()


def test_within_a_param_whose_reply_is_empty(project):
    columns = (col("n", "int", origin="params"), ID)
    action = load(*columns, index=True, pkcols=["n", "id"], strategy="replace", within=["n"])
    nights = {
        "first": {"fakes": [fake([{"id": 1}], "/items/1"), fake([{"id": 2}], "/items/2")]},
        "second": {
            "given": ["shop.public.items::first"],
            "fakes": [fake([], "/items/1"), fake([{"id": 3}], "/items/2")],
            "expect": {"rows": [{"n": 2, "id": 3}]},
        },
    }
    project.run(route=OWN, task=task(repeat(1, 2), action), test={"scenarios": nights}).is_quiet()


@pytest.mark.parametrize(
    ("second", "optional", "is_found"),
    [
        ({"id": 1, "deleted": True}, [], True),
        ({"id": 1, "note": "x"}, ["note"], True),
        ({"id": 1}, ["name", "note"], False),
        ({"id": 1, "name": None}, [], False),
        ({"id": 1, "note": "x"}, [], False),
        ({"id": 3}, [], False),
    ],
)
def test_an_empty_record(two_nights, second, optional, is_found):
    full = {"id": 2, "name": "b", "note": "y"}
    action = load(ID, col("name"), col("note"))
    run = two_nights(action, [full | {"id": 1}], [full, second], contract={"optional": optional})
    if is_found:
        run.fails("second::2-json", "[empty-record]", "record 2 of r.json")
    else:
        run.is_quiet()


@pytest.mark.parametrize(("last", "is_found"), [({"id": 0}, True), ({"id": 0, "name": None}, False)])
def test_an_empty_record_late_in_a_large_read(project, last, is_found):
    pages = [{"items": [{"id": number, "name": "a"} for number in range(1500)], "next": "c"}, {"items": [last]}]
    source = fetch(records_path="items", pagination={"type": "cursor", "cursor_path": "next"})
    test = scenario({"reply": [{"json": {"next": None} | page} for page in pages]})
    run = project.run(route=OWN, task=task(source, load()), test=test)
    assert ("[empty-record]" in run.output, run.status) == (is_found, int(is_found)), run.output


def test_a_night_of_only_empty_records(two_nights):
    first = [{"id": 1, "name": "a"}]
    two_nights(load(), first, [{"id": 1, "deleted": True}]).fails("second::2-json", "[empty-record]")
    two_nights(load(), first, [{"id": 2, "nmae": "b"}]).fails("second::2-json", "did you mean `nmae`?")


@pytest.mark.parametrize("path", ["status != 'open'", "gone_at != null", "!active", "`false` == active"])
def test_a_made_up_record_keeps_its_row(project, path):
    action = load(ID, col("status"), col("gone_at", "date"), col("version"), deleted=path, newest="version")
    project.run(route=OWN, task=task(fetch(), action)).is_quiet().says("1 row")


def test_an_older_version(two_nights):
    old, new = ({"id": 1, "updated_at": time} for time in (JANUARY, FEBRUARY))
    two_nights(load(ID, AT), [new], [old]).is_green().says("[older-version]", "newest: updated_at")
    two_nights(load(ID, AT), [old], [new]).is_quiet()
    two_nights(load(ID, AT, newest="updated_at"), [new], [old]).is_quiet()


def test_names_of_versions():
    assert all(map(is_version_name, ["updated_at", "updated", "lastmodified", "date_modified", "row_changed_ts"]))
    assert not any(map(is_version_name, ["created_at", "updated_by", "next_update", "modified_count", "due_at"]))


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"deleted": "gone", "strategy": "append"}, "never touches"),
        ({"newest": "name", "pkcols": []}, "needs `pkcols`"),
        ({"newest": "nmae"}, "did you mean `name`?"),
        ({"newest": "id"}, "it is in the key"),
        ({"within": ["id"]}, "add `strategy: replace`"),
        ({"deleted": "a b"}, "[bad-jmespath]"),
        ({"deleted": "gone == true"}, "`true`, with the backticks"),
        ({"deleted": 'meta.state != "open"'}, "write 'open'"),
    ],
)
def test_keys_that_cannot_work(project, keys, said):
    project.run(route=OWN, task=task(fetch(), load(**keys))).fails("definition", said)


@pytest.mark.parametrize("size", [2, 1500])
@pytest.mark.parametrize("strategy", ["merge", "append"])
def test_a_run_holds_the_rows_that_it_writes_to_the_contract(project, haulwork, api, database_url, strategy, size):
    route = {"runner": "haulwork", "shop": {"url": api.url}}
    ddl = "CREATE TABLE items (id int PRIMARY KEY, name text); INSERT INTO items VALUES (-1, NULL)"
    project.write(
        route=route, task=task(fetch(), load(strategy=strategy)), ddl=ddl, test={"contract": {"not_null": ["name"]}}
    )
    good = [{"id": number, "name": "a"} for number in range(size)]
    api.routes["/items"] = reply([*good, {"id": size, "name": None}])
    status, output = haulwork("run", "routes", "--db", database_url)
    assert (status, "breaks the contract" in output) == (1, True), output
    api.routes["/items"] = reply(good)
    assert haulwork("run", "routes", "--db", database_url)[0] == 0  # the old row is not this load's fault
    with connect(database_url) as connection:
        assert connection.execute("SELECT count(*) FROM items").fetchall() == [(size + 1,)]

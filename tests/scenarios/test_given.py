"""Tasks that meet each other's rows."""

import pytest
import yaml
from kit import DDL, OWN, SIMPLE, TWO, col, fake, fetch, load, reply, scenario, task

ITEMS = "shop.public.items"
RUN = {"do": "runsql", "file": "a.sql"}
LIVE = "--haulwork-live"
REFILL = "DELETE FROM mart; INSERT INTO mart (name) SELECT upper(name) FROM items"
DETAILS = {
    "do": "restapi",
    "api_source": {"api": "shop", "path": "/items/{{ n }}", "retry": 1},
    "repeat_sql": {"file": "a.sql", "mapping": {"n": 1}},
}


def named(name, files):
    return {f"/routes/shop/public/{name}/{file}": content for file, content in files.items()}


def mart(sql=REFILL, test=None, depends=(ITEMS,), ddl="name text NOT NULL"):
    files = {"haulwork.yaml": task(RUN), "a.sql": sql, "ver/001.sql": f"CREATE TABLE mart ({ddl})"}
    if depends:
        files["haulwork.yaml"]["depends"] = list(depends)
    return named("mart", files | ({"haulwork.test.yaml": test} if test else {}))


def child(*actions):
    ddl = "CREATE TABLE child (id int REFERENCES items (id), name text, CONSTRAINT ak_child_4_uniq UNIQUE (id))"
    files = {"haulwork.yaml": task(*actions, depends=[ITEMS]), "ver/001.sql": ddl, "a.sql": "SELECT id FROM items"}
    return named("child", files)


def details():
    return child(DETAILS, load(col("id", "int", "n", "params"), col("name"), index=True))


@pytest.fixture
def items(project):
    return project.write(task=SIMPLE, ddl=DDL, test=scenario(fake(TWO)))


@pytest.mark.parametrize("target", ["routes", "routes/shop/public/mart"])
def test_given_rows_and_then_setup(items, target):
    test = scenario(stage={"given": [ITEMS], "setup": "s.sql"}, rows=[{"name": "TÄNAV"}], requests=0)
    files = mart(test=test) | named("mart", {"s.sql": "DELETE FROM items WHERE id = 2"})
    items.run(target=target, files=files).is_quiet()


@pytest.mark.parametrize("ddl", [{}, {"ddl": DDL}])
def test_nights_follow_each_other(project, ddl):
    def night(number, **more):
        return {"fakes": [fake({"id": number, "name": "a"})], "expect": {"row_count": number, "requests": 1}, **more}

    nights = {"c": night(3, given=f"{ITEMS}::b"), "a": night(1), "b": night(2, given=[f"{ITEMS}::a"])}
    project.run(task=SIMPLE, test={"scenarios": nights}, **ddl).is_quiet()


def test_layers_are_kept_only_as_far_as_they_are_given(items):
    nights = {
        "s": {"fakes": [fake(TWO)]},
        "more": {"given": [f"{ITEMS}::s"], "fakes": [fake({"id": 3, "name": "c"})]},
    }
    counts = [("::more", 3), ("", 2), ("::more", 3), (None, 0), ("::s", 2)]
    scenarios = {
        f"m{number}": {"given": [] if given is None else [ITEMS + given], "expect": {"row_count": count}}
        for number, (given, count) in enumerate(counts)
    }
    sql = "INSERT INTO mart SELECT name FROM items; DELETE FROM items"
    items.run(test={"scenarios": nights}, files=mart(sql, {"scenarios": scenarios})).is_quiet()


@pytest.mark.parametrize(
    ("given", "said"),
    [
        (ITEMS, "circle"),
        ("shop.public.mart", "circle"),
        ("shop.public.itms", f"did you mean `{ITEMS}`?"),
        (f"{ITEMS}::nope", "has no scenario `nope`"),
        ("s", f"write {ITEMS}::s"),
    ],
)
def test_given_that_cannot_be(items, given, said):
    run = items.run(test=scenario(fake(TWO), stage={"given": [given]}), files=mart())
    run.fails("items/haulwork.yaml::definition", "[bad-scenario]", said)


def test_a_failing_source_is_one_failure(items):
    items.write(test=scenario(fake({"id": 1, "name": "much too long"})))
    run = items.run(files=mart(test=scenario(stage={"given": [ITEMS]}))).fails("s::2-json")
    assert run["s::1-runsql"] == "skipped"
    items.run(target="routes/shop/public/mart").fails("s::1-runsql", "`given` cannot be loaded", "too long")


def test_synthetic_fails_only_on_rows_that_were_not_made_up(items):
    items.write(files=mart("INSERT INTO mart SELECT nullif(name, name) FROM items"))
    items.run().fails("synthetic::1-runsql", "not-null")
    items.run(test={}).skips("mart/haulwork.yaml::synthetic::1-runsql", "made-up data may be to blame")


def test_a_marts_contract_is_held_on_real_rows(items):
    items.write(files=mart(test={"contract": {"accepted_values": {"name": ["TÄNAV"]}}}))
    items.run().fails("synthetic::result", "O'NEIL")
    items.run(test={}).skips("synthetic::result")
    items.run("--haulwork-strict").fails("synthetic::result", "could not be judged")


def test_a_view_without_actions_is_given_rows_too(items):
    view = {"haulwork.yaml": task(depends=[ITEMS]), "ver/1.sql": "CREATE VIEW v AS SELECT name FROM items"}
    test = scenario(stage={"given": [ITEMS]}, row_count=2)
    items.run(files=named("v", view | {"haulwork.test.yaml": test})).is_quiet()
    items.run(files=named("v", {"haulwork.test.yaml": {"contract": {"max_rows": 1}}})).fails("synthetic::result")


def test_a_cycle_that_is_switched_off_feeds_nothing(project):
    files = mart("SELECT 1") | {"a.sql": "SELECT 1", "/routes/haulwork.test.yaml": {"ignore": ["dependency-cycle"]}}
    project.run(LIVE, task=task(RUN, depends=["shop.public.mart"]), files=files).is_quiet()


def test_made_up_rows_refer_to_the_given_parent(items):
    items.run(test=scenario(fake({"id": 77, "name": "a"})), files=child(fetch(), load())).is_quiet()


def test_files_pass_from_task_to_task(project):
    taker = task(load() | {"origin": {"dir": "shop.public.items", "file": "r.json"}}, depends=[ITEMS])
    test = scenario(stage={"given": [ITEMS]}, rows=TWO)
    files = named("taker", {"haulwork.yaml": taker, "haulwork.test.yaml": test, "ver/1.sql": DDL})
    project.run(task=task(fetch()), test=scenario(fake(TWO)), files=files).is_quiet()


def test_rerun_of_a_mart(items):
    columns = "id serial, name text, at timestamptz"
    stamped = "INSERT INTO mart (name, at) SELECT name, now() FROM items"
    items.write(task=task(fetch(retry=1), load()))
    items.run("--haulwork-faults", files=mart(f"DELETE FROM mart; {stamped}", ddl=columns)).is_quiet()
    items.run("--haulwork-faults", files=mart(stamped, ddl=columns)).fails("synthetic::rerun", "+ extra")


def test_missing_dependency(items):
    hidden = "DO $$ BEGIN EXECUTE 'SELECT FROM it' || 'ems'; END $$"
    items.run(files=mart(hidden, depends=())).is_green().says("[missing-dependency]", f"add {ITEMS} to `depends`")
    between = named("between", {"haulwork.yaml": task(depends=[ITEMS])})
    items.run(files=mart(hidden, depends=["shop.public.between"]) | between).is_quiet()
    items.run(files=mart("-- FROM items\nSELECT 'items'", depends=())).is_quiet()


@pytest.mark.parametrize(
    ("sql", "test", "warns"),
    [
        ("DELETE FROM items", {}, True),
        ("DELETE FROM items WHERE name <> 'kept'", {}, False),
        ("DELETE FROM items WHERE id < 9", scenario(fake(TWO), stage={"setup": "old.sql"}), True),
        ("DELETE FROM items WHERE id = 1; UPDATE items SET id = id + 5", scenario(fake(TWO)), False),
        ("TRUNCATE items", scenario(fake(TWO), contract={"min_rows": 0}), False),
    ],
)
def test_emptied_table(items, sql, test, warns):
    files = {"a.sql": sql, "old.sql": "INSERT INTO items VALUES (9)"}
    run = items.run(task=task(fetch(), load(), RUN), test=test, files=files).is_green()
    assert ("[emptied-table]" in run.output) == warns


def test_an_export_leaves_a_made_up_row(project):
    export = {"do": "export", "file": "s.sql", "to": "direct", "pkcols": ["id"], "cols": ["id", "name"]}
    files = {"s.sql": "SELECT a, b FROM far", **mart("SELECT 1 / count(*) FROM items")}
    run = project.run(task=task(export), ddl=DDL, files=files).skips("synthetic::1-export", "1 task met only")
    assert run["synthetic::1-runsql"] == "passed"


@pytest.fixture
def shop(api, project):
    api.routes |= {"/items": reply(TWO), "*": reply({"name": "detail"})}
    project.write(task=SIMPLE, ddl=DDL, files=details())
    return api


def paths(api):
    seen = sorted(request.path for request in api.seen)
    api.seen.clear()
    return seen


@pytest.mark.parametrize("options", [(), ("-n", "2"), ("-k", "child"), ("-k", "child or 1-restapi")])
def test_each_task_runs_live_once(project, shop, options):
    test = {"contract": {"min_rows": 2}}
    project.run(LIVE, *options, files=mart(test=test) | named("child", {"haulwork.test.yaml": test})).is_green()
    assert paths(shop) == ["/items", "/items/1", "/items/2"]


def test_faked_rows_lead_to_no_live_request(project, shop):
    run = project.run(LIVE, test=scenario(fake(TWO)) | {"live": {"skip": True}})
    run.skips("child/haulwork.yaml::live::1-restapi", "live.skip")
    assert paths(shop) == []


def test_a_dependency_that_fails_live(project, shop):
    shop.routes["/items"] = reply(status=500)
    run = project.run(LIVE).fails("items/haulwork.yaml::live::1-restapi")
    assert run["child/haulwork.yaml::live::1-restapi"] == "skipped"
    project.run(LIVE, "-k", "child").fails("live::1-restapi", f"{ITEMS} fails", "500")


def test_a_missing_parent_is_judged_only_where_all_parents_were_read(project, shop):
    shop.routes["/orders"] = reply([{"id": 9, "name": "new"}])
    project.run(LIVE, files=child(fetch("/orders"), load())).fails("child/haulwork.yaml::live::2-json", "id = 9")
    project.run(LIVE, task=task(fetch(params={"since": "{{ start_date }}"}), load())).is_quiet()
    paged = fetch(pagination={"type": "page_number"})
    project.run(LIVE, "--haulwork-limit=1", task=task(paged, load())).is_quiet()


def test_each_recording_stands_alone(project, shop):
    project.run("--haulwork-record").is_green()
    shop.routes["/items"] = reply([{"id": 8, "name": "b"}])
    project.run("--haulwork-record", target="routes/shop/public/items").is_green()
    paths(shop)
    run = project.run(files=mart(test=scenario(stage={"given": ["shop.public.child"]}, rows=[{"name": "B"}])))
    assert run.is_quiet()["child/haulwork.yaml::recorded::result"] == "passed"
    assert paths(shop) == []


def test_a_replay_says_that_its_query_has_changed(project, shop):
    project.run("--haulwork-record").is_green()
    project.run(files=named("child", {"a.sql": "-- All of them.\nselect id from items;"})).is_quiet()
    project.run(files=named("child", {"a.sql": "SELECT id FROM items WHERE false"})).says("[unchecked]", "record again")


def test_a_dependency_that_fails_unseen_is_a_warning(items):
    items.write(test=scenario(fake({"id": 1, "name": "much too long"})), files=mart())
    items.run().fails("s::2-json").never_says("HaulworkWarning")
    items.run("--haulwork-strict", "-k", "mart").fails("synthetic::1-runsql", "runs without the rows", "too long")


def test_init_writes_given_and_a_marts_rows(project, haulwork):
    project.write(task=SIMPLE, ddl=DDL, files=details() | mart(ddl="id serial, name text"))
    assert haulwork("init")[0] == 0
    written = yaml.safe_load((project.root / "routes/shop/public/mart/haulwork.test.yaml").read_text())
    assert written["scenarios"]["happy"] == {"given": [ITEMS], "expect": {"rows": [{"name": "1"}]}}
    assert project.run("--haulwork-strict").is_quiet()["child/haulwork.yaml::happy::result"] == "passed"


def test_reruns_run_the_scenario_again(project, api):
    api.routes["/items"] = [reply(status=500), reply(TWO)]
    run = project.run(LIVE, "--reruns", "1", task=SIMPLE)
    assert (run.status, run["live::2-json"], len(api.seen)) == (0, "passed", 2)


@pytest.mark.parametrize("expect", [{"row_count": 2}, {"rows": [{"name": "A"}]}])
def test_failure_on_empty_inputs_proposes_given(items, expect):
    run = items.run("-k", "mart", "--haulwork-update", files=mart(test=scenario(**expect)))
    run.fails("s::result", f"add `given: [{ITEMS}]`")
    none = mart(f"{REFILL} WHERE false", test=scenario(stage={"given": [ITEMS]}, **expect))
    items.run("-k", "mart", files=none).fails("s::result").never_says("add `given")


def test_a_scenarios_files_are_read_in_place_of_the_tasks_own(project):
    rows = {"first": TWO[:1], "second": TWO}
    scenarios = {name: {"files": {"r.json": f"samples/{name}.json"}, "expect": {"rows": rows[name]}} for name in rows}
    files = {f"samples/{name}.json": rows[name] for name in rows} | {"r.json": [{"id": 9, "name": "own"}]}
    given = mart(test=scenario(stage={"given": [f"{ITEMS}::first"]}, rows=[{"name": "TÄNAV"}]))
    before = project.write(task=task(load()), ddl=DDL, test={"scenarios": scenarios}, files=files | given).contents()
    project.run().is_quiet()
    assert project.contents() == before
    (project.task_dir / "samples/second.json").unlink()
    project.run().fails("items/haulwork.yaml::definition", "second.json")


def test_a_table_that_a_failed_task_would_have_made_is_that_tasks_fault(project):
    project.write(route=OWN, task=task({"do": "shadow", "input": "q.sql"}), files=mart() | {"q.sql": "SELECT nothing"})
    run = project.run().fails("items/haulwork.yaml::synthetic::1-shadow", 'column "nothing" does not exist')
    assert run["mart/haulwork.yaml::synthetic::1-runsql"] == "skipped"
    alone = project.run("-k", "mart").fails("synthetic::1-runsql", f"needs items, and {ITEMS} fails", "q.sql:1")
    alone.never_says('relation "items" does not exist')


def test_a_replay_is_not_blamed_for_the_rows_of_another_task(project, shop):
    definition = child(fetch(), load(), {"do": "runsql", "file": "b.sql"})
    share = named("child", {"b.sql": "UPDATE child SET name = (SELECT 10 / count(*) FROM items)"})
    run = project.run("--haulwork-record", files=definition | share)
    run.fails("child/haulwork.yaml::live::record", "nothing was recorded, because 3-runsql fails in a replay")
    project.run("--haulwork-record", files=named("child", {"b.sql": "UPDATE child SET name = 'a'"})).is_green()
    project.run(files=share).skips("recorded::3-runsql", f"replays without the rows of {ITEMS}", "division by zero")
    own_fault = named("child", {"b.sql": "UPDATE child SET name = 10 / (id - 1)"})
    project.run(files=own_fault).fails("recorded::3-runsql", "division by zero")

"""The item `dapu`, as a user meets it."""

import json
import select
import socket
from contextlib import closing

import pytest
from gitkit import deploy
from kit import DDL, SIMPLE, TWO, Api, fake, fetch, load, repeat, reply, scenario, task

from pytest_haulwork.checks.dapu.process import find_dapu

pytestmark = pytest.mark.dapu

DAPU = "--haulwork-dapu"
STRICT = "--haulwork-strict"
RUN = {"do": "runsql", "file": "a.sql"}
SHADOW = {"do": "shadow", "input": "a.sql"}
ITEMS = ["shop.public.items"]
EXCEL = {
    "do": "excel",
    "source": {"name": "plan.xlsx"},
    "delete": "all",
    "cols": [{"name": "id", "from": "a"}, {"name": "name", "from": "b"}],
}
EXPORT = {"do": "export", "file": "a.sql", "to": "direct", "pkcols": ["id"], "cols": ["id", "name"]}
AGENT = """
import os, socket, time
import psycopg2, requests
from dapu.agents.agent import AgentGeneric

class Agent(AgentGeneric):
    def do_action(self):
        def store(id, name):
            self.context.target(f"INSERT INTO public.items VALUES ({{id}}, '{{name}}')", False)
        {}
        return True
"""


@pytest.fixture
def project(project, installed_dapu):
    return project.write(files=own_sql("SELECT 1"))


def own_sql(*texts):
    files = {f"/ver/{number}.sql": text for number, text in enumerate(texts)}
    listed = [{"file": name.removeprefix("/ver/")} for name in files]
    return files | {"/ver/changes.yaml": {"alias": "shop", "files": listed}}


def other(name, action, sql, ddl=None, schema="public", **keys):
    folder = f"/routes/shop/{schema}/{name}"
    files = {f"{folder}/haulwork.yaml": task(action, **keys), f"{folder}/a.sql": sql}
    return files | ({f"{folder}/ver/001.sql": ddl} if ddl else {})


def item(name):
    return f"{name}/haulwork.yaml::dapu"


def sound(project, **more):
    return project.write(task=SIMPLE, ddl=DDL, test=scenario(fake(TWO))).write(**more)


def with_agent(project, code, **more):
    files = {"/conf/agents.yaml": {"own": {"package": "agents", "module": "own"}}, "/agents/own.py": AGENT.format(code)}
    return project.write(task=task({"do": "own"}), ddl=DDL, files=files).write(**more)


def test_the_item_is_only_for_tasks_under_dapu(project):
    assert "::dapu" not in "".join(sound(project).run().items)
    assert "::dapu" not in "".join(
        project.run(DAPU, route={"runner": "haulwork", "shop": {"url": "https://a.b"}}).items
    )


def test_a_chain_of_tasks_is_the_same_and_leaves_the_checkout_alone(project):
    mart = other("names", SHADOW, "SELECT upper(name) AS name FROM items", depends=ITEMS)
    before = sound(project, files=mart).contents()
    run = project.run(DAPU, STRICT).is_quiet()
    assert (run[item("items")], run[item("names")]) == ("passed", "passed")
    assert project.contents() == before


def test_made_up_replies_params_and_files_reach_dapu(project):
    query = {"file": "a.sql", "mapping": {"n": 1}}
    by_query = task(repeat(repeat_sql=query), load(index=True))
    del by_query["actions"][0]["repeat"]
    outside = load(origin={"type": "fs", "dir": str(project.root / "far"), "file": "in.json", "file_is_index": True})
    files = {"a.sql": "SELECT 1 WHERE false"} | other("outside", outside, "", DDL)
    assert project.run(DAPU, task=by_query, ddl=DDL, files=files).is_green()[item("outside")] == "passed"
    assert not (project.root / "far").exists()


def test_a_value_that_dapu_stores_otherwise(project):
    replies = [{"reply": {"text": '[{"id": 1, "name": 1.10}]'}}]
    mart = other("names", SHADOW, "SELECT name FROM items", depends=ITEMS)
    run = sound(project, test=scenario(*replies), files=mart).run(DAPU)
    run.fails(item("items"), "1 row changed in name", 'ours "1.10", dapu\'s "1.1"')
    assert run[item("names")] == "passed"


def test_a_refusal_that_dapu_passes_over(project):
    sound(project, ddl="CREATE TABLE items (id int PRIMARY KEY, name text)")
    run = project.run(DAPU, test=scenario(fake(TWO)) | {"ignore": ["dapu-constraint"]})
    run.fails("dapu", "dapu reports success, though PostgreSQL refuses 2 statements", "ak_items_4_uniq")


def test_a_refusal_has_its_line(project):
    temporary = "SELECT 1;\nCREATE TEMP TABLE work (id int);\nSELECT 1 FROM nowhere.work WHERE false"
    first = other("first", RUN, "CREATE TEMP TABLE work (id int)", DDL, depends=ITEMS)
    second = other("second", RUN, temporary.replace("nowhere.", ""), DDL, depends=["shop.public.first"])
    run = sound(project, files=first | second).run(DAPU)
    run.fails(item("second"), "second/a.sql:", '"work" already exists')
    assert run[item("first")] == "passed"


def test_what_differs_between_any_two_runs_is_left_out(project):
    ddl = DDL.replace("id int", "row serial, key uuid DEFAULT gen_random_uuid(), at timestamptz DEFAULT now(), id int")
    query = "SELECT row, key, name, clock_timestamp() AS made, random() AS luck FROM items"
    twice = scenario(fake([*TWO, TWO[0]]))
    sound(project, ddl=ddl, test=twice, files=other("names", SHADOW, query, depends=ITEMS)).run(DAPU).is_green()


def test_a_job_that_comes_before_a_dependencys_first_is_made_good(project):
    middle = other("middle", SHADOW, "TABLE items", depends=ITEMS)
    late = other("late", SHADOW, "TABLE middle", depends=["shop.public.middle"])
    last = other("last", SHADOW, "TABLE late", depends=[*ITEMS, "shop.public.late"])
    sound(project, files=middle | late | last).run(DAPU).is_green()


def test_a_task_that_is_never_started(project):
    partitioned = DDL.replace(";", " PARTITION BY RANGE (id); CREATE TABLE rest PARTITION OF items DEFAULT")
    marts = other("first", SHADOW, "SELECT 1 AS a", depends=ITEMS) | other("second", SHADOW, "SELECT 1", depends=ITEMS)
    last = other("last", SHADOW, "SELECT 1 AS a", depends=["shop.public.first"])
    run = sound(project, ddl=partitioned, files=marts | last).run(DAPU)
    assert (run.fails(item("first"), "dapu never starts the task")[item("last")], run[item("items")]) == (
        "skipped",
        "passed",
    )


@pytest.mark.parametrize("part", ["morning", "workhours", "evening"])
def test_the_time_of_day_does_not_matter(project, part):
    only = dict.fromkeys(["morning", "workhours", "evening"], False) | {part: True}
    sound(project, task=SIMPLE | {"run": only}).run(DAPU).is_green()


def test_a_schema_that_nothing_creates(project):
    sound(project, files=other("totals", SHADOW, "SELECT 1 AS a", schema="report"))
    project.run(DAPU).fails(item("totals"), "does not register", "CREATE SCHEMA report")
    dba = {
        "/routes/haulwork.test.yaml": {"setup": ["dba.sql"]},
        "/routes/dba.sql": "CREATE SCHEMA report AUTHORIZATION {owner}",
    }
    project.run(DAPU, files=dba).is_green()


def test_without_its_list_of_files_dapu_stops_once(project):
    (project.root / "ver/changes.yaml").unlink()
    (project.root / "ver/0.sql").unlink()
    run = sound(project, files=other("more", RUN, "SELECT 1")).run(DAPU)
    assert sorted(run.says("no ver/changes.yaml")[item(name)] for name in ("items", "more")) == ["failed", "skipped"]


def test_files_that_production_got_one_by_one_wait_for_each_other(project):
    dumped = "SELECT set_config('search_path', '', false); " + DDL
    child = (
        "CREATE TABLE a_child (id int REFERENCES items (id), name text); CREATE VIEW names AS SELECT name FROM items"
    )
    files = other("a_child", RUN, "SELECT 1", child) | own_sql("SELECT 1", "CREATE VIEW shown AS TABLE a_child")
    files["ver/002.sql"] = "ALTER TABLE items ADD phone text"
    sound(project, ddl=dumped, files=files).run(DAPU).is_green()


def test_roles_and_the_databases_name_are_as_in_the_warehouse(project):
    roles = """CREATE ROLE dapu_item_reader; GRANT dapu_item_reader TO {owner};
        DO $$ BEGIN EXECUTE 'CREATE ROLE dapu_item_other'; END $$; ALTER DATABASE dw SET TimeZone = 'Asia/Tokyo'"""
    ddl = DDL.replace("name varchar(8)", "name timestamptz") + "GRANT SELECT ON items TO dapu_item_reader;"
    sound(project, ddl=ddl, files=own_sql(roles), test=scenario(fake([{"id": 1, "name": "2026-01-02T03:04:05"}])))
    project.run(DAPU).is_green()


def test_a_table_that_is_taken_over(project):
    sound(project, task=SIMPLE | {"upgrade_after": 1}).run(DAPU).is_green()


def test_a_new_file_meets_the_rows_of_the_bases_night(project):
    deploy(sound(project))
    project.run(DAPU, files={"ver/002.sql": "ALTER TABLE items ADD phone text"}).is_green()
    run = project.run(DAPU, files={"ver/002.sql": "SELECT 1;\nALTER TABLE items ALTER name TYPE varchar(2)"})
    run.fails("dapu", "ver/002.sql:", "marks this file as applied", "too long")


def test_made_up_rows_prove_nothing_of_a_new_file(project):
    deploy(project, task=SIMPLE, ddl=DDL)
    run = project.run(DAPU, files={"ver/002.sql": "ALTER TABLE items ADD CHECK (name = 'Kettle')"})
    assert run.says("made-up rows may be to blame")["dapu"] == "skipped"


def test_a_file_that_dapu_passes_over_shows_in_its_table(project):
    deploy(sound(project))
    project.write(task=SIMPLE | {"upgrade_after": 2}, files={"ver/002.sql": "ALTER TABLE items ADD phone text"})
    run = project.run(DAPU, test=scenario(fake(TWO)) | {"ignore": ["dapu-versions"]})
    run.fails("dapu", "dapu's database lacks the column `phone`")


def test_a_change_that_dapu_does_not_see(project):
    ignoring = {"ignore": ["dapu-shadow"]}
    deploy(project, task=task(SHADOW | {"pkcol": ["id"]}), test=ignoring, files={"a.sql": "SELECT 1 id, 0 g, 0 b"})
    project.run(DAPU, files={"a.sql": "SELECT 1 id, 0 g, 9 b"}).fails("dapu", "b: ours 9, dapu's 0")


def test_a_task_of_haulworks_gives_its_rows_to_one_of_dapus(project):
    folder = "/routes/own/raw/things"
    files = {
        "/routes/own/route.yaml": {"runner": "haulwork", "shop": {"url": "https://a.example"}},
        f"{folder}/haulwork.yaml": task(fetch(records_path="all"), load()),
        f"{folder}/haulwork.test.yaml": scenario(fake({"all": TWO})),
        "a.sql": "SELECT 1 / count(*) AS n FROM raw.things",
    }
    assert project.run(DAPU, task=task(SHADOW, depends=["own.raw.things"]), files=files)["dapu"] == "passed"


def test_a_retired_task_has_left_its_table(project):
    listed = {"/routes/tasks_to_delete.txt": "shop.public.items"}
    project.write(task=SIMPLE | {"status": "old"}, ddl=DDL, files=other("names", SHADOW, "TABLE items") | listed)
    assert project.run(DAPU)[item("names")] == "passed"
    assert deploy(project).run(DAPU)[item("names")] == "passed"


def test_a_recording_answers_with_the_params_that_it_had(project, api, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "a-real-token-of-some-length")
    alias = {"url": "%SHOP_URL%", "auth": {"method": "bearer", "token": "%SHOP_TOKEN%"}, "headers": {"X-Version": "2"}}
    asking = repeat(source={"params": {"q": "a b"}}, repeat_sql={"file": "a.sql", "mapping": {"n": 1}})
    del asking["repeat"]
    api.routes["*"] = reply(TWO)
    project.write(route={"shop": alias}, task=task(asking, load(index=True)), ddl=DDL, files={"a.sql": "SELECT 7"})
    project.run("--haulwork-record").is_green()
    assert project.run(DAPU).is_green()["recorded::1-restapi"] == "passed"
    assert len(api.seen) == 1


def test_a_fixtures_fakes_answer(project):
    conftest = f"""import pytest
@pytest.fixture(autouse=True)
def fakes(haulwork_api):
    haulwork_api.add(path="/items", reply={{"json": {json.dumps(TWO)}}})
"""
    project.run(DAPU, task=SIMPLE, ddl=DDL, test=scenario(row_count=2), files={"/conftest.py": conftest}).is_green()


def test_dapu_runs_once_for_all_workers(project):
    names = [f"task_{number}" for number in range(4)]
    for name in names:
        project.write(files=other(name, SHADOW, "SELECT 1 AS a"))
    python = project.root / "python"
    python.write_text(f'#!/bin/sh\necho "$1" >> {project.root}/starts\nexec {find_dapu().python} "$@"\n')
    python.chmod(0o755)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HAULWORK_DAPU_PYTHON", str(python))
        project.pytester.runpytest_subprocess("routes", DAPU, "-n2", "-k", "dapu").assert_outcomes(passed=4)
    assert (project.root / "starts").read_text().split().count("-P") == 1


def test_an_export_without_a_source_is_no_pass_but_feeds_its_marts(project):
    mart = other("share", SHADOW, "SELECT 1 / count(*) AS n FROM items", depends=ITEMS)
    run = project.run(DAPU, route={"alias": "erp"}, task=task(EXPORT), ddl=DDL, files={"a.sql": "SELECT 1, 2"} | mart)
    assert run.skips(item("items"), "`sources`")[item("share")] == "passed"


def test_an_export_reads_its_source(project):
    files = {"/routes/haulwork.test.yaml": {"sources": {"erp": ["erp.sql"]}}, "a.sql": "SELECT id, name FROM item"}
    files["/routes/erp.sql"] = "CREATE TABLE item AS SELECT 1 AS id, 'a'::bytea AS name"
    project.write(route={"alias": "erp"}, task=task(EXPORT), ddl=DDL.replace("varchar(8)", "bytea"), files=files)
    project.run(DAPU, test={"ignore": ["dapu-export"]}).fails("dapu", "1 row changed in name")
    project.run(DAPU, files={"a.sql": "SELECT id, 'a' FROM item"}).is_green()


def test_a_source_without_rows_still_judges_the_query(project):
    files = {"/routes/haulwork.test.yaml": {"sources": {"erp": ["erp.sql"]}}, "a.sql": "SELECT id, name FROM item"}
    project.write(route={"alias": "erp"}, task=task(EXPORT), ddl=DDL, files=files)
    project.run(DAPU, files={"/routes/erp.sql": "CREATE TABLE item (id int, name text)"}).is_green()
    project.run(DAPU, files={"/routes/erp.sql": "CREATE TABLE item (id int)"}).fails("dapu", "a.sql:1", "not exist")


def test_a_watermark_hides_no_row_that_dapu_drops(project):
    export = EXPORT | {"changedetection": "ts", "ts_col": "seen"}
    query = "SELECT id, name::float8, seen FROM item WHERE seen > '{{last_ts_value}}' ORDER BY seen"
    source = "CREATE TABLE item AS SELECT 1 AS id, 'NaN' AS name, timestamp '2026-01-01' AS seen"
    files = {"/routes/haulwork.test.yaml": {"sources": {"erp": ["erp.sql"]}}, "/routes/erp.sql": source, "a.sql": query}
    deploy(project, route={"alias": "erp"}, task=task(export), ddl=DDL, test={"ignore": ["dapu-export"]}, files=files)
    project.run(DAPU).fails("dapu", '"nan" does not exist')
    project.run(DAPU, files={"a.sql": f"{query}, id"}).fails("dapu", '"nan" does not exist')
    project.run(DAPU, files={"a.sql": query.replace("::float8", "")}).is_green()


def test_an_export_gets_its_plain_rows(project):
    project.write(route={"alias": "erp"}, task=task(EXPORT), ddl=DDL, files={"a.sql": "SELECT TOP 2 id, name FROM a"})
    project.run(DAPU, test={"scenarios": {"s": {"source_rows": TWO}}}).is_green()


def test_a_workbook_is_held_to_the_expected_rows_and_the_contract(project, dapu_lab):
    def run(*rows, **test):
        book = {"book.xlsx": dapu_lab.workbook(*rows)}
        return project.run(DAPU, STRICT, test=scenario(stage={"files": {"plan.xlsx": "book.xlsx"}}, **test), files=book)

    mart = other("share", SHADOW, "SELECT count(*) AS n FROM items", depends=ITEMS)
    project.write(route={"type": "file", "alias": "share"}, task=task(EXCEL), ddl=DDL, files=mart)
    first = run([1, "Tänav"], rows=TWO[:1])
    assert (first.status, first[item("items")], first[item("share")]) == (0, "passed", "passed"), first.output
    run([1, "Tänav"], [2, "O'Neil"], rows=TWO).fails(item("items"), "under dapu", "O''Neil")
    run([1, "a"], [2, None], contract={"not_null": ["name"]}).fails(item("items"), "under dapu", "`name`")
    run([1, "far too long"]).fails(item("items"), "dapu reports success", "too long")


def test_a_change_mends_a_workbook_that_the_base_misreads(project, dapu_lab):
    excel = EXCEL | {"cols": [{"name": "day", "from": "a", "transform": "to_date"}]}
    test = scenario(stage={"files": {"plan.xlsx": "book.xlsx"}}, rows=[{"day": "2026-01-02"}])
    project.write(route={"type": "file", "alias": "share"}, ddl="CREATE TABLE items (day date)", test=test)
    deploy(project, task=task(excel), files={"book.xlsx": dapu_lab.workbook(["heading"], ["02.01.2026"])})
    assert project.run(DAPU)["dapu"] == "failed"
    assert project.run(DAPU, task=task(excel | {"source": {"name": "plan.xlsx", "start_row": 2}}))["dapu"] == "passed"


def test_a_workbook_that_is_not_given_is_no_pass(project):
    project.run(DAPU, route={"type": "file", "alias": "share"}, task=task(EXCEL), ddl=DDL).skips("dapu", "in `files`")


def test_an_agent_gets_fakes_and_variables_and_does_not_sleep(project):
    code = """time.sleep(3600)
        for record in requests.get("https://shop.example.com/things", params={"key": os.environ["KEY"]}).json():
            store(record["id"], record["name"])"""
    answers = fake(TWO[:1], "/things", query={"key": "given"})
    deploy(with_agent(project, code, test=scenario(answers, stage={"env": {"KEY": "given"}}, rows=TWO[:1])))
    assert project.run(DAPU, STRICT)["dapu"] == "passed"
    project.run(DAPU, test=scenario(stage={"env": {"KEY": "given"}})).fails("dapu", "no fake matches")


def test_an_agent_reads_its_routes_source(project):
    code = "store(*self.context.hub.run(self.route_alias, 'TABLE item')[0])"
    with_agent(project, code, route={"alias": "erp"}, test=scenario(rows=[{"id": 7, "name": "a"}]))
    project.run(DAPU).skips("dapu", "`sources`")
    source = {"/routes/erp.sql": "CREATE TABLE item AS SELECT 7 AS id, 'a' AS name"}
    files = source | {"/routes/haulwork.test.yaml": {"sources": {"erp": ["erp.sql"]}}}
    assert project.run(DAPU, files=files)["dapu"] == "passed"


def test_an_agent_that_fails(project):
    with_agent(project, "raise ValueError('no such sheet')").run(DAPU).fails("dapu", "dapu fails", "no such sheet")


def test_an_agent_that_never_ends(project):
    with_agent(project, "while True: pass").run(DAPU, "--haulwork-sql-timeout=1").fails("dapu", "within 5 seconds")


def test_an_agent_that_ends_the_process(project):
    with_agent(project, "os._exit(3)").run(DAPU).fails("dapu", "has ended with status 3")


@pytest.fixture
def listener():
    """A loopback port that tells whether anything has come, by TCP or by UDP."""

    class Listener:
        def has_visitors(self):
            return bool(select.select([tcp, udp], [], [], 0)[0])

    with closing(socket.create_server(("127.0.0.1", 0))) as tcp, socket.socket(type=socket.SOCK_DGRAM) as udp:
        udp.bind(tcp.getsockname())
        Listener.port = tcp.getsockname()[1]
        yield Listener()


@pytest.mark.parametrize("profiles", ["sql.yaml", "profiles.yaml"])
def test_nothing_that_the_project_names_is_reached(project, listener, dapu_lab, monkeypatch, tmp_path, profiles):
    share = tmp_path / "share"
    share.mkdir()
    (share / "plan.xlsx").write_bytes(dapu_lab.workbook([9, "real"]))
    database = {"driver": "pg", "host": "127.0.0.1", "port": listener.port, "username": "a", "database": "dw"}
    saving = fetch() | {"single_destination": {"type": "fs", "dir": str(share), "file": "r.json"}}
    files = {
        f"/conf/{profiles}": {"target": database, "erp": database},
        "/conf/file.yaml": {"share": {"path": str(share)}},
        "/conf/conf.yaml": {"REMOTE_LOG_HOST": "127.0.0.1", "REMOTE_LOG_PORT": listener.port, "APP_NAME": str(share)},
        "/routes/erp/route.yaml": {"alias": "erp"},
        "/routes/erp/public/parts/haulwork.yaml": task(EXPORT),
        "/routes/erp/public/parts/a.sql": "SELECT 1, 'a'",
        "/routes/erp/public/parts/ver/001.sql": DDL,
        "/routes/book/route.yaml": {"type": "file", "alias": "share"},
        "/routes/book/public/plan/haulwork.yaml": task(EXCEL | {"management": "delete"}),
        "/routes/book/public/plan/ver/001.sql": DDL,
        "/routes/book/public/plan/book.xlsx": dapu_lab.workbook([1, "given"]),
        "/routes/book/public/plan/haulwork.test.yaml": scenario(
            stage={"files": {"plan.xlsx": "book.xlsx"}}, rows=[{"id": 1, "name": "given"}]
        ),
    }
    with Api() as api:
        monkeypatch.setenv("SHOP_URL", api.url)
        monkeypatch.setenv("REMOTE_LOG_HOST", "127.0.0.1")
        monkeypatch.setenv("REMOTE_LOG_PORT", str(listener.port))
        sound(project, route={"shop": {"url": "%SHOP_URL%"}}, files=files)
        project.write(task=task(saving, load(origin=saving["single_destination"])))
        run = deploy(project).run(DAPU)
        assert (run.status, run[item("items")], run[item("plan")]) == (0, "passed", "passed"), run.output
        assert api.seen == []
    assert not listener.has_visitors()
    assert [path.name for path in share.iterdir()] == ["plan.xlsx"]


def test_an_agent_has_no_real_variable_and_no_notifier(project, monkeypatch):
    monkeypatch.setenv("REAL_TOKEN", "real")
    code = "store(1, os.environ.get('REAL_TOKEN', 'unset')); store(2, self.context.notifier)"
    rows = [{"id": 1, "name": "unset"}, {"id": 2, "name": "None"}]
    assert with_agent(project, code, test=scenario(rows=rows)).run(DAPU)["dapu"] == "passed"


@pytest.mark.parametrize(
    ("code", "says"),
    [
        ("socket.create_connection(('127.0.0.1', PORT))", "opens a connection to 127.0.0.1"),
        ("socket.socket(type=socket.SOCK_DGRAM).sendto(b'a', ('127.0.0.1', PORT))", "opens a connection to 127.0.0.1"),
        ("psycopg2.connect(host='127.0.0.1', port=PORT, dbname='dw', connect_timeout=2)", "the database `dw`"),
        ("open('FOLDER/new', 'w')", "writes to"),
        ("os.remove('FOLDER/kept')", "writes to"),
    ],
)
def test_an_agent_is_held_even_if_it_catches_the_refusal(project, listener, tmp_path, code, says):
    (tmp_path / "kept").touch()
    code = code.replace("PORT", str(listener.port)).replace("FOLDER", str(tmp_path))
    with_agent(project, f"try: {code}\n        except OSError: pass").run(DAPU).fails("dapu", says)
    assert not listener.has_visitors()
    assert [path.name for path in tmp_path.iterdir()] == ["kept"]


def test_a_secret_in_dapus_log_is_hidden(project):
    route = {"shop": {"url": "https://shop.example.com/v1", "params": {"api_key": "hunter2-very-secret"}}}
    failing = scenario({"reply": [{"status": 503}, {"json": TWO}]})
    sound(project, route={"shop": route["shop"] | {"retry": 1}}, test=failing)
    project.run(DAPU).fails("dapu", "dapu fails the task", "503").never_says("hunter2-very-secret")

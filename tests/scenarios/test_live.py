from kit import DDL, TWO, fetch, load, repeat, reply, task

LIVE, RECORD = "--haulwork-live", "--haulwork-record"


def test_missing_variables_are_named_before_any_request(project, api, monkeypatch):
    monkeypatch.setenv("EMPTY_TOKEN", "")
    actions = task(fetch(), fetch(params={"a": "%LATER%", "b": "%EMPTY_TOKEN%"}))
    project.run(LIVE, task=actions).fails("live::1-restapi", "LATER is not set", "EMPTY_TOKEN is empty")
    assert api.seen == []


def test_only_what_is_allowed_and_selected_is_sent(project, api):
    api.routes["/items"] = reply(TWO)
    project.run(LIVE, task=task(fetch(), fetch(method="DELETE"))).skips("live::2-restapi", "live.allow: [DELETE]")
    project.run(LIVE, "-k", "1-restapi", test={"live": {"allow": ["DELETE"]}}).is_green()
    project.run(LIVE, test={"live": {"skip": True}}).skips("live::1-restapi")
    assert [request.method for request in api.seen] == ["GET", "GET"]


def test_empty_repeat_sql_names_the_remedy(project, api):
    action = {"do": "restapi", "api_source": {"api": "shop"}, "repeat_sql": {"file": "q.sql", "mapping": {"n": 1}}}
    project.run(LIVE, task=task(action), ddl=DDL, files={"q.sql": "SELECT id FROM items"}).skips(
        "live::1-restapi", "live.setup"
    )


def test_a_sample_says_so_and_runs_once_under_xdist(project, api):
    api.routes["*"] = reply(TWO)
    actions = task(repeat(*range(30)), load(index=True, strategy="replace"))
    run = project.run(LIVE, "-n", "2", task=actions, test={"contract": {"min_rows": 1000}})
    run.is_green().says("sampled the first 25 of 30 repeats")
    assert len(api.seen) == 25

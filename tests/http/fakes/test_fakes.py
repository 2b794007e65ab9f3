import pytest
from kit import OWN, SIMPLE, TWO, URL, fake, fetch, load, repeat, scenario, task


def route(**alias):
    return {"runner": "haulwork", "shop": {"url": URL, **alias}}


def test_true_in_a_body_does_not_match_one(project):
    action = fetch(headers={"Content-Type": "application/json"}, body={"a": 1})
    run = project.run(route=OWN, task=task(action), test=scenario(fake({}, json={"a": True})))
    run.fails("s::1-restapi", "json a: the fake has true, the request 1")


@pytest.mark.parametrize("expect", [{}, {"error": {"action": 1}}])
def test_unmatched_request_is_never_excused(project, expect):
    actions = task(repeat(1, 2, source={"retry": 2}, continue_on_error=True))
    run = project.run(task=actions, test=scenario(fake({}, "/items/1"), fake({}, "/item/2"), **expect))
    run.fails("s::1-restapi", "no fake matches", "the fake has /item/2, the request /items/2")


def test_first_matching_fake_answers_and_an_unused_one_warns(project):
    test = scenario(fake(TWO, "/{any}"), fake([], query={}), row_count=2)
    project.run(task=SIMPLE, test=test).is_green().says("[unused-fake]")


@pytest.mark.parametrize("env", [{}, {"ACCOUNT": "7"}])
def test_a_fake_may_name_the_variables_of_its_request(project, env):
    action = fetch("/%ACCOUNT%/items", params={"of": "%ACCOUNT%"})
    test = scenario(fake(TWO, "/%ACCOUNT%/items", query={"of": "%ACCOUNT%"}), stage={"env": env}, row_count=2)
    project.run(route=OWN, task=task(action, load()), test=test).is_quiet()

import pytest
from kit import URL, fake, fetch, repeat, scenario, task

PARAMETERS = [
    {"name": "state", "in": "query", "schema": {"enum": ["open", "closed"]}},
    {"name": "limit", "in": "query", "schema": {"type": "integer", "maximum": 100}},
    {"name": "page", "in": "query", "schema": {"type": "integer"}},
    {"name": "all", "in": "query", "schema": {"type": "boolean"}},
    {"name": "ids", "in": "query", "schema": {"type": "array", "items": {"type": "integer"}}},
    {"name": "filter", "in": "query", "style": "deepObject", "schema": {"type": "object"}},
    {"name": "range", "in": "query", "schema": {"type": "object", "properties": {"from": {}}}},
]


def requested(project, action, *more, auth=None, validation="error", swagger=False):
    response = {"schema": {}} if swagger else {"content": {"application/json": {"schema": {}}}}
    operation = {"parameters": [*([] if swagger else PARAMETERS), *more], "responses": {"200": response}}
    version = {"swagger": "2.0"} if swagger else {"openapi": "3.0.3"}
    alias = {"url": URL, "openapi": {"file": "api.json", "validation": validation}, "auth": auth}
    files = {"/routes/shop/api.json": {**version, "paths": {"/items": {"get": operation}}}}
    route = {"runner": "haulwork", "shop": alias}
    return project.run(route=route, task=task(action), test=scenario(fake([])), files=files)


def test_what_the_operation_allows_is_quiet(project):
    params = {"state": "open", "all": True, "ids": [1, 2], "filter[a]": "b", "from": "{{ start_date }}"}
    requested(project, fetch(params=params, pagination={"type": "page_number", "limit": 100})).is_quiet()
    requested(project, fetch("/items?ids=1,2&limit=%LIMIT%")).is_quiet()


@pytest.mark.parametrize(
    ("action", "said"),
    [
        (fetch(params={"stat": "{{ start_date }}"}), "did you mean `state`?"),
        (fetch("/items?state=opened"), '"opened" is not one of ["open", "closed"]'),
        (fetch(params={"ids": [1, "a"]}), '"a" is not of type "integer"'),
        (fetch(params={"state": ["open", "closed"]}), "does not allow this `state`"),
        (fetch(pagination={"type": "page_number", "limit": 500}), "500 is greater than the maximum of 100"),
        (fetch(pagination={"type": "offset"}), "no query parameter `offset`"),
    ],
)
def test_the_gate_finds_what_is_written_wrong(project, action, said):
    requested(project, action).fails("definition", said, "[request-mismatch]")


def test_it_has_the_level_of_validation(project):
    requested(project, fetch("/items?x=1"), validation="warn").is_green().says("[request-mismatch]")
    requested(project, fetch("/items?x=1"), validation="off").is_quiet()


def test_a_filled_value_is_checked_when_it_is_sent(project):
    def with_states(*states):
        return repeat(*states, path="/items", source={"params": {"state": "{{ n }}"}})

    requested(project, with_states("open", "closed")).is_quiet()
    requested(project, with_states("open", "shut")).fails("s::1-restapi", '"shut" is not one of')


def test_required_parameters(project):
    since = {"name": "since", "in": "query", "required": True}
    tenant = {"name": "X-Tenant", "in": "header", "required": True}
    requested(project, fetch(), since, tenant).fails("definition", "parameter `since`", "header `X-Tenant`")
    requested(project, fetch(params={"since": 1}, headers={"x-tenant": "a"}), since, tenant).is_quiet()
    dropped = repeat(None, path="/items", source={"params": {"since": "{{ n }}"}})
    requested(project, dropped, since).fails("s::1-restapi", "requires the query parameter `since`")


def test_auth_supplies_a_required_credential(project):
    token = {"name": "token", "in": "query", "required": True, "type": "string"}
    requested(project, fetch(), token, swagger=True).fails("definition", "`token`")
    requested(project, fetch(), token, swagger=True, auth={"method": "bearer", "token": "%TOKEN%"}).is_quiet()


def test_only_an_api_key_is_sent_under_its_name(project):
    plugin = """from pytest_haulwork.actions.api import hookimpl

@hookimpl
def haulwork_auth(method):
    return (lambda context: lambda request: request) if method == "mine" else None
"""
    project.write(files={"/conftest.py": plugin})
    shop = {"name": "shop", "in": "query", "required": True}
    auth = {"method": "api_key", "in": "query", "name": "shop", "value": "%SHOP_KEY%"}
    requested(project, fetch(), shop, auth=auth).is_quiet()
    run = requested(project, fetch(), shop, auth={"method": "mine", "name": "shop"})
    run.fails("definition", "requires the query parameter `shop`")


@pytest.mark.parametrize("name", ["appid", "api_key"])
@pytest.mark.parametrize(("wanted", "other"), [("query", {}), ("header", {"in": "query"})])
def test_an_api_key_must_go_where_it_is_required(project, name, wanted, other):
    parameter = {"name": name, "in": wanted, "required": True}
    auth = {"method": "api_key", "name": name, "value": "%SHOP_KEY%"}
    requested(project, fetch(), parameter, auth=auth | other).fails("definition", f"with `in: {wanted}` in `auth`")
    requested(project, fetch(), parameter, auth=auth | {"in": wanted}).is_quiet()


def test_in_swagger_a_parameter_is_its_own_schema(project):
    tags = {"name": "tags", "in": "query", "type": "array", "collectionFormat": "pipes", "items": {"enum": ["a", "b"]}}
    requested(project, fetch(params={"tags": "a|b"}), tags, swagger=True).is_quiet()
    requested(project, fetch(params={"tags": "a|c"}), tags, swagger=True).fails("definition", '"c" is not one of')


def test_a_broken_parameter_leaves_requests_unchecked_and_says_so(project):
    requested(project, fetch("/items?x=1"), {"$ref": "#/nowhere"}).is_green().says("requests are not checked")


def test_a_day_is_no_time(project):
    since = {"name": "since", "in": "query", "schema": {"type": "string", "format": "date-time"}}
    requested(project, fetch(params={"since": "{{ start_timestamp }}"}), since).is_quiet()
    requested(project, fetch(params={"since": "{{ start_date }}"}), since).fails("s::1-restapi", "is not a date-time")

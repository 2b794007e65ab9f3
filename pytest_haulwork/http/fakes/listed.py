"""The fakes that a scenario lists, or that Python code describes."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from pytest_haulwork import HaulworkError
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Finding, Position
from pytest_haulwork.definitions.expressions.templates import template
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.definitions.schemacheck.validation import check_document
from pytest_haulwork.definitions.testfiles.testfile import Fake, Scenario, listed_replies, read_fake, read_fakes
from pytest_haulwork.definitions.yamlfile import Document
from pytest_haulwork.http.decoding.content import Records, decode
from pytest_haulwork.http.variables import Variables
from pytest_haulwork.rules.scenarios import reply_problem

_MAY_NAME_VARIABLES = ("path", "query", "form", "headers", "json")


def fakes_of(scenario: Scenario, variables: Variables | None = None) -> list[Fake]:
    """Return a scenario's fakes. With `variables`, those that a fake names are filled in as in the request."""
    fakes = read_fakes(scenario)
    if variables is None or not variables.uses:
        return fakes
    return [_with_values(fake, variables) for fake in fakes]


def checked_fake(keys: Mapping[str, Any], where: Position) -> Fake:
    """Return the fake that Python code describes with these keys. Raises HaulworkError."""
    __tracebackhide__ = True
    function = keys["reply"] if callable(keys.get("reply")) else None
    listed = jsontext.loads(jsontext.dumps({**keys, "reply": {}} if function else keys))
    problems = _problems_of(listed, where)
    if isinstance(keys.get("reply"), list | tuple) and any(map(callable, keys["reply"])):
        problems = ["`reply` has a function in a list; give one function that returns each reply in turn"]
    if problems:
        error = HaulworkError(f"{where}: {'. '.join(problems)}")
        error.findings = [Finding(where, problem) for problem in problems]
        raise error
    return replace(read_fake(listed, where, None), function=function)


def listed_body(fetch: RestApi, value: Any) -> dict[str, Any]:
    """Return the keys of a fake's reply that give this value, in the format that the action reads."""
    content = decode(b"", declared=fetch.request.format)
    return {"text": content.encode(value).decode()} if isinstance(content, Records) else {"json": value}


def _problems_of(listed: dict[str, Any], where: Position) -> list[str]:
    if findings := check_document(Document(listed, [], []), where.file, "fake").findings:
        return [f"{finding.message}; {finding.remedy}".replace("the file", "the fake") for finding in findings]
    return [problem for reply in listed_replies(listed) if (problem := reply_problem(reply))]


def _with_values(fake: Fake, variables: Variables) -> Fake:
    return replace(fake, **{part: _fill_in_variables(getattr(fake, part), variables) for part in _MAY_NAME_VARIABLES})


def _fill_in_variables(value: Any, variables: Variables) -> Any:
    if isinstance(value, dict):
        return {key: _fill_in_variables(item, variables) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_fill_in_variables(item, variables) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if not (isinstance(value, str) and "%" in value):
        return value
    parsed = template(value, jinja=False)
    is_known = variables.uses.keys() >= set(parsed.variables)
    return parsed.render({}, variables) if is_known else value

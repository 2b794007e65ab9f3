"""The fakes that a scenario lists."""

from typing import Any

from pytest_haulwork.definitions.templates import template
from pytest_haulwork.definitions.testfile import Scenario
from pytest_haulwork.fakes.api import Fake
from pytest_haulwork.http.variables import Variables


def fakes_of(scenario: Scenario, variables: Variables | None = None) -> list[Fake]:
    """With `variables`, a fake may name one just as the request does."""
    fakes = []
    for listed, where in scenario.source.entries("fakes"):
        if variables:
            listed = {key: value if key == "reply" else _expanded(value, variables) for key, value in listed.items()}
        fakes.append(Fake(listed, where, scenario.folder))
    return fakes


def _expanded(value: Any, variables: Variables) -> Any:
    if isinstance(value, dict):
        return {key: _expanded(item, variables) for key, item in value.items()}
    if not (isinstance(value, str) and "%" in value):
        return value
    parsed = template(value, jinja=False)
    is_known = variables.uses.keys() >= set(parsed.variables)
    return parsed.render({}, variables) if is_known else value

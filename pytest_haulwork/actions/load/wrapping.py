"""The remedy for a reply whose records are arrays or scalars."""

from typing import Any

from pytest_haulwork.core import jsontext
from pytest_haulwork.definitions.actions.jsonload import JsonLoad
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.rules.dapu.wording import with_own_runner


def wrapping_remedy(task: Task, load: JsonLoad, odd: Any, in_list: bool) -> str:
    """`odd` is a record that is no object, or without `in_list` the whole file."""
    fetches = task.fetches_for(load)
    if not fetches:
        return "load a file that holds an object or a list of objects"
    fetch = fetches[-1]
    wrapper = "[*].{value: @}" if in_list else "{value: @}"
    then = "and read it with `data: value`"
    if odd is None:
        wrapper = "[?@]"
        then = "which leaves out empty records"
    elif isinstance(odd, list):
        then = "and read its items with `data: 'value[0]'`, `data: 'value[1]'` and so on"
    path = f"{fetch.records_path} | {wrapper}" if fetch.records_path else wrapper
    remedy = f"write `records_path: {jsontext.spaced(path)}` in the `api_source` of action {fetch.name}, {then}"
    return with_own_runner(task.runner, remedy)

"""A repeat's params, as dapu's database driver gives them and as dapu puts them in a URL."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import quote

from pytest_haulwork.core.findings import Finding, Position
from pytest_haulwork.core.masking import show
from pytest_haulwork.definitions.actions import Column
from pytest_haulwork.definitions.columns.documents import JSON
from pytest_haulwork.definitions.columns.numbers import BOOL
from pytest_haulwork.definitions.expressions.templates import TemplateError, template
from pytest_haulwork.definitions.restapi import Repeat, RestApi
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.rules.codes import rule

# dapu's HTTP library encodes spaces and accents itself, but not what has a meaning in a URL.
_SPECIAL_IN_PATH = re.compile(r"[/?#%]")
_SPECIAL_IN_QUERY = re.compile(r"[#%&+]")
_SPECIAL = re.compile(r"[/?#%&+]")

# By the OID of PostgreSQL's type.
_BOOLEAN = 16
_JSON_TYPES = (114, 3802, 199, 3807)
_NOT_WRITTEN_AS_JSON = {
    **dict.fromkeys([1700, 1231], "a decimal"),
    **dict.fromkeys([17, 1001], "bytes"),
    **dict.fromkeys([1182, 1183, 1115, 1185, 1270, 1187], "an array of dates or times"),
}
_ARRAYS_AS_LISTS = (1000, 1002, 1003, 1005, 1007, 1009, 1014, 1015, 1016, 1021, 1022, 1028, 1040, 1041, 651)


def check_queried_params(
    task: Task, fetch: RestApi, type_oids: Sequence[int], repeats: Sequence[Repeat]
) -> Iterator[Finding]:
    """Yield what dapu would get wrong in the params of `repeat_sql`. `type_oids` has the type of each column."""
    for name, number in fetch.mapping.items():
        sample = next((repeat.params for repeat in repeats if repeat.params[name] is not None), None)
        if sample and (effect := _effect_of_type(task, fetch, name, type_oids[number - 1], sample)):
            remedy = "make it text or a whole number in the query, as with `::text`"
            yield rule("dapu-param-type", fetch.mapped_at(name), f"dapu would {effect}", remedy)
    for repeat in repeats:
        yield from check_path_values(fetch, repeat.params, repeat.where)


def check_path_values(fetch: RestApi, params: Mapping[str, Any], where: Position) -> Iterator[Finding]:
    """Yield a finding for each param that dapu would put in the URL unencoded or misspelt."""
    if not any(isinstance(value, bool) or _SPECIAL.search(str(value)) for value in params.values()):
        return
    parts = _path_parts(fetch, params)
    for index in range(1, len(parts), 2):
        value = parts[index]
        is_in_query = "?" in "".join(parts[:index:2])
        special = _SPECIAL_IN_QUERY if is_in_query else _SPECIAL_IN_PATH
        if special.search(value):
            message = f"dapu would put {show(value)} in the URL unencoded, where it should be {quote(value, safe='')}"
            remedy = "add `| urlencode`, which encodes all but a slash; or add `| safe` if it should stay unencoded"
            yield rule("dapu-unencoded", where, message, remedy)
        elif value in ("true", "false") and any(isinstance(params.get(name), bool) for name in _path_names(fetch)):
            message = f"dapu would not spell the boolean in the URL as {value}"
            yield rule("dapu-boolean", where, message, "make the param text")


def _effect_of_type(task: Task, fetch: RestApi, name: str, oid: int, sample: Mapping[str, Any]) -> str | None:
    if oid in _NOT_WRITTEN_AS_JSON:
        return f"fail to write `{name}`, {_NOT_WRITTEN_AS_JSON[oid]}, to its index"
    columns = _columns_reading(task, fetch, name)
    is_in_path = name in _path_names(fetch)
    if oid == _BOOLEAN:
        if is_in_path and _decides_path(fetch, name, sample):
            return f"get the boolean `{name}` as the text t or f, both of which a template takes for true"
        if any(column.type.converter is not BOOL or column.path != name for column in columns):
            return f"get the boolean `{name}` as the text t or f, and store that"
    elif is_in_path or columns:
        value = sample[name]
        if oid in _JSON_TYPES and not _reads_as_its_text(value, columns):
            return f"get `{name}` as JSON text, with its quotes and brackets, and not as a value"
        if isinstance(value, list) and oid not in _ARRAYS_AS_LISTS:
            return f"get the array `{name}` as text, in braces"
    return None


def _reads_as_its_text(value: Any, columns: list[Column]) -> bool:
    """Return whether a JSON value loads the same as its text. A whole number does, unless it is stored as JSON."""
    return type(value) is int and all(column.type.converter is not JSON for column in columns)


def _columns_reading(task: Task, fetch: RestApi, name: str) -> list[Column]:
    word = re.compile(rf"\b{re.escape(name)}\b")
    columns = [column for load in task.loads_of(fetch) for column in load.columns if column.origin == "params"]
    return [column for column in columns if column.path is None or word.search(column.path)]


def _decides_path(fetch: RestApi, name: str, sample: Mapping[str, Any]) -> bool:
    """Return whether the path differs under dapu in more than the boolean's spelling."""
    for value, letter in ((True, "t"), (False, "f")):
        ours = _path_parts(fetch, {**sample, name: value})
        dapus = _path_parts(fetch, {**sample, name: letter})
        spellings = {letter, str(value).lower()}
        if len(ours) != len(dapus) or any(a != b and {a, b} != spellings for a, b in zip(ours, dapus, strict=True)):
            return True
    return False


def _path_names(fetch: RestApi) -> frozenset[str]:
    try:
        return template(fetch.request.path.value).names
    except TemplateError:  # bad-template reports it
        return frozenset()


def _path_parts(fetch: RestApi, params: Mapping[str, Any]) -> list[str]:
    """Return the pieces of the filled path: its own text and the values in it, by turns."""
    try:
        marked = template(fetch.request.path.value).render(params, lambda _: "", lambda value: f"\0{value}\0")
    except TemplateError:
        return []
    return marked.split("\0")

"""The body of a Pact reply: the fields that a task reads and that are always there, each matched by its type."""

from decimal import Decimal
from itertools import takewhile
from typing import Any

from msgspec import UNSET, Struct

from pytest_haulwork.contracts.drift.expectation import Expectation
from pytest_haulwork.core.fields import Keys
from pytest_haulwork.definitions.analysis.feeds import Shape, deletion_feeds, feeds_of, paging_reads, record_steps
from pytest_haulwork.definitions.expressions.reads import ANY_KEY, Steps, keys_of
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.restapi import RestApi

Json = dict[str, Any]

# Only types are matched, so no real value need leave the project.
_EXAMPLES = {str: "text", bool: True, int: 1, Decimal: 1}


class ReadFields(Struct, frozen=True):
    """The fields of a reply that a task needs, with those that lead to them."""

    needed: set[Keys]
    paging: set[Keys]  # these may be null on a last page
    records: Keys | None


def read_fields(files: TaskFiles, fetch: RestApi, expectation: Expectation) -> ReadFields:
    """Return what the task reads of an action's replies, without the fields that may be absent."""
    task = files.task
    optional = files.tests.contract.optional_columns
    feeds = feeds_of(task, fetch, Shape())
    for load in task.loads_of(fetch):
        feeds += [feed for of_row in deletion_feeds(fetch, load, Shape()) for feed in of_row]
        optional |= expectation.sparse_columns(load)
    feeds = [feed for feed in feeds if not (feed.read.optional or (feed.column and feed.column.name in optional))]
    paging = {_keys(read.steps) for reads in paging_reads(fetch).values() for read in reads if not read.optional}
    fields = paging | {_keys(feed.steps) for feed in feeds}
    needed = {keys[:length] for keys in fields for length in range(1, len(keys) + 1)}
    record = record_steps(fetch, Shape())
    return ReadFields(needed, paging, None if record is None else _keys(record))


def _keys(steps: Steps) -> Keys:
    """Return the keys up to the first that Pact cannot name: any key of a map, or one with a quote."""
    return tuple(takewhile(lambda key: key != ANY_KEY and "'" not in key, keys_of(steps)))


def pact_body(replies: list[Any], fields: ReadFields) -> Json:
    """Return a Pact reply's `body` and `matchingRules`, which all these replies meet."""
    rules: Json = {}

    def example_of(values: list[Any], keys: Keys, path: str) -> Any:
        """Return an example of the values, and add its rule. Return UNSET where they have no one type."""
        filled = [value for value in values if value is not None]
        may_be_null = len(filled) < len(values) or keys in fields.paging
        matchers: list[Json] = [{"match": "type"}]
        example: Any
        if filled and all(isinstance(value, dict) for value in values):
            example = members_of(values, keys, path)
        elif filled and all(isinstance(value, list) for value in values):
            item = example_of([item for value in values for item in value], keys, f"{path}[*]")
            example = [] if item is UNSET else [item]
            if keys == fields.records and example and values[0]:  # else an empty list would pass
                matchers = [{"match": "type", "min": 1}]
        else:
            examples = [_EXAMPLES.get(type(value), UNSET) for value in filled]
            if len(set(map(type, examples))) != 1 or examples[0] is UNSET:
                return UNSET
            example = examples[0]
            if may_be_null:
                matchers.append({"match": "null"})
        rules[path] = {"combine": "OR" if len(matchers) > 1 else "AND", "matchers": matchers}
        return example

    def members_of(objects: list[Json], keys: Keys, path: str) -> Json:
        members = {}
        for key in objects[0]:
            if (*keys, key) in fields.needed and all(key in one for one in objects):
                step = f".{key}" if key.isascii() and key.isidentifier() else f"['{key}']"
                members[key] = example_of([one[key] for one in objects], (*keys, key), path + step)
        return {key: example for key, example in members.items() if example is not UNSET}

    body = example_of(replies, (), "$")
    return {} if body is UNSET else {"body": body, "matchingRules": {"body": dict(sorted(rules.items()))}}

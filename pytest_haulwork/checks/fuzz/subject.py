"""What fuzz works with for one json action: a reply that loads, its fields, and what the schema says of each."""

import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

from msgspec import Struct

from pytest_haulwork.checks.fuzz.trials import Failure, Trials
from pytest_haulwork.contracts.samples.replies import (
    ABSENT,
    TargetColumns,
    ValueMaker,
    WantedTree,
    made_up_params,
    make_up,
    sample_feeds,
    value_at,
    wanted_by,
    wanted_reply,
    with_value,
)
from pytest_haulwork.contracts.samples.values import edge_values, is_open
from pytest_haulwork.contracts.schemas.forms import Schema, part_of, type_of
from pytest_haulwork.contracts.schemas.replyschema import ReplySchema
from pytest_haulwork.contracts.schemas.sources import SchemaShape
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import NotRun
from pytest_haulwork.definitions.actions import JsonLoad
from pytest_haulwork.definitions.analysis.feeds import Feed, child_steps, record_steps
from pytest_haulwork.definitions.expressions.reads import Steps, as_jmespath
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.scenarios.run import ScenarioRun

_NAMES_AN_IDENTITY = re.compile(r"_?(id|uuid|guid|pk)", re.IGNORECASE)


class ReplyField(Struct, frozen=True, eq=False):
    """One value in a reply, with the edge values to try in its place."""

    steps: Steps
    forms: list[Schema]  # whose values are tried
    columns: frozenset[str]  # that it feeds
    edges: list[Any]  # the last is the usual value
    is_leaf: bool  # no other field lies inside it
    is_required: bool  # by each alternative of the object around it

    @property
    def is_identity(self) -> bool:
        """Whether its name says that no two records share a value."""
        return bool(self.steps) and _NAMES_AN_IDENTITY.fullmatch(str(self.steps[-1])) is not None

    def lies_in(self, steps: Steps) -> bool:
        """Whether the field is at these steps, or inside what is there."""
        return self.steps[: len(steps)] == steps


Edit = tuple[ReplyField, Any]


def apply_edits(reply: Any, edits: Iterable[Edit]) -> Any:
    """Return the reply with these fields changed. A field that it lacks stays absent."""
    for field, value in edits:
        if value_at(reply, field.steps) is not ABSENT:
            reply = with_value(reply, field.steps, value)
    return reply


def _find_fields(
    schema: ReplySchema, feeds: list[Feed], record: Steps, reply: Any, targets: TargetColumns
) -> list[ReplyField]:
    """Return the fields that the feeds read, and the objects and lists between the record and those fields."""
    fed = _feeds_by_steps(feeds, record, reply)
    holders = {steps[:-1] for steps in fed if steps}
    fields = []
    for steps, own_feeds in fed.items():
        forms, depth = schema.forms_at(steps)
        usual = value_at(reply, steps)
        if depth < len(steps) or usual is ABSENT:  # of a field that the schema lacks, the gate speaks
            continue
        if any(type_of(form) == "object" for form in forms):  # then `items` without a type means no list
            forms = [form for form in forms if "type" in form or "items" not in form]
        columns = [feed.column for feed in own_feeds if feed.column]
        if any(column.type.format for column in columns):  # which says more of the values than a schema can
            forms = [form for form in forms if not is_open(form)]
        names = frozenset(column.name for column in columns)
        edges = [*_edges(schema, steps, forms, names, targets, usual), usual]
        around = [form for form in schema.forms_at(steps[:-1])[0] if type_of(form) != "null"]
        is_required = bool(steps and around) and all(steps[-1] in form.get("required", []) for form in around)
        fields.append(ReplyField(steps, forms, names, edges, is_leaf=steps not in holders, is_required=is_required))
    return fields


def _feeds_by_steps(feeds: list[Feed], record: Steps, reply: Any) -> dict[Steps, list[Feed]]:
    fed: dict[Steps, list[Feed]] = {}
    for feed in feeds:
        is_list = isinstance(value_at(reply, feed.steps), list)
        steps = (*feed.steps, 0) if is_list else feed.steps
        for depth in range(len(record), len(steps) + 1):
            own = fed.setdefault(steps[:depth], [])
            if depth >= len(feed.steps):
                own.append(feed)
    return fed


def _edges(
    schema: ReplySchema, steps: Steps, forms: list[Schema], columns: frozenset[str], targets: TargetColumns, usual: Any
) -> Iterator[Any]:
    if steps and isinstance(steps[-1], str):
        yield ABSENT
    for form in forms:
        for name in sorted(columns) or [""]:
            yield from edge_values(form, targets.columns.get(name), targets.limits.get(name, ""))
        if type_of(form) == "object":
            yield from _objects(schema, form, usual if isinstance(usual, dict) else {})
    if steps and forms == [{}]:  # of any type
        around, _ = schema.forms_at(steps[:-1])
        if any(steps[-1] in form.get("properties", {}) for form in around):
            yield from (None, "a")


def _objects(schema: ReplySchema, form: Schema, usual: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield an object of this form with its required fields only, and one that also has the fields that are read.

    The usual values stay wherever the form allows them, since they are known to fit.
    """

    def value_of(name: str) -> Any:
        part = part_of(form, name) or True
        is_kept = name in usual and schema.allows(part, usual[name])
        return usual[name] if is_kept else ValueMaker(schema, 1).value(part, WantedTree())

    bare = {name: value_of(name) for name in form.get("required", [])}
    yield bare
    yield bare | {name: value_of(name) for name in usual if part_of(form, name) is not False}


class FuzzSubject:
    """One json action under fuzz: a `baseline` reply that loads, its fields, and a way to try other replies.

    It raises NotRun if no reply can be made that the schemas allow and that gives a row.
    """

    def __init__(self, run: ScenarioRun, fetch: RestApi, load: JsonLoad, schemas: list[ReplySchema]) -> None:
        self.fetch = fetch
        self.load = load
        table = run.store.table()
        self.targets = TargetColumns(table.columns(), table.limits(), run.files.tests.contract)
        self._schemas = schemas
        self._shape = SchemaShape(schemas[0])
        self._record = record_steps(fetch, self._shape)  # None where `records_path` computes the records
        self.record = self._record or ()
        params = fetch.repeats[0].params if fetch.repeats else made_up_params([load], fetch.mapping, self.targets)
        self.trials = Trials(run, fetch, load, params)
        self.rules = self.trials.rules
        self.passed_in_batch: set[bytes] = set()  # the replies that need not be loaded alone
        self._feeds = sample_feeds(fetch, [load], self._shape, self.targets, 1)
        self.baseline = self.make_up_reply(1)
        if self.baseline is ABSENT:
            raise NotRun(self._why_none_is_valid())
        in_records = [feed for feed in self._feeds if feed.steps[: len(self.record)] == self.record]
        self.fields = _find_fields(schemas[0], in_records, self.record, self.baseline, self.targets)
        self._find_reply_that_loads()
        result = self.trials.result(self.baseline)
        if not (result.rows or result.failures):
            raise NotRun("no reply could be made from the schema that gives a row")
        # Such a check may well need the rows of other tables, or more rows of this one.
        self.untried = [failure for failure in result.failures if failure.is_of_contract and not failure.columns]

    @cached_property
    def row_lists(self) -> list[Steps]:
        """The steps to a record and to a child, where they stand in lists."""
        if self._record is None:
            return []
        levels = [self._record, child_steps(self.load, self._record, self._shape)]
        return [steps for steps in dict.fromkeys(levels) if steps and isinstance(steps[-1], int)]

    def make_up_reply(self, number: int) -> Any:
        """Return a valid reply whose values are made from `number`, or ABSENT if none can be made."""
        return next(filter(self.is_valid, self._attempts(number)), ABSENT)

    def make_up_value(self, field: ReplyField, number: int) -> Any:
        """Return a value for one field that is made from `number`, and is likely to fit its column."""
        wanted = wanted_by((feed for feed in self._feeds if feed.steps == field.steps), self.targets, number)
        form = next((form for form in field.forms if form.get("type") != "null"), {})
        return ValueMaker(self._schemas[0], number).of_form(form, wanted.at(field.steps))

    def edited(self, *edits: Edit) -> Any:
        """Return the baseline with these fields changed."""
        return apply_edits(self.baseline, edits)

    def usual(self, field: ReplyField) -> Any:
        """Return the field's value in the baseline."""
        return value_at(self.baseline, field.steps)

    def edge_edits(self, field: ReplyField) -> list[Edit]:
        """Return the edits that give the field each edge value that its own schema allows."""
        return [(field, value) for value in field.edges if self.allows((field, value))]

    def is_valid(self, reply: Any) -> bool:
        """Whether every schema of the request allows the reply."""
        if reply is ABSENT or reply is None:  # a null reply is a failed request
            return False
        return all(schema.validator.is_valid(reply) for schema in self._schemas)

    def allows(self, edit: Edit) -> bool:
        """Whether the field's own schema allows the edit.

        A valid reply is not enough: it may be valid under an alternative that says nothing of this field.
        """
        field, value = edit
        # Generators mark a shared object as nullable for the sake of its other uses. No API lists a null for a row.
        if value is None and (field.steps == self.record or field.steps in self.row_lists):
            return False
        if value is ABSENT:
            return not field.is_required
        return any(self._schemas[0].allows(form, value) for form in field.forms)

    def failures(self, reply: Any) -> list[Failure]:
        """Load the reply, and return its failures. A reply that the API may not send has none."""
        return self._failures_of_valid(reply) if self.is_valid(reply) else []

    def _failures_of_valid(self, reply: Any) -> list[Failure]:
        if jsontext.dumps(reply) in self.passed_in_batch:
            return []
        untried = {failure.kind for failure in self.untried}
        return [failure for failure in self.trials.result(reply).failures if failure.kind not in untried]

    def fails_alike(self, reply: Any, failure: Failure) -> bool:
        return any(other.kind == failure.kind for other in self.failures(reply))

    def passes(self, reply: Any) -> bool:
        return self.is_valid(reply) and not self._failures_of_valid(reply)

    def name_of(self, field: ReplyField) -> str:
        """Return a field's path from the record, for a message."""
        return as_jmespath(field.steps[len(self.record) :])

    def _attempts(self, number: int) -> list[Any]:
        wanted = wanted_reply(self.fetch, [self.load], self._shape, self.targets, number)
        return [make_up(wanted, schema, number) for schema in self._schemas]

    def _why_none_is_valid(self) -> str:
        reply = self._attempts(1)[0]
        problems = [problem for schema in self._schemas for problem in schema.mismatches(reply, 1)]
        lead = f"no valid reply could be made from the schema at {self._schemas[0].where}"
        return f"{lead}, so give it an `example` there: {problems[0]}" if problems else lead

    def _find_reply_that_loads(self) -> None:
        """Change a baseline that fails until it loads, since one fault hides the others."""
        given_up = set()
        for _ in range(2 * len(self.fields)):
            failures = self.trials.result(self.baseline).failures
            failure = next((failure for failure in failures if failure.kind not in given_up), None)
            if failure is None:
                return
            if not self._avoid(failure):
                given_up.add(failure.kind)

    def _avoid(self, failure: Failure) -> bool:
        named = set(failure.columns)
        for field in self.fields:
            if not field.is_leaf or (named and not named & field.columns):
                continue
            for reply in map(self.edited, reversed(self.edge_edits(field))):
                if self.is_valid(reply) and self._is_better(reply, failure):
                    self.baseline = reply
                    return True
        return False

    def _is_better(self, reply: Any, failure: Failure) -> bool:
        result = self.trials.result(reply)
        for left in result.failures:
            is_worse = failure.is_of_contract and not left.is_of_contract
            is_same = left.is_of_contract == failure.is_of_contract and left.columns == failure.columns
            if is_worse or is_same:
                return False
        return bool(result.rows or result.failures)

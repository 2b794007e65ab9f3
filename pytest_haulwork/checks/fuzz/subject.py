"""What fuzz works with for one json action."""

from functools import cached_property
from typing import Any

from pytest_haulwork.checks.fuzz.fields import Edit, ReplyField, apply_edits, find_fields
from pytest_haulwork.checks.fuzz.tablerules import read_table_rules
from pytest_haulwork.checks.fuzz.trials import Failure, Trials
from pytest_haulwork.contracts.samples.replies import (
    ABSENT,
    TargetColumns,
    ValueMaker,
    made_up_params,
    make_up,
    sample_feeds,
    wanted_by,
    wanted_reply,
)
from pytest_haulwork.contracts.schemas.replyschema import ReplySchema
from pytest_haulwork.contracts.schemas.sources import SchemaShape
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import NotRun
from pytest_haulwork.definitions.actions import JsonLoad
from pytest_haulwork.definitions.analysis.feeds import child_steps, record_steps
from pytest_haulwork.definitions.expressions.reads import Steps, as_jmespath
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.scenarios.run import ScenarioRun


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
        self.rules = read_table_rules(run, with_contract=self.trials.checks_contract)
        self._passed_in_batch: set[bytes] = set()
        self._feeds = sample_feeds(fetch, [load], self._shape, self.targets, 1)
        self.baseline = self.make_up_reply(1)
        if self.baseline is ABSENT:
            raise NotRun(self._why_none_is_valid())
        self.fields = self._find_fields()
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

    def not_yet_tried(self, replies: list[Any]) -> list[Any]:
        """Return the valid replies that have not passed in a batch, each once."""
        distinct = {jsontext.dumps(reply): reply for reply in replies if self.is_valid(reply)}
        return [reply for data, reply in distinct.items() if data not in self._passed_in_batch]

    def note_passing(self, replies: list[Any]) -> None:
        """Note that these replies have passed in a batch, so that none is loaded alone."""
        self._passed_in_batch.update(map(jsontext.dumps, replies))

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
        if jsontext.dumps(reply) in self._passed_in_batch:
            return []
        untried = {failure.kind for failure in self.untried}
        return [failure for failure in self.trials.result(reply).failures if failure.kind not in untried]

    def fails_alike(self, reply: Any, failure: Failure) -> bool:
        """Whether the reply has a failure of the same kind as this one."""
        return any(other.kind == failure.kind for other in self.failures(reply))

    def passes(self, reply: Any) -> bool:
        """Whether the reply is valid and loads without a failure."""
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

    def _find_fields(self) -> list[ReplyField]:
        in_records = [feed for feed in self._feeds if feed.steps[: len(self.record)] == self.record]
        return find_fields(self._schemas[0], in_records, self.record, self.baseline, self.targets)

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
            for value in reversed(field.edges):
                reply = apply_edits(self.baseline, [(field, value)])
                if self.allows((field, value)) and self.is_valid(reply) and self._is_better(reply, failure):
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

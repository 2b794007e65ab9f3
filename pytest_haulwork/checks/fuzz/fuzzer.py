"""Looking for replies that break the table: one record with a few fields changed, and two records that collide.

A value that the schema states is an error. One that it merely fails to rule out is a warning.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from decimal import Decimal
from itertools import chain, combinations, islice, product
from typing import Any

from hypothesis import HealthCheck, Phase, given, seed, settings, strategies
from hypothesis.errors import HypothesisException
from msgspec import Struct
from msgspec.structs import replace

from pytest_haulwork.checks.fuzz.shortcuts import fields_to_search, try_in_batches
from pytest_haulwork.checks.fuzz.subject import Edit, FuzzSubject, ReplyField
from pytest_haulwork.checks.fuzz.trials import Failure
from pytest_haulwork.contracts.samples.replies import ABSENT, value_at, with_value
from pytest_haulwork.contracts.samples.values import (
    format_of,
    has_fixed_length,
    is_free_text,
    is_numeric,
    is_open,
    number_range,
    random_values,
)
from pytest_haulwork.contracts.schemas.forms import Schema, listed_values, type_of
from pytest_haulwork.core.findings import Finding
from pytest_haulwork.core.sqlstates import FAILS_CHECK, OUT_OF_RANGE, TOO_LARGE_FOR_INDEX, TOO_LONG
from pytest_haulwork.database.tables.table import TableColumn
from pytest_haulwork.definitions.columns.kind import Kind
from pytest_haulwork.definitions.columns.numbers import DECIMAL, INT, parse_number
from pytest_haulwork.definitions.expressions.reads import Steps

_MAX_SEARCHES = 5
_MOST_PAIRS = 200  # of the edge values of linked fields
_MOST_EDITS = 4  # in one example
_MOST_TRIED_ALONE = 12  # fields; in a wider table, edges are tried together and halved where they fail
_NUMBER_FORMATS: dict[Kind, str] = {INT: "int64", DECIMAL: "decimal"}
_NOON = "T12:00:00"


class Gap(Struct, frozen=True):
    """Something that the table assumes and the schema leaves unsaid."""

    words: str
    remedy: str


class Counterexample(Struct, frozen=True):
    """A reply that the schema allows, with the failure that loading it has caused."""

    failure: Failure
    reply: Any
    gap: Gap | None = None  # with one, it only warns
    is_of_pair: bool = False

    @property
    def kind(self) -> tuple[object, ...]:
        """What tells one counterexample from another, so that each kind is reported once."""
        return self.failure.kind, self.gap is None


def find_counterexamples(subject: FuzzSubject, random_seed: str | int) -> list[Counterexample]:
    """Return one counterexample for each kind of failure."""
    found = _RecordFuzzer(subject, random_seed).counterexamples()
    for row in subject.row_lists if subject.passes(subject.baseline) else ():
        for example in _PairFuzzer(subject, row).counterexamples():
            found.setdefault(example.kind, example)
    return list(found.values())


class _NewFault(Exception):
    """Tells Hypothesis that an example has found a new kind of fault."""


class _RecordFuzzer:
    """Looks for replies of one record that break the table.

    Each field's edge values are tried in turn, which finds most faults in their smallest form. Where they may not
    show every fault, Hypothesis then combines changes and adds random values.
    """

    def __init__(self, subject: FuzzSubject, random_seed: str | int) -> None:
        self._subject = subject
        self._seed = random_seed
        self._found: dict[object, Counterexample] = {}

    def counterexamples(self) -> dict[object, Counterexample]:
        self._try([])
        subject = self._subject
        groups = list(self._edge_groups())
        pairs = [*self._edges_of_other_alternatives(), *islice(self._edges_of_linked_fields(), _MOST_PAIRS)]
        searched = fields_to_search(subject)
        drawn: list[list[Edit]] = []
        if searched:
            self._for_each_example(searched, drawn.append)
        try_in_batches(subject, [subject.edited(*edits) for edits in (*groups, *pairs, *drawn)])
        for edits in groups:
            self._try_together(edits)
        for edits in pairs:
            self._try(edits)
        faulty = list(filter(self._shows_new_fault, drawn))
        for _ in range(_MAX_SEARCHES):
            if any(map(self._shows_new_fault, faulty)):
                self._shrink_new_fault(searched)
        for edits in faulty:  # what shrinking has not reached is reported as it was drawn
            self._try(edits)
        return self._found

    def _edge_groups(self) -> Iterator[list[Edit]]:
        """Yield lists of edits that can be tried together, since no field in one lies inside another."""
        subject = self._subject
        groups: dict[object, list[Edit]] = defaultdict(list)
        for field in subject.fields:
            valid = [edit for edit in subject.edge_edits(field) if subject.is_valid(subject.edited(edit))]
            level = None if field.is_leaf else len(field.steps)
            group = level if len(subject.fields) > _MOST_TRIED_ALONE else field
            for number, edit in enumerate(valid):
                groups[group, number].append(edit)
        yield from groups.values()

    def _edges_of_other_alternatives(self) -> Iterator[list[Edit]]:
        """Yield the edits that are valid only once the object around the field is of another alternative."""
        subject = self._subject
        unions = [field for field in subject.fields if not field.is_leaf and len(field.forms) > 1]
        for holder in unions:
            kinds = [(holder, value) for value in holder.edges if isinstance(value, dict)]
            inner = (field for field in subject.fields if field is not holder and field.lies_in(holder.steps))
            for edit in chain(*map(subject.edge_edits, inner)):
                if not subject.is_valid(subject.edited(edit)):
                    yield from ([kind, edit] for kind in kinds)

    def _edges_of_linked_fields(self) -> Iterator[list[Edit]]:
        """Yield each pair of edge values of two fields that SQL reads together."""
        subject = self._subject
        edits = [subject.edge_edits(field) for field in subject.fields if field.columns & subject.rules.linked]
        for first, second in combinations(edits, 2):
            yield from map(list, product(first, second))

    def _try_together(self, edits: list[Edit]) -> None:
        if len(edits) == 1:
            self._try(edits)
        elif not self._subject.passes(self._subject.edited(*edits)):
            middle = len(edits) // 2
            self._try_together(edits[:middle])
            self._try_together(edits[middle:])

    def _try(self, edits: list[Edit]) -> None:
        for example in self._counterexamples_for(edits):
            self._found.setdefault(example.kind, example)

    def _counterexamples_for(self, edits: list[Edit]) -> Iterator[Counterexample]:
        """Yield what the edited reply proves: nothing if it is invalid or loads."""
        subject = self._subject
        reply = subject.edited(*edits)
        for failure in subject.failures(reply):
            field = self._unstated_field(reply, failure)
            if field is None:
                yield Counterexample(failure, reply)
                continue
            others = [edit for edit in edits if edit[0] is not field]
            if 0 < len(others) < len(edits) and subject.fails_alike(subject.edited(*others), failure):
                yield from self._counterexamples_for(others)  # that field was changed too, but is not to blame
                continue
            column = next((subject.targets.columns.get(name) for name in failure.columns or field.columns), None)
            if _is_worth_reporting(failure, column):
                gap, remedy = _gap_and_remedy(field, failure, column)
                yield Counterexample(failure, reply, Gap(f"the schema gives `{subject.name_of(field)}` {gap}", remedy))

    def _unstated_field(self, reply: Any, failure: Failure) -> ReplyField | None:
        """Return a field that is to blame for the failure, and whose value the schema does not state."""
        subject = self._subject
        leaves = [field for field in subject.fields if field.is_leaf]
        feeding = [field for field in leaves if field.columns.intersection(failure.columns)] or leaves
        changed = [field for field in feeding if value_at(reply, field.steps) != subject.usual(field)]
        for field in changed or feeding:
            limits = " ".join(subject.targets.limits.get(name, "") for name in field.columns)
            if not _is_stated(field, value_at(reply, field.steps), subject.usual(field), failure, limits):
                return field
        return None

    def _shows_new_fault(self, edits: list[Edit]) -> bool:
        return any(example.kind not in self._found for example in self._counterexamples_for(edits))

    def _shrink_new_fault(self, fields: list[ReplyField]) -> None:
        """Have Hypothesis draw its examples again, and keep the smallest form of the first new fault."""
        failing: list[list[Edit]] = []

        def finds_nothing_new(edits: list[Edit]) -> None:
            if self._shows_new_fault(edits):
                failing.append(edits)
                raise _NewFault

        self._for_each_example(fields, finds_nothing_new)
        if failing:
            self._try(failing[-1])

    def _for_each_example(self, fields: list[ReplyField], test: Callable[[list[Edit]], None]) -> None:
        """Call `test` with random edits of these fields. They are the same each time, until it raises."""
        leaves = [field for field in fields if field.is_leaf]
        count = settings().max_examples
        if len(leaves) == 1:  # its edge values have all been tried
            [leaf] = leaves
            examples = strategies.one_of(*map(random_values, leaf.forms)).map(lambda value: [(leaf, value)])
            if not any(map(self._subject.targets.limits.get, leaf.columns)):
                count = max(1, count // 2)  # still more values than it would get among all the fields
        else:
            examples = strategies.lists(strategies.one_of(*map(_edits_of, fields)), min_size=1, max_size=_MOST_EDITS)

        @seed(self._seed)
        @settings(
            max_examples=count,
            database=None,
            deadline=None,
            phases=[Phase.generate, Phase.shrink],
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
        )
        @given(examples)
        def run(edits: list[Edit]) -> None:
            test(list(filter(self._subject.allows, edits)))

        with suppress(_NewFault, HypothesisException):
            run()


def _edits_of(field: ReplyField) -> strategies.SearchStrategy[Edit]:
    values = strategies.one_of(strategies.sampled_from(field.edges), *map(random_values, field.forms))
    return values.map(lambda value: (field, value))


def _is_stated(field: ReplyField, value: Any, usual: Any, failure: Failure, limits: str) -> bool:
    """Whether the schema states that the field can have this value.

    `usual` is a value that fits, and `limits` is the SQL of the column's CHECKs.
    """
    if value is ABSENT:
        return True
    if not any(type_of(form) or listed_values(form) for form in field.forms):
        return not field.forms  # then its column has a `format`, and the value is one that the schema asks for
    if not isinstance(value, str | int | Decimal) or isinstance(value, bool):
        return True
    if any(value in (listed_values(form) or ()) for form in field.forms):
        return True
    if isinstance(value, str):
        texts = (form for form in field.forms if type_of(form) == "string")
        return any(_states_text(form, value, usual, failure, limits) for form in texts)
    numbers = (form for form in field.forms if type_of(form) in ("integer", "number"))
    return any(_states_number(form, value, usual, failure) for form in numbers)


def _states_number(form: Schema, value: Any, usual: Any, failure: Failure) -> bool:
    if failure.sqlstate not in (TOO_LONG, OUT_OF_RANGE, FAILS_CHECK) and not failure.is_of_contract:
        return True  # its type is at fault, not its size
    if failure.sqlstate == FAILS_CHECK or failure.is_of_contract:
        form = {key: part for key, part in form.items() if key != "format"}  # int32 says nothing of the sign
    low, high = number_range(form)
    is_below = isinstance(usual, int | Decimal) and value < usual
    return (low if is_below else high) is not None


def _states_text(form: Schema, value: str, usual: Any, failure: Failure, limits: str) -> bool:
    has_longest_match = not re.search(r"(?<!\\)[+*]|,\}", form.get("pattern", "+"))
    if is_numeric(form):
        is_bounded = has_longest_match or "maxLength" in form
        if is_bounded and failure.sqlstate in (TOO_LONG, OUT_OF_RANGE):
            return True
        return _states_number(form, parse_number(value) or 0, parse_number(str(usual)), failure)
    if failure.sqlstate in (TOO_LONG, OUT_OF_RANGE, TOO_LARGE_FOR_INDEX):
        return has_longest_match or has_fixed_length(form) or "maxLength" in form
    if failure.is_of_contract or failure.sqlstate == FAILS_CHECK:
        bound = "maxLength" if len(value) > len(str(usual)) else "minLength"
        is_about_length = "length" in limits or (failure.is_of_contract and "Length" in failure.finding.message)
        return (is_about_length and bound in form) or (has_longest_match and not failure.is_of_contract)
    return "pattern" in form or not is_free_text(form)


def _is_worth_reporting(failure: Failure, column: TableColumn | None) -> bool:
    """Whether anyone would act on the failure. Nobody widens a bigint or drops a text key for what no API sends."""
    if failure.sqlstate == TOO_LARGE_FOR_INDEX:
        return False
    if failure.sqlstate != OUT_OF_RANGE:
        return True
    return column is not None and column.bounds is not None and column.bounds[1] < 2**63 - 1


def _gap_and_remedy(field: ReplyField, failure: Failure, column: TableColumn | None) -> tuple[str, str]:
    """Return what the schema does not give the field, and how to close that gap."""
    if not any(map(type_of, field.forms)):
        return "no type", "state its `type`"
    is_text = any(type_of(form) == "string" for form in field.forms)
    if failure.sqlstate == TOO_LONG and column:
        bound = f"`maxLength: {column.length}`" if is_text else "its `maximum`"
        return "no bound", f"state {bound}, or make the column text"
    if failure.sqlstate == OUT_OF_RANGE and column:
        bound = "its `maxLength`" if is_text else "its `minimum` and `maximum`"
        wider = "bigint" if column.kind is INT else "numeric, without a size"
        return "no bound", f"state {bound}, or make the column {wider}"
    if failure.is_of_contract or failure.sqlstate == FAILS_CHECK:
        keywords = "`enum` or `pattern`" if is_text else "`minimum` and `maximum`"
        return "no bound", f"state its {keywords}, or loosen the check"
    name = _NUMBER_FORMATS.get(column.kind, column.kind.string_format) if column else ""
    stated = f"`format: {name}`" if name else "its `pattern` or `enum`"
    return "no format", f"state {stated}, or load it as text"


class _PairFuzzer:
    """Looks for two rows that each load alone, and fail together.

    The second is a copy of the baseline's row at the steps `row`, with a few fields changed.
    """

    def __init__(self, subject: FuzzSubject, row: Steps) -> None:
        self._subject = subject
        self._row = row
        self._another = subject.make_up_reply(2)
        inside = [field for field in subject.fields if field.is_leaf and field.columns and field.lies_in(row)]
        keys = set(subject.load.keys)
        self._keys = [field for field in inside if field.columns & keys]
        self._others = [field for field in inside if not field.columns & keys]

    def counterexamples(self) -> Iterator[Counterexample]:
        """Yield the pairs that fail, first with different keys and then with the same key."""
        identifying = self._keys or [field for field in self._others if field.is_identity]
        changes = [edit for field in identifying if (edit := self._change(field))]
        for change in changes:
            yield from self._with_other_key(change)
        if changes:
            yield from self._with_other_offsets(changes[0])
        if self._knows_key():
            yield from self._with_same_key()

    def _knows_key(self) -> bool:
        """Whether all of the key that comes from the reply is in fields that fuzz can change. A map's key is not."""
        load = self._subject.load
        fed = {name for field in self._subject.fields for name in field.columns}
        from_replies = {column.name for column in load.columns if column.origin in ("data", "extract")}
        return bool(load.keys) and load.strategy != "append" and from_replies.intersection(load.keys) <= fed

    def _with_other_key(self, change: Edit) -> Iterator[Counterexample]:
        for example in self._try_pair([change]):
            shared = [field for field in self._others if field.columns.intersection(example.failure.columns)]
            if any(field.is_identity or _has_format(field, "uuid") for field in shared):
                names = ", ".join(map(self._subject.name_of, shared))
                yield replace(
                    example, gap=Gap(f"the schema cannot say that `{names}` is unique", "make sure that it is")
                )
            else:
                yield example

    def _with_other_offsets(self, change: Edit) -> Iterator[Counterexample]:
        shifts = [self._replace_text(field, "Z", "+02:00") for field in self._others if _has_format(field, "date-time")]
        for example in self._try_pair([change, *shifts]) if shifts else ():
            if example.failure.finding.code == "lossy-value":
                yield replace(example, gap=Gap("a `date-time` may have any offset", "make the column timestamptz"))

    def _with_same_key(self) -> Iterator[Counterexample]:
        """Yield the pairs that share a key. No schema says what is unique, so a key is doubted only for a reason."""
        identities = [field for field in self._others if field.is_identity and len(field.steps) == len(self._row) + 1]
        change = next(filter(None, map(self._change, [*identities, *self._others])), None)
        if change is None:
            return
        for field in self._keys:
            if _has_format(field, "date-time"):  # the column may keep only the day
                yield from self._try_pair([change, self._replace_text(field, _NOON, "T13:00:00")])
        is_doubted = change[0] in identities and not any(field.is_identity for field in self._keys)
        has_few_values = all(field.forms and not any(map(is_open, field.forms)) for field in self._keys)
        if not self._keys or (is_doubted and has_few_values):
            yield from self._try_pair([change])
        elif is_doubted:
            name = self._subject.name_of(change[0])
            remedy = f"add `{name}` to the key, unless they never do"
            gap = Gap(f"rows may differ in `{name}` and share the key", remedy)
            yield from (replace(example, gap=gap) for example in self._try_pair([change]))

    def _change(self, field: ReplyField) -> Edit | None:
        """Return an edit that gives the field another value, with which the row still loads alone."""
        for value in (value_at(self._another, field.steps), *reversed(field.edges)):
            is_other = value not in (ABSENT, None, self._subject.usual(field))
            edit = (field, value)
            is_allowed = value == value_at(self._another, field.steps) or self._subject.allows(edit)
            if is_other and is_allowed and self._subject.passes(self._subject.edited(edit)):
                return edit
        return None

    def _replace_text(self, field: ReplyField, old: str, new: str) -> Edit:
        value = self._subject.usual(field)
        return field, value.replace(old, new) if isinstance(value, str) else value

    def _try_pair(self, edits: list[Edit]) -> Iterator[Counterexample]:
        subject = self._subject
        changed = subject.edited(*edits)
        if not subject.passes(changed):
            return
        rows = self._row[:-1]
        reply = with_value(subject.baseline, rows, [*value_at(subject.baseline, rows), value_at(changed, self._row)])
        failures = subject.failures(reply)
        result = subject.trials.result(reply) if not failures and subject.is_valid(reply) else None
        if result and result.rows == 2 and result.stored == 1:  # the table has rounded a key, or dropped its time
            message = "two rows differ and share their key, so one of them is lost"
            remedy = "add what tells them apart to `pkcols` and to the table's constraint"
            failures = [Failure(Finding(subject.load.source.at("pkcols"), message, remedy), subject.load.keys)]
        yield from (Counterexample(failure, reply, is_of_pair=True) for failure in failures)


def _has_format(field: ReplyField, name: str) -> bool:
    return any(format_of(form) == name for form in field.forms)

"""Fuzzing two records, which may collide in the key, in a unique constraint or in the contract."""

from collections.abc import Iterator
from typing import Any

from pytest_haulwork.checks.fuzz.counterexamples import Counterexample, Gap
from pytest_haulwork.checks.fuzz.fields import Edit, ReplyField, apply_edits
from pytest_haulwork.checks.fuzz.subject import FuzzSubject
from pytest_haulwork.checks.fuzz.trials import Failure
from pytest_haulwork.contracts.samples.replies import ABSENT, value_at, with_value
from pytest_haulwork.contracts.samples.values import format_of, is_open
from pytest_haulwork.core.findings import Finding
from pytest_haulwork.definitions.expressions.reads import Steps

_NOON = "T12:00:00"


class PairFuzzer:
    """Looks for two rows that each load alone, and fail together.

    The second is a copy of the baseline's row with a few fields changed. `row` has the steps to that row in the
    reply.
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
                yield example.with_gap(Gap(f"the schema cannot say that `{names}` is unique", "make sure that it is"))
            else:
                yield example

    def _with_other_offsets(self, change: Edit) -> Iterator[Counterexample]:
        shifts = [self._replace_text(field, "Z", "+02:00") for field in self._others if _has_format(field, "date-time")]
        for example in self._try_pair([change, *shifts]) if shifts else ():
            if example.failure.finding.code == "lossy-value":
                yield example.with_gap(Gap("a `date-time` may have any offset", "make the column timestamptz"))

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
            gap = Gap(
                f"rows may differ in `{name}` and share the key", f"add `{name}` to the key, unless they never do"
            )
            yield from (example.with_gap(gap) for example in self._try_pair([change]))

    def _change(self, field: ReplyField) -> Edit | None:
        """Return an edit that gives the field another value, with which the row still loads alone."""
        baseline = self._subject.baseline
        for value in (value_at(self._another, field.steps), *reversed(field.edges)):
            is_other = value not in (ABSENT, None, value_at(baseline, field.steps))
            edit = (field, value)
            is_allowed = value == value_at(self._another, field.steps) or self._subject.allows(edit)
            if is_other and is_allowed and self._subject.passes(apply_edits(baseline, [edit])):
                return edit
        return None

    def _replace_text(self, field: ReplyField, old: str, new: str) -> Edit:
        value = value_at(self._subject.baseline, field.steps)
        return field, value.replace(old, new) if isinstance(value, str) else value

    def _try_pair(self, edits: list[Edit]) -> Iterator[Counterexample]:
        subject = self._subject
        changed = apply_edits(subject.baseline, edits)
        if not subject.passes(changed):
            return
        reply = self._with_second(value_at(changed, self._row))
        failures = subject.failures(reply)
        if not failures and subject.is_valid(reply) and self._loses_a_row(reply):
            message = "two rows differ and share their key, so one of them is lost"
            remedy = "add what tells them apart to `pkcols` and to the table's constraint"
            failures = [Failure(Finding(subject.load.source.at("pkcols"), message, remedy), subject.load.keys)]
        yield from (Counterexample(failure, reply, is_of_pair=True) for failure in failures)

    def _with_second(self, row: Any) -> Any:
        baseline = self._subject.baseline
        return with_value(baseline, self._row[:-1], [*value_at(baseline, self._row[:-1]), row])

    def _loses_a_row(self, reply: Any) -> bool:
        """Whether the table makes two keys into one, by rounding or by dropping the time."""
        result = self._subject.trials.result(reply)
        return result.rows == 2 and result.stored == 1


def _has_format(field: ReplyField, name: str) -> bool:
    return any(format_of(form) == name for form in field.forms)

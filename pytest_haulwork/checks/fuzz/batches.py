"""Loading many replies at once, to learn cheaply that each of them passes. A failure is only ever taken from one."""

from typing import Any

from msgspec import Struct

from pytest_haulwork.checks.fuzz.fields import ReplyField, apply_edits
from pytest_haulwork.checks.fuzz.subject import FuzzSubject
from pytest_haulwork.contracts.samples.replies import value_at
from pytest_haulwork.definitions.columns.numbers import DECIMAL

_FEWEST = 4  # replies; fewer are as quickly tried alone


class _Batch(Struct):
    """Replies that differ in each unique key. Each stands beside its copy that has a key of its own."""

    replies: list[tuple[Any, Any]] = []
    keys: set[str] = set()


def try_in_batches(subject: FuzzSubject, replies: list[Any]) -> None:
    """Tell the subject which of these replies pass. The others are left for it to try alone."""
    if subject.rules.may_read_anything or not subject.passes(subject.baseline):
        return
    keys = _fields_of_keys(subject)
    batches: list[_Batch] = []
    for number, reply in enumerate(subject.not_yet_tried(replies), start=2):
        if _has_decimal_comma(subject, reply):
            continue
        copy = _with_own_key(subject, reply, keys, number)
        values = {repr([(field.steps, value_at(copy, field.steps)) for field in key]) for key in keys}
        batch = next((batch for batch in batches if batch.keys.isdisjoint(values)), None)
        if batch is None:
            batches.append(batch := _Batch())
        batch.replies.append((reply, copy))
        batch.keys |= values
    for batch in batches:
        _try_halving(subject, batch.replies)


def _has_decimal_comma(subject: FuzzSubject, reply: Any) -> bool:
    """Whether a decimal column gets a text such as "1,250", which `lossy-value` would excuse beside "1,5"."""
    decimals = {column.name for column in subject.load.columns if column.type.converter is DECIMAL}
    return any("," in str(value_at(reply, field.steps)) for field in subject.fields if field.columns & decimals)


def _fields_of_keys(subject: FuzzSubject) -> list[list[ReplyField]]:
    """Return the fields of each unique key. One with a column that the table fills is taken to differ anyway."""
    loaded = {column.name for column in subject.load.columns}
    keys = [key for key in (set(subject.load.keys), *subject.rules.unique_keys) if key and key <= loaded]
    return [[field for field in subject.fields if field.is_leaf and field.columns & key] for key in keys]


def _with_own_key(subject: FuzzSubject, reply: Any, keys: list[list[ReplyField]], number: int) -> Any:
    """Return the reply with a key made from `number`. A field stays if it is being tried, or linked to another."""
    edits = []
    for field in dict.fromkeys(field for key in keys for field in key):
        is_usual = repr(value_at(reply, field.steps)) == repr(value_at(subject.baseline, field.steps))
        if is_usual and not field.columns & subject.rules.linked:
            edits.append((field, subject.make_up_value(field, number)))
    copy = apply_edits(reply, edits)
    return copy if subject.is_valid(copy) else reply


def _try_halving(subject: FuzzSubject, replies: list[tuple[Any, Any]]) -> None:
    if len(replies) < _FEWEST:
        return
    if subject.trials.load_together([copy for _, copy in replies]):
        subject.note_passing([reply for reply, _ in replies])
        return
    middle = len(replies) // 2
    _try_halving(subject, replies[:middle])
    _try_halving(subject, replies[middle:])

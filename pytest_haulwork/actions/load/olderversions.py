"""The rule `older-version`: a merge that moves a column such as `updated_at` backwards."""

import re
from collections.abc import Iterator
from datetime import date, datetime
from decimal import Decimal
from typing import Any

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.actions.load.steps import Findings
from pytest_haulwork.core.masking import show_value
from pytest_haulwork.database.tables.table import Matches, Reader, Staged
from pytest_haulwork.definitions.columns.moments import read_moment
from pytest_haulwork.rules.codes import rule
from pytest_haulwork.rules.dapu.wording import with_own_runner

_CHANGE = "(updated?|modified|changed|edited)"
_TIME = "(at|on|ts|time|timestamp|date|datetime|dt|utc)"
_VERSION_NAME = rf"(?i)(.+_)?({_CHANGE}_?{_TIME}(_?utc)?|(last|date|time)_?{_CHANGE}|modstamp)|updated|modified"


def is_version_name(name: str) -> bool:
    """Whether a column or field is named like the time of a record's last change."""
    return re.fullmatch(_VERSION_NAME, name) is not None


def older_versions(context: ActionContext, staged: Staged[Reader]) -> Findings:
    """Find, in a test of a load without `newest`, the first row that replaces a newer version of itself."""
    load = staged.load
    reading = staged.reading
    if load.newest or not (context.workspace.is_scratch and reading.size):
        return
    for column in load.value_columns:
        name = column.name
        if name in load.keys or not is_version_name(name):
            continue
        for row, before, after in _overwritten_values(staged.match(), name, range(reading.size)):
            if not _is_earlier(after, before):
                continue
            change = f"from {show_value(str(before), name)} to {show_value(str(after), name)}"
            message = f"an older version replaces a newer one: `{name}` goes back {change}"
            remedy = with_own_runner(context.task.runner, f"add `newest: {name}` to the action")
            yield rule("older-version", column.where, message, remedy, f"in {reading.origins.describe(row)}")
            return


def _overwritten_values(matches: Matches, name: str, rows: range) -> Iterator[tuple[int, Any, Any]]:
    """Yield the last row of each key, with each value that it replaces in a column, and its own value."""
    stored = matches.read_stored(rows, [name])
    repeated = [row for group in matches.repeated_keys for row in group]
    if not (stored or repeated):
        return
    incoming = matches.read_incoming([*stored, *repeated], [name])
    not_last = set()
    for *earlier, last in matches.repeated_keys:
        not_last.update(earlier)
        for row in earlier:
            yield last, incoming[row][0], incoming[last][0]
    for row in sorted(stored.keys() - not_last):
        yield row, stored[row][0], incoming[row][0]


def _is_earlier(one: Any, other: Any) -> bool:
    if one == other:
        return False
    if isinstance(one, str) and isinstance(other, str):
        one = _instant(one)
        other = _instant(other)
    is_ordered = type(one) is type(other) and type(one) in (date, datetime, int, Decimal)
    return is_ordered and bool(one < other)


def _instant(text: str) -> datetime | str | None:
    moment = read_moment(text)
    return moment.in_utc() if moment else None

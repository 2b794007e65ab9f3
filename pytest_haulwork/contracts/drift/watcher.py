"""Watching a run: it gathers the present records, has them judged, and reports what the kind of run calls for."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from enum import Enum, auto
from functools import partial
from typing import Any

from msgspec.structs import replace

from pytest_haulwork.actions.context import ActionContext, Observer
from pytest_haulwork.contracts.drift.comparison import Comparison, gone_from_replies
from pytest_haulwork.contracts.drift.expectation import Expectation, ExpectedReplies, read_expectation, records_of
from pytest_haulwork.contracts.drift.summary import Sampler, Types, envelope_of, shape_changes, shape_of
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Fault, Finding, listing
from pytest_haulwork.core.hiding import passes_through
from pytest_haulwork.database.tables.table import ROWS_IN_A_PART, Staged
from pytest_haulwork.definitions.actions import Action, Column, JsonLoad
from pytest_haulwork.definitions.analysis.suppliers import Supplier, other_loaders, suppliers_of
from pytest_haulwork.definitions.expressions.paths import json_path
from pytest_haulwork.definitions.expressions.reads import FieldSearch, Steps, keys_of
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.definitions.testfiles.testfile import Scenario
from pytest_haulwork.http.building import uses_window
from pytest_haulwork.http.client import Exchange
from pytest_haulwork.http.messages import Reply
from pytest_haulwork.rules.codes import with_level
from pytest_haulwork.rules.scenarios import check_tests

_FEWEST_BLANKED = 5


class Purpose(Enum):
    """Why records are compared, which decides what a difference leads to."""

    LIVE = auto()
    RECORD = auto()  # recording again accepts every change, so changes are only listed
    PRODUCTION = auto()
    FAKES = auto()  # the records are those of the usual written scenario


class DriftWatcher(Observer):
    """Holds a run's replies to those of a scenario. Of a written scenario, only the types count."""

    def __init__(
        self, supplier: Supplier, scenario: Scenario, purpose: Purpose, expectation: Expectation | None = None
    ) -> None:
        self._supplier = supplier
        self._scenario = scenario
        self._has_recording = scenario.kind == "recorded"
        self._purpose = purpose
        self._expectation = expectation
        self._replies: _ReplyWatcher | None = None
        self._stored: dict[str, int] = {}

    def before(self, context: ActionContext, action: Action) -> None:
        if self._expectation is None:
            # A recording that cannot be read is about to be replaced, or fails its own scenario.
            excused = [Fault] if self._purpose in (Purpose.RECORD, Purpose.FAKES) else []
            with suppress(*excused):
                self._expectation = read_expectation(context.task, self._supplier, self._scenario)
                if self._has_recording and self._supplier.files is context.files:
                    context.state.sparse = {field.name for field in self._expectation.sparse}
        self._replies = None
        if self._expectation is None or not self._has_recording or self._purpose is Purpose.FAKES:
            return
        expected = self._expectation.replies.get(action.number)
        if isinstance(action, RestApi) and expected and (action.records_path or action.paging):
            self._replies = _ReplyWatcher(context, action, expected)
        if isinstance(action, JsonLoad) and action.strategy == "replace" and self._purpose is Purpose.PRODUCTION:
            self._stored = _count_stored_values(context, action)

    def exchanged(self, context: ActionContext, fetch: RestApi, exchange: Exchange) -> None:
        reply = exchange.reply
        if self._replies and isinstance(reply, Reply) and reply.ok and not exchange.request.is_login:
            with suppress(jsontext.NotJson):
                self._replies.note(reply.json)

    def after(self, context: ActionContext, action: Action) -> None:
        if self._replies is None or self._expectation is None:
            return
        optional = set(context.files.tests.contract.optional_columns)
        for load in context.task.loads:
            optional |= self._expectation.sparse_columns(load)
        findings = list(self._replies.findings(optional))
        if not findings:
            _list_changes(context, harmless=self._replies.changes())
        elif self._purpose is Purpose.RECORD:
            _list_changes(context, accepted=findings)
        elif context.applies("field-drift"):
            raise Fault.of(findings)

    def sparse_columns(self, context: ActionContext, load: JsonLoad) -> Collection[str]:
        return self._expectation.sparse_columns(load) if self._expectation and self._has_recording else ()

    def watch_records(self, context: ActionContext, load: JsonLoad) -> "_RecordWatcher | None":
        if self._expectation is None or not self._expectation.records[load.number].size:
            return None
        return _RecordWatcher(context, load, self._expectation, self._purpose, self._stored)


def production_watchers(files: TaskFiles) -> Iterator[DriftWatcher]:
    """Yield the watchers for `haulwork run`, which heeds only recordings. Raises Fault if one cannot be read."""
    for supplier in suppliers_of(files):
        if recorded := supplier.files.tests.recorded:
            _require_readable(supplier.files, recorded)
            yield DriftWatcher(supplier, recorded, Purpose.PRODUCTION, read_expectation(files.task, supplier, recorded))


def _require_readable(files: TaskFiles, recorded: Scenario) -> None:
    findings = [with_level(finding) for checked in files.checked for finding in checked.findings]
    findings += check_tests(files)
    own = [finding for finding in findings if finding.where.file == recorded.source.file]
    if errors := [finding for finding in own if not finding.warning]:
        raise Fault.of(errors)


class _ReplyWatcher:
    """Gathers what the replies of one restapi action hold outside their records."""

    def __init__(self, context: ActionContext, fetch: RestApi, expected: ExpectedReplies) -> None:
        self._fetch = fetch
        self._expected = expected
        self._has_full_page = False  # a reply of another length is a last page
        self._searches = {field: FieldSearch(field.read) for field in expected.facts}
        self._is_map = partial(_has_hidden_keys, context)
        self._known = shape_of(expected.envelopes, self._is_map)
        self._in_each: Types | None = None

    def note(self, reply: Any) -> None:
        for search in self._searches.values():
            search.look([reply])
        if not (self._has_full_page or all(search.found for search in self._searches.values())):
            self._has_full_page = len(records_of(self._fetch, reply)) == self._expected.page_length
        if self._in_each is None:
            self._in_each = shape_of([envelope_of(reply)], self._is_map)
        elif not all(search.found for search in self._searches.values()):
            shape = shape_of([envelope_of(reply)], self._is_map)
            self._in_each = {steps: types for steps, types in self._in_each.items() if steps in shape}

    def findings(self, optional: Collection[str]) -> Iterator[Finding]:
        """Yield `field-drift` for each field that is gone."""
        for field, search in self._searches.items():
            if not search.missing or (field.column and field.column.name in optional):
                continue
            before, present = self._expected.facts[field], self._in_each or {}
            if finding := gone_from_replies(field, before, self._known, present, has_full_page=self._has_full_page):
                yield finding

    def changes(self) -> list[str]:
        """Return a line for each change of a field that nothing reads."""
        return list(shape_changes(self._known, self._in_each or {}, {field.read.steps for field in self._searches}))


class _RecordWatcher:
    """The RecordWatcher of one load. `stored` counts the values that `replace` will delete."""

    def __init__(
        self, context: ActionContext, load: JsonLoad, expectation: Expectation, purpose: Purpose, stored: dict[str, int]
    ) -> None:
        self._context = context
        self._load = load
        self._expectation = expectation
        self._purpose = purpose
        self._stored = stored
        self._expected = expectation.records[load.number]
        self._sampler = Sampler(load, self._expected)
        self.note = self._sampler.note
        self.note_records = self._sampler.note_records

    def expects(self, column: Column) -> bool:
        own = (facts for field, facts in self._expected.facts.items() if field.column is column)
        return any(facts.present for facts in own)

    def changed_types(self) -> list[Finding]:
        is_judged = self._purpose in (Purpose.LIVE, Purpose.PRODUCTION)
        return list(map(self._with_supplier, self._changed_types(self._comparison()))) if is_judged else []

    def findings(self, staged: Staged[Any], absent: Collection[str]) -> list[Finding]:
        context = self._context
        comparison = self._comparison()
        if not comparison.present.size:  # but `deleted` may have taken every record for a marker
            return self.changed_types()
        if self._purpose is Purpose.FAKES:
            return list(comparison.differing_fakes(context.files.tests.usual.source.at("fakes")))
        findings = self._changed_types(comparison)
        scenario = self._expectation.scenario
        if scenario.kind == "recorded":
            retyped = {finding.where for finding in findings}
            findings += [finding for finding in comparison.gone_fields(absent) if finding.where not in retyped]
            is_refused = bool(findings) and context.applies("field-drift")
            for column, finding in comparison.nulled_fields(absent):
                may_refuse = self._purpose is Purpose.PRODUCTION and not is_refused and context.applies("null-drift")
                findings.append(self._refused_if_blanking(staged, column, finding) if may_refuse else finding)
            findings += comparison.changed_values()
            if self._asks_for_as_much():
                findings += comparison.vanished_records()
            if self._purpose is not Purpose.PRODUCTION:
                _list_changes(context, harmless=list(comparison.harmless_changes(findings)))
            context.state.sparse -= {field.name for field, facts in comparison.present.facts.items() if facts.is_sparse}
        if self._purpose is Purpose.RECORD:
            _list_changes(context, accepted=findings)
            return []
        return list(map(self._with_supplier, findings))

    def _with_supplier(self, finding: Finding) -> Finding:
        """Return the finding with the task to record again, if that is another."""
        supplier = self._expectation.supplier
        line = f"this task loads the replies of {supplier.id}; to accept the change, record both tasks in one run"
        return finding if supplier is self._context.task else replace(finding, details=(*finding.details, line))

    def _asks_for_as_much(self) -> bool:
        """Whether this read should bring at least the recorded records. `haulwork run` has no limit."""
        task = self._expectation.supplier
        if uses_window(task):
            return False
        if self._purpose is Purpose.PRODUCTION:  # where a query finds other params than in a scratch table
            return not any(fetch.repeat_sql for fetch in task.fetches)
        return self._expectation.scenario.limit == self._context.settings.limit

    def _comparison(self) -> Comparison:
        context = self._context
        return Comparison(
            load=self._load,
            expected=self._expected,
            present=self._sampler.summary(),
            optional=context.files.tests.contract.optional_columns | self._expectation.sparse_columns(self._load),
            is_map=self._is_map,
            has_stand_ins=self._has_stand_ins,
        )

    def _changed_types(self, comparison: Comparison) -> list[Finding]:
        scenario = self._expectation.scenario
        if scenario.kind == "recorded":
            return list(comparison.changed_types())
        remedy = "adapt the path or the type, and make the fakes like the API's replies"
        details = (f"there is no recording, so the API was compared with the fakes of the scenario `{scenario.name}`",)
        return [replace(finding, remedy=remedy, details=details) for finding in comparison.changed_types()]

    def _is_map(self, steps: Steps) -> bool:
        """Whether the keys of a record's object are data: `extract` takes it apart, or they are hidden."""
        path = json_path(self._load.extract or "@")
        taken_apart = [read.steps for read in path.reads] or [()]
        return (path.reads_any_key and steps in taken_apart) or _has_hidden_keys(self._context, steps)

    def _has_stand_ins(self, column: Column, values: list[Any]) -> bool:
        hidden = self._context.secrets.hidden_fields
        paths = [keys_of(read.steps) for read in json_path(column.path or "@").reads]
        if any(passes_through(keys, path) for keys in paths for path in self._expectation.redacted):
            return True
        is_hidden = hidden.test_for_column(column.name)
        return is_hidden is not None and any(map(is_hidden, values))

    def _refused_if_blanking(self, staged: Staged[Any], column: Column, finding: Finding) -> Finding:
        """Return `null-drift` as an error if the load would blank five stored values."""
        if staged.load.keeps_stored_rows:
            return finding
        if staged.load.replaces and not (self._load.within and staged.layout.key):
            blanked = self._stored.get(column.name, 0)
            if self._load.within:  # it deletes only the rows of the parents that came
                blanked = min(blanked, staged.reading.size)
        else:
            blanked = _count_blanked(staged, column.name)
        if blanked < _FEWEST_BLANKED:
            return finding
        return replace(finding, warning=False, details=("nothing was loaded, since that would blank stored values",))


def _has_hidden_keys(context: ActionContext, steps: Steps) -> bool:
    return context.secrets.has_real_values and context.secrets.hidden_fields.is_listed(keys_of(steps))


def _list_changes(context: ActionContext, harmless: Collection[str] = (), accepted: Collection[Finding] = ()) -> None:
    files = context.files
    is_shared = harmless and (other_loaders(files) or suppliers_of(files)[1:])
    lead = "drift that does not break this task" if is_shared else "drift that breaks nothing"
    lines = [f"{lead}: {listing(harmless, 12)}"] if harmless else []
    lines += [f"drift: {finding.message}" for finding in accepted]
    notes = context.state.outcome.notes
    # A load starts over if only PostgreSQL can judge a value.
    notes += [line for line in dict.fromkeys(lines) if line not in notes]


def _count_stored_values(context: ActionContext, load: JsonLoad) -> dict[str, int]:
    """Return how many values each column of the table holds."""
    from pytest_haulwork.database.sql.names import quoted, quoted_table

    existing = context.store.table().columns()
    names = [column.name for column in load.value_columns if column.name in existing]
    counts = ", ".join(f"count({quoted(name)})" for name in names)
    [row] = context.store.database().execute(f"SELECT count(*), {counts or 0} FROM {quoted_table(context.task)}")
    return dict(zip(names, row[1:], strict=False))


def _count_blanked(staged: Staged[Any], name: str) -> int:
    """Return how many stored values of a column the load would set to NULL, stopping once they are enough."""
    matches = staged.match()
    rows = range(staged.reading.size)
    step = 10 * ROWS_IN_A_PART
    blanked = 0
    for start in rows[::step]:
        stored = matches.read_stored(rows[start : start + step], [name])
        filled = [row for row, (value,) in stored.items() if value is not None]
        blanked += list(matches.read_incoming(filled, [name]).values()).count((None,)) if filled else 0
        if blanked >= _FEWEST_BLANKED:
            break
    return blanked

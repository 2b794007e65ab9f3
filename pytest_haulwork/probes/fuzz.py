"""The `fuzz` item: can the API, keeping its own schema, break the table?

A reply is a sound one with a few fields changed. Each field's edges are tried in turn, which finds most faults
in their smallest form; Hypothesis then combines changes and adds random values.
"""

import re
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

from hypothesis import HealthCheck, Phase, given, seed, settings, strategies
from hypothesis.errors import HypothesisException
from msgspec import Struct
from msgspec.structs import replace

from pytest_haulwork.actions.index import Entry
from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.actions.records import RowReader
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import DataFault, Finding, NotRun
from pytest_haulwork.definitions.actions.jsonload import JsonLoad
from pytest_haulwork.definitions.actions.restapi import RestApi
from pytest_haulwork.definitions.feeds import load_feeds, record_steps
from pytest_haulwork.definitions.paths import SEARCH_ERRORS, json_path
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.reads import Steps, spelled
from pytest_haulwork.recordings.file import yaml_lines
from pytest_haulwork.samples.edges import edge_values, is_stated, keeps_format, random_values
from pytest_haulwork.samples.replies import made_up_login, targets_of, with_last_page_marks, without_records
from pytest_haulwork.samples.skeleton import (
    ABSENT,
    Maker,
    Wanted,
    made_up_params,
    make_up,
    value_at,
    wanted_rows,
    with_value,
)
from pytest_haulwork.scenarios.runner import ScenarioRun
from pytest_haulwork.scenarios.sandbox import Sandbox
from pytest_haulwork.schemas.forms import type_of
from pytest_haulwork.schemas.keywords import Schema
from pytest_haulwork.schemas.replyschema import ReplySchema
from pytest_haulwork.schemas.sources import SchemaShape
from pytest_haulwork.sql.names import quoted, quoted_table
from pytest_haulwork.tables.memory import MemoryTable

# What no change to the table would cure.
NOT_RAISED = frozenset({"dapu-number-text", "dapu-rounding", "dapu-value-type", "dapu-differs", "null-key"})

_OVERFLOWS = ("22001", "22003", "23514", "54000")
_MAX_SEARCHES = 5


class _Field(Struct):
    steps: Steps
    forms: list[Schema]
    columns: set[str]
    edges: list[Any]


class _NewFault(Exception):
    pass


def run_fuzz(sandbox: Sandbox, files: TaskFiles) -> Outcome:
    with closing(ScenarioRun(sandbox, files, files.tests.synthetic, ignored=NOT_RAISED)) as run:
        return run.check("fuzz", lambda: _fuzz_task(run))


def _fuzz_task(run: ScenarioRun) -> None:
    context, files = run.context, run.files
    run.store.table().columns()
    if run.store.in_postgres:  # the other tables are empty, which is no fault of the API's
        query = "SELECT conname FROM pg_constraint WHERE conrelid = to_regclass(%s) AND contype = 'f'"
        database, table = run.store.database(), quoted_table(files.task)
        for (name,) in database.execute(query, (table,)).fetchall():
            database.execute(f"ALTER TABLE {table} DROP CONSTRAINT {quoted(name)}")
    tried = False
    for fetch in files.task.fetches:
        schemas = [schema for schema, _ in run.session.contracts.success_schemas(files, fetch)]
        for load in files.task.loads_of(fetch) if schemas else ():
            findings = _Fuzzer(run, fetch, load, schemas).findings()
            context.state.outcome.add(*(finding for finding in findings if context.applies(finding.code)))
            tried = True
    if not tried:
        raise NotRun("no json action loads a reply whose schema is at hand")


class _Fuzzer:
    def __init__(self, run: ScenarioRun, fetch: RestApi, load: JsonLoad, schemas: list[ReplySchema]) -> None:
        self._run, self._fetch, self._load, self._schemas = run, fetch, load, schemas
        self._schema, self._targets = schemas[0], targets_of(run.store)
        shape = SchemaShape(self._schema)
        if (record := record_steps(fetch, shape)) is None:
            raise NotRun("`records_path` computes its records, so replies cannot be made for it")
        self._record, self._feeds = record, list(load_feeds(load, record, shape))
        wanted = wanted_rows(self._feeds, [load], record, shape, self._targets, 1)
        self._fields: list[_Field] = []
        sound = next(filter(self._is_valid, (make_up(wanted, schema, 1) for schema in schemas)), ABSENT)
        if sound is ABSENT:
            raise NotRun(f"no valid reply could be made from the schema at {self._schema.where}")
        self._sound = sound
        self._params = (
            fetch.repeats[0].params if fetch.repeats else made_up_params([load], fetch.mapping, self._targets, 1)
        )
        self._path = run.context.workspace.path_of(run.files.task.place_of("fuzzed_reply.json"))
        self._fields = list(self._find_fields())
        self._results: dict[bytes, DataFault | None] = {}
        self._found: dict[object, Any] = {}

    def findings(self) -> list[Finding]:
        self._repair()
        for field in self._fields:
            for value in field.edges:
                self._note(with_value(self._sound, field.steps, value))
        for _ in range(_MAX_SEARCHES):
            if not self._search():
                break
        return [self._finding(self._smallest(reply, kind)) for kind, reply in self._found.items()]

    def _find_fields(self) -> Iterator[_Field]:
        columns: dict[Steps, set[str]] = {}
        for feed in self._feeds:
            steps = (*feed.steps, 0) if isinstance(value_at(self._sound, feed.steps), list) else feed.steps
            for depth in range(len(self._record), len(steps) + 1):
                fed = columns.setdefault(steps[:depth], set())
                fed.update([feed.column.name] if feed.column and depth >= len(feed.steps) else [])
        for steps, names in columns.items():
            forms, depth = self._schema.forms_at(steps)
            if any(type_of(form) == "object" for form in forms):  # then `items` without a type means no list
                forms = [form for form in forms if "type" in form or "items" not in form]
            usual = value_at(self._sound, steps)
            if depth == len(steps) and usual is not ABSENT:  # of a field that the schema lacks, the gate speaks
                edges = [ABSENT] if steps and isinstance(steps[-1], str) else []
                edges += (value for form in forms for value in self._edges(form, names))
                if forms == [{}] and steps and self._is_listed(steps):  # of any type
                    edges += [None, "a"]
                yield _Field(steps, forms, names, [*edges, usual])

    def _is_listed(self, steps: Steps) -> bool:
        return any(steps[-1] in form.get("properties", {}) for form in self._schema.forms_at(steps[:-1])[0])

    def _edges(self, form: Schema, names: set[str]) -> Iterator[Any]:
        for name in sorted(names) or [""]:
            yield from edge_values(form, self._targets.columns.get(name), self._targets.limits.get(name, ""))
        if type_of(form) in ("object", "array"):
            yield Maker(self._schema, 1).of_form(form, Wanted())

    def _repair(self) -> None:
        """Where the first reply already fails, look for one that loads, since one fault hides the others."""
        for field in self._fields:
            if (fault := self._fault(self._sound)) is None:
                return
            if field.columns.intersection(fault.columns):
                for reply in filter(
                    self._is_valid, (with_value(self._sound, field.steps, v) for v in field.edges[::-1])
                ):
                    if (left := self._fault(reply)) is None or not field.columns.intersection(left.columns):
                        self._sound = reply
                        break
        self._note(self._sound)

    def _is_valid(self, reply: Any) -> bool:
        if reply is ABSENT or not all(schema.validator.is_valid(reply) for schema in self._schemas):
            return False
        return all(keeps_format(field.forms, value_at(reply, field.steps)) for field in self._fields)

    def _fault(self, reply: Any) -> DataFault | None:
        if (data := jsontext.dumps(reply)) not in self._results:
            self._results[data] = self._try_loading(reply)
        return self._results[data]

    def _try_loading(self, reply: Any) -> DataFault | None:
        run, load = self._run, self._load
        try:
            records = (json_path(self._fetch.records_path).search(reply) or []) if self._fetch.records_path else reply
        except SEARCH_ERRORS:
            return None
        with open(run.context.workspace.writable(self._path), "wb") as file:
            file.write(jsontext.dumps(records))
        batches = RowReader(run.context, load).batches([Entry(self._path, self._params)])
        try:
            if run.store.in_postgres:
                with run.store.database().connection.transaction(force_rollback=True):
                    run.store.table().load(load, batches)
            else:
                MemoryTable(run.files.task).load(load, batches)
        except DataFault as fault:
            return fault
        return None

    def _kind(self, reply: Any) -> tuple[object, ...] | None:
        """What tells one fault from another; None where the reply is invalid, loads, or proves nothing."""
        fault = self._fault(reply) if self._is_valid(reply) else None
        if fault is None:
            return None
        unbounded = self._unbounded_field(reply, fault)
        if unbounded and fault.sqlstate == "22003" and not self._run.store.knows_table:
            return None  # the column's size is only our guess
        return fault.columns or fault.findings[0].where, fault.sqlstate, unbounded is not None

    def _unbounded_field(self, reply: Any, fault: DataFault) -> _Field | None:
        if fault.sqlstate not in _OVERFLOWS:
            return None
        fields = [field for field in self._fields if field.columns.intersection(fault.columns)] or self._fields
        values = [(field, value_at(reply, field.steps), value_at(self._sound, field.steps)) for field in fields]
        scalars = [found for found in values if not (found[1] is ABSENT or isinstance(found[1], dict | list))]
        changed = [found for found in scalars if found[1] != found[2]] or scalars
        return next((field for field, value, usual in changed if not is_stated(field.forms, value, usual)), None)

    def _note(self, reply: Any) -> None:
        if (kind := self._kind(reply)) is not None:
            self._found.setdefault(kind, reply)

    def _search(self) -> bool:
        """Whether Hypothesis found one more kind of fault."""
        changes = [
            strategies.tuples(
                strategies.just(field.steps),
                strategies.one_of(strategies.sampled_from(field.edges), *map(random_values, field.forms)),
            )
            for field in self._fields
        ]
        failing: list[Any] = []

        @seed(self._run.session.options.seed or 0)
        @settings(
            database=None,
            deadline=None,
            phases=[Phase.generate, Phase.shrink],
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
        )
        @given(strategies.lists(strategies.one_of(changes), min_size=1, max_size=4))
        def finds_nothing_new(edits: list[tuple[Steps, Any]]) -> None:
            reply = self._sound
            for steps, value in edits:
                reply = with_value(reply, steps, value) if value_at(reply, steps) is not ABSENT else reply
            if (kind := self._kind(reply)) is not None and kind not in self._found:
                failing.append(reply)
                raise _NewFault

        with suppress(_NewFault, HypothesisException):
            finds_nothing_new()
        if failing:
            self._note(failing[-1])
        return bool(failing)

    def _smallest(self, reply: Any, kind: object) -> Any:
        for steps in sorted(_fields_of(reply), key=len):
            smaller = with_value(reply, steps, ABSENT) if value_at(reply, steps) is not ABSENT else reply
            reply = smaller if self._kind(smaller) == kind else reply
        return reply

    def _finding(self, reply: Any) -> Finding:
        fault = self._fault(reply)
        assert fault
        finding, unbounded = fault.findings[0], self._unbounded_field(reply, fault)
        name = re.sub(r"\W", "_", "_".join(["breaks", *fault.columns]))
        scenario = yaml_lines({name: {"fakes": self._fakes(reply)}}, "  ")
        details = ("a reply that the schema allows, as a scenario for haulwork.test.yaml:", "scenarios:", *scenario)
        if unbounded is None:
            return replace(
                finding,
                remedy=f"{finding.remedy}; or, if the API never sends this, say so in the schema",
                details=details,
            )
        message = f"the schema gives `{spelled(unbounded.steps[len(self._record) :])}` no bound, and {finding.message}"
        return Finding(
            finding.where,
            message,
            f"state its bound in the schema, or {finding.remedy}",
            details,
            "unbounded-field",
            True,
        )

    def _fakes(self, reply: Any) -> list[dict[str, Any]]:
        fetch = self._fetch
        replies = [{"json": next(filter(self._is_valid, [with_last_page_marks(fetch, reply), reply]))}]
        if fetch.pagination and fetch.pagination["type"] in ("page_number", "offset"):
            replies.append({"json": without_records(reply, self._record)})
        fakes: list[dict[str, Any]] = [
            {"path": fetch.request.path.value or "/", "reply": replies if replies[1:] else replies[0]}
        ]
        if fetch.auth.method in ("oauth2", "session"):
            path = fetch.auth.login.path.value if fetch.auth.login else fetch.auth.source["token_url"]
            fakes.insert(0, {"path": path, "reply": {"json": made_up_login(fetch)}})
        return fakes


def _fields_of(value: Any, steps: Steps = ()) -> Iterator[Steps]:
    for step, item in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield from [(*steps, step)] if isinstance(step, str) else []
        yield from _fields_of(item, (*steps, step))

"""Rules for haulwork.test.yaml, with its `contract`, and for the recording."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pytest_haulwork.core.findings import Fault, Finding, Position, counted, suggest
from pytest_haulwork.definitions.actions import Export
from pytest_haulwork.definitions.analysis.given import Planner, Source, circle_through, source_named_by
from pytest_haulwork.definitions.keys import RECORDING_FORMAT
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.sqlnames import sql_name
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.definitions.testfiles.contract import Contract, Freshness, OdcsFile
from pytest_haulwork.definitions.testfiles.testfile import Scenario
from pytest_haulwork.definitions.window import Length, Window, utc_now
from pytest_haulwork.definitions.yamlfile import Map
from pytest_haulwork.rules.codes import LEVELS, rule
from pytest_haulwork.rules.files import check_exists, leaves_its_folder

_RESERVED_NAMES = ("definition", "fuzz", "live", "recorded", "synthetic", "ver")


def check_tests(files: TaskFiles) -> Iterator[Finding]:
    """Yield what is wrong with a task's test file and recording, beyond their schemas."""
    tests = files.tests
    for holder in (tests.source, files.project.settings.content):
        for code, where in holder.entries("ignore"):
            if code not in LEVELS:
                yield rule("unknown-rule", where, f"there is no rule `{code}`", suggest(code, LEVELS))
    named = tests.source.child("scenarios")
    for name in named:
        if name in _RESERVED_NAMES or not name.isprintable() or re.search(r"[\[\]]|::|^$", name):
            remedy = f"rename it: avoid [, ] and ::, and the names {', '.join(_RESERVED_NAMES)}"
            yield rule("bad-scenario", named.at(name), f"`{name}` cannot be a scenario's name", remedy)
    if tests.recording and tests.recording.get("format", 0) > RECORDING_FORMAT:
        message = f"the recording has format {tests.recording['format']}; this release reads up to {RECORDING_FORMAT}"
        yield rule("bad-scenario", tests.recording.at("format"), message, "upgrade pytest-haulwork")
    yield from _check_contract(files)
    if files.task.imports:
        yield from _check_source_database(files)
    for scenario in (*tests.offline, tests.live):
        yield from check_stage(files, scenario)
        yield from _check_expect_and_source(files, scenario)
        for fake, _ in scenario.source.entries("fakes"):
            yield from _check_fake(files, fake)


def check_recording_age(files: TaskFiles) -> Iterator[Finding]:
    """Yield a warning if the recording is older than `live.max_age`, or does not say how old it is."""
    live = files.tests.live.source
    recorded = files.tests.recorded
    if recorded is None or "max_age" not in live:
        return
    try:
        made = recorded.recorded_at
        if made and utc_now() <= Length.parse(live["max_age"]).added_to(made):
            return
    except (ValueError, OverflowError):  # other rules report what cannot be read
        return
    age = f"is from {made:%Y-%m-%d}, which is" if made else "has no date, so it may be"
    message = f"the recording {age} older than `max_age: {live['max_age']}`"
    yield rule("old-recording", live.at("max_age"), message, "record again, with --haulwork-record")


def reply_problem(reply: dict[str, Any]) -> str | None:
    """Return the message for a fake's reply that has more than one body, or None."""
    bodies = [key for key in ("json", "file", "text", "error") if key in reply]
    return f"a reply has both `{bodies[0]}` and `{bodies[1]}`" if len(bodies) > 1 else None


def _check_source_database(files: TaskFiles) -> Iterator[Finding]:
    """Check the project's `sources`. With a misspelt alias there, the export would only be skipped."""
    project = files.project
    for file in project.sources.get(_alias_of(files), ()):
        yield from check_exists(file.path, file.named_at)
    if not project.sources or _alias_of(files) in project.sources:
        return
    aliases = {_alias_of(project.files(task_id)) for task_id in project.task_ids}
    for alias in sorted(project.sources.keys() - aliases):
        where = project.settings.content.child("sources").at(alias)
        remedy = suggest(alias, aliases, "use the `alias` in the route.yaml of its exports")
        yield rule("bad-scenario", where, f"`sources` names `{alias}`, which is not the `alias` of any route", remedy)


def _check_given(files: TaskFiles, scenario: Scenario) -> Iterator[Finding]:
    project = files.project
    for given in scenario.given:
        source = source_named_by(project, given)
        if not project.has_task(given.task_id):
            remedy = suggest(given.task_id, project.task_ids, "give a task's id, as route.schema.table")
            if any(other.name == given.task_id for other in files.tests.offline):
                remedy = f"write {files.task.id}::{given.task_id}"
            yield rule("bad-scenario", given.where, f"`given` names `{given.task_id}`, which is not a task", remedy)
        elif source is None:
            names = [other.name for other in project.files(given.task_id).tests.offline]
            message = f"{given.task_id} has no scenario `{given.scenario}`"
            yield rule("bad-scenario", given.where, message, suggest(given.scenario or "", names))
        elif not source.files.task.is_active:
            message = f"`given` names {given.task_id}, which is not active"
            yield rule("bad-scenario", given.where, message, "remove it, or make that task active")
    if scenario.given and (circle := circle_through(Source(files, scenario), Planner.of(project).outside_circles)):
        message = f"`given` goes in a circle: {' -> '.join(circle)}"
        yield rule("bad-scenario", scenario.given[0].where, message, "remove one of them, or name another scenario")


def check_stage(files: TaskFiles, scenario: Scenario) -> Iterator[Finding]:
    """Yield what is wrong with a scenario's `now`, `window`, `files` and `given`."""
    try:
        now = scenario.now
    except ValueError:
        now = None
        remedy = "write it as 2026-07-09 or 2026-07-09T08:00:00Z"
        key = "now" if "now" in scenario.source else "recorded_at"
        yield rule("bad-scenario", scenario.source.at(key), f"`{key}` is not a date or a time", remedy)
    try:
        Window.of_scenario(scenario.source.child("window"), now)
    except (ValueError, OverflowError) as error:
        remedy = "write `start` and a later `end` as 2026-07-09 or 2026-07-09T08:00:00Z, or `last: 7 days`"
        yield rule("bad-scenario", scenario.source.at("window"), f"invalid window: {error}", remedy)
    for placed in scenario.files:
        yield from check_exists(placed.content, placed.where)
        if leaves_its_folder(placed.name.lstrip("/")):
            remedy = "name a file in the task's folder, or an absolute path for a `type: fs` file"
            yield rule("pointer-escapes", placed.where, f"`{placed.name}` leaves its folder", remedy)
    yield from _check_given(files, scenario)


def _alias_of(files: TaskFiles) -> str:
    return str(files.route.content.get("alias") or "")


def _check_expect_and_source(files: TaskFiles, scenario: Scenario) -> Iterator[Finding]:
    expected = scenario.expected
    yield from _check_rows_file(expected.rows, expected.source.at("rows"))
    count = len(files.task.actions)
    if files.definition.whole and expected.error and expected.error.action > count:
        message = f"action {expected.error.action} is expected to fail, but the task has {counted(count, 'action')}"
        yield rule("bad-scenario", expected.error.source.at("action"), message, "count the actions from 1")
    keys = [key for key in ("source", "source_rows") if key in scenario.source]
    if keys and files.definition.whole and not any(isinstance(action, Export) for action in files.task.actions):
        message = f"`{keys[0]}` feeds an export, and the task has none"
        yield rule("bad-scenario", scenario.source.at(keys[0]), message, "remove it; rows for SQL come from `setup`")
    elif len(keys) > 1:
        message = "`source_rows` stands for the query's result, so `source` would have no effect"
        yield rule("bad-scenario", scenario.source.at("source"), message, "keep one of the two")
    for file in scenario.source_files:
        yield from check_exists(file.path, file.named_at)
    yield from _check_rows_file(scenario.source_rows, scenario.source.at("source_rows"))


def _check_rows_file(rows: object, where: Position) -> Iterator[Finding]:
    if isinstance(rows, Path):
        yield from check_exists(rows, where)
        if rows.suffix.lower() not in (".json", ".yaml", ".yml", ".csv"):
            yield rule("bad-scenario", where, f"rows cannot be read from {rows.name}", "use .json, .yaml or .csv")


def _check_fake(files: TaskFiles, fake: Map) -> Iterator[Finding]:
    if "api" in fake and files.route.whole and fake["api"] not in files.route.content:
        message = f"route.yaml has no alias `{fake['api']}`"
        yield rule("unknown-alias", fake.at("api"), message, suggest(fake["api"], files.route.content))
    for reply, where in fake.entries("reply"):
        if problem := reply_problem(reply):
            remedy = "keep one of them; to give several replies in turn, write a list under `reply`"
            yield rule("bad-scenario", where, problem, remedy)
        if "file" in reply:
            yield from check_exists(files.task.folder / reply["file"], reply.at("file"))


def _check_contract(files: TaskFiles) -> Iterator[Finding]:
    """Yield what is wrong with the contract itself, whatever the rows are."""
    contract = files.tests.contract
    if files.definition.whole:
        yield from _check_against_actions(contract, files.task)
    if contract.min_rows and contract.max_rows and contract.min_rows.rows > contract.max_rows.rows:
        yield rule("bad-scenario", contract.max_rows.where, "`max_rows` is below `min_rows`", "correct one of them")
    if contract.fresh:
        yield from _check_interval(contract.fresh)
    if contract.odcs:
        yield from _check_odcs(contract.odcs, files.task)
    if contract.references or contract.odcs:
        yield from _check_references(files)


def _check_references(files: TaskFiles) -> Iterator[Finding]:
    from pytest_haulwork.definitions.analysis.references import references_of

    for reference, target in references_of(files):
        if target:
            yield from _check_columns_exist(files, reference.columns, reference.where)
            yield from _check_columns_exist(target, reference.target_columns, reference.where)
        elif reference in files.tests.contract.references:
            written = ".".join(filter(None, (reference.target, *reference.target_columns)))
            message = f"`references` names `{written}`, which is not a column of any task"
            remedy = "write a task's id and its column, as route.schema.table.column"
            if reference.target.count(".") == 2:
                remedy = suggest(reference.target, files.project.task_ids, remedy)
            yield rule("bad-scenario", reference.where, message, remedy)
        else:
            reason = f"`{reference.target}` is the table of no task, or of several"
            yield unchecked(reference.where, reason, "name a task's table, as `schema.table.column`")


def _check_columns_exist(files: TaskFiles, names: tuple[str, ...], where: Position) -> Iterator[Finding]:
    """Check the names where `cols` alone describe the table. Otherwise PostgreSQL is asked, in `result`."""
    task = files.task
    project = files.project
    has_other_loaders = len(project.tasks_by_table[task.schema, task.table]) > 1
    has_sql = project.has_ddl(task) or project.has_sql or task.sql_actions
    if has_other_loaders or has_sql or task.imports or not (task.loads and files.definition.whole):
        return
    columns = [column.name for load in task.loads for column in load.columns]
    for name in names:
        if name not in columns and sql_name(name) not in columns:
            yield rule("bad-scenario", where, f"{task.id} has no column `{name}`", suggest(name, columns))


def _check_against_actions(contract: Contract, task: Task) -> Iterator[Finding]:
    loaded = [column.name for load in task.loads for column in load.columns]
    for column in contract.optional:
        if column.name not in loaded:
            message = f"`optional` names `{column.text}`, which is not in `cols`"
            yield rule("bad-scenario", column.where, message, suggest(column.text, loaded))
    given = contract.response_schema
    needed = len(task.fetches)
    if given and (not needed or (given.is_list and len(given.schemas) != needed)):
        schemas = counted(len(given.schemas), "schema")
        message = f"`response_schema` gives {schemas} for {counted(needed, 'restapi action')}"
        remedy = "list one schema for each restapi action; write null for an action that needs none"
        yield rule("bad-scenario", given.where, message, remedy)


def _check_interval(fresh: Freshness) -> Iterator[Finding]:
    from pytest_haulwork.definitions.expressions.intervals import Reading, read_interval

    reading = read_interval(fresh.within)
    if reading is not Reading.INTERVAL:
        problem = "has no unit" if reading is Reading.BARE_SECONDS else "is not an interval"
        message = f"`{fresh.within}` {problem}"
        yield rule("wrong-value", fresh.where, message, "write an interval, such as `26 hours` or `2 days`")


def _check_odcs(file: OdcsFile, task: Task) -> Iterator[Finding]:
    from pytest_haulwork.definitions.odcs.table import read_odcs

    if missing := list(check_exists(file.path, file.named_at)):
        yield from missing
        return
    try:
        table = read_odcs(file, task)
    except Fault as fault:
        for finding in fault.findings:
            yield rule("bad-schema", finding.where, finding.message, finding.remedy, *finding.details)
        return
    for fresh in table.fresh:
        yield from _check_interval(fresh)
    for part in dict.fromkeys(table.unchecked):
        yield unchecked(*part)


def unchecked(where: Position, reason: str, remedy: str) -> Finding:
    """Return the warning for a part of an ODCS contract that is not checked."""
    return rule("unchecked", where, f"this is not checked: {reason}", remedy)

"""Rules for haulwork.test.yaml and the recording."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pytest_haulwork.core.findings import Finding, Position, counted, suggest
from pytest_haulwork.definitions.actions import Export
from pytest_haulwork.definitions.analysis.given import Planner, Source, circle_through, source_named_by
from pytest_haulwork.definitions.keys.files import RECORDING_FORMAT
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.testfiles.testfile import Scenario
from pytest_haulwork.definitions.window import Length, Window, utc_now
from pytest_haulwork.definitions.yamlfile import Map
from pytest_haulwork.rules.codes import LEVELS, rule
from pytest_haulwork.rules.contract import check_contract
from pytest_haulwork.rules.flow import leaves_its_folder
from pytest_haulwork.rules.layout import check_exists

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
    yield from check_contract(files)
    if files.task.imports:
        yield from _check_source_database(files)
    for scenario in (*tests.offline, tests.live):
        yield from check_stage(files, scenario)
        yield from _check_expect(files, scenario)
        yield from _check_source(files, scenario)
        for fake, _ in scenario.source.entries("fakes"):
            yield from _check_fake(files, fake)


def check_stage(files: TaskFiles, scenario: Scenario) -> Iterator[Finding]:
    """Yield what is wrong with a scenario's `now`, `window`, `files` and `given`."""
    yield from _check_window_and_files(scenario)
    yield from _check_given(files, scenario)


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


def _check_window_and_files(scenario: Scenario) -> Iterator[Finding]:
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


def _alias_of(files: TaskFiles) -> str:
    return str(files.route.content.get("alias") or "")


def _check_expect(files: TaskFiles, scenario: Scenario) -> Iterator[Finding]:
    expected = scenario.expected
    if isinstance(expected.rows, Path):
        yield from _check_rows_file(expected.rows, expected.source.at("rows"))
    count = len(files.task.actions)
    if files.definition.whole and expected.error and expected.error.action > count:
        message = f"action {expected.error.action} is expected to fail, but the task has {counted(count, 'action')}"
        yield rule("bad-scenario", expected.error.source.at("action"), message, "count the actions from 1")


def _check_source(files: TaskFiles, scenario: Scenario) -> Iterator[Finding]:
    keys = [key for key in ("source", "source_rows") if key in scenario.source]
    if keys and files.definition.whole and not any(isinstance(action, Export) for action in files.task.actions):
        message = f"`{keys[0]}` feeds an export, and the task has none"
        yield rule("bad-scenario", scenario.source.at(keys[0]), message, "remove it; rows for SQL come from `setup`")
    elif len(keys) > 1:
        message = "`source_rows` stands for the query's result, so `source` would have no effect"
        yield rule("bad-scenario", scenario.source.at("source"), message, "keep one of the two")
    for file in scenario.source_files:
        yield from check_exists(file.path, file.named_at)
    if isinstance(scenario.source_rows, Path):
        yield from _check_rows_file(scenario.source_rows, scenario.source.at("source_rows"))


def _check_rows_file(path: Path, where: Position) -> Iterator[Finding]:
    yield from check_exists(path, where)
    if path.suffix.lower() not in (".json", ".yaml", ".yml", ".csv"):
        yield rule("bad-scenario", where, f"rows cannot be read from {path.name}", "use .json, .yaml or .csv")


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

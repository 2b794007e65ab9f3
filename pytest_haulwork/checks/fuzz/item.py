"""The `fuzz` item: can the API, keeping its own schema, break the table?

Each finding comes with a scenario to paste into the test file.
"""

import re
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from pytest_haulwork.actions.outcome import Outcome
from pytest_haulwork.checks.fuzz.fuzzer import Counterexample, Gap, find_counterexamples
from pytest_haulwork.checks.fuzz.subject import FuzzSubject, apply_edits
from pytest_haulwork.contracts.samples.replies import ABSENT, made_up_login, only_page_fakes
from pytest_haulwork.contracts.table.scenario import ScenarioTableChecks
from pytest_haulwork.core.findings import Finding, NotRun
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.rules.codes import rule
from pytest_haulwork.rules.dapu.load import ABOUT_VALUES
from pytest_haulwork.scenarios.recordings.file import yaml_lines
from pytest_haulwork.scenarios.run import ScenarioRun
from pytest_haulwork.scenarios.runner import start_scenario
from pytest_haulwork.scenarios.sandbox import Sandbox

_NOT_RAISED = ABOUT_VALUES | {"null-key"}  # no change to the table would cure these

_MOST_GAPS_SHOWN = 20


def run_fuzz(sandbox: Sandbox, files: TaskFiles) -> Outcome:
    """Look for replies that keep to the schema and still fail one of the task's json actions."""
    with closing(start_scenario(sandbox, files, files.tests.synthetic, ignored=_NOT_RAISED)) as run:
        return run.check("fuzz", lambda: _fuzz_task(run))


def _fuzz_task(run: ScenarioRun) -> None:
    context = run.context
    run.store.excuse_missing_parents()  # the other tables are empty, which is no fault of the API's
    task = run.files.task
    subjects = []
    for fetch in task.fetches:
        if schemas := [schema for schema, _ in run.session.contracts.success_schemas(run.files, fetch)]:
            subjects += [FuzzSubject(run, fetch, load, schemas) for load in task.loads_of(fetch)]
    if not subjects:
        remedy = "add `contract.response_schema`, or `openapi.file`"
        raise NotRun(f"no json action loads a reply that has a schema: {remedy}")
    ScenarioTableChecks(context).structure()
    findings = _findings(subjects, run.session.options.seed or 0)
    context.state.outcome.add(*(finding for finding in findings if context.applies(finding.code)))


def _findings(subjects: list[FuzzSubject], seed: str | int) -> Iterator[Finding]:
    with_gaps = []
    for subject in subjects:
        for example in find_counterexamples(subject, seed):
            if example.gap:
                with_gaps.append((subject, example))
            else:
                yield _error_for(subject, example)
        for failure in subject.untried:
            message = f"fuzz does not try this check, since no made-up row passes it: {failure.finding.message}"
            yield rule("unchecked", failure.finding.where, message, "cover it with a scenario")
    if with_gaps:
        yield _warning_for(with_gaps)


def _error_for(subject: FuzzSubject, example: Counterexample) -> Finding:
    """Return the error for a counterexample whose values the schema states."""
    found = example.failure.finding
    if example.is_of_pair:
        remedy = f"{found.remedy}; or, if the API never sends such a pair, add `fuzz-collision` to `ignore`"
        return rule("fuzz-collision", found.where, found.message, remedy, *_scenario_lines(subject, example))
    code = "fuzz-contract" if example.failure.is_of_contract else "fuzz-value"
    remedy = f"{found.remedy}; or, if the API never sends this, say so in the schema"
    return rule(code, found.where, found.message, remedy, *_scenario_lines(subject, example))


def _warning_for(counterexamples: list[tuple[FuzzSubject, Counterexample]]) -> Finding:
    """Return one warning for all that a task's schemas leave unsaid."""
    gaps: dict[Gap, Finding] = {}
    for _, example in counterexamples:
        assert example.gap
        gaps.setdefault(example.gap, example.failure.finding)
    (gap, found), *more = gaps.items()
    scenario = _scenario_lines(*counterexamples[0])
    if not more:
        return rule("unbounded-field", found.where, f"{gap.words}, and {found.message}", gap.remedy, *scenario)
    lines = [f"{gap.words} (line {found.where.line}): {gap.remedy}" for gap, found in gaps.items()]
    if len(lines) > _MOST_GAPS_SHOWN:
        lines[_MOST_GAPS_SHOWN:] = [f"and {len(lines) - _MOST_GAPS_SHOWN} more"]
    message = f"the table assumes {len(gaps)} things that the schema leaves unsaid"
    remedy = "do as each line says; or, if the API keeps to them anyway, add `unbounded-field` to `ignore`"
    return rule("unbounded-field", found.where, message, remedy, *lines, *scenario)


def _scenario_lines(subject: FuzzSubject, example: Counterexample) -> list[str]:
    name = re.sub(r"\W", "_", "_".join(["breaks", *example.failure.columns]))
    lines = yaml_lines({name: {"fakes": _fakes(subject, _minimal_reply(subject, example))}}, "  ")
    return ["a reply that the schema allows, as a scenario for haulwork.test.yaml:", "scenarios:", *lines]


def _minimal_reply(subject: FuzzSubject, example: Counterexample) -> Any:
    """Return the reply without the fields that play no part in its failure.

    One that fails a check of the table stays whole, since only a reply with all fields gets that far.
    """
    reply = example.reply
    if example.is_of_pair or example.failure.is_of_contract:
        return reply
    for field in subject.fields:
        smaller = apply_edits(reply, [(field, ABSENT)])
        if subject.fails_alike(smaller, example.failure):
            reply = smaller
    return reply


def _fakes(subject: FuzzSubject, reply: Any) -> list[dict[str, Any]]:
    fetch = subject.fetch
    replies = only_page_fakes(fetch, reply, subject.is_valid)
    path = fetch.request.path.value or "/"
    fakes: list[dict[str, Any]] = [{"path": path, "reply": replies if len(replies) > 1 else replies[0]}]
    if fetch.auth.method in ("oauth2", "session"):
        token_urls = [setting.value for setting in fetch.auth.settings if setting.key == "token_url"]
        login = fetch.auth.login.path.value if fetch.auth.login else token_urls[0]
        fakes.insert(0, {"path": login, "reply": {"json": made_up_login(fetch)}})
    return fakes

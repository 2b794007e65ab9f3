"""The replies that fuzz has found to break the table, and the findings made of them.

Each finding comes with a scenario to paste into the test file.
"""

import re
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from pytest_haulwork.checks.fuzz.fields import apply_edits
from pytest_haulwork.checks.fuzz.subject import FuzzSubject
from pytest_haulwork.checks.fuzz.trials import Failure
from pytest_haulwork.contracts.samples.replies import ABSENT, made_up_login, only_page_fakes
from pytest_haulwork.core.findings import Finding
from pytest_haulwork.rules.codes import rule
from pytest_haulwork.scenarios.recordings.file import yaml_lines

_MOST_GAPS_SHOWN = 20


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

    def with_gap(self, gap: Gap) -> "Counterexample":
        """Return a copy that only warns, because the schema says nothing about its value."""
        return replace(self, gap=gap)


def error_for(subject: FuzzSubject, example: Counterexample) -> Finding:
    """Return the error for a counterexample whose values the schema states."""
    found = example.failure.finding
    if example.is_of_pair:
        remedy = f"{found.remedy}; or, if the API never sends such a pair, add `fuzz-collision` to `ignore`"
        return rule("fuzz-collision", found.where, found.message, remedy, *_scenario_lines(subject, example))
    code = "fuzz-contract" if example.failure.is_of_contract else "fuzz-value"
    remedy = f"{found.remedy}; or, if the API never sends this, say so in the schema"
    return rule(code, found.where, found.message, remedy, *_scenario_lines(subject, example))


def warning_for(counterexamples: list[tuple[FuzzSubject, Counterexample]]) -> Finding:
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

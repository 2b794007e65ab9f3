"""The values of a task's %VARIABLES%: given, or offline made up."""

import re
from collections.abc import Callable

from msgspec import Struct

from pytest_haulwork.core.findings import Finding, Position
from pytest_haulwork.core.masking import LONG_ENOUGH, Secrets
from pytest_haulwork.core.secretnames import names_a_secret
from pytest_haulwork.definitions.analysis.secrets import holds_secret, secrets_in_text
from pytest_haulwork.definitions.expressions.templates import template
from pytest_haulwork.definitions.restapi import RestApi, Setting
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.definitions.window import WINDOW_NAMES

_NAME_BEFORE = re.compile(r"([\w-]+)(?:=|\"\s*:\s*\")$")
_ENDS_BEFORE_PORT = re.compile(r"[^/]*//[^/]*:")


class Use(Struct):
    """How a task uses a variable."""

    where: Position
    stand_in: str
    is_secret: bool = False

    @property
    def is_url(self) -> bool:
        """Whether the variable holds the start of a URL, with its host."""
        return self.stand_in.startswith("https://")


class Variables:
    """The values of one task's variables. Called with a name, it gives the value or a stand-in."""

    def __init__(self, task: Task, given: Callable[[str], str | None], secrets: Secrets) -> None:
        self.uses = uses_of(task.fetches)
        self._given = given
        self.values = {name: value for name in self.uses if (value := given(name)) is not None}
        for name in filter(self.is_masked, self.values):
            value = self.values[name]
            secrets.add(value.rstrip("/") if self.uses[name].is_url else value, f"%{name}%")
            for _, inner in secrets_in_text(value):
                secrets.add(inner)
            if self.uses[name].is_secret:
                secrets.add_credential(value)

    def is_masked(self, name: str) -> bool:
        """Return whether a variable's value is hidden in output: it is a secret, or long enough to be one."""
        return self.uses[name].is_secret or len(self.values[name]) >= LONG_ENOUGH

    def __call__(self, name: str) -> str:
        if name in self.values:
            return self.values[name]
        if name in self.uses:
            return self.uses[name].stand_in
        return self._given(name) or stand_in_for(name)

    def missing(self, fetches: list[RestApi]) -> list[Finding]:
        """Return a finding for each variable that is not set.

        An empty secret counts too, since CI systems give an empty text for a secret that is not set.
        """
        findings = []
        for name, use in uses_of(fetches).items():
            if name not in self.values:
                findings.append(Finding(use.where, f"the variable {name} is not set", f"export {name}"))
            elif not self.values[name] and (use.is_secret or use.is_url):
                findings.append(Finding(use.where, f"the variable {name} is empty", f"export {name}"))
        return findings


def stand_in_for(name: str) -> str:
    """Return the value that a variable has in an offline run."""
    return f"stand-in-{name.lower().replace('_', '-').strip('-')}"


def uses_of(fetches: list[RestApi]) -> dict[str, Use]:
    """Return how these actions use each of their variables, by its name."""
    uses: dict[str, Use] = {}
    for fetch in fetches:
        for setting in fetch.settings:
            _note_uses(setting, uses)
    return uses


def _note_uses(setting: Setting, uses: dict[str, Use]) -> None:
    for key, text, where in setting.texts():
        if "%" not in text:
            continue
        for name in template(text, setting.any_case, setting.jinja).variables:
            use = uses.setdefault(name, Use(where, stand_in_for(name)))
            before, _, after = text.partition(f"%{name}%")
            named = _NAME_BEFORE.search(before)
            fills_a_secret = holds_secret(key, setting) or bool(named and names_a_secret(named[1]))
            use.is_secret |= fills_a_secret or names_a_secret(name)
            # A stand-in must make a valid URL, also where the variable is the scheme, the whole origin or the port.
            is_in_url = key in ("url", "token_url") and not setting.jinja
            if is_in_url and not before:
                use.stand_in = "https" if after.startswith(":/") else f"https://{stand_in_for(name)}.invalid"
            elif is_in_url and _ENDS_BEFORE_PORT.fullmatch(before) and "@" not in text:
                use.stand_in = "443"


def uses_window(task: Task) -> bool:
    """Return whether any request depends on the window, also through its login or its `repeat_sql`."""
    from pytest_haulwork.definitions.analysis.windowuse import names_in_request

    if any(map(names_in_request, task.fetches)):
        return True
    logins = [fetch.auth.login for fetch in task.fetches if fetch.auth.login]
    names: set[str] = set()
    for setting in (setting for login in logins for setting in login.settings):
        for _, text, _ in setting.texts():
            names.update(template(text, setting.any_case, setting.jinja).names)
    return not names.isdisjoint(WINDOW_NAMES)

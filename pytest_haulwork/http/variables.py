"""The values of a task's %VARIABLES%: given, or offline made up."""

import re
from collections.abc import Callable
from urllib.parse import unquote

from msgspec import Struct

from pytest_haulwork.core.findings import Finding, Position
from pytest_haulwork.core.masking import LONG_ENOUGH, Secrets, names_a_secret
from pytest_haulwork.definitions.actions.restapi import RestApi
from pytest_haulwork.definitions.secrets import holds_secret, secrets_in_text
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.definitions.templates import template


class Use(Struct):
    where: Position
    stand_in: str
    is_secret: bool = False

    @property
    def is_url(self) -> bool:
        return self.stand_in.startswith("https://")


class Variables:
    def __init__(self, task: Task, given: Callable[[str], str | None], secrets: Secrets) -> None:
        self.uses = uses_of(task.fetches)
        self._given = given
        self.values = {name: value for name in self.uses if (value := given(name)) is not None}
        for name, value in self.values.items():
            if self.is_masked(name):
                secrets.add(value.rstrip("/") if self.uses[name].is_url else value, f"%{name}%")
                for _, inner in secrets_in_text(value):
                    secrets.add(unquote(inner))
            if self.uses[name].is_secret and (bare := re.fullmatch(r"(?i)(?:bearer|basic|token) +(\S+)", value)):
                secrets.add(bare[1])

    def is_masked(self, name: str) -> bool:
        return self.uses[name].is_secret or len(self.values[name]) >= LONG_ENOUGH

    def __call__(self, name: str) -> str:
        if name in self.values:
            return self.values[name]
        return self.uses[name].stand_in if name in self.uses else self._given(name) or stand_in_for(name)

    def missing(self, fetches: list[RestApi]) -> list[Finding]:
        """CI systems give an empty text for a secret that is not set."""
        return [
            Finding(
                use.where, f"the variable {name} is {'empty' if name in self.values else 'not set'}", f"export {name}"
            )
            for name, use in uses_of(fetches).items()
            if name not in self.values or (not self.values[name] and (use.is_secret or use.is_url))
        ]


def stand_in_for(name: str) -> str:
    return f"stand-in-{name.lower().replace('_', '-').strip('-')}"


def uses_of(fetches: list[RestApi]) -> dict[str, Use]:
    uses: dict[str, Use] = {}
    for setting in (setting for fetch in fetches for setting in fetch.settings):
        for key, text, where in setting.texts():
            for name in template(text, setting.any_case, setting.jinja).variables if "%" in text else ():
                use = uses.setdefault(name, Use(where, stand_in_for(name)))
                before = text.partition(f"%{name}%")[0]
                named = re.search(r"([\w-]+)(?:=|\"\s*:\s*\")$", before)
                use.is_secret |= holds_secret(key, setting) or any(
                    map(names_a_secret, (name, named[1] if named else ""))
                )
                if key in ("url", "token_url") and not setting.jinja:
                    if not before:
                        use.stand_in = (
                            "https" if text.startswith(f"%{name}%:/") else f"https://{stand_in_for(name)}.invalid"
                        )
                    elif re.fullmatch(r"[^/]*//[^/]*:", before) and "@" not in text:
                        use.stand_in = "443"
    return uses

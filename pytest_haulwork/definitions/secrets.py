"""Finding the secrets that are written in a task's files."""

import re
from collections.abc import Iterable, Iterator
from urllib.parse import unquote

from pytest_haulwork.core.findings import Position
from pytest_haulwork.core.masking import Secrets, names_a_secret
from pytest_haulwork.definitions.actions.restapi import Repeat, RestApi, Setting
from pytest_haulwork.definitions.task import Task

_PLACEHOLDER = re.compile(r"%[A-Za-z_]\w{2,}%|^%\w+%$|\{\{")
_IN_TEXT = re.compile(r"""(?:^|[?&{,\s])"?([\w-]+)(?:=|"\s*:\s*")([^&"#\s]+)""")
_IN_URL = re.compile(r"//[^/@:]*:([^/@]+)@")
_SCHEME = re.compile(r"^(?:bearer|basic|token|apikey)\s+", re.IGNORECASE)


def holds_secret(key: str, setting: Setting) -> bool:
    is_auth_setting = not setting.jinja and key != "url"
    return names_a_secret(key) or (is_auth_setting and key == "value")


def literal_secrets(fetch: RestApi) -> Iterator[tuple[str, str, Position]]:
    """Each secret written out in full: its key, its value and its line."""
    yield from secret_params(fetch, fetch.repeats)
    for setting in fetch.settings:
        numeric = [(setting.key, str(setting.value), setting.where)] if type(setting.value) is int else []
        for key, text, where in [*setting.texts(), *numeric]:
            if holds_secret(key, setting):
                # Under params and body, a short `key` is more likely a project's or a sort key than a credential.
                found = [] if key.lower() == "key" and len(text) < 8 else [(key, _SCHEME.sub("", text))]
            else:
                found = secrets_in_text(text)
            for name, value in found:
                if value and not _PLACEHOLDER.search(value):
                    yield name, value if name == key else unquote(value), where


def secret_params(fetch: RestApi, repeats: Iterable[Repeat]) -> Iterator[tuple[str, str, Position]]:
    """The params that are named like a credential, or fill one. A plain `key` is usually a record's."""
    texts = [(key, text) for setting in fetch.request.settings for key, text, _ in setting.texts() if "{{" in text]
    filling = {name for key, text in texts if names_a_secret(key) for name in re.findall(r"\{\{\W*(\w+)", text)}
    filling |= {
        name for _, text in texts for key, name in re.findall(r"([\w-]+)=\{\{\W*(\w+)", text) if names_a_secret(key)
    }
    for repeat in repeats:
        for name, value in repeat.params.items():
            if isinstance(value, str) and name != "key" and (name in filling or names_a_secret(name)):
                yield name, value, repeat.where


def secrets_in_text(text: str) -> list[tuple[str, str]]:
    """The credentials inside a URL, a form or JSON, each with its name."""
    named = [(name, value) for name, value in _IN_TEXT.findall(text) if names_a_secret(name)]
    return named + [("password", password) for password in _IN_URL.findall(text)]


def secrets_of(task: Task) -> Secrets:
    secrets = Secrets()
    for fetch in task.fetches:
        for _, value, _ in literal_secrets(fetch):
            secrets.add(value)
    return secrets

"""What a task's files say is secret: the secrets written in them, and the fields whose values are hidden."""

import re
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from typing import TYPE_CHECKING
from urllib.parse import unquote

from pytest_haulwork.core.findings import Position
from pytest_haulwork.core.masking import LONG_ENOUGH, SHORTEST_HIDDEN, Secrets, without_scheme
from pytest_haulwork.core.sensitive import looks_like_a_secret, named_values, names_a_secret
from pytest_haulwork.definitions.analysis.feeds import Feed, Shape, load_feeds, reply_feeds
from pytest_haulwork.definitions.analysis.suppliers import all_loads_of, other_loaders
from pytest_haulwork.definitions.expressions.reads import keys_of
from pytest_haulwork.definitions.expressions.templates import template
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.restapi import Repeat, RestApi, Setting
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.definitions.testfiles.testfile import Scenario, Tests

if TYPE_CHECKING:
    from pytest_haulwork.core.hiding import HiddenFields, Keys

_FILLED_NAME = re.compile(r"\{\{\W*(\w+)")
_FILLED_PAIR = re.compile(r"([\w-]+)=\{\{\W*(\w+)")


def holds_secret(key: str, setting: Setting) -> bool:
    """Return whether a key in a setting holds a credential: by its name, or as the `value` of an API key."""
    is_auth_setting = not setting.jinja and key != "url"
    return names_a_secret(key) or (is_auth_setting and key == "value")


@lru_cache(maxsize=16)  # each of a task's items asks
def literal_secrets(fetch: RestApi) -> list[tuple[str, str, Position]]:
    """Return the key, value and line of each secret that a restapi action has written out in full."""
    found = list(secret_params(fetch, fetch.repeats)) if fetch.repeats else []
    for setting in fetch.settings:
        texts = list(setting.texts())
        if type(setting.value) is int:
            texts.append((setting.key, str(setting.value), setting.where))
        for key, text, where in texts:
            found += [(name, value, where) for name, value in _secrets_in_setting(key, text, setting)]
    return found


def secret_params(fetch: RestApi, repeats: Iterable[Repeat]) -> Iterator[tuple[str, str, Position]]:
    """Yield the params that are named like a credential, or fill one. A plain `key` is usually a record's."""
    filling: set[str] = set()
    for setting in fetch.request.settings:
        for key, text, _ in setting.texts():
            if names_a_secret(key):
                filling.update(_FILLED_NAME.findall(text))
            filling.update(name for inner_key, name in _FILLED_PAIR.findall(text) if names_a_secret(inner_key))
    for repeat in repeats:
        for name, value in repeat.params.items():
            if isinstance(value, str) and name != "key" and (name in filling or names_a_secret(name)):
                yield name, value, repeat.where


def secrets_in_text(text: str) -> list[tuple[str, str]]:
    """Return the name and value of each credential inside a URL, a form or JSON."""
    return [(name, unquote(text[start:end])) for name, (start, end) in named_values(text)]


def secrets_of(task: Task) -> Secrets:
    """Return the secrets that are written out in a task's files, so that output can mask them."""
    secrets = Secrets()
    for fetch in task.fetches:
        for _, value, _ in literal_secrets(fetch):
            secrets.add(value)
    return secrets


def secrets_in_env(tests: Tests) -> Iterator[tuple[str, str]]:
    """Yield the name and value of each variable in a scenario's `env` that is named like a secret or looks like one."""
    for scenario in tests.written:
        for name, value in scenario.env.items():
            is_named = names_a_secret(name) and len(value) >= SHORTEST_HIDDEN and value not in ("true", "false")
            if is_named or looks_like_a_secret(value):
                yield name, without_scheme(value)


def _secrets_in_setting(key: str, text: str, setting: Setting) -> list[tuple[str, str]]:
    if not holds_secret(key, setting):
        found = [(name, text[start:end]) for name, (start, end) in named_values(text)]
        return [(name, unquote(value)) for name, value in found if _is_written_out(value, setting)]
    # Under params and body, a short `key` is more likely a project's or a sort key than a credential.
    is_short_key = key.lower() == "key" and len(text) < LONG_ENOUGH
    value = without_scheme(text)
    if is_short_key or not value or not _is_written_out(value, setting):
        return []
    return [(key, value)]


def _is_written_out(value: str, setting: Setting) -> bool:
    """Return whether a value holds no template and no variable. A password's percent-escapes are neither."""
    if setting.jinja and ("{{" in value or "{%" in value):
        return False
    return not template(value, setting.any_case, jinja=False).variables


def hidden_fields_of(files: TaskFiles) -> "HiddenFields":
    """Return which values a task's output hides. What a dependency lists or keeps applies here too."""
    from pytest_haulwork.core.hiding import HiddenFields

    listed = set(listed_in_replies(files))
    kept = set(files.tests.kept)
    for other in map(files.project.files, files.project.with_dependencies(files.task.depends)):
        theirs = HiddenFields(other.tests.redacted, other.tests.kept, _columns_by_field(other))
        kept.update((name,) for name in other.task.loaded_columns if theirs.is_kept_column(name))
        listed.update(listed_in_replies(other))
    return HiddenFields(listed, kept, _columns_by_field(files))


def listed_in_replies(files: TaskFiles) -> dict["Keys", Position]:
    """Return the fields that `live.redact` lists for a task's replies: in its own test file, or in a loader's."""
    return {keys: where for one in (*other_loaders(files), files) for keys, where in one.tests.redacted.items()}


def hidden_in_recording(files: TaskFiles, recorded: Scenario) -> list["Keys"]:
    """Return the fields for which a task's recording has stand-ins."""
    return [*listed_in_replies(files), *recorded.redacted]


def columns_with_stand_ins(supplier: TaskFiles, redacted: Collection["Keys"], task: Task) -> set[str]:
    """Return the columns that a task loads from these hidden fields of a supplier's replies."""
    from pytest_haulwork.core.hiding import HiddenFields

    hidden = HiddenFields(redacted)
    own = [(feed, name) for feed, name in column_feeds(supplier) if feed.load in task.loads]
    return {name for feed, name in own if hidden.is_listed(keys_of(feed.steps))}


def column_feeds(files: TaskFiles) -> Iterator[tuple[Feed, str]]:
    """Yield each field of a task's replies that feeds a column of any task, with that column's name."""
    for fetch in files.task.fetches:
        yield from _with_columns(reply_feeds(fetch, all_loads_of(files, fetch), Shape()))


def _columns_by_field(files: TaskFiles) -> dict["Keys", set[str]]:
    """Return the columns that each field feeds, by its keys from the top of a reply and from the top of a record."""
    feeds = list(column_feeds(files))
    columns: dict[Keys, set[str]] = {}
    for load in files.task.loads:
        feeds += _with_columns(load_feeds(load, (), Shape()))
        for column in load.columns:
            if column.origin == "params" and column.path:
                columns.setdefault((column.path,), set()).add(column.name)
    for feed, name in feeds:
        if keys := keys_of(feed.steps):
            columns.setdefault(keys, set()).add(name)
    return columns


def _with_columns(feeds: Iterable[Feed]) -> Iterator[tuple[Feed, str]]:
    for feed in feeds:
        is_condition = feed.read.optional and not feed.read.is_result
        if feed.column and feed.read.steps and not is_condition:
            yield feed, feed.column.name

"""Which of a task's actions depend on the window, and on which of its names."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from pytest_haulwork.core import sqltext
from pytest_haulwork.core.findings import Fault, Position
from pytest_haulwork.core.textfiles import read_text
from pytest_haulwork.definitions.actions import Action, JsonLoad, SqlAction, SqlFile
from pytest_haulwork.definitions.analysis.suppliers import copies_into, fetches_feeding
from pytest_haulwork.definitions.expressions.templates import TemplateError, template
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.definitions.restapi import RestApi
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.definitions.window import SQL_PLACEHOLDER, WINDOW_NAMES

_EXPRESSION = r"(?s)\{\{.*?\}\}|\{%.*?%\}"
_ONLY_A_DAY = r"""\|\s*strftime\(\s*(['"])(?:[^%]|%[YymdebBaAjFD-])*?\1\s*\)"""


class TimeUse(Struct, frozen=True):
    """An expression of a request that reads the window."""

    expression: str  # with its braces
    names: frozenset[str]  # a timestamp that is written as a day counts as that date
    where: Position
    label: str  # the name of the param that gets it, or what stands before it in a path or a filter: `at >=`


class WindowedAction(Struct, frozen=True):
    """An action whose work is for one window: it loads a windowed read, or has the window in its SQL."""

    action: Action
    name: str  # in the record. It has no number, so that other actions may come and go.
    uses: tuple[frozenset[str], ...]  # the window's names in each of its requests, or in its SQL
    may_read_one_day: bool  # it uses no end, so that a longer window might not be read whole
    appends: bool = False
    other_tasks: tuple[str, ...] = ()  # those whose reads it loads

    @property
    def needs_whole_days(self) -> bool:
        """Whether it uses an end of the window only as a date, and so cannot run for a part of a day."""
        for end in ("start", "end"):
            if any(f"{end}_date" in names and f"{end}_timestamp" not in names for names in self.uses):
                return True
        return False


def windowed_actions(files: TaskFiles) -> list[WindowedAction]:
    """Return the task's actions whose work is for one window.

    A windowed request counts itself only if the task does not load it. A plugin's action counts if the task has
    `window`.
    """
    task = files.task
    fed = {fetch for load in task.loads for fetch in task.fetches_for(load)}
    found = []
    counts: Counter[str] = Counter()
    for action in task.actions:
        if isinstance(action, JsonLoad):
            windowed = _windowed_load(files, action)
        else:
            windowed = None if action in fed else _windowed_itself(task, action)
        if windowed:
            counts[windowed.name] += 1
            count = counts[windowed.name]
            found.append(windowed if count == 1 else replace(windowed, name=f"{windowed.name} ({count})"))
    return found


def appends_by_window(files: TaskFiles, load: JsonLoad) -> bool:
    """Return whether a json action appends the rows of a windowed read, so that a second run would double them."""
    windowed = _windowed_load(files, load)
    return windowed is not None and windowed.appends


def names_in_request(fetch: RestApi) -> frozenset[str]:
    """Return the window's names that a request or its `repeat_sql` uses."""
    names = _names_in_sql([fetch.repeat_sql] if fetch.repeat_sql else [])
    return names.union(*(use.names for use in time_uses(fetch)))


def has_both_ends(fetch: RestApi) -> bool:
    """Return whether a request uses both the start and the end of the window."""
    return _ends_among(names_in_request(fetch)) == {"start", "end"}


def feeders_of(task: Task, load: JsonLoad) -> list[Action]:
    """Return the restapi and filecopy actions that bring a json action its replies."""
    if load.origin is None:
        return []
    copies, _ = copies_into(load.origin.place, task.actions[: task.actions.index(load)])
    return [*task.fetches_for(load), *copies]


def time_uses(fetch: RestApi) -> Iterator[TimeUse]:
    """Yield each expression in a request's templates that reads the window."""
    free = _names_without_params(fetch)
    for setting in fetch.request.settings:
        for key, text, where in setting.texts():
            if not (setting.jinja and "{" in text):
                continue
            with suppress(TemplateError):  # the gate reports it
                names = template(text, setting.any_case).names & free
                yield from _uses_in(key, text, names, where)


def _uses_in(key: str, text: str, names: frozenset[str], where: Position) -> Iterator[TimeUse]:
    for match in re.finditer(_EXPRESSION, text) if names else ():
        expression = match[0]
        used = names.intersection(re.findall(r"\w+", expression))
        if re.search(_ONLY_A_DAY, expression):
            used = frozenset(name.replace("timestamp", "date") for name in used)
        if used:
            before = re.sub(_EXPRESSION, "", text[: match.start()])
            before = re.sub(r"<([\w:]+)>", r" \1 ", before)  # the end of an XML tag compares nothing
            words_before = re.findall(r"\w+(?::?\s*>=?)?", before)
            yield TimeUse(expression, used, where, words_before[-1] if words_before else key)


def _names_without_params(fetch: RestApi) -> frozenset[str]:
    """Return the window's names that keep their meaning. A param of the same name replaces one."""
    givers = [repeat.params for repeat in fetch.repeats]
    if fetch.repeat_sql:
        givers.append(fetch.mapping)
    return frozenset(name for name in WINDOW_NAMES if not givers or any(name not in params for params in givers))


def _names_in_sql(files: Iterable[SqlFile]) -> frozenset[str]:
    names: set[str] = set()
    for file in files:
        with suppress(Fault):  # the gate reports it
            text = read_text(file.path)
            if re.search(SQL_PLACEHOLDER, text):
                names.update(re.findall(SQL_PLACEHOLDER, sqltext.without_comments(text)))
    return frozenset(names)


def _windowed_itself(task: Task, action: Action) -> WindowedAction | None:
    names: frozenset[str] = frozenset()
    if isinstance(action, RestApi):
        names = names_in_request(action)
    elif isinstance(action, SqlAction):
        names = _names_in_sql(action.files)
    elif type(action) is Action and task.windowing.is_stated:
        names = frozenset(WINDOW_NAMES)
    if not names:
        return None
    return WindowedAction(action, _name_of(action), (names,), _lacks_an_end(action, names), _only_inserts(task))


def _windowed_load(files: TaskFiles, load: JsonLoad) -> WindowedAction | None:
    task = files.task
    fetches = fetches_feeding(files, load)
    uses = [(task_id, fetch, names) for task_id, fetch in fetches if (names := names_in_request(fetch))]
    if not uses:
        return None
    return WindowedAction(
        load,
        _name_of(load),
        uses=tuple(names for _, _, names in uses),
        may_read_one_day=any(_lacks_an_end(fetch, names) for _, fetch, names in uses),
        appends=_appends(files, load),
        other_tasks=tuple(dict.fromkeys(task_id for task_id, _, _ in uses if task_id != task.id)),
    )


def _appends(files: TaskFiles, load: JsonLoad) -> bool:
    """Return whether a load only adds rows. So does a merge with no `pkcols` and no constraint in a ver/ file."""
    task = files.task
    if load.strategy != "merge" or load.keys or task.is_under_dapu:
        return load.strategy == "append"
    paths = [file.path for file in files.project.sql_files]
    for task_id in files.project.tasks_by_table.get((task.schema, task.table), []):
        paths += [version.path for version in files.project.versions(task_id)]
    for path in paths:
        with suppress(Fault):  # the gate reports it
            if task.constraint in read_text(path).replace("{{target_table}}", task.table).lower():
                return False
    return True


def _only_inserts(task: Task) -> bool:
    """Return whether a task is nothing but INSERTs into its own table that never look at the rows which are there."""
    if any(action.do != "runsql" for action in task.actions):
        return False
    try:
        texts = [read_text(file.path).replace("{{target_table}}", task.table) for file in task.sql_files]
    except Fault:  # the gate reports it
        return False
    for statement in (statement for text in texts for statement in sqltext.statements(text)):
        names = [token.identifier for token in statement.scan() if token.identifier]
        is_into_own_table = statement.verb == "insert" and task.table in names[2:4]
        if not is_into_own_table or names.count(task.table) > 1 or "conflict" in names:
            return False
    return True


def _name_of(action: Action) -> str:
    if isinstance(action, JsonLoad) and action.origin:
        return f"{action.do} {action.origin.place.file}"
    if isinstance(action, SqlAction) and action.files:
        return f"{action.do} {action.files[0].path.name}"
    return action.do


def _ends_among(names: frozenset[str]) -> set[str]:
    return {name.partition("_")[0] for name in names}


def _lacks_an_end(action: Action, names: frozenset[str]) -> bool:
    """Return whether an action never uses the window's end as an end.

    An end that comes alone and is shifted may stand for the start, as `end_date | shift(days=-1)` does.
    """
    ends = _ends_among(names)
    if ends == {"end"} and isinstance(action, RestApi):
        return any("shift" in use.expression for use in time_uses(action))
    return "end" not in ends

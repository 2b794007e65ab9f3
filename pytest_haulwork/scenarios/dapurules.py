"""The rules about dapu that PostgreSQL decides while a task runs: its scheduler, its session and its shadows."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

from pytest_haulwork import HaulworkError
from pytest_haulwork.actions.context import ActionContext, Observer
from pytest_haulwork.actions.sql.runsql import scripts_of
from pytest_haulwork.core.findings import Fault
from pytest_haulwork.database.sql.scripts import Script
from pytest_haulwork.definitions.actions import Action, Shadow
from pytest_haulwork.definitions.project import Project
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.rules.dapu.portability import check_dependency_tables, may_run_twice
from pytest_haulwork.rules.dapu.session import Leftovers, Query, SessionState, check_keyed_shadow, read_state


class DapuRules(Observer):
    """Applies those rules after the actions of a task that runs under dapu and has its table in PostgreSQL."""

    def __init__(self) -> None:
        self._session_before: SessionState | None = None

    def before(self, context: ActionContext, action: Action) -> None:
        if context.task.sql_actions[:1] == [action] and context.applies("dapu-session"):
            self._session_before = read_state(_query_of(context))

    def after(self, context: ActionContext, action: Action) -> None:
        task = context.task
        if action is task.actions[0] and task.depends:
            with suppress(HaulworkError):  # the action that needs the database says what is wrong with it
                findings = list(check_dependency_tables(context.files, _query_of(context)))
                context.state.outcome.add(*(one for one in findings if context.applies(one.code)))
        if isinstance(action, Shadow) and action.keys:
            files = _SqlFiles.of(context.files.project)
            for finding in check_keyed_shadow(context.files, action, _query_of(context), files.containing):
                context.report(finding, once=True)
        if self._session_before and action is task.sql_actions[-1]:
            self._check_session(context, self._session_before)

    def _check_session(self, context: ActionContext, before: SessionState) -> None:
        task = context.task
        project = context.files.project
        leftovers = Leftovers.since(before, _query_of(context), project)
        if leftovers is None:
            return
        files = _SqlFiles.of(project)
        is_repeated = may_run_twice(context.files)

        def later(word: str) -> Iterator[Script]:
            return files.containing(word, but_not=None if is_repeated else task.id)

        for finding in leftovers.findings(_scripts(task), later, disturbs_loads=len(files.task_ids) > 1):
            context.report(finding, once=True)


class _SqlFiles:
    """The SQL that a project's tasks run in dapu's worker. It is read once, when a rule first asks."""

    @staticmethod
    @lru_cache(maxsize=2)
    def of(project: Project) -> "_SqlFiles":
        return _SqlFiles(project)

    def __init__(self, project: Project) -> None:
        tasks = [project.files(task_id).task for task_id in project.active_task_ids]
        under_dapu = [task for task in tasks if task.is_under_dapu]
        self.task_ids = [task.id for task in under_dapu]
        self._by_word: dict[str, list[tuple[str, Script]]] = {}
        for task in under_dapu:
            for script in _scripts(task):
                for word in {"", *re.findall(r"\w+", script.text.lower())}:
                    self._by_word.setdefault(word, []).append((task.id, script))

    def containing(self, word: str, but_not: str | None = None) -> Iterator[Script]:
        """Yield the files that contain a word, or all for an empty one, except those of the task `but_not`."""
        for task_id, script in self._by_word.get(word.lower(), []):
            if task_id != but_not:
                yield script


def _scripts(task: Task) -> list[Script]:
    scripts = []
    for action in task.sql_actions:
        with suppress(Fault):  # the task's `definition` reports a file that cannot be read
            scripts += scripts_of(task, action)
    return scripts


def _query_of(context: ActionContext) -> Query:
    def query(sql: str, params: tuple[Any, ...] | None) -> Iterable[tuple[Any, ...]]:
        return context.store.database().execute(sql, params).fetchall()

    return query

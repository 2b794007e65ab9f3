"""The rules about dapu that PostgreSQL decides while a task runs: its scheduler, its session and its shadows."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial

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
        project = context.files.project
        query = _query_of(context)
        if action is task.actions[0] and task.depends:
            with suppress(HaulworkError):  # the action that needs the database says what is wrong with it
                findings = list(check_dependency_tables(context.files, query))
                context.state.outcome.add(*(one for one in findings if context.applies(one.code)))
        if isinstance(action, Shadow) and action.keys:
            for finding in check_keyed_shadow(context.files, action, query, partial(_scripts_containing, project)):
                context.report(finding, once=True)
        before = self._session_before
        if before and action is task.sql_actions[-1] and (leftovers := Leftovers.since(before, query, project)):
            later = partial(_scripts_containing, project, but_not=None if may_run_twice(context.files) else task.id)
            has_other_tasks = len(_tasks_under_dapu(project)) > 1
            for finding in leftovers.findings(_scripts(task), later, disturbs_loads=has_other_tasks):
                context.report(finding, once=True)


@lru_cache(maxsize=2)
def _tasks_under_dapu(project: Project) -> list[Task]:
    tasks = (project.files(task_id).task for task_id in project.active_task_ids)
    return [task for task in tasks if task.is_under_dapu]


@lru_cache(maxsize=2)
def _scripts_by_word(project: Project) -> dict[str, list[tuple[str, Script]]]:
    """Return the SQL that a project's tasks run in dapu's worker, with each task's id. All is under the empty word."""
    by_word: dict[str, list[tuple[str, Script]]] = {}
    for task in _tasks_under_dapu(project):
        for script in _scripts(task):
            for word in {"", *re.findall(r"\w+", script.text.lower())}:
                by_word.setdefault(word, []).append((task.id, script))
    return by_word


def _scripts_containing(project: Project, word: str, but_not: str | None = None) -> Iterator[Script]:
    return (script for task_id, script in _scripts_by_word(project).get(word.lower(), []) if task_id != but_not)


def _scripts(task: Task) -> list[Script]:
    scripts = []
    for action in task.sql_actions:
        with suppress(Fault):  # the task's `definition` reports a file that cannot be read
            scripts += scripts_of(task, action)
    return scripts


def _query_of(context: ActionContext) -> Query:
    return lambda sql, params: context.store.database().execute(sql, params).fetchall()

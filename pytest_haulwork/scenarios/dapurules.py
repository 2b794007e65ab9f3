"""The rules about dapu that PostgreSQL decides: what its scheduler sees, its one session, and its shadows.

dapu runs all files in one session. PostgreSQL says what a file has left there, and the text of the other files says
which of them that would disturb.
"""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import NamedTuple

from pytest_haulwork import HaulworkError
from pytest_haulwork.actions.context import ActionContext, Observer
from pytest_haulwork.actions.sql.runsql import task_scripts
from pytest_haulwork.core.findings import Finding, Position, listing
from pytest_haulwork.core.sqltext import Statement
from pytest_haulwork.database.sql.database import Database
from pytest_haulwork.database.sql.scripts import Script
from pytest_haulwork.definitions.actions import Action, Shadow
from pytest_haulwork.definitions.project import Project, TaskFiles
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.rules.codes import rule

_STATE = """SELECT current_user::text, pg_catalog.current_schemas(false)::text[],
    ARRAY(SELECT relname::text FROM pg_catalog.pg_class
        WHERE relnamespace = pg_catalog.pg_my_temp_schema() AND relkind IN ('r', 'p', 'v') ORDER BY oid),
    ARRAY(SELECT name || ' to ' || pg_catalog.current_setting(name) FROM pg_catalog.unnest(
        ARRAY['TimeZone', 'DateStyle', 'default_transaction_read_only', 'session_replication_role']) name)"""
# What a name without its schema no longer means, of all that lies in the given schemas.
_HIDDEN = """WITH usual AS (SELECT oid FROM pg_catalog.pg_namespace WHERE nspname = ANY(%s))
    SELECT relname::text FROM pg_catalog.pg_class
        WHERE relnamespace IN (TABLE usual) AND NOT pg_catalog.pg_table_is_visible(oid)
    UNION SELECT proname::text FROM pg_catalog.pg_proc
        WHERE pronamespace IN (TABLE usual) AND NOT pg_catalog.pg_function_is_visible(oid)
        AND proname NOT IN (SELECT proname FROM pg_catalog.pg_proc WHERE pronamespace = 11)"""

_TEMPORARY = ("temp", "temporary", "pg_temp")
_KINDS = ("table", "view", "sequence", "function", "procedure", "type", "domain")
_BEFORE_A_TABLE = ("from", "join", "into", "update", "table", "view", "on", "references", "exists", "truncate", "only")

_HASH_TABLES = ["t1", "t2", "t3"]  # to compare a shadow that has keys, dapu hashes each row as `g` in these
_FACTS = """SELECT ARRAY(SELECT attname::text FROM pg_catalog.pg_attribute WHERE attnum > 0 AND NOT attisdropped
        AND attrelid = to_regclass(pg_catalog.quote_ident(%s) || '.' || pg_catalog.quote_ident(%s))),
    ARRAY(SELECT relname::text FROM pg_catalog.pg_class WHERE relname = ANY(%s) AND relpersistence <> 't'
        AND relnamespace::regnamespace::text = ANY(pg_catalog.current_schemas(false)))"""

_TABLE_KINDS = """SELECT (SELECT relkind FROM pg_catalog.pg_class JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace
        WHERE nspname = wanted.schema AND relname = wanted.name)
    FROM ROWS FROM (pg_catalog.unnest(%s::name[]), pg_catalog.unnest(%s::name[])) WITH ORDINALITY
        AS wanted (schema, name, place) ORDER BY place"""
_UNSEEN_KINDS = {"p": "is partitioned", "f": "is a foreign table"}

Later = Callable[[str], Iterable[Script]]  # the files that may run afterwards, at least those that hold this word


class DapuRules(Observer):
    """Applies those rules after the actions of a task that runs under dapu and has its table in PostgreSQL."""

    def __init__(self) -> None:
        self._session_before: SessionState | None = None

    def before(self, context: ActionContext, action: Action) -> None:
        if context.task.sql_actions[:1] == [action] and context.applies("dapu-session"):
            self._session_before = read_state(context.store.database())

    def after(self, context: ActionContext, action: Action) -> None:
        task = context.task
        project = context.files.project
        if action is task.actions[0] and task.depends:
            with suppress(HaulworkError):  # the action that needs the database says what is wrong with it
                findings = list(_check_dependency_tables(context.files, context.store.database()))
                context.state.outcome.add(*(one for one in findings if context.applies(one.code)))
        if isinstance(action, Shadow) and action.keys:
            for finding in _check_keyed_shadow(context.files, action, context.store.database()):
                context.report(finding, once=True)
        if not (self._session_before and action is task.sql_actions[-1]):
            return
        if leftovers := Leftovers.since(self._session_before, context.store.database(), project):
            later = partial(_scripts_containing, project, but_not=None if _may_run_twice(context.files) else task.id)
            has_other_tasks = len(tasks_under_dapu(project)) > 1
            for finding in leftovers.findings(task_scripts(task), later, disturbs_loads=has_other_tasks):
                context.report(finding, once=True)


class SessionState(NamedTuple):
    """The parts of a session that outlast a transaction, and can change what later SQL does."""

    role: str
    schemas: list[str]  # of the search path
    temporary: list[str]  # tables and views
    settings: list[str]


def read_state(database: Database) -> SessionState:
    """Ask PostgreSQL for the state of the session."""
    (row,) = database.execute(_STATE)
    return SessionState(*row)


class Leftovers(NamedTuple):
    """What some SQL files have changed in their session."""

    before: SessionState
    after: SessionState
    hidden: frozenset[str]  # the names that now need their schema

    @classmethod
    def since(cls, before: SessionState, database: Database, project: Project) -> "Leftovers | None":
        """Return what has changed in the session since `before`, or None if nothing has."""
        after = read_state(database)
        if after == before:
            return None
        hidden = set()
        if after.schemas != before.schemas:
            hidden = {name for (name,) in database.execute(_HIDDEN, (before.schemas,))}
            lost = set(before.schemas).difference(after.schemas)
            hidden.update(table for schema, table in project.tasks_by_table if schema in lost)  # some come later
        return cls(before, after, frozenset(hidden))

    def findings(self, files: Sequence[Script], later: Later, *, disturbs_loads: bool = False) -> Iterator[Finding]:
        """Yield a finding for each change by `files` that would disturb what runs later.

        `disturbs_loads` says that tasks without SQL files may follow too.
        """
        before = self.before
        after = self.after
        if after.role != before.role:
            effect = "dapu would write to its own tables as that role"
            message = f"the role {after.role} stays set after this file, so {effect}"
            yield rule("dapu-session", _last_statement_with("role", files), message, "write SET LOCAL ROLE")
        elif after.schemas != before.schemas:
            creates_elsewhere = after.schemas[:1] != before.schemas[:1]
            uses = (_first_unqualified(file, self.hidden, creates_elsewhere=creates_elsewhere) for file in later(""))
            if use := next(filter(None, uses), None):
                name, where = use
                message = f"this search path stays in dapu's one session, and changes what `{name}` means in {where}"
                remedy = "write SET LOCAL, or set_config(…, true)"
                yield rule("dapu-session", _last_statement_with("search_path", files), message, remedy)
        for name in after.temporary:
            if name not in before.temporary and (clash := _find_temporary_creation(later(name), name)):
                effect = f"{clash} would fail to create it, and the failure would go unseen"
                message = f"the temporary `{name}` stays in dapu's one session, where {effect}"
                where = _find_temporary_creation(files, name) or _last_statement_with(name, files)
                yield rule("dapu-session", where, message, "create it with ON COMMIT DROP, or drop it at the end")
        for setting in after.settings:
            if setting not in before.settings and (disturbs_loads or any(later(""))):
                message = f"this sets {setting} for the rest of dapu's one session, and so for what runs after it"
                yield rule("dapu-session", _last_statement_with("set ", files), message, "write SET LOCAL")


def _last_statement_with(text: str, files: Sequence[Script]) -> Position:
    """Return the line of the last statement that holds the text. If a function made the change, there may be none."""
    for file in reversed(files):
        for statement in reversed(file.statements):
            if text.lower() in statement.text.lower():
                return file.position(statement.offset)
    return files[-1].position(0)


def _find_temporary_creation(files: Iterable[Script], name: str) -> Position | None:
    """Return where one of the files creates a temporary table of this name without dropping the old one, or None."""
    dropped_in = set()
    for file in files:
        folder = os.path.dirname(file.file)  # a task may drop it in an earlier file
        for statement in file.statements:
            names = [token.identifier for token in statement.tokens]
            if statement.verb == "discard" or (statement.verb == "drop" and name in names):
                dropped_in.add(folder)
            elif folder not in dropped_in and name in names and _creates_temporary(names, names.index(name)):
                return file.position(statement.offset)
    return None


def _creates_temporary(names: list[str], index: int) -> bool:
    """Return whether a statement with these names creates a temporary table at this index, and needs it to be new."""
    lead = names[:index]
    if not set(lead[-6:]).intersection(_TEMPORARY):
        return False
    if names[0] != "create":
        return "into" in lead[-3:] and names[0] != "insert"
    if "as" in lead or "replace" in lead or "on" in lead:
        return False
    if "exists" in lead:  # an empty table is usually cleared next, but AS would keep the old rows
        return "as" in names[index:]
    return True


def _first_unqualified(file: Script, hidden: frozenset[str], *, creates_elsewhere: bool) -> tuple[str, Position] | None:
    """Return the first name that depends on the search path, before the file sets its own."""
    for statement in file.statements:
        if "search_path" in statement.text.lower() and statement.verb in ("set", "reset", "select"):
            return None
        tokens = statement.tokens
        is_lasting = statement.verb == "create" and not set(statement.words[:5]).intersection(_TEMPORARY)
        created_at = _index_of_created_name(statement) if is_lasting and creates_elsewhere else None
        for index in range(1, len(tokens)):
            token = tokens[index]
            following = tokens[index + 1].text if index + 1 < len(tokens) else ""
            if "." in (tokens[index - 1].text, following):
                continue
            is_object = tokens[index - 1].word in _BEFORE_A_TABLE or following == "("
            if index == created_at or (is_object and token.identifier in hidden and not _is_cte(statement, index)):
                return token.identifier, file.position(token.offset)
    return None


def _index_of_created_name(statement: Statement) -> int | None:
    words = statement.words
    for index, word in enumerate(words[:5]):
        if word in _KINDS:
            has_condition = words[index + 1 : index + 2] == ["if"]
            return index + 4 if has_condition else index + 1
    return None


def _is_cte(statement: Statement, index: int) -> bool:
    tokens = statement.tokens
    name = tokens[index].identifier
    for token, second, third in zip(tokens, tokens[1:], tokens[2:], strict=False):
        if token.identifier == name and second.word == "as" and third.text == "(":
            return True
    return False


def _check_keyed_shadow(files: TaskFiles, shadow: Shadow, database: Database) -> Iterator[Finding]:
    """Yield the names that clash with dapu's, for a shadow that has just run."""
    task = files.task
    where = shadow.source.at("pkcol")
    ((columns, tables),) = database.execute(_FACTS, (task.schema, task.table, _HASH_TABLES))
    if "g" in columns and len(columns) > 1:
        message = "with `pkcol`, dapu would compare only the column `g`, and keep the old table when another changes"
        yield rule("dapu-shadow", where, message, "rename the column, or remove `pkcol`")
    for name in _HASH_TABLES:
        if name in tables or ("public", name) in files.project.tasks_by_table:
            message = f"with `pkcol`, dapu would drop the table `{name}`, since it uses that name itself"
            yield rule("dapu-shadow", where, message, "rename the table, or remove `pkcol`")
        elif clash := _find_temporary_creation(_scripts_containing(files.project, name), name):
            message = f"with `pkcol`, dapu leaves its own `{name}` in the session, so {clash} would fail to create it"
            yield rule("dapu-shadow", where, message, "give that temporary table another name")


def _check_dependency_tables(files: TaskFiles, database: Database) -> Iterator[Finding]:
    """Yield a finding if dapu would wait for ever, because it sees none of the dependencies' tables.

    dapu does not see every kind of table. It skips that test for a dependency's only dependent task.
    """
    project = files.project
    masters = [project.files(task_id).task for task_id in project.depends(files.task.id)]
    kinds = database.execute(_TABLE_KINDS, ([task.schema for task in masters], [task.table for task in masters]))
    reasons = []
    for master, (kind,) in zip(masters, kinds, strict=True):
        problem = _UNSEEN_KINDS.get(kind)
        only_moves_files = all(action.do in ("restapi", "filecopy") for action in master.actions)
        if kind is None and project.sql_files and master.is_active and only_moves_files:
            problem = "does not exist"
        if problem is None or _numbers_of_dependents(project)[master.id] == 1:
            return
        reasons.append(f"the table of {master.id} {problem}")
    if reasons:
        message = f"dapu would never start this task: it waits for an ordinary table or a view, and {listing(reasons)}"
        remedy = "depend on another task as well, or give that task a view of its name over the real table"
        yield rule("dapu-never-runs", files.task.source.at("depends"), message, remedy)


def _may_run_twice(files: TaskFiles) -> bool:
    """Return whether one worker may run the task twice: each dependency starts it, and one waits for another."""
    project = files.project
    masters = project.depends(files.task.id)
    above = [other for master in masters for other in project.depends(master)]
    return len(masters) > 1 and not set(masters).isdisjoint(project.with_dependencies(above))


@lru_cache(maxsize=2)
def _numbers_of_dependents(project: Project) -> Counter[str]:
    return Counter(master for task_id in project.active_task_ids for master in set(project.depends(task_id)))


@lru_cache(maxsize=2)
def tasks_under_dapu(project: Project) -> dict[str, Task]:
    """Return the tasks that dapu runs, by their ids."""
    tasks = (project.files(task_id).task for task_id in project.active_task_ids)
    return {task.id: task for task in tasks if task.is_under_dapu}


@lru_cache(maxsize=2)
def _scripts_by_word(project: Project) -> dict[str, list[tuple[str, Script]]]:
    """Return the SQL that a project's tasks run in dapu's worker, with each task's id. All is under the empty word."""
    by_word: dict[str, list[tuple[str, Script]]] = {}
    for task in tasks_under_dapu(project).values():
        for script in task_scripts(task):
            for word in {"", *re.findall(r"\w+", script.text.lower())}:
                by_word.setdefault(word, []).append((task.id, script))
    return by_word


def _scripts_containing(project: Project, word: str, but_not: str | None = None) -> Iterator[Script]:
    return (script for task_id, script in _scripts_by_word(project).get(word.lower(), []) if task_id != but_not)

"""The rules `dapu-session` and `dapu-shadow`: dapu runs all files in one session, so what one leaves affects the next.

PostgreSQL says what was left. The text of the other files says which of them it would disturb.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from pytest_haulwork.core.findings import Finding, Position
from pytest_haulwork.core.sqltext import Statement
from pytest_haulwork.definitions.actions import Shadow
from pytest_haulwork.definitions.project import Project, TaskFiles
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


class SqlText(Protocol):
    """An SQL file, with its placeholders filled."""

    file: str

    @property
    def statements(self) -> list[Statement]:
        """The file's statements, in order."""

    def position(self, offset: int) -> Position:
        """Return the line of an offset in the text."""


class SessionState(NamedTuple):
    """The parts of a session that outlast a transaction, and can change what later SQL does."""

    role: str
    schemas: list[str]  # of the search path
    temporary: list[str]  # tables and views
    settings: list[str]


Query = Callable[[str, tuple[Any, ...] | None], Iterable[tuple[Any, ...]]]
Later = Callable[[str], Iterable[SqlText]]  # the files that may run afterwards, at least those that hold this word


def read_state(query: Query) -> SessionState:
    """Ask PostgreSQL for the state of the session."""
    (row,) = query(_STATE, None)
    return SessionState(*row)


class Leftovers(NamedTuple):
    """What some SQL files have changed in their session."""

    before: SessionState
    after: SessionState
    hidden: frozenset[str]  # the names that now need their schema

    @classmethod
    def since(cls, before: SessionState, query: Query, project: Project) -> "Leftovers | None":
        """Return what has changed in the session since `before`, or None if nothing has."""
        after = read_state(query)
        if after == before:
            return None
        hidden = set()
        if after.schemas != before.schemas:
            hidden = {name for (name,) in query(_HIDDEN, (before.schemas,))}
            lost = set(before.schemas).difference(after.schemas)
            hidden.update(table for schema, table in project.tasks_by_table if schema in lost)  # some come later
        return cls(before, after, frozenset(hidden))

    def findings(self, files: Sequence[SqlText], later: Later, disturbs_loads: bool = False) -> Iterator[Finding]:
        """Yield a finding for each change by `files` that would disturb what runs later.

        `disturbs_loads` says that tasks without SQL files may follow too.
        """
        before = self.before
        after = self.after
        if after.role != before.role:
            message = (
                f"the role {after.role} stays set after this file, so dapu would write to its own tables as that role"
            )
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


def _last_statement_with(text: str, files: Sequence[SqlText]) -> Position:
    """Return the line of the last statement that holds the text. If a function made the change, there may be none."""
    for file in reversed(files):
        for statement in reversed(file.statements):
            if text.lower() in statement.text.lower():
                return file.position(statement.offset)
    return files[-1].position(0)


def _find_temporary_creation(files: Iterable[SqlText], name: str) -> Position | None:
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


def _first_unqualified(
    file: SqlText, hidden: frozenset[str], *, creates_elsewhere: bool
) -> tuple[str, Position] | None:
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


def check_keyed_shadow(files: TaskFiles, shadow: Shadow, query: Query, sql_files: Later) -> Iterator[Finding]:
    """Yield the names that clash with dapu's, for a shadow that has just run. `sql_files` gives those of all tasks."""
    task = files.task
    where = shadow.source.at("pkcol")
    ((columns, tables),) = query(_FACTS, (task.schema, task.table, _HASH_TABLES))
    if "g" in columns and len(columns) > 1:
        message = "with `pkcol`, dapu would compare only the column `g`, and keep the old table when another changes"
        yield rule("dapu-shadow", where, message, "rename the column, or remove `pkcol`")
    for name in _HASH_TABLES:
        if name in tables or ("public", name) in files.project.tasks_by_table:
            message = f"with `pkcol`, dapu would drop the table `{name}`, since it uses that name itself"
            yield rule("dapu-shadow", where, message, "rename the table, or remove `pkcol`")
        elif clash := _find_temporary_creation(sql_files(name), name):
            message = f"with `pkcol`, dapu leaves its own `{name}` in the session, so {clash} would fail to create it"
            yield rule("dapu-shadow", where, message, "give that temporary table another name")

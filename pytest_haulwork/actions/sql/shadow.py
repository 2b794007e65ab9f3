"""The shadow action: build the table anew beside the old one, and swap them if it has changed."""

from typing import Any

from psycopg import errors

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.actions.sql.runsql import script_of
from pytest_haulwork.core import sqltext
from pytest_haulwork.core.findings import Fault, listing
from pytest_haulwork.database.catalog.snapshot import outline_columns
from pytest_haulwork.database.sql.database import Cursor
from pytest_haulwork.database.sql.lockwait import with_brief_lock_waits
from pytest_haulwork.database.sql.names import quoted
from pytest_haulwork.database.sql.scripts import Script
from pytest_haulwork.definitions.actions import Shadow
from pytest_haulwork.rules.codes import rule

_KINDS = {"r": "TABLE", "v": "VIEW", "m": "MATERIALIZED VIEW"}
_KIND_OF = """SELECT relkind FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace
    WHERE nspname = %s::name AND relname = %s::name"""
_DEPENDENTS = """SELECT 'the view ' || ev_class::regclass FROM pg_depend JOIN pg_rewrite r ON r.oid = objid
    WHERE classid = 'pg_rewrite'::regclass AND refclassid = 'pg_class'::regclass
        AND refobjid = to_regclass(%s) AND ev_class <> refobjid
    UNION SELECT 'the foreign key of ' || conrelid::regclass FROM pg_constraint
    WHERE confrelid = to_regclass(%s) AND conrelid <> confrelid"""
_WRONG_ON_ANY_NIGHT = (errors.SyntaxError.sqlstate, errors.UndefinedColumn.sqlstate, errors.UndefinedFunction.sqlstate)


class Rebuild:
    """One run of a shadow action.

    The files share a session, so a temporary table lasts. Each commits by itself, and `afternew` with the swap.
    """

    def __init__(self, context: ActionContext, action: Shadow) -> None:
        self._context = context
        self._task = context.task
        self._action = action
        self._database = context.store.database()

    def run(self) -> None:
        """Build the table anew, and put it in the old one's place if it differs."""
        table = self._task.table
        shadow = self._action.table
        creation = self._creation_script()
        compares = bool(self._action.keys and self._kind_of(table))
        old_digest = self._digest(table) if compares else None
        self._run_step("before")
        self._run(self._drop_sql(shadow))  # a run that failed leaves it
        self._database.run(creation.at_time(self._context.settings.now))
        self._run_step("update")
        for key in self._action.keys:  # with a key that the rows lack, dapu would never find a change again
            self._database.run(Script.at(key.where, f"SELECT {key.text} FROM {self._quoted_name(shadow)} LIMIT 0"))
        has_changed = True
        if compares:
            self._run_step("hash_before")
            has_changed = self._digest(shadow) != old_digest or self._has_other_columns()
            self._run_step("hash_after")
        else:
            self._try_steps("hash_before", "hash_after")
        self._context.state.outcome.rows = self._query_value(f"SELECT count(*) FROM {self._quoted_name(shadow)}")
        dependents = self._dependents()
        if has_changed:
            self._replace_table()
            self._try_steps("afterold")
        else:
            self._run(self._drop_sql(shadow))
            self._run_step("afterold")
            self._try_steps("afternew")
        self._run_step("after")
        if dependents and (lost := dependents - self._dependents()):
            message = f"replacing {self._task.table_name} drops {listing(sorted(lost))}, and nothing creates that again"
            remedy = "create it in a file under `afternew`: a ver/ file runs only once"
            self._context.report(rule("dropped-dependent", self._action.where, message, remedy))

    def _replace_table(self) -> None:
        """Swap the tables and run `afternew`, as one transaction where the runner allows it.

        Were `afternew` to fail alone, the next run would find no change, and never make the views again.
        """
        if not self._context.workspace.is_scratch:
            with_brief_lock_waits(self._database, self._swap)
        elif self._task.is_under_dapu:  # which commits each file, and so drops its temporary tables
            self._swap()
        else:
            with self._database.transaction():
                self._swap()

    def _swap(self) -> None:
        table = self._task.table
        shadow = self._quoted_name(self._action.table)
        self._run(f"{self._drop_sql(table)} ALTER TABLE {shadow} RENAME TO {quoted(table)}")
        self._run_step("afternew")

    def _try_steps(self, *steps: str) -> None:
        """In a test, try the steps that only another night would run. Few errors are sure to come then too."""
        has_files = any(self._action.steps[step] for step in steps)
        if not (has_files and self._action.keys and self._context.workspace.is_scratch):
            return
        try:
            with self._database.trial():
                for step in steps:
                    self._run_step(step)
        except Fault as fault:
            if fault.sqlstate in _WRONG_ON_ANY_NIGHT:
                raise

    def _dependents(self) -> set[str]:
        """Return the views and foreign keys on the table; none where production or later SQL may make them anew."""
        is_last = self._task.sql_actions[-1] is self._action
        if not (is_last and self._context.workspace.is_scratch):
            return set()
        return {row[0] for row in self._database.execute(_DEPENDENTS, (self._quoted_name(self._task.table),) * 2)}

    def _creation_script(self) -> Script:
        assert self._action.query
        query = script_of(self._task, self._action, self._action.query, self._context.settings.window)
        if not query.statements:
            raise Fault(query.position(0), "the file holds no query", "write a SELECT")
        for token in sqltext.tokens(query.text):
            if token.text == ";":
                message = "the query goes inside CREATE TABLE … AS ( ), where a semicolon is a syntax error"
                remedy = "remove the semicolon; other statements belong in a file under `before`"
                raise Fault(query.position(token.offset), message, remedy)
        text = query.text.rstrip()
        own_lines = range(1, text.count("\n") + 2)
        lines = (own_lines[0], *own_lines, own_lines[-1])
        return Script(query.file, f"CREATE TABLE {self._quoted_name(self._action.table)} AS (\n{text}\n)", lines)

    def _run_step(self, name: str) -> None:
        for file in self._action.steps[name]:
            script = script_of(self._task, self._action, file, self._context.settings.window)
            self._database.run(script.at_time(self._context.settings.now))

    def _has_other_columns(self) -> bool:
        """Whether the new table's columns have other names or types. dapu looks only at the rows."""
        if self._task.is_under_dapu and self._context.workspace.is_scratch:
            return False
        names = map(self._quoted_name, (self._task.table, self._action.table))
        outlines = (outline_columns(self._database, name) for name in names)
        old, new = ([(column.name, column.type) for column in columns] for columns in outlines)
        return old != new

    def _digest(self, table: str) -> object:
        """Return a digest of the rows' text, to which a column that is only renamed or retyped is no change."""
        hashes = f"SELECT md5(ROW(whole.*)::text) AS hash FROM {self._quoted_name(table)} whole"
        halves = [f"sum(('x' || substr(hash, {start}, 16))::bit(64)::bigint)" for start in (1, 17)]
        return self._query_value(f"SELECT ROW(count(*), {', '.join(halves)})::text FROM ({hashes}) hashes")

    def _drop_sql(self, table: str) -> str:
        """Return the statement that drops a table with its views and keys; empty if there is nothing to drop."""
        kind = self._kind_of(table)
        return f"DROP {kind} {self._quoted_name(table)} CASCADE;" if kind else ""

    def _kind_of(self, table: str) -> str | None:
        row = self._database.execute(_KIND_OF, (self._task.schema, table)).fetchone()
        return _KINDS.get(row[0]) if row else None

    def _quoted_name(self, table: str) -> str:
        return f"{quoted(self._task.schema)}.{quoted(table)}"

    def _run(self, sql: str) -> list[Cursor]:
        return self._database.run(Script.at(self._action.where, sql))

    def _query_value(self, query: str) -> Any:
        (cursor,) = self._run(query)
        return cursor.fetchall()[0][0]

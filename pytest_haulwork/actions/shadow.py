"""The shadow action: build the table anew beside the old one, and swap them if it has changed."""

from typing import Any

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.actions.runsql import script_of
from pytest_haulwork.core import sqltext
from pytest_haulwork.core.findings import Fault
from pytest_haulwork.definitions.actions.shadow import Shadow
from pytest_haulwork.sql.names import quoted
from pytest_haulwork.sql.scripts import Script

_KINDS = {"r": "TABLE", "v": "VIEW", "m": "MATERIALIZED VIEW"}
_KIND_OF = """SELECT relkind FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace
    WHERE nspname = %s::name AND relname = %s::name"""


def run_shadow(context: ActionContext, action: Shadow) -> None:
    _Rebuild(context, action).run()


class _Rebuild:
    """Each file commits by itself, and they share a session, so a temporary table lasts from one to the next."""

    def __init__(self, context: ActionContext, action: Shadow) -> None:
        self._context = context
        self._task = context.task
        self._action = action
        self._database = context.store.database()

    def run(self) -> None:
        table = self._task.table
        shadow = self._action.table
        creation = self._creation()
        compares = bool(self._action.keys and self._kind_of(table))
        old_digest = self._digest(table) if compares else None
        self._step("before")
        self._run(self._drop(shadow))  # a run that failed leaves it
        self._database.run(creation)
        self._step("update")
        self._check_keys()
        has_changed = True
        if compares:
            self._step("hash_before")
            has_changed = self._digest(shadow) != old_digest
            self._step("hash_after")
        self._context.state.outcome.rows = self._value(f"SELECT count(*) FROM {self._name(shadow)}")
        if has_changed:
            self._run(f"{self._drop(table)} ALTER TABLE {self._name(shadow)} RENAME TO {quoted(table)}")
            self._step("afternew")
        else:
            self._run(self._drop(shadow))
            self._step("afterold")
        self._step("after")

    def _creation(self) -> Script:
        assert self._action.query
        query = script_of(self._task, self._action, self._action.query)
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
        return Script(query.file, f"CREATE TABLE {self._name(self._action.table)} AS (\n{text}\n)", lines)

    def _check_keys(self) -> None:
        """With a key that the rows lack, dapu finds no change, and never replaces the table again."""
        for key in self._action.keys:
            check = f"SELECT {key.text} FROM {self._name(self._action.table)} LIMIT 0"
            self._database.run(Script(key.where.file, check, (key.where.line,) * (check.count("\n") + 1)))

    def _step(self, name: str) -> None:
        for file in self._action.steps[name]:
            self._database.run(script_of(self._task, self._action, file))

    def _digest(self, table: str) -> object:
        """Of the rows' text alone, so a column that is only renamed or retyped is no change."""
        hashes = f"SELECT md5(ROW(whole.*)::text) AS hash FROM {self._name(table)} whole"
        halves = [f"sum(('x' || substr(hash, {start}, 16))::bit(64)::bigint)" for start in (1, 17)]
        return self._value(f"SELECT ROW(count(*), {', '.join(halves)})::text FROM ({hashes}) hashes")

    def _drop(self, table: str) -> str:
        """The statement that drops it with the views and keys that need it; empty if there is nothing to drop."""
        kind = self._kind_of(table)
        return f"DROP {kind} {self._name(table)} CASCADE;" if kind else ""

    def _kind_of(self, table: str) -> str | None:
        row = self._database.execute(_KIND_OF, (self._task.schema, table)).fetchone()
        return _KINDS.get(row[0]) if row else None

    def _name(self, table: str) -> str:
        return f"{quoted(self._task.schema)}.{quoted(table)}"

    def _run(self, sql: str) -> None:
        self._database.run(self._script(sql))

    def _value(self, query: str) -> Any:
        (cursor,) = self._database.run(self._script(query))
        return cursor.fetchall()[0][0]

    def _script(self, sql: str) -> Script:
        where = self._action.where
        return Script(where.file, sql, (where.line,))

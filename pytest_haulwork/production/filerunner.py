"""Running one ver/ file on the real database, and finding out what it did there, for the ledger."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import TypeVar

import psycopg
from msgspec import Struct
from psycopg import errors

from pytest_haulwork.core.findings import Fault, Position, listing
from pytest_haulwork.database.sql.database import FIRST_USER_OID, Connection, fault_from, remedy_for
from pytest_haulwork.database.sql.lockwait import with_brief_lock_waits
from pytest_haulwork.database.sql.scripts import Transaction
from pytest_haulwork.database.versions import PROJECT, FileStep, as_one_transaction, tasks_with_tables
from pytest_haulwork.definitions.project import Project
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.definitions.taskid import TaskId
from pytest_haulwork.production.ledger import LEDGER, How, Ledger, LedgerLine, line_for
from pytest_haulwork.production.realdatabase import RealDatabase
from pytest_haulwork.production.windows.record import forget_table

_LOCK_WAIT_SECONDS = 30  # for a table which others are using

_REMEDIES = {
    errors.UnsafeNewEnumValueUsage.sqlstate: (
        "use the new value in a later file; a COMMIT in between helps only in `haulwork deploy`, for a task of dapu's"
    ),
    errors.LockNotAvailable.sqlstate: (
        "another session is using the table: try again when it has ended, or raise this user's lock_timeout"
    ),
}

_Result = TypeVar("_Result")
_TABLE_KINDS = "rpfmv"

# Only catalog rows, and no function that looks a name up: that would not heed an older snapshot.
# Left out are rights, comments, and the internal triggers by which a foreign key to the table works.
_STRUCTURE = """ROW(relname, relnamespace, relfilenode, relowner, relpersistence, relrowsecurity, relforcerowsecurity,
    relreplident, reloptions,
    ARRAY(SELECT ROW(attnum, attname, atttypid, atttypmod, attnotnull, attidentity, attgenerated, attcollation)
        FROM pg_attribute WHERE attrelid = c.oid ORDER BY attnum),
    ARRAY(SELECT ROW(oid, xmin) FROM pg_attrdef WHERE adrelid = c.oid ORDER BY oid),
    ARRAY(SELECT ROW(oid, xmin) FROM pg_constraint WHERE conrelid = c.oid ORDER BY oid),
    ARRAY(SELECT ROW(oid, xmin) FROM pg_trigger WHERE tgrelid = c.oid AND NOT tgisinternal ORDER BY oid),
    ARRAY(SELECT ROW(oid, xmin) FROM pg_policy WHERE polrelid = c.oid ORDER BY oid),
    ARRAY(SELECT ROW(oid, xmin) FROM pg_rewrite WHERE ev_class = c.oid ORDER BY oid),
    ARRAY(SELECT indexrelid FROM pg_index WHERE indrelid = c.oid ORDER BY 1),
    ARRAY(SELECT inhparent FROM pg_inherits WHERE inhrelid = c.oid ORDER BY 1))::text"""

_ROWS_WRITTEN = """pg_stat_get_xact_tuples_inserted(relation) + pg_stat_get_xact_tuples_updated(relation)
    + pg_stat_get_xact_tuples_deleted(relation)"""

_WATCHED = f"""SELECT c.oid, (SELECT nspname FROM pg_namespace WHERE oid = relnamespace) || '.' || relname, relkind,
        relpersistence = 't', {_STRUCTURE}
    FROM pg_class c WHERE c.oid = ANY((SELECT current_setting('haulwork.watched', true))::oid[])"""

# Renaming a schema or an enum's value changes tables without locking them.
_NAMES = """SELECT oid, 'the schema ' || nspname FROM pg_namespace
    UNION ALL SELECT oid, 'the enum value ' || enumlabel FROM pg_enum"""

_LOCKED = f"""SELECT relation, bool_or(mode = 'RowExclusiveLock'),
        {_ROWS_WRITTEN} > 0 OR NOT current_setting('track_counts')::bool
    FROM pg_locks WHERE pid = pg_backend_pid() AND locktype = 'relation' AND relation >= {FIRST_USER_OID}
        AND mode NOT IN ('AccessShareLock', 'RowShareLock')
    GROUP BY relation"""


class ChangesOldTable(Fault):
    """A file changes a table that was there before, which this command may not do."""


class _FileInParts(Struct):
    """A file that is being committed part by part."""

    parts: list[Transaction]  # those that are left
    tables: list[str] = []  # that the others have created


class FileRunner:
    """Runs ver/ files for one command, and remembers which relations they have created."""

    def __init__(self, database: RealDatabase, project: Project, how: How) -> None:
        self._database = database
        self._project = project
        self._how: How = how
        existing = tasks_with_tables(database, project.task_ids)
        self._missing_tables = {TaskId.parse(name).table_name for name in project.task_ids if name not in existing}
        self._created: set[int] = set()  # the relations that were not there before
        self._old_names: dict[int, str] = {}
        self._in_parts: dict[FileStep, _FileInParts] = {}

    def in_transaction(self, work: Callable[[], _Result]) -> _Result:
        """Do a file's work as one transaction, which starts over whenever it has waited too long for a lock."""
        try:
            return with_brief_lock_waits(self._database, work, _LOCK_WAIT_SECONDS)
        except Fault as fault:
            if fault.sqlstate in _REMEDIES:
                fault.amend(remedy=_REMEDIES[fault.sqlstate])
            raise

    def tasks_lacked_by(self, fault: Fault) -> list[str]:
        """Return the tasks that load the table which PostgreSQL did not find."""
        if fault.sqlstate != errors.UndefinedTable.sqlstate:
            return []
        schema, _, table = fault.missing.rpartition(".")
        return self._project.tasks_by_table.get((schema or "public", table), [])

    def commit_first_parts(self, step: FileStep) -> None:
        """Commit what comes before the file's last COMMIT, as dapu does. `run` then applies only the rest."""
        script = step.script()
        in_parts = self._in_parts.setdefault(step, _FileInParts(script.transactions()))

        def run_part() -> list[str]:
            with _take_footprint(self._database.connection, self._created) as footprint:
                self._database.run_parts(script, in_parts.parts[:1])
            return footprint.new_tables

        while len(in_parts.parts) > 1:
            in_parts.tables += self.in_transaction(run_part)
            del in_parts.parts[0]

    def run(self, step: FileStep, *, may_change_old: bool) -> LedgerLine:
        """Run a file, and return its line for the ledger. Call it through `in_transaction`."""
        database = self._database
        task = None if step.task_id == PROJECT else self._project.files(step.task_id).task
        if task and step.is_from_cols:
            self._check_that_no_file_made(task)
        if not (may_change_old or self._old_names):
            self._old_names = dict(database.execute(_NAMES).fetchall())
        script = step.script()
        in_parts = self._in_parts.get(step) or _FileInParts(as_one_transaction(script))
        with _take_footprint(database.connection, self._created) as footprint:
            database.run_parts(script, in_parts.parts)
            # Deferred triggers belong to this file, also where the transaction goes on.
            database.execute("SET CONSTRAINTS ALL IMMEDIATE; SET CONSTRAINTS ALL DEFERRED")
        database.reset_session()
        if not may_change_old:
            self._refuse_changes(step, footprint.changed_tables)
        self._created |= footprint.created
        tables = in_parts.tables + footprint.new_tables
        for table in self._missing_tables.intersection(tables):
            forget_table(database.connection, table)
        if task and task.table_name not in tables:
            if database.has_table(task):
                tables.append(task.table_name)
            elif task.schema == "public":
                self._check_search_path(step, task, tables)
        return line_for(self._project, step, tables, self._how)

    def _refuse_changes(self, step: FileStep, changed_tables: list[str]) -> None:
        present: dict[int, str] = dict(self._database.execute(_NAMES).fetchall())
        renamed = [name for oid, name in self._old_names.items() if present.get(oid, name) != name]
        if changed := sorted(changed_tables) + renamed:
            message = f"this file changes {listing(changed)}, which was there before, so it was rolled back"
            remedy = "apply it with `haulwork deploy`, or move that change to a file of its own"
            raise ChangesOldTable(Position(str(step.file.path)), message, remedy)

    def _check_search_path(self, step: FileStep, task: Task, new_tables: list[str]) -> None:
        """A name without a schema is in `public` in the tests, but here it is where the user's search path starts."""
        schema = self._database.execute("SELECT current_schema()").fetchall()[0][0]
        if f"{schema}.{task.table}" in new_tables:
            message = f"this file creates {schema}.{task.table}, since this user's search path starts with {schema}"
            raise Fault(step.file.named_at, message, "write {{target_schema}}.{{target_table}}")

    def _check_that_no_file_made(self, task: Task) -> None:
        for line in Ledger(self._database.connection, task.id).lines_naming(task.table_name):
            if line.source == PROJECT:
                message = f"{task.table_name} is gone, and it was the project's ver/{line.file} that created it"
                remedy = f"restore the table, or delete that file's line in {LEDGER} to have it applied again"
                raise Fault(task.where, message, remedy)


@contextmanager
def blaming(where: Position, lead: str = "PostgreSQL refuses this file") -> Iterator[None]:
    """Turn what PostgreSQL refuses around a file's statements, such as a deferred key, into a Fault."""
    try:
        yield
    except psycopg.Error as error:
        raise fault_from(error, where, lead, remedy_for(error)) from None


def needs_a_commit(fault: Fault) -> bool:
    """Return whether an enum's new value was used in the transaction that added it."""
    return fault.sqlstate == errors.UnsafeNewEnumValueUsage.sqlstate


class _Footprint(Struct):
    """The relations that a file has created, and the older tables that it has changed."""

    created: set[int] = set()  # relations of every kind
    new_tables: list[str] = []
    changed_tables: list[str] = []  # in rows or structure, of those that were there


class _Relation(Struct, frozen=True):
    """A relation at one moment. Its `structure` is a text that is only compared."""

    name: str
    kind: str
    is_temporary: bool
    structure: str


@contextmanager
def _take_footprint(connection: Connection, ignored: Collection[int]) -> Iterator[_Footprint]:
    """Yield a footprint that is filled in when the block ends.

    Use it inside a transaction, and roll that back on an error. A snapshot from `database.catalog` would not do:
    it shows no written rows, and which tables a file touches is known only afterwards.

    The locks say which relations to look at, but not what happened to them: a foreign key takes the same locks as
    a trigger or an ALTER. So they are compared with what a cursor sees. It keeps the catalog as it was when it
    was declared, and reads which relations are wanted only when it is fetched.
    """
    footprint = _Footprint()
    connection.execute(f"DECLARE haulwork_before NO SCROLL CURSOR FOR {_WATCHED}")
    yield footprint
    locks = {oid: (may_write, has_written) for oid, may_write, has_written in connection.execute(_LOCKED)}
    watched = [oid for oid in locks if oid not in ignored]
    connection.execute("SELECT set_config('haulwork.watched', %s::oid[]::text, true)", (watched,))
    rows_before = connection.execute("FETCH ALL haulwork_before; CLOSE haulwork_before")
    before = {oid: _Relation(*facts) for oid, *facts in rows_before}
    after = {oid: _Relation(*facts) for oid, *facts in connection.execute(_WATCHED)}
    for oid, relation in after.items():
        if oid not in before:
            footprint.created.add(oid)
            if relation.kind in _TABLE_KINDS and not relation.is_temporary:
                footprint.new_tables.append(relation.name)
    changed = []
    for oid, relation in before.items():
        may_write, has_written = locks[oid]
        is_written = may_write and (has_written or relation.kind == "f")  # a foreign table's rows are not counted
        is_dropped = oid not in after
        if relation.kind == "v" and not is_dropped:
            continue  # a view holds no rows, and may be replaced to take a new table in
        if is_written or after.get(oid) != relation:
            changed.append(relation)
    tables = [relation for relation in changed if relation.kind in _TABLE_KINDS]
    footprint.changed_tables = [relation.name for relation in tables or changed]  # or an index or sequence alone

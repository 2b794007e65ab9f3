"""The rules that PostgreSQL decides while a task runs: what its SQL has read, and what it has left."""

from pytest_haulwork.actions.context import ActionContext, Observer
from pytest_haulwork.actions.sql.runsql import scripts_of
from pytest_haulwork.core.findings import counted
from pytest_haulwork.database.sql.names import quoted_table
from pytest_haulwork.definitions.actions import Action, JsonLoad, SqlAction
from pytest_haulwork.rules.codes import rule
from pytest_haulwork.scenarios.store import ScratchStore


class ReadTables(Observer):
    """Notes which other tasks' tables each action reads, and reports `missing-dependency` and the server's warnings."""

    def __init__(self, store: ScratchStore) -> None:
        self._store = store
        self.relations: set[int] = set()
        self.others: set[str] = set()  # the tasks whose tables were read
        self.feeds_rows = False  # whether more than a `repeat_sql` has read one

    def after(self, context: ActionContext, action: Action) -> None:
        for finding in self._store.server_warnings():
            context.report(finding, once=True)
        if not self._store.has_layer:
            return
        relations = [] if isinstance(action, JsonLoad) else self._store.recently_read_relations()
        self.relations.update(relation.oid for relation in relations)
        self._store.forget_reads()
        for relation in sorted(relations, key=lambda found: found.sql_name):
            owners = context.files.project.tasks_by_table.get((relation.schema, relation.name), [])
            if not owners or context.task.id in owners:
                continue
            self.feeds_rows |= isinstance(action, SqlAction)
            if owners[0] not in self.others:
                self.others.update(owners)
                self._check(context, action, owners)

    def _check(self, context: ActionContext, action: Action, owners: list[str]) -> None:
        project = context.files.project
        task = context.task
        active = [owner for owner in owners if project.files(owner).task.is_active]
        if not active or set(active).intersection(task.depends):
            return
        if set(active).intersection(project.with_dependencies([task.id])):
            return
        if task.id in project.with_dependencies(active):  # it reads last night's rows, and could not wait for new ones
            return
        table = project.files(active[0]).task.table_name
        message = f"{action.name} reads {table}, but the task does not depend on {active[0]}, which loads it"
        context.report(rule("missing-dependency", action.where, message, f"add {active[0]} to `depends`"))


class LoadedRows(Observer):
    """Reports `emptied-table` where SQL removes all that a load has stored.

    A transaction id is taken as a mark before the first load. Rows with a newer one are this run's.
    """

    def __init__(self, store: ScratchStore, *, is_made_up: bool) -> None:
        self._store = store
        self._is_made_up = is_made_up
        self._mark: int | None = None
        self._loaded = 0

    def before(self, context: ActionContext, action: Action) -> None:
        if context.task.loads[:1] == [action] and not context.may_load_nothing:
            self._mark = self._store.database().execute("SELECT txid_current() % 4294967296").fetchall()[0][0]
            self._loaded = 0

    def after(self, context: ActionContext, action: Action) -> None:
        if self._mark is None:
            return
        if isinstance(action, JsonLoad):
            self._loaded = (context.state.outcome.rows or 0) if self._has_rows_since_mark(context) else 0
        elif action is context.task.actions[-1] and self._loaded and not self._has_rows_since_mark(context):
            if self._is_made_up and not _clears_a_table(context):
                return  # a condition has removed them, which real rows may well escape
            loaded = counted(self._loaded, "row")
            message = f"{context.task.table_name} ends with none of the {loaded} that the task loaded"
            remedy = "delete old rows before the load, not after it; or set `contract.min_rows: 0` if it is meant"
            context.report(rule("emptied-table", context.task.sql_actions[-1].where, message, remedy))

    def _has_rows_since_mark(self, context: ActionContext) -> bool:
        database = self._store.database()
        table = quoted_table(context.task)
        query = "SELECT relkind FROM pg_catalog.pg_class WHERE oid = to_regclass(%s)"
        kind = database.execute(query, (table,)).fetchone()
        if kind is None:
            return False
        if kind[0] not in ("r", "p"):  # a view's rows have no age
            return True
        query = f"SELECT FROM {table} WHERE age(xmin) < age('{int(self._mark or 0)}'::xid) LIMIT 1"
        return database.execute(query).rowcount > 0


def _clears_a_table(context: ActionContext) -> bool:
    later = [action for action in context.task.sql_actions if action.number > context.task.loads[-1].number]
    scripts = (script for action in later for script in scripts_of(context.task, action))
    return any(
        statement.verb in ("delete", "truncate", "drop")
        and "where" not in statement.words
        and context.task.table in statement.words
        for script in scripts
        for statement in script.statements
    )

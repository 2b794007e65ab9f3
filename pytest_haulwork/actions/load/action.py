"""The json action: response files into the table, in one transaction."""

from collections.abc import Iterator

from msgspec.structs import replace

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.actions.load.keychecks import KeyChecks
from pytest_haulwork.actions.load.losses import dropped_offset, report_of_data
from pytest_haulwork.actions.load.records import RowReader
from pytest_haulwork.actions.replies.index import Entry
from pytest_haulwork.actions.replies.unloaded import Unloaded
from pytest_haulwork.core.findings import Fault, NothingToDo, counted
from pytest_haulwork.definitions.actions.jsonload import JsonLoad
from pytest_haulwork.tables.refusals import MissingParent
from pytest_haulwork.tables.table import Batch, Layout, ReadRows, Table, Watcher


def run_json(context: ActionContext, load: JsonLoad) -> None:
    table = context.store.table()
    unloaded = Unloaded(context, load)
    checked = _WholeLoad(context, load, table, unloaded)
    try:
        stored = checked.run()
    except Fault as fault:
        fault.findings = tuple(map(unloaded.explain, fault.findings))
        raise
    context.state.outcome.rows = stored
    context.state.outcome.records = checked.records
    unloaded.clear()


class CheckedLoad(Watcher):
    """Files into a table, under the rules about keys and values. Whatever a rule raises undoes the load."""

    _layout: Layout
    _keys: KeyChecks
    _reader: RowReader

    def __init__(self, context: ActionContext, load: JsonLoad, table: Table, entries: list[Entry]) -> None:
        self._context = context
        self._load = load
        self._table = table
        self._entries = entries

    @property
    def records(self) -> int:
        """How many were read. With `extract`, these are the children."""
        return self._reader.rows

    def run(self) -> int:
        """Gives the number of rows stored."""
        try:
            return self._table.load(self._load, batches=self, watcher=self)
        except MissingParent as fault:
            remedy = _remedy_for_parent(self._context, fault.parent)
            fault.findings = tuple(replace(finding, remedy=remedy) for finding in fault.findings)
            raise

    def __iter__(self) -> Iterator[Batch]:
        self._reader = RowReader(self._context, self._load, self._layout.columns)
        for batch in self._reader.batches(self._entries):
            self._keys.look_for_nulls(batch)
            yield batch
        self._after_reading()

    def begin(self, layout: Layout) -> None:
        context = self._context
        self._layout = layout
        self._keys = KeyChecks(context, self._load, layout)
        if context.store.knows_table and not layout.has_constraint:
            from pytest_haulwork.rules.dapu.table import missing_constraint

            context.report(missing_constraint(context.task, self._load.keys, self._load.source.at("pkcols")))
        self._keys.check_definition()
        for column in self._load.value_columns:
            if finding := dropped_offset(column, layout.columns[column.name]):
                context.report(finding, once=True)

    def keys_repeat(self, groups: list[list[int]], read: ReadRows) -> None:
        self._keys.check_repeats(groups, read, self._reader.origins)

    def child_came_first(self, constraint: str, row: int | None) -> None:
        from pytest_haulwork.rules.dapu.table import child_before_parent

        details = [] if row is None else [f"in {self._reader.origins.describe(row)}"]
        report_of_data(self._context, child_before_parent(self._load, constraint, *details), columns=())

    def _after_reading(self) -> None:
        self._keys.check_nulls()


class _WholeLoad(CheckedLoad):
    """All that the API has sent, so it should give rows, and a value for each path."""

    def __init__(self, context: ActionContext, load: JsonLoad, table: Table, unloaded: Unloaded) -> None:
        super().__init__(context, load, table, unloaded.entries)
        self._unloaded = unloaded

    def _after_reading(self) -> None:
        self._reader.check_totals()  # first, because a wrong path explains a NULL key
        super()._after_reading()

    def finish(self) -> None:
        self._unloaded.before_commit()
        context = self._context
        if self._layout.stores_all or context.may_load_nothing:
            return
        if self.records and self._table.is_empty():
            message = f"{counted(self.records, 'row')} went in, but {context.task.table_name} is empty"
            raise NothingToDo(self._load.where, message, "check the table's triggers, or set `contract.min_rows: 0`")


def _remedy_for_parent(context: ActionContext, parent: str) -> str:
    task = context.task
    if parent == task.table_name:
        return "have the API send that row too, or drop the foreign key"
    project = context.files.project
    schema, _, table = parent.partition(".")
    loaders = project.tasks_by_table.get((schema, table), [])
    in_a_test = context.workspace.is_scratch
    if not loaders:
        place = "a ver/ file, or a scenario's `setup`" if in_a_test else "a new ver/ file"
        return f"no task loads {parent}, so insert that row in {place}"
    reached = project.with_dependencies([task.id])
    loader = next((task_id for task_id in loaders if task_id in reached), loaders[0])
    remedy = f"{loader} loads that table: "
    if loader in reached:
        remedy += "check that its request or its fakes bring that row"
    else:
        remedy += "list it in `depends`"
    return f"{remedy}. A written scenario gets its rows by `given`" if in_a_test else remedy

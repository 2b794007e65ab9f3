"""Which ver/ file made each column and constraint, found by watching the warehouse being built."""

from weakref import WeakKeyDictionary

from pytest_haulwork.audit.differences import Aspect, aspects_of
from pytest_haulwork.catalog.snapshot import TableName, describe_tables
from pytest_haulwork.core.findings import Position
from pytest_haulwork.sql.database import FIRST_USER_OID, Database
from pytest_haulwork.versions.plan import PROJECT, Step
from pytest_haulwork.warehouse.advice import first_mention
from pytest_haulwork.warehouse.databases import Warehouse

_NOW = "SELECT (pg_catalog.txid_snapshot_xmin(pg_catalog.txid_current_snapshot()) % 4294967296)::text"
_CHANGED_SINCE = f"""SELECT nspname, relname
    FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace
    WHERE c.oid IN (
        SELECT oid FROM (
            SELECT oid, xmin FROM pg_catalog.pg_class
            UNION ALL SELECT attrelid, xmin FROM pg_catalog.pg_attribute
            UNION ALL SELECT conrelid, xmin FROM pg_catalog.pg_constraint
            UNION ALL SELECT indrelid, xmin FROM pg_catalog.pg_index
            UNION ALL SELECT attrelid, e.xmin FROM pg_catalog.pg_enum e
                JOIN pg_catalog.pg_attribute ON atttypid = enumtypid
        ) AS catalog_rows (oid, written)
        WHERE oid >= {FIRST_USER_OID} AND age(written) <= age(%s::text::xid))"""
_FIRST_TRANSACTION = "2"  # frozen, so older than any other


class Origins:
    """The last file that changed each aspect of each table."""

    def __init__(self) -> None:
        self._since = _FIRST_TRANSACTION
        self._aspects: dict[TableName, dict[Aspect, object]] = {}
        self._steps: dict[tuple[TableName, Aspect], Step] = {}

    def watch(self, step: Step, database: Database) -> None:
        """Only the tables whose catalog rows are new are looked at, and the task's own, which may have lost some."""
        is_first = self._since == _FIRST_TRANSACTION
        changed = set(database.execute(_CHANGED_SINCE, (self._since,)))
        ((self._since,),) = database.execute(_NOW)
        if step.task_id != PROJECT:
            _, schema, table = step.task_id.split(".")
            changed.add((schema, table))
        for name, described in describe_tables(database.connection, changed).items():
            before = self._aspects.get(name, {})
            after = self._aspects[name] = aspects_of(described)
            if is_first and not _mention(step, described.name):
                continue  # `setup` has made it
            for aspect in before.keys() | after.keys():
                if before.get(aspect) != after.get(aspect):
                    self._steps[name, aspect] = step

    def step_of(self, table: TableName, aspect: Aspect) -> Step | None:
        """None for what no file has ever had."""
        return self._steps.get((table, aspect))


_by_warehouse: WeakKeyDictionary[Warehouse, Origins] = WeakKeyDictionary()


def origins_in(warehouse: Warehouse) -> Origins:
    """It takes a second build, so it is asked for only when there is a difference to explain."""
    if warehouse not in _by_warehouse:
        origins = Origins()
        warehouse.replay(origins.watch)
        _by_warehouse[warehouse] = origins
    return _by_warehouse[warehouse]


def line_of(step: Step, aspect: Aspect) -> Position:
    """Where the file first names the column or constraint."""
    _, name = aspect
    return _mention(step, name) or Position(str(step.file.path))


def _mention(step: Step, name: str) -> Position | None:
    return first_mention({step.task_id: [step]}, name)

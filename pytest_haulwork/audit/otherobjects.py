"""The audit of the views and tables that ver/ files make, and that are no task's own."""

from weakref import WeakKeyDictionary

from msgspec.structs import replace

from pytest_haulwork.audit.differences import Difference, differences
from pytest_haulwork.audit.provenance import origins_in
from pytest_haulwork.catalog.snapshot import describe_tables
from pytest_haulwork.rules.dapu.meta import meta_place
from pytest_haulwork.scenarios.sandbox import Sandbox
from pytest_haulwork.sql.database import Database
from pytest_haulwork.sql.readonly import open_production
from pytest_haulwork.versions.plan import PROJECT, Step
from pytest_haulwork.warehouse.databases import Warehouse

Found = list[tuple[Difference, Step]]

_by_warehouse: WeakKeyDictionary[Warehouse, Found] = WeakKeyDictionary()
_project_reporters: WeakKeyDictionary[Warehouse, str] = WeakKeyDictionary()


def other_differences(sandbox: Sandbox, database: Database, task_id: str) -> Found:
    """Those that the task's files should have made. The first task that asks also gets those of the project's."""
    warehouse = sandbox.warehouse
    if warehouse not in _by_warehouse:
        _by_warehouse[warehouse] = []  # so that a failure is met once
        _by_warehouse[warehouse] = _compare(sandbox, database)
        _project_reporters[warehouse] = task_id
    owners = (task_id, PROJECT) if _project_reporters.get(warehouse) == task_id else (task_id,)
    return [(difference, step) for difference, step in _by_warehouse[warehouse] if step.task_id in owners]


def _compare(sandbox: Sandbox, database: Database) -> Found:
    project = sandbox.project
    dapus_schema = meta_place(project).schema
    others = {name for name in sandbox.warehouse.built.relations if name not in project.tasks_by_table}
    others = {name for name in others if name[0] != dapus_schema or dapus_schema == "public"}
    if not others:
        return []
    expected = describe_tables(database.connection, others)
    options = sandbox.session.options
    assert options.audit
    with open_production(options.audit, options.sql_timeout) as production:
        real = describe_tables(production.connection, others)
    lasting = describe_tables(database.connection)  # without partitions, of which production may drop old ones
    found = []
    for name, table in expected.items():
        for difference in differences(table, real.get(name), None, database):
            step = origins_in(sandbox.warehouse).step_of(name, difference.aspect)
            if step is None or (name not in lasting and name in real):
                continue
            text = difference.text if table.full_name in difference.text else f"{table.full_name}: {difference.text}"
            found.append((replace(difference, text=text, is_mild=difference.is_mild or name not in lasting), step))
    return found

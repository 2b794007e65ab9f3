"""Which columns the table's SQL and its contract judge together, and which they compare between rows."""

import re
from collections.abc import Iterable

from msgspec import Struct

from pytest_haulwork.definitions.sqlnames import sql_name
from pytest_haulwork.definitions.testfiles.contract import Requirement
from pytest_haulwork.scenarios.run import ScenarioRun

_TRIGGER_CODE = "SELECT pg_get_functiondef(tgfoid) FROM pg_trigger WHERE tgrelid = %s::oid AND NOT tgisinternal"
_ABOUT_ANY_VALUE = ("nullValues", "duplicateValues", "rowCount")


class TableRules(Struct):
    """What may refuse a row, apart from each column's own type, NOT NULL and CHECK."""

    unique_keys: list[set[str]]
    linked: set[str] = set()  # columns that SQL reads beside others, or computes with
    contracted: set[str] = set()  # columns whose values the contract limits
    has_trigger: bool = False
    may_read_anything: bool = False  # some SQL may read any column or row, as a file of `contract.sql` does


def read_table_rules(run: ScenarioRun, *, with_contract: bool) -> TableRules:
    """Return the rules of the task's table, from the catalog and from the contract."""
    rules = _rules_in_catalog(run) if run.store.in_postgres else TableRules([])
    if not with_contract:
        return rules
    rules.may_read_anything |= bool(run.files.tests.contract.sql)
    for requirement in _requirements(run):
        columns = set(map(sql_name, requirement.columns))
        if requirement.measure == "sql":
            rules.may_read_anything = True
        elif requirement.measure == "duplicateValues":
            rules.unique_keys.append(columns)
        elif requirement.measure not in _ABOUT_ANY_VALUE:
            rules.contracted |= columns
    return rules


def _rules_in_catalog(run: ScenarioRun) -> TableRules:
    from pytest_haulwork.database.catalog.snapshot import describe_table

    database = run.store.database()
    task = run.files.task
    table = describe_table(database.connection, task.schema, task.table)
    if table is None or table.kind != "table":
        return TableRules([], may_read_anything=True)
    unique_keys = []
    linking_sql = [column.default or "" for column in table.columns.values() if column.is_generated]
    for rule in (*table.constraints.values(), *table.indexes.values()):
        if rule.is_unique:
            unique_keys.append(_named_in(rule.definition, table.columns))
        has_expression = rule.is_partial or not all(rule.columns)
        if has_expression or (rule.kind in ("check", "exclusion") and len(rule.columns) > 1):
            linking_sql.append(rule.definition)
    triggers = [trigger for trigger in table.triggers.values() if trigger.fires_for]
    code = " ".join(text for (text,) in database.execute(_TRIGGER_CODE, (table.oid,))) if triggers else ""
    linking_sql += [code, *(trigger.definition for trigger in triggers)]
    sees_other_rows = any(trigger.fires_for == "statement" for trigger in triggers) or _named_in(code, [table.name])
    checks_whole_row = any(not all(rule.columns) for rule in table.constraints.values())
    moves_rows = table.has_children or table.is_partition or table.has_rules or table.has_row_security
    return TableRules(
        unique_keys,
        linked=_named_in(" ".join(linking_sql), table.columns),
        has_trigger=bool(triggers),
        may_read_anything=bool(sees_other_rows or checks_whole_row or moves_rows),
    )


def _named_in(sql: str, names: Iterable[str]) -> set[str]:
    """Return those of the names that stand in the SQL. One too many only costs time."""
    sql = sql.replace('""', '"')
    return {name for name in names if re.search(rf"(?i)(?<!\w){re.escape(name)}(?!\w)", sql)}


def _requirements(run: ScenarioRun) -> list[Requirement]:
    contract = run.files.tests.contract
    if not contract.odcs:
        return list(contract.requirements)
    from pytest_haulwork.definitions.odcs.table import read_odcs

    return [*contract.requirements, *read_odcs(contract.odcs, run.files.task).requirements]

"""How a table in production differs from the one that the ver/ files make."""

from collections.abc import Callable, Iterator
from functools import partial

import psycopg
from msgspec import Struct

from pytest_haulwork.catalog.model import CatalogColumn, CatalogConstraint, CatalogTable
from pytest_haulwork.core.findings import listing
from pytest_haulwork.core.masking import excerpt
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.sql.database import Database
from pytest_haulwork.sql.names import quoted

# Something that a ver/ file can change: what is said, and of which column, constraint or index.
Aspect = tuple[str, str]
# Whether two spellings of a CHECK mean the same.
SameCheck = Callable[[str, str], bool]

_NOT_VALID = " NOT VALID"


class Difference(Struct, frozen=True):
    """One thing that is not in production as it is in the warehouse."""

    aspect: Aspect
    text: str
    is_mild: bool = False  # only production has it, or no row's fate hangs on it

    @property
    def code(self) -> str:
        return "production-differs" if self.is_mild else "table-differs"


def aspects_of(table: CatalogTable) -> dict[Aspect, object]:
    """A file has made an aspect if its value here is another after the file than before."""
    aspects: dict[Aspect, object] = {("table", table.name): table.kind}
    for name, column in table.columns.items():
        aspects["column", name] = True
        aspects["type", name] = _type_of(column)
        aspects["labels", name] = column.labels
        aspects["nullable", name] = column.nullable
        aspects["default", name] = column.default
    for name, constraint in _rules_of(table).items():
        aspects["constraint", name] = constraint.definition
    return aspects


def differences(
    expected: CatalogTable, real: CatalogTable | None, task: Task | None, warehouse: Database
) -> Iterator[Difference]:
    """`expected` is in `warehouse`. `task` is the one that loads the table, if any does."""
    whole = ("table", expected.name)
    if real is None:
        yield Difference(whole, f"production has no {expected.kind} {expected.full_name}")
        return
    if real.kind != expected.kind:
        yield Difference(whole, f"{real.full_name} is a {real.kind} in production, not a {expected.kind}")
    for name, column in expected.columns.items():
        if name in real.columns:
            yield from _column_differences(column, real.columns[name], task)
        else:
            yield Difference(("column", name), f"production lacks the column `{name}` of {expected.full_name}")
    for name, column in real.columns.items():
        if name in expected.columns:
            continue
        if _refuses_rows(column, task):
            yield Difference(
                ("column", name), f"only production has `{name}`, and as NOT NULL it refuses every new row"
            )
        else:
            yield Difference(("column", name), f"only production has the column `{name}`", is_mild=True)
    is_same_check = partial(_is_same_check, warehouse, expected)
    merge_constraint = task.constraint if task else ""
    yield from _constraint_differences(expected, real, merge_constraint, is_same_check)


def _type_of(column: CatalogColumn) -> str:
    return f"{column.type}, a domain over {column.base_type}" if column.base_type else column.type


def _refuses_rows(column: CatalogColumn, task: Task | None) -> bool:
    """Whether the column needs a value that a load of the task does not give."""
    if task is None or column.nullable or column.default is not None:
        return False
    return any(column.name not in {loaded.name for loaded in load.columns} for load in task.loads)


def _column_differences(expected: CatalogColumn, real: CatalogColumn, task: Task | None) -> Iterator[Difference]:
    name = expected.name
    if _type_of(real) != _type_of(expected):
        yield Difference(("type", name), f"`{name}` is {_type_of(real)} in production, not {_type_of(expected)}")
    elif lacking := [label for label in expected.labels if label not in real.labels]:
        yield Difference(("labels", name), f"in production, the type of `{name}` lacks {listing(lacking)}")
    if real.nullable and not expected.nullable:
        yield Difference(("nullable", name), f"`{name}` allows NULL in production, but should be NOT NULL")
    if expected.nullable and not real.nullable:
        yield Difference(("nullable", name), f"`{name}` is NOT NULL in production, but should allow NULL")
    if real.default != expected.default:
        defaults = f"{excerpt(real.default or 'none')} in production, not {excerpt(expected.default or 'none')}"
        yield Difference(
            ("default", name), f"the default of `{name}` is {defaults}", is_mild=not _refuses_rows(real, task)
        )


def _rules_of(table: CatalogTable) -> dict[str, CatalogConstraint]:
    return table.indexes | table.constraints


def _words(rule: CatalogConstraint) -> str:
    noun = rule.kind if rule.kind.endswith("index") else "constraint"
    return f"the {noun} `{rule.name}`, {excerpt(rule.definition)}"


def _constraint_differences(
    expected: CatalogTable, real: CatalogTable, merge_constraint: str, is_same_check: SameCheck
) -> Iterator[Difference]:
    """PostgreSQL makes up names by what is taken already, so a name counts only where loads use it."""
    wanted = _rules_of(expected)
    unmatched = _rules_of(real)
    for name, rule in wanted.items():
        aspect = ("constraint", name)
        is_mild = rule.kind == "index"
        if namesake := unmatched.pop(name, None):
            if not _is_same(rule, namesake, is_same_check):
                text = f"`{name}` is {excerpt(namesake.definition)} in production, not {excerpt(rule.definition)}"
                yield Difference(aspect, text, is_mild)
            continue
        spare = (other for other in unmatched.values() if other.name not in wanted)
        twin = next((other for other in spare if _is_same(rule, other, is_same_check)), None)
        if twin and name != merge_constraint:
            del unmatched[twin.name]
        else:
            yield Difference(aspect, f"production lacks {_words(rule)}", is_mild)
    for name, rule in unmatched.items():
        yield Difference(("constraint", name), f"only production has {_words(rule)}", is_mild=True)


def _is_same(expected: CatalogConstraint, real: CatalogConstraint, is_same_check: SameCheck) -> bool:
    if expected.kind != real.kind:
        return False
    if real.definition.endswith(_NOT_VALID) and not expected.definition.endswith(_NOT_VALID):
        return False
    wanted_start, wanted_test = _split(expected)
    real_start, real_test = _split(real)
    if wanted_start != real_start:
        return False
    return wanted_test == real_test or is_same_check(wanted_test, real_test)


def _split(rule: CatalogConstraint) -> tuple[str, str]:
    """What comes before a rule's condition, and that. A dump and a restore can respell a condition."""
    definition = rule.definition.removesuffix(_NOT_VALID)
    start, _, condition = definition.partition("CHECK " if rule.kind == "check" else " WHERE ")
    return start, condition


def _is_same_check(warehouse: Database, table: CatalogTable, expected: str, real: str) -> bool:
    """The planner spells both conditions in its simplest form."""
    name = f"{quoted(table.schema)}.{quoted(table.name)}"
    plans = []
    try:
        with warehouse.trial():
            for condition in (expected, real):
                query = f"EXPLAIN (VERBOSE, COSTS OFF) SELECT {condition} FROM {name}"
                plans.append(warehouse.connection.execute(query.encode(), binary=True).fetchall())
    except psycopg.Error:
        return False
    return plans[0] == plans[1]

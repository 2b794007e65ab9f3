"""How a table in production differs from the one that the ver/ files make."""

from collections.abc import Callable, Iterator

from msgspec import Struct

from pytest_haulwork.core.findings import listing
from pytest_haulwork.core.masking import excerpt
from pytest_haulwork.warehouse.catalog import CatalogColumn, CatalogConstraint, CatalogTable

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


def aspects_of(table: CatalogTable) -> dict[Aspect, object]:
    """A file has made an aspect if its value here is another after the file than before."""
    aspects: dict[Aspect, object] = {("table", table.name): table.kind}
    for name, column in table.columns.items():
        aspects["column", name] = True
        aspects["type", name] = column.type
        aspects["labels", name] = column.labels
        aspects["nullable", name] = column.nullable
        aspects["default", name] = column.default
    for name, constraint in _rules_of(table).items():
        aspects["constraint", name] = constraint.definition
    return aspects


def differences(
    expected: CatalogTable, real: CatalogTable | None, merge_constraint: str, is_same_check: SameCheck
) -> Iterator[Difference]:
    """`merge_constraint` is the one that loads find by its name."""
    whole = ("table", expected.name)
    if real is None:
        yield Difference(whole, f"production has no {expected.kind} {expected.full_name}")
        return
    if real.kind != expected.kind:
        yield Difference(whole, f"{real.full_name} is a {real.kind} in production, not a {expected.kind}")
    for name, column in expected.columns.items():
        if name in real.columns:
            yield from _column_differences(column, real.columns[name])
        else:
            yield Difference(("column", name), f"production lacks the column `{name}` of {expected.full_name}")
    for name in real.columns:
        if name not in expected.columns:
            yield Difference(("column", name), f"only production has the column `{name}`", is_mild=True)
    yield from _constraint_differences(expected, real, merge_constraint, is_same_check)


def _column_differences(expected: CatalogColumn, real: CatalogColumn) -> Iterator[Difference]:
    name = expected.name
    if real.type != expected.type:
        yield Difference(("type", name), f"`{name}` is {real.type} in production, not {expected.type}")
    elif lacking := [label for label in expected.labels if label not in real.labels]:
        yield Difference(("labels", name), f"in production, the type of `{name}` lacks {listing(lacking)}")
    if real.nullable and not expected.nullable:
        yield Difference(("nullable", name), f"`{name}` allows NULL in production, but should be NOT NULL")
    if expected.nullable and not real.nullable:
        yield Difference(("nullable", name), f"`{name}` is NOT NULL in production, but should allow NULL")
    if real.default != expected.default:
        defaults = f"{excerpt(real.default or 'none')} in production, not {excerpt(expected.default or 'none')}"
        yield Difference(("default", name), f"the default of `{name}` is {defaults}", is_mild=True)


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

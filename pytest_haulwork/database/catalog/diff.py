"""How two snapshots differ: as data that each feature puts into its own words, and in the words that several share."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from difflib import SequenceMatcher
from typing import Any, TypeVar

from msgspec import Struct

from pytest_haulwork.core.findings import listing
from pytest_haulwork.core.masking import excerpt
from pytest_haulwork.database.catalog.model import (
    CatalogColumn,
    CatalogConstraint,
    CatalogObject,
    CatalogTable,
    Snapshot,
)

Subject = CatalogTable | CatalogObject
_Thing = TypeVar("_Thing")

_WORDS_AROUND = 4


class Difference(Struct, frozen=True):
    """One way in which the new snapshot is not the old one.

    The aspect is `added`, `dropped`, `renamed`, `recreated`, `kind`, `definition` or `row security`, or for a column
    also `type`, `labels`, `nullable` or `default`. What is added or dropped has no differences of its parts.
    """

    subject: Subject  # as the new snapshot has it, if it does
    part: str  # column, constraint, index, trigger, rule, policy or grant; empty for the subject itself
    aspect: str
    old: Any  # the part, or the subject; None where it is added
    new: Any  # None where it is dropped

    @property
    def name(self) -> str:
        """The name of the part, or that of the subject without its schema."""
        return str((self.new or self.old).name)


# Whether a changed `definition`, `default` or view's query is only another spelling of the old one.
IsRespelling = Callable[[Difference], bool]


def diff_snapshots(
    old: Snapshot, new: Snapshot, *, follow_renames: bool = False, is_respelling: IsRespelling | None = None
) -> list[Difference]:
    """Return each way in which the new snapshot differs from the old one.

    Use `follow_renames` if both are of one database, where a renamed thing is still known by its OID.
    """
    comparer = _Comparer(follow_renames, {old.owner, new.owner}, is_respelling or (lambda difference: False))
    return [
        *comparer.subjects(old.tables.values(), new.tables.values()),
        *comparer.subjects(old.objects.values(), new.objects.values()),
    ]


def _pair_up(
    old: Iterable[_Thing], new: Iterable[_Thing], *identities: Callable[[_Thing], Hashable]
) -> Iterator[tuple[_Thing | None, _Thing | None]]:
    """Pair each old thing with a new one, by the first identity that they share. What is left pairs with None."""
    olds = list(old)
    spare = dict(enumerate(new))
    partners: dict[int, _Thing] = {}
    for identity in identities:
        indexes = {identity(thing): index for index, thing in reversed(spare.items())}
        for number, thing in enumerate(olds):
            if number not in partners and identity(thing) in indexes:
                partners[number] = spare.pop(indexes.pop(identity(thing)))
    yield from ((thing, partners.get(number)) for number, thing in enumerate(olds))
    yield from ((None, thing) for thing in spare.values())


def _fate(old: object) -> str:
    return "added" if old is None else "dropped"


class _Comparer(Struct, frozen=True):
    """Pairs the things of two snapshots, and yields how each pair differs."""

    follows_renames: bool
    owners: set[str]
    is_respelling: IsRespelling

    def subjects(self, olds: Iterable[Subject], news: Iterable[Subject]) -> Iterator[Difference]:
        identities: list[Callable[[Subject], Hashable]] = [_unique_name]
        if self.follows_renames:
            identities.insert(0, lambda subject: subject.oid)
        for old, new in _pair_up(olds, news, *identities):
            if old is None or new is None:
                yield from (Difference(subject, "", _fate(old), old, new) for subject in (old, new) if subject)
            elif old != new:
                yield from self._subject(old, new)

    def _subject(self, old: Subject, new: Subject) -> Iterator[Difference]:
        is_same_thing = self.follows_renames and old.oid == new.oid
        if (old.schema, old.name) != (new.schema, new.name):
            yield Difference(new, "", "renamed", old, new)
        elif old.kind != new.kind:
            yield Difference(new, "", "kind", old, new)
        elif self.follows_renames and not is_same_thing:
            yield Difference(new, "", "recreated", old, new)
        # A rename of what a view reads changes its text, but not its stamp.
        is_untouched = is_same_thing and old.stamp == new.stamp
        is_redefined = old.kind == new.kind and not is_untouched and definition_of(old) != definition_of(new)
        changed = Difference(new, "", "definition", old, new)
        if is_redefined and not self.is_respelling(changed):
            yield changed
        if isinstance(old, CatalogTable) and isinstance(new, CatalogTable):
            if old.row_security != new.row_security:
                yield Difference(new, "", "row security", old, new)
            yield from self._columns(old, new, is_same_thing)
            yield from self._rules(old, new, is_same_thing)
        yield from self._grants(old, new)

    def _columns(self, old_table: CatalogTable, table: CatalogTable, is_same_table: bool) -> Iterator[Difference]:
        identities: list[Callable[[CatalogColumn], Hashable]] = [lambda column: column.name]
        if is_same_table:
            identities.insert(0, lambda column: column.number)
        for old, new in _pair_up(old_table.columns.values(), table.columns.values(), *identities):
            if old is None or new is None:
                yield Difference(table, "column", _fate(old), old, new)
                continue
            aspects = {
                "renamed": old.name != new.name,
                "recreated": is_same_table and old.number != new.number,
                "type": old.full_type != new.full_type,
                "labels": old.full_type == new.full_type and old.labels != new.labels,
                "nullable": old.nullable != new.nullable,
            }
            yield from (Difference(table, "column", aspect, old, new) for aspect in aspects if aspects[aspect])
            has_other_default = (old.default, old.is_generated) != (new.default, new.is_generated)
            changed = Difference(table, "column", "default", old, new)
            if has_other_default and not self.is_respelling(changed):
                yield changed

    def _rules(self, old_table: CatalogTable, table: CatalogTable, is_same_table: bool) -> Iterator[Difference]:
        """PostgreSQL makes up names by what is taken already, so equal rules under two names are one."""
        identities: list[Callable[[CatalogConstraint], Hashable]] = [
            lambda rule: (rule.name, rule.kind, rule.definition),
            lambda rule: (rule.kind, rule.definition),
            lambda rule: (rule.name, rule.part),
            lambda rule: (rule.kind, rule.columns),
        ]
        if is_same_table:
            identities.insert(0, lambda rule: (rule.kind, rule.stamp))
        for old, new in _pair_up(old_table.rules, table.rules, *identities):
            if old is None or new is None:
                yield from (Difference(table, rule.part, _fate(old), old, new) for rule in (old, new) if rule)
                continue
            changed = Difference(table, new.part, "definition", old, new)
            is_untouched = is_same_table and (old.stamp == new.stamp or _follows_columns(old, new))
            is_equal = (old.kind, old.definition) == (new.kind, new.definition)
            if is_untouched or is_equal or self.is_respelling(changed):
                if is_same_table and old.name != new.name:
                    yield Difference(table, new.part, "renamed", old, new)
            elif old.name == new.name:
                yield changed
            else:
                yield Difference(table, old.part, "dropped", old, None)
                yield Difference(table, new.part, "added", None, new)

    def _grants(self, old: Subject, new: Subject) -> Iterator[Difference]:
        """An owner needs no grant, and has another name in each database."""
        owners = {old.owner, new.owner, *self.owners}
        old_grants = {grant for grant in old.grants if grant.role not in owners}
        new_grants = {grant for grant in new.grants if grant.role not in owners}
        yield from (Difference(new, "grant", "dropped", grant, None) for grant in sorted(old_grants - new_grants))
        yield from (Difference(new, "grant", "added", None, grant) for grant in sorted(new_grants - old_grants))


def definition_of(subject: Subject) -> str | None:
    """Return a view's query or a function's text."""
    return subject.query if isinstance(subject, CatalogTable) else subject.definition


def _unique_name(subject: Subject) -> Hashable:
    """Tables and views share their names."""
    return subject.full_name if isinstance(subject, CatalogTable) else (subject.kind, subject.full_name)


def _follows_columns(old: CatalogConstraint, new: CatalogConstraint) -> bool:
    """Whether it is the same key on renamed columns. Retyping them too makes the key anew, with another stamp."""
    if old.columns == new.columns or old.kind != new.kind or not all((*old.columns, *new.columns)):
        return False
    return old.kind != "check" and old.numbers == new.numbers


def mismatch(difference: Difference, database: str) -> str:
    """Describe a difference of `diff_snapshots(expected, real)`. `database` is a name such as "production"."""
    subject = difference.subject
    if difference.aspect == "added":
        return f"only {database} has the {_describe_part(difference)}"
    if difference.aspect == "dropped":
        lacks = "lacks the" if difference.part else "has no"
        return f"{database} {lacks} {_describe_part(difference)}"
    if difference.aspect == "kind":
        return f"{subject.full_name} is a {subject.kind} in {database}, not a {difference.old.kind}"
    if difference.aspect == "row security":
        real, expected = difference.new.row_security, difference.old.row_security
        return f"row security on {subject.full_name} is {real} in {database}, not {expected}"
    if difference.part == "column":
        return _of_column(difference.aspect, difference.old, difference.new, database)
    if difference.part:
        real, expected = excerpt(difference.new.definition), excerpt(difference.old.definition)
        return f"`{difference.name}` is {real} in {database}, not {expected}"
    noun = "definition" if subject.kind == "function" else "query"
    expected, real = _first_change(definition_of(difference.old) or "", definition_of(difference.new) or "")
    return f"the {subject.kind} {subject.full_name} has another {noun} in {database}: `{real}`, not `{expected}`"


def _first_change(old: str, new: str) -> tuple[str, str]:
    """Return the few words of each long text around their first difference."""
    old_words = old.split()
    new_words = new.split()
    changes = SequenceMatcher(None, old_words, new_words).get_grouped_opcodes(_WORDS_AROUND)
    first = next(iter(changes), None)
    if first is None:
        return excerpt(old), excerpt(new)
    _, old_start, _, new_start, _ = first[0]
    _, _, old_end, _, new_end = first[-1]
    return _cut(old_words, old_start, old_end), _cut(new_words, new_start, new_end)


def _cut(words: list[str], start: int, end: int) -> str:
    before = "… " if start else ""
    after = " …" if end < len(words) else ""
    return excerpt(before + " ".join(words[start:end]) + after)


def _describe_part(difference: Difference) -> str:
    subject = difference.subject
    part = difference.old or difference.new
    if not difference.part:
        return f"{subject.kind} {subject.full_name}"
    if difference.part == "grant":
        return f"grant of {part.name} on the {subject.kind} {subject.full_name}"
    if difference.part == "column":
        return f"column `{part.name}` of {subject.full_name}" if difference.old else f"column `{part.name}`"
    noun = part.kind if difference.part == "index" else difference.part
    return f"{noun} `{part.name}`, {excerpt(part.definition)}"


def _of_column(aspect: str, expected: CatalogColumn, real: CatalogColumn, database: str) -> str:
    name = expected.name
    if aspect == "type":
        return f"`{name}` is {real.full_type} in {database}, not {expected.full_type}"
    if aspect == "default":
        return f"the default of `{name}` is {default_of(real)} in {database}, not {default_of(expected)}"
    if aspect == "nullable" and real.nullable:
        return f"`{name}` allows NULL in {database}, but should be NOT NULL"
    if aspect == "nullable":
        return f"`{name}` is NOT NULL in {database}, but should allow NULL"
    if lacking := [label for label in expected.labels if label not in real.labels]:
        return f"in {database}, the type of `{name}` lacks {listing(lacking)}"
    extra = [label for label in real.labels if label not in expected.labels]
    return f"only in {database}, the type of `{name}` has {listing(extra)}"


def default_of(column: CatalogColumn) -> str:
    """Describe what fills the column when a row gives it no value."""
    default = excerpt(column.default or "none")
    return f"GENERATED AS {default}" if column.is_generated else default

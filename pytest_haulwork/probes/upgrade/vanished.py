"""Which new file dropped or renamed what other SQL still asks for."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from msgspec.structs import replace

from pytest_haulwork.core.findings import Finding, short_path
from pytest_haulwork.sql.database import FIRST_USER_OID, Database
from pytest_haulwork.sql.scripts import Script

# Only spares most files two queries. The catalog says what went.
_MAY_REMOVE = re.compile(r"drop|rename|set\s+schema", re.IGNORECASE)
_NAMES = f"""SELECT 'relation', oid, 0, relnamespace::regnamespace::text, relname::text
        FROM pg_class WHERE oid >= {FIRST_USER_OID} AND relkind IN ('r', 'p', 'f', 'v', 'm', 'S')
    UNION ALL SELECT 'column', c.oid, attnum, relnamespace::regnamespace || '.' || relname, attname
        FROM pg_attribute JOIN pg_class c ON c.oid = attrelid
        WHERE attrelid >= {FIRST_USER_OID} AND relkind IN ('r', 'p', 'f', 'v', 'm') AND attnum > 0 AND NOT attisdropped
    UNION ALL SELECT 'constraint', k.oid, 0, relnamespace::regnamespace || '.' || relname, conname
        FROM pg_constraint k JOIN pg_class c ON c.oid = conrelid WHERE k.oid >= {FIRST_USER_OID}
    UNION ALL SELECT 'function', oid, 0, pronamespace::regnamespace::text, proname
        FROM pg_proc WHERE oid >= {FIRST_USER_OID}
    UNION ALL SELECT 'type', oid, 0, typnamespace::regnamespace::text, typname
        FROM pg_type WHERE oid >= {FIRST_USER_OID} AND typtype IN ('d', 'e', 'r')"""
# How messages set a name apart: "name", `name`, table.name, name(…).
_MENTION = re.compile(r"""["`]([^"`]+)["`]|\.(\w+)|(\w+)\(""")


class _Identity(NamedTuple):
    kind: str
    oid: int
    number: int  # of a column


class _Name(NamedTuple):
    within: str
    own: str

    def __str__(self) -> str:
        return f"{self.within}.{self.own}"


class Vanished:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._stories: dict[str, list[str]] = {}  # by the name that is gone

    @contextmanager
    def watching(self, script: Script) -> Iterator[None]:
        """Note what the file removes, while it is applied in this block."""
        if not _MAY_REMOVE.search(script.text):
            yield
            return
        before = self._names()
        yield
        after = self._names()
        remaining = set(after.values())
        for identity, name in before.items():
            if name not in remaining and (deed := _deed(identity, name, after)):
                self._stories.setdefault(name.own, []).append(f"{short_path(script.file)} {deed}")

    def explain(self, finding: Finding) -> Finding:
        """The finding, with a line for each name in it that a new file has removed."""
        mentions = ("".join(groups) for groups in _MENTION.findall(finding.message))
        names = dict.fromkeys(mention.rpartition(".")[2] for mention in mentions)
        stories = [story for name in names for story in self._stories.get(name, [])]
        if not stories:
            return finding
        remedy = "bring this file up to date, or keep the old name until nothing uses it"
        return replace(finding, details=(*finding.details, *stories), remedy=remedy)

    def _names(self) -> dict[_Identity, _Name]:
        rows = self._database.execute(_NAMES)
        return {_Identity(kind, oid, number): _Name(within, own) for kind, oid, number, within, own in rows}


def _deed(identity: _Identity, name: _Name, after: dict[_Identity, _Name]) -> str:
    """Empty for a column that only went along with its table."""
    new = after.get(identity)
    is_part = identity.kind in ("column", "constraint")
    if new is None:
        has_lost_table = identity.kind == "column" and _Identity("relation", identity.oid, 0) not in after
        return "" if has_lost_table else f"dropped {name}"
    if is_part:
        return "" if new.own == name.own else f"renamed {name} to {new.own}"
    return f"renamed {name} to {new}"

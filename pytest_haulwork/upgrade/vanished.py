"""Which new file dropped or renamed what other SQL still asks for."""

import re
from typing import NamedTuple

from msgspec.structs import replace

from pytest_haulwork.core.findings import Finding, short_path
from pytest_haulwork.sql.database import FIRST_USER_OID, Database
from pytest_haulwork.sql.scripts import Script

# Only spares most files a query. The catalog says what went.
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
_PARTS = ("column", "constraint")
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


class _Removal(NamedTuple):
    task_id: str
    story: str


class Vanished:
    """Follows the names in a database while files are applied to it."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._known = self._names()
        self._removals: dict[str, list[_Removal]] = {}  # by the name that is gone
        self.objects: set[str] = set()  # those of the names that are no part of a table

    def note(self, task_id: str, script: Script) -> None:
        """Note what a file has just removed."""
        if not _MAY_REMOVE.search(script.text):
            return
        before = self._known
        self._known = self._names()
        remaining = set(self._known.values())
        for identity, name in before.items():
            if name not in remaining and (deed := _deed(identity, name, self._known)):
                self._removals.setdefault(name.own, []).append(_Removal(task_id, f"{short_path(script.file)} {deed}"))
                if identity.kind not in _PARTS:
                    self.objects.add(name.own)

    def explain(self, finding: Finding) -> Finding:
        """The finding, with a line for each name in it that a new file has removed."""
        stories = [removal.story for removal in self._mentioned_in(finding)]
        if not stories:
            return finding
        remedy = "bring this file up to date, or keep the old name until nothing uses it"
        return replace(finding, details=(*finding.details, *stories), remedy=remedy)

    def removers(self, finding: Finding) -> list[str]:
        """The tasks whose files have removed a name in the finding."""
        return list(dict.fromkeys(removal.task_id for removal in self._mentioned_in(finding)))

    def _mentioned_in(self, finding: Finding) -> list[_Removal]:
        mentions = ("".join(groups) for groups in _MENTION.findall(finding.message))
        names = dict.fromkeys(mention.rpartition(".")[2] for mention in mentions)
        return [removal for name in names for removal in self._removals.get(name, [])]

    def _names(self) -> dict[_Identity, _Name]:
        rows = self._database.execute(_NAMES)
        return {_Identity(kind, oid, number): _Name(within, own) for kind, oid, number, within, own in rows}


def _deed(identity: _Identity, name: _Name, after: dict[_Identity, _Name]) -> str:
    """Empty for a column that only went along with its table."""
    new = after.get(identity)
    if new is None:
        has_lost_table = identity.kind == "column" and _Identity("relation", identity.oid, 0) not in after
        return "" if has_lost_table else f"dropped {name}"
    if identity.kind in _PARTS:
        return "" if new.own == name.own else f"renamed {name} to {new.own}"
    return f"renamed {name} to {new}"

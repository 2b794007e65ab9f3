"""Advice on SQL errors: which file should have made what is missing, or has made the function that fails.

Names are looked for in the text of files here. That only words a message, and never decides a verdict.
"""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property

from msgspec.structs import replace
from psycopg import errors

from pytest_haulwork.core.findings import Fault, Finding, Position, listing, nearest, short_path
from pytest_haulwork.database.sql.database import IN_FUNCTION, UNDEFINED, Refused, name_in
from pytest_haulwork.database.sql.nameindex import NameIndex
from pytest_haulwork.database.sql.scripts import Script, read_script, read_task_script
from pytest_haulwork.database.versions import Queues, names_in, queues_of, readable_scripts
from pytest_haulwork.definitions.project import Project

_SETUP_REMEDY = (
    "only a DBA may do this: put it, or the GRANT that allows it, in a file under `setup` in routes/haulwork.test.yaml"
)


def correct_first(cause: Fault) -> str:
    """Return the remedy for a fault that may follow from that of another file."""
    return f"correct {short_path(cause.findings[0].where.file)}, which fails and may be meant to create what is missing"


class Adviser:
    """Gives a fault about a missing or duplicate name a remedy that says which file to correct."""

    def __init__(self, project: Project, faults: dict[str, Fault]) -> None:
        """`faults` are those of the project's DDL."""
        self._project = project
        self._faults = faults

    def __call__(self, fault: Fault, script: Script, refusal: Refused) -> None:
        if remedy := self._remedy(fault, script, refusal):
            fault.findings = (replace(fault.findings[0], remedy=remedy), *fault.findings[1:])

    @cached_property
    def _queues(self) -> Queues:
        return queues_of(self._project, "owner", self._project.built_task_ids)

    @cached_property
    def _names(self) -> NameIndex:
        return names_in(self._queues)

    def _remedy(self, fault: Fault, script: Script, refusal: Refused) -> str | None:
        error = refusal.error
        name = name_in(error)
        if isinstance(error, errors.InsufficientPrivilege):
            return _SETUP_REMEDY
        if isinstance(error, errors.DuplicateSchema):
            return "remove the statement, or write IF NOT EXISTS: dapu needs a task's schema before its first file"
        if isinstance(error, errors.DuplicateTable | errors.DuplicateObject | errors.DuplicateFunction):
            if any(table == name and len(tasks) > 1 for (_, table), tasks in self._project.tasks_by_table.items()):
                return "several routes load this table: create it in one of them, or write IF NOT EXISTS in each"
            other = _first_outside(script, self._names.mentions(name))
            return f"{other} has that name too: rename one of them" if other else None
        if fault.sqlstate not in UNDEFINED:
            return None
        owners = self._owners(name, refusal)
        name = name or _unquoted_name(error)
        # Any file may name a column of that name.
        mentioned = "" if isinstance(error, errors.UndefinedColumn) else name.rpartition(".")[2]
        if broken := next(self._broken_files(owners, mentioned, script), None):
            fault.findings = (fault.findings[0], *broken.findings)
            return correct_first(broken)
        return self._for_missing(error, name, owners, script)

    def _owners(self, name: str, refusal: Refused) -> list[str]:
        """Return the tasks of the missing table, or else those of the tables that the statement names."""
        tables = self._project.tasks_by_table
        if isinstance(refusal.error, errors.UndefinedTable):
            schema, _, table = name.rpartition(".")
            return tables.get((schema or "public", table), [])
        named = {token.identifier for token in refusal.statement.scan()} if refusal.statement else set()
        return [task_id for (_, table), tasks in tables.items() if table in named for task_id in tasks]

    def _broken_files(self, owners: list[str], name: str, script: Script) -> Iterator[Fault]:
        """Yield the faults of the owners' files, and then those of the other files that mention the name."""
        files = {task_id: fault.findings[0].where.file for task_id, fault in self._faults.items()}
        files = {task_id: file for task_id, file in files.items() if file != script.file}
        yield from (self._faults[task_id] for task_id in owners if task_id in files)
        for task_id, file in files.items():
            steps = [step for step in self._queues.get(task_id, []) if str(step.file.path) == file]
            if name and names_in({task_id: steps}).first_mention(name):
                yield self._faults[task_id]

    def _for_missing(self, error: errors.Error, name: str, owners: list[str], script: Script) -> str | None:
        lacks_a_name = isinstance(error, errors.UndefinedTable | errors.UndefinedColumn)
        if lacks_a_name and (remover := _first_outside(script, self._names.removals(name.rpartition(".")[2]))):
            return f"{remover} renames or drops `{name}`: change this statement to match"
        if isinstance(error, errors.UndefinedTable):
            return self._for_table(name, owners)
        if isinstance(error, errors.UndefinedColumn) and owners and not error.diag.message_hint:
            tasks = [self._project.files(task_id).task for task_id in owners]
            folders = [short_path(task.folder if task.makes_table else task.folder / "ver") for task in tasks]
            return f"no file in {listing(folders, 3)} adds that column before this runs: add it, or correct the name"
        if isinstance(error, errors.UndefinedFunction) and name and not self._names.first_mention(name):
            return (
                f"check the name and the arguments' types. No ver/ file creates `{name}`, or an extension that has it"
            )
        if isinstance(error, errors.InvalidSchemaName):
            match = nearest(name, {schema for schema, _ in self._project.tasks_by_table} - {name})
            otherwise = "no file creates it: do that in the project's ver/, or in a `setup` file if a DBA does it"
            return f"did you mean `{match}`?" if match else otherwise
        return None

    def _for_table(self, name: str, owners: list[str]) -> str:
        if not owners:
            tables = [f"{schema}.{table}" for schema, table in self._project.tasks_by_table]
            match = next((table for table in tables if table.endswith(f".{name}")), None) or nearest(name, tables, 0.8)
            otherwise = f"no ver/ file creates `{name}`: add one, or correct the name"
            return f"did you mean `{match}`?" if match else otherwise
        files = self._project.files(owners[0])
        folder = short_path(files.task.folder / "ver")
        if files.task.id not in self._project.built_task_ids:
            return f"its task, {files.task.id}, is not active, so the files in {folder} are not applied"
        if files.versions:
            return f"a file in {folder} should have made it, as {{{{target_schema}}}}.{{{{target_table}}}}"
        return (
            f"no file in {folder} creates it. If {files.task.id} makes it when it runs, "
            "list that task in `depends`, and in a scenario's `given`"
        )


def _first_outside(script: Script, positions: Iterable[Position]) -> Position | None:
    return next((where for where in positions if where.file != script.file), None)


def _unquoted_name(error: errors.Error) -> str:
    """Return the missing function or qualified column, which PostgreSQL names as in `vat(integer)` or `g.price`."""
    pattern = r"(\w+)\(" if isinstance(error, errors.UndefinedFunction) else r"\.(\w+)"
    found = re.search(pattern, error.diag.message_primary or "")
    return found[1] if found else ""


def with_function_file(project: Project, finding: Finding) -> Finding:
    """Return the finding, with the files that define the function in which it failed and its triggers."""
    for index, line in enumerate(finding.details):
        if line.startswith(IN_FUNCTION) and ", " not in line:
            name = line.removeprefix(IN_FUNCTION).rpartition(".")[2].strip('"')
            line += _whereabouts(project, name, os.path.dirname(finding.where.file))
            details = (*finding.details[:index], line, *finding.details[index + 1 :])
            return replace(finding, details=details)
    return finding


def _whereabouts(project: Project, name: str, folder: str) -> str:
    """Return words that say where a function is defined, and which triggers call it.

    If several tables have such a trigger, those in the failing task's folder are meant.
    """
    definition = ""
    triggers: list[tuple[str, Position]] = []
    for creation in NameIndex(_scripts(project)).creations(containing=name):
        if creation.function == name and creation.kind == "trigger":
            triggers.append((creation.name, creation.where))
        elif creation.function == name:
            definition = f", which {creation.where} defines"
    own = [(trigger, where) for trigger, where in triggers if where.file.startswith(folder + os.sep)]
    callers = [f"the trigger {trigger} of {where}" for trigger, where in own[-1:] or triggers]
    return f"{definition}, and which {listing(callers, 3)} calls" if callers else definition


def _scripts(project: Project) -> Iterator[Script]:
    """Yield the project's SQL files in the order in which they run, so that the last definition holds."""
    for file in project.setup:
        with suppress(Fault):
            yield read_script(file, {})
    for steps in queues_of(project, "owner", project.built_task_ids).values():
        yield from readable_scripts(steps)
    for task_id in project.active_task_ids:
        for file in project.files(task_id).task.sql_files:
            with suppress(Fault):
                yield read_task_script(file, task_id)

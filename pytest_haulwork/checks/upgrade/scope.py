"""Which tasks and tables can matter to an upgrade. Loading the others would only take time."""

import copy
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from pytest_haulwork.checks.upgrade.revisions.base import Base, active_task
from pytest_haulwork.core import sqltext
from pytest_haulwork.core.findings import Fault
from pytest_haulwork.core.textfiles import read_text
from pytest_haulwork.database.catalog.model import TableName
from pytest_haulwork.database.sql.scripts import read_task_script
from pytest_haulwork.definitions.actions import Shadow
from pytest_haulwork.definitions.analysis.given import Planner, Source, takes_files_from_others
from pytest_haulwork.definitions.project import Project, TaskFiles
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.definitions.taskid import TaskId
from pytest_haulwork.scenarios.runner import definition_of
from pytest_haulwork.scenarios.session import Session

# SQL that starts so may use a table without naming it.
_OPAQUE_VERBS = ("do", "call", "select")
_ANY_WORD = ""
# With these words, a task that is not selected may leave something that depends on a changed table.
_MAY_HOLD_ON = (_ANY_WORD, "view", "references", "trigger", "function", "procedure", "rule", "policy", "inherits")

_WORTH_LEAVING_OUT = 30  # tasks
_ON_ROWS = ("insert", "update", "delete", "truncate", "comment", "analyze", "begin", "commit")
_RELATIONS = ("table", "index", "view")
_FILLERS = ("or", "replace", "unique", "unlogged", "materialized", "if", "not", "exists", "only")
# SQL that may reach a table without naming it.
_UNNAMED_REACH = r"\bexecute\b(?!\s+(?:function|procedure|on)\b)|\bpg_(?:class|tables|catalog)\b|\binformation_schema\b"


class UpgradeScope:
    """The selected and the changed tasks, those whose SQL names one of their tables, and all that they build on."""

    def __init__(self, base: Base, selected: Collection[str]) -> None:
        self.base = base
        project = base.project
        # The base and the project, for warehouses that have at least the tables which these tasks can meet.
        self.projects = (base.old, project)
        self._selected = selected
        self.affected = [task_id for task_id in project.active_task_ids if base.is_affected(task_id)]
        self.task_ids: set[str] = set()
        self.readers: set[str] = set()  # a change may break them, though `depends` does not lead to it
        self.owners: set[str] = set()  # of the tables that the new files use
        self._readers_by_word: dict[str, list[str]] = {}
        self._wanted = {*selected, *filter(base.differs, self.affected)}
        self._leaves_tables_out = True
        affected = set(self.affected)
        for task_id in set(project.active_task_ids) - self._wanted:
            words = words_in_sql(project.files(task_id).task)
            if task_id not in affected:
                for word in words:
                    self._readers_by_word.setdefault(word, []).append(task_id)
            elif not words.isdisjoint(_MAY_HOLD_ON):
                self._wanted.add(task_id)
        self.widen([], [_ANY_WORD, *(TaskId.parse(task_id).table for task_id in self.affected)])

    def widen(self, owners: Iterable[str], names: Iterable[str]) -> bool:
        """Take in more tables' owners, and the tasks whose SQL has one of the names. Return whether any is new."""
        base = self.base
        self.owners.update(task_id for task_id in owners if active_task(base.project, task_id))
        self.readers |= self.owners
        for name in names:
            self.readers.update(self._readers_by_word.get(name.lower(), []))
        wanted = self._wanted | self.readers
        wanted.update(source.files.task.id for source in usual_sources(base.project, wanted))
        if wanted <= self.task_ids:
            return False
        self.task_ids |= wanted
        if self._leaves_tables_out:
            old_ids = {source.files.task.id for source in usual_sources(base.old, self.task_ids)}
            left_out = _left_out_tasks(base, self.task_ids | set(filter(base.project.has_task, old_ids)))
            self.projects = _without_tasks(base.old, left_out), _without_tasks(base.project, left_out)
        return True

    def take_whole_projects(self) -> bool:
        """Leave out no table from now on, since a file that fails may need one. Return whether any was left out."""
        were_whole = self.projects[1] is self.base.project
        self._leaves_tables_out = False
        self.projects = (self.base.old, self.base.project)
        return not were_whole

    def is_read_by(self, task_id: str, reader: str) -> bool:
        """Whether the reader's SQL names the task's table."""
        return reader in self._readers_by_word.get(TaskId.parse(task_id).table, [])

    def second_night(self) -> list[Source]:
        """Return the scenarios that run after the new files."""
        sources = usual_sources(self.base.project, {*self._selected, *self.readers})
        running = {*self.affected, *self.readers}
        for source in reversed(sources):
            if source.files.task.id in running and takes_files_from_others(source.files):
                running.update(source.files.task.depends)
        return [source for source in sources if source.files.task.id in running]


def words_in_sql(task: Task) -> set[str]:
    """Return the words of a task's SQL in lower case. They only widen what is tried, and decide no verdict."""
    queries = [fetch.repeat_sql for fetch in task.fetches]
    queries += [action.query for action in task.actions if isinstance(action, Shadow)]
    words = set()
    for file in task.sql_files:
        with suppress(Fault):
            script = read_task_script(file, task.id)
            words.update(re.findall(r"\w+", script.text.lower()))
            if file not in queries and any(statement.verb in _OPAQUE_VERBS for statement in script.statements):
                words.add(_ANY_WORD)
    return words


def table_of(files: TaskFiles) -> TableName:
    return files.task.schema, files.task.table


def passes_gate(session: Session, files: TaskFiles) -> bool:
    """Whether the task's item `definition` passes."""
    return definition_of(session, files).status == "passed"


def has_new_seeds(base: Base, source: Source) -> bool:
    """Whether the scenario's `setup` is not what the base's night has run."""
    deployed = base.deployed(source.files.task.id)
    names = [file.path.name for file in source.scenario.setup]
    if deployed is None:
        return bool(names)
    if names != [file.path.name for file in deployed.tests.usual.setup]:
        return True
    return any(base.has_changed(file.path) for file in source.scenario.setup)


def usual_sources(project: Project, task_ids: Collection[str]) -> list[Source]:
    """Return the usual scenarios of these tasks and of all above them, each after what it is given."""
    present = sorted(task_id for task_id in task_ids if active_task(project, task_id))
    tasks = [project.files(task_id) for task_id in project.with_dependencies(present)]
    plan = Planner.of(project).plan([Source(files, files.tests.usual) for files in tasks if files.task.is_active])
    return [source for source in plan.values() if source.files.task.is_active]


def _without_tasks(project: Project, task_ids: Collection[str]) -> Project:
    if not task_ids:
        return project
    excerpt = copy.copy(project)
    excerpt.built_task_ids = [task_id for task_id in project.built_task_ids if task_id not in task_ids]
    return excerpt


class _Words(Struct, frozen=True):
    """What some SQL files say."""

    named: frozenset[str] = frozenset()
    defined: frozenset[str] = frozenset()  # the relations that they create or alter
    is_plain: bool = True  # they are about nothing but tables, indexes and views
    has_unnamed_reach: bool = False


def _left_out_tasks(base: Base, task_ids: Collection[str]) -> set[str]:
    """Return the tasks whose tables no SQL links to these tasks', if there are so many that building them takes long.

    The words of the files decide that. They may only keep too much: whatever is not plainly about its own tables stays.
    """
    project = base.project
    others = set(project.built_task_ids).difference(task_ids)
    if len(others) < _WORTH_LEAVING_OUT or base.project_sql_differs or base.retired:
        return set()
    spare = {task_id: _words_of_versions(project.files(task_id)) for task_id in others}
    kept = [_words_of_file(file.path) for file in (*project.sql_files, *project.setup)]
    for task_id in task_ids:
        for files in filter(None, (project.files(task_id), base.deployed(task_id))):
            sql_files = (*files.task.sql_files, *files.tests.usual.setup, *files.tests.contract.sql)
            definition = _words_of_file(Path(files.task.source.file), files)  # which names a history's source
            kept += [_words_of_versions(files), definition, *(_words_of_file(file.path, files) for file in sql_files)]
        files = project.files(task_id)
        if not all(_words_of_file(one.path, files).is_plain for one in files.versions if base.has_changed(one.path)):
            return set()
    kept += [spare.pop(task_id) for task_id in others if not spare[task_id].is_plain or base.differs(task_id)]
    while kept and len(spare) >= _WORTH_LEAVING_OUT:
        if any(words.has_unnamed_reach for words in kept):
            return set()
        known = _together(kept)
        linked = [name for name, words in spare.items() if words.defined & known.named or words.named & known.defined]
        kept = [spare.pop(task_id) for task_id in linked]
    return set() if kept else set(spare)


def _words_of_versions(files: TaskFiles) -> _Words:
    own = _Words(frozenset({files.task.table}), frozenset({files.task.table}))
    return _together([own, *(_words_of_file(version.path, files) for version in files.versions)])


def _together(parts: list[_Words]) -> _Words:
    return _Words(
        frozenset().union(*(part.named for part in parts)),
        frozenset().union(*(part.defined for part in parts)),
        all(part.is_plain for part in parts),
        any(part.has_unnamed_reach for part in parts),
    )


def _words_of_file(path: Path, files: TaskFiles | None = None) -> _Words:
    try:
        text = read_text(path).lower()
    except Fault:
        return _Words(is_plain=False)
    if files:
        text = text.replace("{{target_schema}}", files.task.schema).replace("{{target_table}}", files.task.table)
    named = set(re.findall(r"\w+", text))
    for word in [word for word in named if word.endswith(("_seq", "_pkey", "_key", "_idx"))]:
        named.update(word[: match.start()] for match in re.finditer("_", word))  # a name made up from a table's
    defined: set[str] = set()
    is_plain = True
    for statement in sqltext.statements(text):
        words = [token.identifier or token.text for token in statement.tokens if token.word not in _FILLERS]
        if statement.verb in ("create", "alter", "drop") and words[1:2] and words[1] in _RELATIONS:
            defined.update(words[4:5] if words[3:4] == ["."] else words[2:3])
            defined.update(words[-1:] if words[-3:-1] == ["rename", "to"] else ())
        elif statement.verb not in _ON_ROWS and not (statement.verb == "grant" and "schema" not in words):
            is_plain = False
    is_plain = is_plain and all(re.fullmatch(r"\w+", name) for name in defined)
    return _Words(frozenset(named), frozenset(defined - {"on"}), is_plain, bool(re.search(_UNNAMED_REACH, text)))

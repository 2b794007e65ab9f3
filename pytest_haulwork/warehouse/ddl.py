"""Which of a project's DDL a task needs, found by the names that SQL files create and mention.

Applying only that keeps a task's cost the same in a project of any size. Too much costs time and nothing else.
"""

import re
from collections.abc import Iterable, Iterator
from functools import cached_property

from msgspec import Struct

from pytest_haulwork.core.findings import Fault, Position
from pytest_haulwork.definitions.actions.base import SqlFile
from pytest_haulwork.definitions.coltypes import sql_name
from pytest_haulwork.definitions.project import Project, Version
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.sql.scripts import Script, acts_across_commits, read_script, read_task_script
from pytest_haulwork.tables.fromcols import table_from_cols

Name = tuple[str, str]  # schema and object

_PART = r'(?:"[^"\n]+"|[^\W\d][\w$]*)'
_NAME = rf"({_PART})(?:\s*\.\s*({_PART}))?"
_MENTIONED = re.compile(_NAME)
_CREATED = re.compile(
    r"\bcreate\s+(?:\w+\s+){0,4}?(?:table|view|function|procedure|aggregate|type|domain|sequence|collation)\s+"
    rf"(?:if\s+not\s+exists\s+)?{_NAME}|\brename\s+to\s+({_PART})",
    re.IGNORECASE,
)
_SELECTED_INTO = re.compile(rf"(?:\A|;)\s*select\b[^;]*?\binto\s+(?:table\s+)?{_NAME}", re.IGNORECASE)
_CHANGED = re.compile(
    rf"\b(?:(?:alter|drop)\s+\w+|insert\s+into|update|delete\s+from|truncate|on)\s+(?:(?:if\s+exists|only|table)\s+)*{_NAME}",
    re.IGNORECASE,
)
_EXTENSION = re.compile(r"\bcreate\s+extension\b[^;]*", re.IGNORECASE)
_TOUCHED = re.compile(rf"\b(?:references|on|table|exists|only|into|from|join)\s+(?={_NAME})", re.IGNORECASE)


def created_names(scripts: Iterable[Script], schema: str) -> set[Name]:
    names: set[Name] = set()
    for script in scripts:
        names.update(_name(*parts) for parts in _SELECTED_INTO.findall(script.text))
        for first, second, renamed in _CREATED.findall(script.text):
            bare = second == "" and ("search_path" in script.text or renamed)
            names.add((schema, sql_name(first or renamed)) if bare else _name(first, second))
    return names


def changed_names(scripts: Iterable[Script]) -> set[Name]:
    return {_name(*parts) for script in scripts for parts in _CHANGED.findall(script.text)}


def mentioned_names(texts: Iterable[str]) -> set[Name]:
    """A name without a schema is in public, unless the text sets the search path: then it may be in any."""
    names: set[Name] = set()
    for text in texts:
        default = "*" if "search_path" in text else "public"
        names.update(_name(first, second, default) for first, second in set(_MENTIONED.findall(text)))
    return names


def _name(first: str, second: str, default: str = "public") -> Name:
    return (sql_name(first), sql_name(second)) if second else (default, sql_name(first))


class _Index(Struct):
    providers: dict[str, dict[str, list[str]]]  # the tasks that create a name, by name and schema
    users: dict[Name, list[str]]  # the tasks that build on it
    extensions: list[str]


class ProjectDdl:
    def __init__(self, project: Project) -> None:
        self.project = project
        self._needs_commits: dict[bool, bool] = {}

    def project_scripts(self, owner: str) -> list[Script]:
        replacements = {"{owner}": owner, "{schema}": "meta", "{prefix}": ""}
        return [read_script(file, replacements) for file in self.project.sql_files]

    def project_needs_commits(self, changes_rows: bool) -> bool:
        """The project's SQL is committed before any scenario, but its functions and tables act within them."""
        if changes_rows not in self._needs_commits:
            self._needs_commits[changes_rows] = acts_across_commits(self.project_scripts("owner"), changes_rows)
        return self._needs_commits[changes_rows]

    def extensions(self) -> list[Script]:
        """An extension serves the whole database, whichever file creates it."""
        found = (text for script in self.project_scripts("owner") for text in _EXTENSION.findall(script.text))
        texts = ["CREATE EXTENSION pgcrypto", "CREATE EXTENSION hstore", *found, *self._index.extensions]
        return [Script("", text) for text in dict.fromkeys(texts)]

    def other_routes(self, task: Task) -> list[str]:
        """The tasks that load the same table."""
        return [other for other in self._tasks_by_table.get((task.schema, task.table), []) if other != task.id]

    def defines(self, task: Task) -> bool:
        """Whether the task's real table is known: from its ver/, the project's, or that of another route."""
        if self.project.versions(task.id) or (task.schema, task.table) in self._project_creates:
            return True
        return any(map(self.project.versions, self.other_routes(task)))

    def scripts(self, task_id: str) -> list[Script]:
        files = self.project.files(task_id)
        if self.defines(files.task):
            return _read_versions(task_id, files.versions)
        return list(filter(None, [table_from_cols(files.task)]))

    def needed_by(self, task: Task, texts: Iterable[str], with_neighbours: bool = True) -> dict[str, list[Script]]:
        """Scripts by task, those that others rely on first.

        `with_neighbours` adds `depends`, and the tasks whose keys, views and triggers bear on this table.
        """
        table = (task.schema, task.table)
        chosen = {task.id: self.scripts(task.id)}
        created = created_names(chosen[task.id], task.schema)
        wanted = [*mentioned_names([*texts, *(script.text for script in chosen[task.id])]), table]
        neighbours = [*filter(self.project.has_task, task.depends), *self._index.users.get(table, [])]
        pending = neighbours if with_neighbours else []
        while wanted or pending:
            name = None if pending else wanted.pop()
            candidates = [pending.pop()] if name is None else [] if name in created else self._providers(name)
            for other in candidates:
                wanted += sorted(mentioned_names(script.text for script in self._choose(other, chosen, created)))
        return dict(reversed(chosen.items()))

    def everything(self) -> dict[str, list[Script]]:
        """Of several routes that load one table, the first defines it."""
        chosen: dict[str, list[Script]] = {}
        created: set[Name] = set()
        for task_id in self.project.task_ids:
            self._choose(task_id, chosen, created)
        return chosen

    def _choose(self, task_id: str, chosen: dict[str, list[Script]], created: set[Name]) -> list[Script]:
        try:
            scripts = [] if task_id in chosen else self.scripts(task_id)
        except Fault:  # that task's own definition reports it
            return []
        names = created_names(scripts, task_id.split(".")[1])
        if not scripts or (names and names <= created):
            return []
        chosen[task_id] = scripts
        created |= names
        return scripts

    def _providers(self, name: Name) -> list[str]:
        by_schema = self._index.providers.get(name[1], {})
        if name[0] == "*":
            return [task_id for tasks in by_schema.values() for task_id in tasks]
        return by_schema.get(name[0], [])

    @cached_property
    def _project_creates(self) -> set[Name]:
        try:
            return created_names(self.project_scripts("owner"), "public")
        except Fault:
            return set()

    @cached_property
    def _tasks_by_table(self) -> dict[Name, list[str]]:
        tasks: dict[Name, list[str]] = {}
        for task_id in self.project.task_ids:
            _, schema, table = task_id.split(".")
            tasks.setdefault((schema, table), []).append(task_id)
        return tasks

    @cached_property
    def _index(self) -> _Index:
        providers: dict[str, dict[str, list[str]]] = {}
        users: dict[Name, list[str]] = {}
        extensions = []
        for task_id, scripts in self._every_ver():
            _, schema, table = task_id.split(".")
            created = created_names(scripts, schema)
            for name_schema, name in created | {(schema, table)}:
                providers.setdefault(name, {}).setdefault(name_schema, []).append(task_id)
            for touched in {_name(*parts) for script in scripts for parts in _TOUCHED.findall(script.text)} - created:
                users.setdefault(touched, []).append(task_id)
            extensions += [text for script in scripts for text in _EXTENSION.findall(script.text)]
        return _Index(providers, users, extensions)

    def _every_ver(self) -> Iterator[tuple[str, list[Script]]]:
        """Tasks with DDL come first, so that a real table wins over one made from `cols`."""
        for task_id in sorted(self.project.task_ids, key=lambda task_id: not self.project.versions(task_id)):
            try:
                yield task_id, _read_versions(task_id, self.project.versions(task_id))
            except Fault:
                continue


def _read_versions(task_id: str, versions: list[Version]) -> list[Script]:
    files = (SqlFile(version.path, Position(str(version.path))) for version in versions)
    return [read_task_script(file, task_id) for file in files]

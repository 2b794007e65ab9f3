"""A new task's route and request, before its columns are known."""

import re
from textwrap import indent
from typing import Any

import yaml

from pytest_haulwork import HaulworkError
from pytest_haulwork.contracts.schemas.fields import snake_case
from pytest_haulwork.core.findings import short_path
from pytest_haulwork.core.textfiles import read_bytes
from pytest_haulwork.definitions.keys.task import ROUTE_SCALARS
from pytest_haulwork.definitions.project import Project
from pytest_haulwork.definitions.restapi import runner_of
from pytest_haulwork.definitions.schemacheck.validation import check_file
from pytest_haulwork.definitions.task import DEFINITION_FILE
from pytest_haulwork.definitions.taskid import TaskId
from pytest_haulwork.definitions.yamledit import yaml_on_one_line
from pytest_haulwork.definitions.yamlfile import Map
from pytest_haulwork.generators.infer.spelling import mapping, scalar
from pytest_haulwork.generators.infer.trials import Edits

_RETRIES = 2
_KEY_ORDER = (
    *("api", "path", "method", "params", "headers", "body"),
    *("format", "retry", "openapi", "records_path", "pagination"),
)


class Draft:
    """A new task as it takes shape: its route, its request, and what the user should be told of it."""

    def __init__(self, project: Project, task_id: str) -> None:
        self.project = project
        self.task_id = task_id
        self.name = TaskId.parse(task_id)
        self.folder = project.folder_of(task_id)
        self.route_file = project.routes / self.name.route / "route.yaml"
        self.source: dict[str, Any] = {"retry": _RETRIES}  # the keys of `api_source`
        self.auth: dict[str, Any] | None = None
        self.variables: dict[str, str] = {}  # the secrets of the request, by the names that stand for them in the files
        self.notes: list[str] = []  # what was guessed
        self.doubts: list[str] = []  # what could not be told, and keeps the task from being whole
        self.is_usable = True  # whether it loads a table, and leaves out no record that the API shows
        self._todo = ""  # what a comment in the task's file says is left
        self._new_alias: dict[str, Any] | None = None
        self._route_text = ""
        self._route: dict[str, Any] = {}
        self.runner = "haulwork"
        if self.route_file.exists():
            self._read_route()
        elif any(TaskId.parse(other).route == self.name.route for other in self._other_tasks()):
            self.runner = "dapu"  # as for the tasks that are there, which a new `runner` would take from dapu
        else:
            self._route_text = "runner: haulwork\n"

    @property
    def is_under_dapu(self) -> bool:
        """Whether dapu will run the task, so that it may use only the keys that dapu knows."""
        return self.runner == "dapu"

    @property
    def aliases(self) -> dict[str, Map]:
        """The aliases that the route has already, by name."""
        return {name: keys for name, keys in self._route.items() if isinstance(keys, Map) and "url" in keys}

    @property
    def nouns(self) -> list[str]:
        """What the task and its request may call the records."""
        return [self.name.table, *re.findall(r"[^\W\d]\w*", self.source["path"].partition("?")[0])[-2:]]

    def add_alias(self, url: str, auth: dict[str, Any] | None) -> None:
        """Send the request through a new alias, which is named after the route."""
        name = self.name.route.replace("-", "_")
        taken = {*self._route, *ROUTE_SCALARS}
        numbered = (f"{name}_{number}" for number in range(2, len(taken) + 3))
        self.source["api"] = next(free for free in (name, *numbered) if free not in taken)
        self.auth = auth
        self._new_alias = {"url": url, "auth": auth} if auth else {"url": url}

    def add_param(self, name: str, value: Any) -> None:
        """Add a param to the request. An action's params replace the alias's, so those are copied too."""
        inherited = self._route.get(self.source["api"], {}).get("params")
        params = self.source.setdefault("params", dict(inherited) if isinstance(inherited, dict) else {})
        params[name] = value

    def add_header(self, name: str, value: str, *, is_shared: bool = False) -> None:
        """Set a header of the request. One that `is_shared` goes into a new alias, where it serves later tasks too."""
        holder = self._new_alias if is_shared and self._new_alias else self.source
        others = {known: old for known, old in holder.get("headers", {}).items() if known.lower() != name.lower()}
        holder["headers"] = others | {name: value}

    def doubt_paging(self, reason: str) -> None:
        """Note that the API has more pages, and that the task does not ask for them."""
        if self.is_under_dapu:
            doubt = "the API has pages, and dapu loads only the first: use `repeat`, or set `runner: haulwork`."
        else:
            doubt = f"the paging could not be worked out, since {reason}."
            doubt += "\nAdd `pagination` to `api_source`, with the params that the API's documentation names."
        doubt += "\nUntil then, a real reply that shows a next page fails with `paging-cut-short`."
        self.doubts.append(f"{doubt} If one page is all that you want, add that rule to `ignore`.")
        self._todo = "This reads only the first page."

    def doubt_records(self, reason: str) -> None:
        """Note that the records were not found, so that the task only fetches."""
        key = "`extract` in a json action" if self.is_under_dapu else "`records_path` in `api_source`"
        self.doubts.append(
            f"the records could not be found, since {reason}. So the task only fetches.\n"
            f"Set {key}, or change the request.\n"
            f"Once there is a recording or a schema, `haulwork infer {self.task_id} --write` adds the table."
        )
        self.is_usable = False
        self._todo = "This only fetches, and loads nothing."

    def variable_for(self, word: str) -> str:
        """Return the name of an environment variable for this route."""
        route = snake_case(self.name.route)
        words = f"{route}_{snake_case(word).removeprefix(f'{route}_')}"
        name = re.sub(r"[^a-z0-9]+", "_", words).strip("_").upper()
        return name if name[:1].isalpha() else f"API_{name}"

    def write(self, edits: Edits, load: str = "") -> None:
        """Write the task's definition, and any new alias. `load` is the text of the json action."""
        if self._new_alias:
            edits.write(self.route_file, self._with_alias(self._new_alias))
        edits.write(self.folder / DEFINITION_FILE, self._definition(load))

    def _other_tasks(self) -> list[str]:
        return self.project.task_ids if self.project.routes.is_dir() else []

    def _read_route(self) -> None:
        checked = check_file(self.route_file, "route")
        if not checked.whole:
            raise HaulworkError("\n".join(["correct these first:", *map(str, checked.findings)]))
        self._route = checked.content
        self._route_text = read_bytes(self.route_file).decode()
        self.runner = runner_of(checked.content)

    def _definition(self, load: str) -> str:
        lines = ["do: restapi", "api_source:"]
        for key in filter(self.source.get, _KEY_ORDER):
            spell = yaml_on_one_line if key == "body" else scalar  # a body keeps its nulls
            lines.append(f"  {key}: {spell(self.source[key])}")
        lines.append(f"single_destination: {mapping({'file': f'{self.name.table}.json'})}")
        actions = ["\n".join(lines), load]
        items = [f"  - {indent(action, '    ').lstrip()}\n" for action in actions if action]
        comment = f"# TODO: {self._todo}\n" if self._todo else ""
        return f"{comment}actions:\n" + "\n".join(items)

    def _with_alias(self, keys: dict[str, Any]) -> str:
        """The route's text with one more alias. What was there stays as it is."""
        text = self._route_text
        name = scalar(self.source["api"])
        top = yaml.compose(text, yaml.SafeLoader)
        if isinstance(top, yaml.MappingNode) and top.flow_style:
            start = text.index("{", top.start_mark.index) + 1
            return f"{text[:start]}{name}: {mapping(keys)}, {text[start:]}"
        if top is not None and not isinstance(top, yaml.MappingNode):
            raise HaulworkError(f"{short_path(self.route_file)} holds no keys: empty it, or delete it")
        lines = [f"{name}:", *(f"  {key}: {scalar(value)}" for key, value in keys.items())]
        addition = indent("\n".join(lines), " " * top.start_mark.column if top else "") + "\n"
        if text.strip():
            addition = ("\n" if text.endswith("\n") else "\n\n") + addition
        return text + addition.replace("\n", "\r\n" if "\r\n" in text else "\n")


def check_name(project: Project, task_id: str) -> None:
    """Raise HaulworkError where no task of this name can be made."""
    if not re.fullmatch(r"[\w-]+(\.[^\W\d]\w*){2}", task_id) or task_id != task_id.lower():
        raise HaulworkError(
            "name the task ROUTE.SCHEMA.TABLE, in lower-case letters, digits and _, as in shop.raw.orders"
        )
    folder = project.folder_of(task_id)
    if project.has_task(task_id):
        raise HaulworkError(f"the task {task_id} exists: choose another name, or see `haulwork infer {task_id}`")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise HaulworkError(f"{short_path(folder)} exists and is not empty: choose another name, or remove it")
    table = TaskId.parse(task_id).table_name
    for other in project.task_ids if project.routes.is_dir() else ():
        if TaskId.parse(other).table_name == table:
            raise HaulworkError(f"the task {other} loads {table} already: choose another schema or table")

"""A run of dapu's enabler and registrar."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pytest_haulwork.checks.dapu.driver.hooks import Databases, ErrorLog, wrapped
from pytest_haulwork.checks.dapu.driver.messages import Deploy, Deployed, Refusal
from pytest_haulwork.definitions.taskid import TaskId

_NEW_SESSION = "RESET ROLE; RESET ALL; DISCARD TEMP"


class DapuDeployment:
    """One run of dapu's enabler and registrar, which notes the files that PostgreSQL refuses.

    `applied` holds the SQL of the files that have done their work, also in an earlier deployment.
    """

    def __init__(self, project: str, deploy: Deploy, databases: Databases, log: ErrorLog, applied: set[str]) -> None:
        self._project = project
        self._deploy = deploy
        self._databases = databases
        self._log = log
        self._applied = applied
        self._refusals: dict[tuple[str, object], Refusal] = {}  # by task and file, as of the last try
        self._errors: dict[str, list[str]] = {}
        self._registrar: Any = None

    def run(self) -> Deployed:
        """Deploy the project, and return what went wrong."""
        stop = self._apply_files()
        return Deployed(stop, list(self._refusals.values()), self._errors)

    def _apply_files(self) -> str:
        """Run the enabler and the registrar. Like each of them, return why dapu has stopped, if it has."""
        return self._enable() or self._register()

    def _enable(self) -> str:
        from dapu.enabler import DapuEnabler

        with wrapped(DapuEnabler, apply_ver=self._apply_project_file):
            return self._stop_of(lambda: DapuEnabler([self._project]).run())

    def _register(self) -> str:
        from dapu.registrar import DapuRegistrar

        def register() -> None:
            self._registrar = DapuRegistrar([self._project])
            self._registrar.run()

        with wrapped(
            DapuRegistrar,
            analyze_project_sub_dirs=self._in_order,
            refresh_registry_with_task=self._register_task,
            check_and_perform_versioning=self._upgrade_task,
            apply_version=self._apply_task_file,
        ):
            return self._stop_of(register)

    def _stop_of(self, work: Callable[[], object]) -> str:
        self._log.take()
        try:
            work()
        except SystemExit:
            return " ".join(self._log.take()[-1:]) or "it gives no reason"
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        return ""

    def _in_order(self, find: Callable[[], list[tuple[str, str]]]) -> list[tuple[str, str]]:
        indexes = {task_id: index for index, task_id in enumerate(self._deploy.order)}
        return sorted(find(), key=lambda task: (indexes.get(task[0], len(indexes)), task[0]))

    def _register_task(self, register: Callable[[str, str], int], task_id: str, task_hash: str) -> int:
        if task_id in self._deploy.with_schema:
            self._registrar.context.check_for_schema(TaskId.parse(task_id).schema, create_if_missing=True)
        self._log.take()
        try:
            changes = register(task_id, task_hash)
        except Exception as error:
            self._errors[task_id] = [f"{type(error).__name__}: {error}"]
            raise
        self._errors[task_id] = self._log.take()
        return changes

    def _upgrade_task(self, upgrade: Callable[..., bool], task_id: str, start: int, *others: Any) -> bool:
        """Apply a task's files, starting before `upgrade_after` if production's table is missing here."""
        if task_id in self._deploy.taken_over:
            table = TaskId.parse(task_id).table_name
            if self._registrar.context.target(f"SELECT to_regclass('{table}')")[0][0] is None:
                start = 0
        return upgrade(task_id, start, *others)

    def _apply_project_file(self, apply: Any, sql: str, alias: str, name: str, *others: Any) -> bool:
        self._databases.refusals.clear()
        is_applied: bool = apply(sql, alias, name, *others)
        self._note_refusal(("", name), file=name)
        return is_applied

    def _apply_task_file(self, apply: Any, task_id: str, number: int, sql: str) -> bool:
        self._databases.refusals.clear()
        is_recorded: bool = apply(task_id, number, sql)
        if not self._databases.refusals:
            self._applied.add(sql)
        elif sql in self._applied:  # `upgrade_after` repeats it, and it has done its work before
            self._databases.refusals.clear()
        self._note_refusal((task_id, number), task_id=task_id, number=number)
        return is_recorded

    def _note_refusal(self, key: tuple[str, object], **origin: Any) -> None:
        self._refusals.pop(key, None)
        if self._databases.refusals:
            self._refusals[key] = replace(self._databases.refusals[0], **origin)


class FirstDeployment(DapuDeployment):
    """The deployment to a new database of files that production got one by one, in an order that is not known.

    So each file has a new session, and every task's first file comes before every second one. A file that fails waits
    for the others.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._files: dict[str, list[tuple[int, str]]] = {}  # the number and the SQL of each, by task
        self._tried: Counter[str] = Counter()  # how many of them are behind it

    def _apply_files(self) -> str:
        stop = self._enable()
        if stop and not self._refusals:
            return stop
        stop = self._register() or stop
        depth = 1
        while depth <= max(map(len, self._files.values()), default=0):
            if not self._apply_up_to(depth):
                depth += 1
            elif stop:  # a file of the project may have waited for a task's table
                stop = self._enable()
                stop = self._register() or stop
            elif any("Schema is missing" in line for lines in self._errors.values() for line in lines):
                self._register()  # a task may have waited for its schema
        for task_id, files in self._files.items():  # dapu goes on after a file that fails
            for number, sql in files[self._tried[task_id] :]:
                self._try(task_id, number, sql)
        return stop

    def _apply_up_to(self, depth: int) -> bool:
        """Try each task's files up to this count, and return whether any was applied."""
        has_progressed = False
        for task_id, files in self._files.items():
            for number, sql in files[self._tried[task_id] : depth]:
                if not self._try(task_id, number, sql):
                    break
                self._tried[task_id] += 1
                has_progressed = True
        return has_progressed

    def _try(self, task_id: str, number: int, sql: str) -> bool:
        super()._apply_task_file(self._registrar.apply_version, task_id, number, sql)
        self._registrar.context.target(_NEW_SESSION, False)
        return (task_id, number) not in self._refusals

    def _apply_project_file(self, apply: Any, sql: str, alias: str, name: str, *others: Any) -> bool:
        is_applied = super()._apply_project_file(apply, sql, alias, name, *others)
        apply.__self__.context.target(_NEW_SESSION, False)
        return is_applied

    def _apply_task_file(self, apply: Any, task_id: str, number: int, sql: str) -> bool:
        """Only note the file. `_apply_files` applies it later."""
        files = self._files.setdefault(task_id, [])
        if (number, sql) not in files:  # a task that is listed for deletion is registered each time
            files.append((number, sql))
        return True

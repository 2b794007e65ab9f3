"""The table that `haulwork run` loads: created if it is missing, and never altered."""

from pytest_haulwork.core.findings import Fault
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.tables.database import Database
from pytest_haulwork.tables.ddl import ProjectDdl, created_names, mentioned_names, quoted
from pytest_haulwork.tables.postgres import PostgresTable
from pytest_haulwork.tables.scripts import Script


class RealStore:
    def __init__(self, database: Database, ddl: ProjectDdl, files: TaskFiles) -> None:
        self._database, self._ddl, self._task = database, ddl, files.task
        self.knows_table = ddl.defines(files.task)

    def table(self) -> PostgresTable:
        return PostgresTable(self._database, self._task)

    def database(self) -> Database:
        return self._database

    def create_if_missing(self) -> bool:
        """In one transaction, with whatever its DDL builds on that is missing too."""
        task, database = self._task, self._database
        if not (task.loads or self.knows_table) or database.exists(task.schema, task.table):
            return False
        needed = self._ddl.needed_by(task, (), with_neighbours=False)
        own = needed.pop(task.id)
        missing = {name: scripts for name, scripts in needed.items() if self._is_new(scripts, name.split(".")[1])}
        with database.connection.transaction():
            for script in self._project_scripts(
                [*own, *(script for scripts in missing.values() for script in scripts)]
            ):
                database.apply_file(script)
            if faults := database.apply(missing | {task.id: own}):
                raise Fault.of(finding for fault in faults.values() for finding in fault.findings)
        return True

    def _is_new(self, scripts: list[Script], schema: str) -> bool:
        names = created_names(scripts, schema)
        return bool(names) and not any(self._database.exists(*name) for name in names)

    def _project_scripts(self, users: list[Script]) -> list[Script]:
        """The project's files that define something needed, where nothing that they define exists yet."""
        wanted = mentioned_names(script.text for script in users) | {(self._task.schema, self._task.table)}
        chosen = []
        for script in reversed(self._ddl.project_scripts(quoted(self._database.connection.info.user))):
            if created_names([script], "public") & wanted and self._is_new([script], "public"):
                chosen.append(script)
                wanted |= mentioned_names([script.text])
        return chosen[::-1]

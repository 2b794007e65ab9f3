"""The table that `haulwork run` loads: created if it is missing, and never altered."""

from pytest_haulwork.core.findings import Fault
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.sql.database import Database
from pytest_haulwork.sql.names import quoted
from pytest_haulwork.sql.scripts import Script
from pytest_haulwork.tables.postgres import PostgresTable
from pytest_haulwork.warehouse.ddl import ProjectDdl, changed_names, created_names, mentioned_names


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
        others = {name: self._ddl.scripts(name) for name in self._ddl.other_routes(task) if self.knows_table}
        own = needed.pop(task.id)
        ddl = {name: scripts for name, scripts in needed.items() if self._changes_nothing(scripts, name.split(".")[1])}
        ddl[task.id] = own
        # Another route may add columns, but only one of them can create the table.
        created = created_names((script for scripts in ddl.values() for script in scripts), task.schema)
        ddl |= {
            name: scripts
            for name, scripts in others.items()
            if not created & created_names(scripts, task.schema) and self._changes_nothing(scripts, task.schema)
        }
        try:
            self._create(ddl, [])
        except Fault:
            self._create(ddl, self._ddl.extensions())
        return True

    def _create(self, ddl: dict[str, list[Script]], extensions: list[Script]) -> None:
        project_scripts = self._project_scripts([script for scripts in ddl.values() for script in scripts])
        with self._database.connection.transaction():
            self._database.try_each(extensions)
            for script in project_scripts:
                self._database.apply_file(script)
            if faults := self._database.apply(ddl):
                raise Fault.of(finding for fault in faults.values() for finding in fault.findings)

    def _changes_nothing(self, scripts: list[Script], schema: str) -> bool:
        """Whether all that the files create or change is missing."""
        return not any(self._database.exists(*name) for name in created_names(scripts, schema) | changed_names(scripts))

    def _project_scripts(self, users: list[Script]) -> list[Script]:
        """The project's files that define something needed, and the later ones that change it."""
        scripts = self._ddl.project_scripts(quoted(self._database.connection.info.user))
        wanted = mentioned_names(script.text for script in users) | {(self._task.schema, self._task.table)}
        chosen: list[Script] = []
        while more := [
            script
            for script in scripts
            if script not in chosen
            and (
                created_names([script], "public") & wanted or changed_names([script]) & created_names(chosen, "public")
            )
            and self._changes_nothing([script], "public")
        ]:
            chosen += more
            wanted |= mentioned_names(script.text for script in more)
        return [script for script in scripts if script in chosen]

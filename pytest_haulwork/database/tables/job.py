"""What the steps of one load into PostgreSQL share."""

import psycopg

from pytest_haulwork.database.sql.database import Database
from pytest_haulwork.database.tables.explaining import RefusalExplainer
from pytest_haulwork.database.tables.mergesql import MergeSql
from pytest_haulwork.database.tables.statements import try_in_savepoint
from pytest_haulwork.database.tables.table import Load
from pytest_haulwork.database.tables.traits import TableTraits
from pytest_haulwork.definitions.task import Task

FEW_ROWS = 1000
CHECK_CONSTRAINTS = "SET CONSTRAINTS ALL IMMEDIATE"


class LoadJob:
    """One load and its table, inside the load's transaction."""

    def __init__(self, database: Database, task: Task, load: Load, table: TableTraits) -> None:
        self.database = database
        self.task = task
        self.load = load
        self.table = table
        self.deleted = 0
        self.sql = MergeSql(task, load, table)
        self.explainer = RefusalExplainer(database, task, load, table)

    @property
    def commits_each_row(self) -> bool:
        """Whether production commits each row by itself, as dapu does."""
        return self.task.is_under_dapu

    @property
    def order_matters(self) -> bool:
        """Whether the table would notice rows that come all at once."""
        if self.commits_each_row:
            return self.table.has_triggers or self.table.refers_to_itself
        return self.table.has_row_triggers

    @property
    def key_is_unique(self) -> bool:
        """Whether an index refuses a second row with the same key."""
        key = set(self.sql.key)
        return any(key.issuperset(index.columns) for index in self.table.unique_indexes)

    def refusal(self, statement: str) -> psycopg.Error | None:
        """Run a statement under a savepoint, and return the error that undid it, if any."""
        return try_in_savepoint(self.database, lambda: self.database.execute(statement))

    def delete(self, statement: str, key: str = "strategy") -> None:
        """Run a DELETE, and count its rows. `key` is the action's key that asks for it."""

        def run() -> None:
            self.deleted += self.database.execute(statement).rowcount

        if error := try_in_savepoint(self.database, run):
            raise self.explainer.row_still_needed(error, key)

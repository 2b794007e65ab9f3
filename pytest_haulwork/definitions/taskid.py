"""The parts of a task's id, `route.schema.table`."""

from typing import NamedTuple


class TaskId(NamedTuple):
    """A task's id, split into its three parts."""

    route: str
    schema: str
    table: str

    @classmethod
    def parse(cls, task_id: str) -> "TaskId":
        return cls(*task_id.split("."))

    @property
    def table_name(self) -> str:
        return f"{self.schema}.{self.table}"

"""Moved to rules/dapu/values.py."""

from collections.abc import Callable
from typing import Any

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.definitions.actions.jsonload import Column
from pytest_haulwork.rules.dapu.values import check_values
from pytest_haulwork.tables.table import TableColumn


class DapuValues:
    def __init__(self, context: ActionContext, targets: dict[str, TableColumn] | None = None) -> None:
        self._context = context
        self._targets = targets or context.store.table().columns()

    def check(self, column: Column, values: list[Any], may_round: bool, origin: Callable[[int], str]) -> None:
        for finding in check_values(column, self._targets[column.name], values, may_round, origin):
            self._context.report(finding, once=True)

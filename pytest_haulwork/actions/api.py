"""Everything that a plugin imports."""

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.actions.plugins import hookimpl
from pytest_haulwork.core.findings import Fault, Finding, NotRun
from pytest_haulwork.database.tables.table import Table
from pytest_haulwork.definitions.actions import Action
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.http.auth import AuthContext, Authenticator
from pytest_haulwork.http.messages import Reply, Request

__all__ = [
    "Action",
    "ActionContext",
    "AuthContext",
    "Authenticator",
    "Fault",
    "Finding",
    "NotRun",
    "Reply",
    "Request",
    "Table",
    "Task",
    "hookimpl",
]

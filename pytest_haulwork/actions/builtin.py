"""The built-in actions and auth methods, as a plugin."""

from pytest_haulwork.actions.context import ActionRunner
from pytest_haulwork.actions.filecopy import run_filecopy
from pytest_haulwork.actions.hooks import hookimpl
from pytest_haulwork.actions.jsonload import run_json
from pytest_haulwork.actions.restapi import run_restapi
from pytest_haulwork.actions.runsql import run_runsql
from pytest_haulwork.http import auth

_ACTIONS: dict[str, ActionRunner] = {
    "restapi": run_restapi,
    "json": run_json,
    "runsql": run_runsql,
    "filecopy": run_filecopy,
}


@hookimpl
def haulwork_action(name: str) -> ActionRunner | None:
    return _ACTIONS.get(name)


@hookimpl
def haulwork_auth(method: str) -> auth.AuthFactory | None:
    return auth.BUILT_IN.get(method)

"""Our own code sends only through the transport. A plugin's is held to it."""

from contextlib import AbstractContextManager, nullcontext

from pytest_haulwork.actions.builtin import is_from_plugin
from pytest_haulwork.actions.context import ActionContext, ActionRunner
from pytest_haulwork.definitions.actions.base import Action
from pytest_haulwork.definitions.actions.restapi import RestApi
from pytest_haulwork.http.auth import BUILT_IN


def confinement(context: ActionContext, action: Action, runner: ActionRunner) -> AbstractContextManager[None]:
    """To be entered while `runner` runs the action."""
    auth = context.plugins.auth(action.auth.method) if isinstance(action, RestApi) else None
    has_plugins_auth = auth is not None and auth not in BUILT_IN.values()
    if is_from_plugin(runner) or has_plugins_auth:
        return context.transport.confined(action.where)
    return nullcontext()

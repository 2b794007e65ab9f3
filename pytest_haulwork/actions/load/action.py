"""The json action: saved replies into the table, in one transaction."""

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.actions.load.checked import load_replies
from pytest_haulwork.actions.replies.unloaded import Unloaded
from pytest_haulwork.core.findings import Fault
from pytest_haulwork.definitions.actions.jsonload import JsonLoad


def run_json(context: ActionContext, load: JsonLoad) -> None:
    unloaded = Unloaded(context, load)
    try:
        load_replies(
            context, load, unloaded.entries, only_new_keys=unloaded.only_new_keys, before_commit=unloaded.before_commit
        )
    except Fault as fault:
        fault.findings = tuple(map(unloaded.explain, fault.findings))
        raise
    unloaded.clear()

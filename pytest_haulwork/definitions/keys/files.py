"""The schema of each kind of file."""

from pytest_haulwork.definitions.keys.fakes import FAKE
from pytest_haulwork.definitions.keys.parts import Schema
from pytest_haulwork.definitions.keys.project import AGENTS, CHANGES, CONF, PROJECT_TEST
from pytest_haulwork.definitions.keys.route import ROUTE
from pytest_haulwork.definitions.keys.task import DEFINITION
from pytest_haulwork.definitions.keys.tests import RECORDING, TEST

BY_NAME: dict[str, Schema] = {
    "definition": DEFINITION,
    "route": ROUTE,
    "test": TEST,
    "project": PROJECT_TEST,
    "recording": RECORDING,
    "changes": CHANGES,
    "agents": AGENTS,
    "conf": CONF,
    "fake": FAKE,
}

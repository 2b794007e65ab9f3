import os
import subprocess
from contextlib import ExitStack

import pytest
from dapu_lab import Api, Lab

from pytest_haulwork.warehouse.server import PrivateServer

DAPU_VERSION = "0.8.10"
REMEDY = f"run `make test-dapu`, or set HAULWORK_DAPU_PYTHON to a Python 3.12 that has dapu=={DAPU_VERSION}"


@pytest.fixture(scope="session")
def dapu_python():
    python = os.environ.get("HAULWORK_DAPU_PYTHON")
    if not python:
        pytest.fail(f"these tests need dapu: {REMEDY}", pytrace=False)
    python = os.path.abspath(python) if os.sep in python else python  # it will start in other folders
    ask = "from importlib.metadata import version; print(version('dapu'))"
    try:
        found = subprocess.run([python, "-c", ask], capture_output=True, text=True, timeout=60).stdout.strip()
    except OSError:
        found = ""
    if found != DAPU_VERSION:
        pytest.fail(f"{python} has {f'dapu {found}' if found else 'no dapu'}: {REMEDY}", pytrace=False)
    return python


@pytest.fixture(scope="session")
def dapu_lab(dapu_python, tmp_path_factory):
    with ExitStack() as stack:
        server = PrivateServer()
        stack.callback(server.stop)
        api = stack.enter_context(Api())
        stack.callback(api.shutdown)
        server.wait_until_ready()
        yield Lab(dapu_python, server.settings, api, tmp_path_factory.mktemp("dapu"))

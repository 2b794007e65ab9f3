from contextlib import ExitStack

import pytest
from dapu_lab import Api, Lab

from pytest_haulwork import HaulworkError
from pytest_haulwork.checks.dapu.process import KNOWN_VERSION, find_dapu
from pytest_haulwork.database.warehouse.server import PrivateServer


@pytest.fixture(scope="session")
def installed_dapu():
    try:
        dapu = find_dapu()
    except HaulworkError as error:
        pytest.fail(f"these tests need dapu, which `make test-dapu` installs. {error}", pytrace=False)
    assert dapu.version == KNOWN_VERSION
    return dapu


@pytest.fixture(scope="session")
def dapu_lab(installed_dapu, tmp_path_factory):
    with ExitStack() as stack:
        server = PrivateServer()
        stack.callback(server.stop)
        api = stack.enter_context(Api())
        stack.callback(api.shutdown)
        server.wait_until_ready()
        yield Lab(installed_dapu, server.settings, api, tmp_path_factory.mktemp("dapu"))

import importlib
import os
import pkgutil
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from kit import ROOT, Api, Project
from psycopg.conninfo import make_conninfo

import pytest_haulwork
from pytest_haulwork.cli.main import main
from pytest_haulwork.database.sql.database import connect
from pytest_haulwork.database.warehouse.server import PrivateServer, find_programs

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# A shell starts a background job with Ctrl-C ignored, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# pytester forgets the modules that a run imported, and C extensions cannot be imported twice.
for module in pkgutil.walk_packages(pytest_haulwork.__path__, "pytest_haulwork."):
    importlib.import_module(module.name)
for library in ("hypothesis.strategies", "jinja2", "referencing"):  # these are imported only inside functions
    importlib.import_module(library)


@pytest.fixture(scope="session")
def server_url():
    """One server for the suite. test_server.py covers the one that the plugin starts."""
    server = PrivateServer()
    try:
        server.wait_until_ready()
        yield make_conninfo("", **server.settings)
    finally:
        server.stop()


@pytest.fixture(scope="session")
def needs_postgres(server_url):
    """A function that skips the rest of a test if the server is older than the given version."""
    with connect(server_url) as admin:
        running = admin.info.server_version // 10000

    def skip_before(version, feature):
        if running < version:
            pytest.skip(f"PostgreSQL {running} has no {feature}")

    return skip_before


@pytest.fixture
def pg_dump(database_url):
    """A function that dumps the test's database with the server's own pg_dump, since an older one would refuse."""
    return lambda *options: subprocess.check_output([find_programs() / "pg_dump", *options, database_url])


@pytest.fixture
def database_url(server_url):
    name = f"test_{uuid.uuid4().hex}"
    with connect(server_url) as admin:
        admin.execute(f"CREATE DATABASE {name}")
    return make_conninfo(server_url, dbname=name)


@pytest.fixture
def project(pytester, monkeypatch, server_url, tmp_path_factory):
    for name in list(os.environ):
        is_from_ci = name == "CI" or name.startswith(("CI_", "GITHUB_", "GIT_"))
        if is_from_ci or name.lower().endswith("_proxy") or "XDIST" in name:
            monkeypatch.delenv(name)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(pytester.path.parent))  # even with --basetemp in a checkout
    monkeypatch.setenv("HAULWORK_DB", server_url)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
    monkeypatch.setenv("COLUMNS", "200")
    for name, module in list(sys.modules.items()):  # a copy of the example project has tests of the same names
        if name.startswith("test_") and ROOT / "routes" in Path(module.__file__ or "").parents:
            monkeypatch.delitem(sys.modules, name)
    return Project(pytester)


@pytest.fixture
def api(project, monkeypatch):
    with Api() as server:
        monkeypatch.setenv("SHOP_URL", server.url)
        project.write(route={"runner": "haulwork", "shop": {"url": "%SHOP_URL%"}})
        yield server


@pytest.fixture
def haulwork(project, capsys):
    def run(*arguments):
        capsys.readouterr()
        status = main(list(arguments))
        return status, "".join(capsys.readouterr())

    return run

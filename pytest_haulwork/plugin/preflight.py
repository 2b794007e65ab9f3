"""Checking the options that name a branch, a database or dapu, before any test runs.

A wrong one is then a single usage error, and not a failure in each task.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest

from pytest_haulwork import HaulworkError
from pytest_haulwork.plugin.startup import plain_imports


def check_options(config: pytest.Config) -> None:
    """Raise pytest.UsageError if the base, a database or dapu cannot be found."""
    options = config.option
    with plain_imports():
        if options.haulwork_base not in (None, "", "none"):
            with _as_usage_error("--haulwork-base"):
                _check_base(config)
        if options.collectonly:
            return
        if options.haulwork_audit:
            with _as_usage_error("--haulwork-audit"):
                _check_database(config, options.haulwork_audit)
        if options.haulwork_rows_from:
            with _as_usage_error("--haulwork-rows-from"):
                _check_database(config, options.haulwork_rows_from)
        if options.haulwork_dapu:
            from pytest_haulwork.checks.dapu.process import find_dapu

            with _as_usage_error("--haulwork-dapu"):
                find_dapu()


@contextmanager
def _as_usage_error(option: str) -> Iterator[None]:
    try:
        yield
    except HaulworkError as error:
        raise pytest.UsageError(f"{option}: {error}") from None


def _check_base(config: pytest.Config) -> None:
    """Check the base of each project that the command line's paths lead to.

    The collection cannot tell the projects, because xdist leaves it to the workers.
    """
    from pytest_haulwork.checks.upgrade.bases import bases_of
    from pytest_haulwork.checks.upgrade.revisions.git import Repository, find_revision
    from pytest_haulwork.definitions.project import find_routes
    from pytest_haulwork.plugin.state import session_of

    session = session_of(config)
    for folder in _folders_to_collect(config):
        routes = find_routes(folder)
        found = [routes] if routes else list(folder.glob("*/routes"))
        for routes in found:
            bases_of(session).require(session.project(routes))
        if not found:
            find_revision(Repository(Path(os.path.realpath(folder))), config.option.haulwork_base, lambda _: False)


def _check_database(config: pytest.Config, url: str) -> None:
    __tracebackhide__ = True  # the frame holds the password
    from pytest_haulwork.plugin.state import session_of

    if not config.getoption("numprocesses", None):
        session_of(config).postgres.start()  # it takes longer than the rest of a small audit
    from pytest_haulwork.database.sql.database import connect

    connect(url).close()


def _folders_to_collect(config: pytest.Config) -> list[Path]:
    folders = []
    for argument in config.args or [""]:
        path = Path(os.path.abspath(config.invocation_params.dir / argument.partition("::")[0]))
        folders.append(next(folder for folder in (path, *path.parents) if os.path.isdir(folder)))
    return list(dict.fromkeys(folders))

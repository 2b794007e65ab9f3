"""Options that only git or a database can judge. A wrong one is one usage error, and not a failure in each task."""

import os
from contextlib import suppress
from pathlib import Path

import pytest

from pytest_haulwork import HaulworkError
from pytest_haulwork.plugin.startup import plain_imports
from pytest_haulwork.upgrade.revisions.branch import UnknownRef, find_revision
from pytest_haulwork.upgrade.revisions.git import NoBase, Repository


def check_base(config: pytest.Config) -> None:
    """Any other reason for having no base is left to the summary."""
    with suppress(NoBase):
        try:
            find_revision(Repository(_first_folder(config)), config.option.haulwork_base)
        except UnknownRef as error:
            raise pytest.UsageError(str(error)) from None


def check_audited_database(config: pytest.Config) -> None:
    with plain_imports():
        from pytest_haulwork.plugin.state import state_of

        if not config.getoption("numprocesses", None):
            state_of(config).session.postgres.start()  # it takes longer than the rest of a small audit
        from pytest_haulwork.sql.database import connect

    try:
        connect(config.option.haulwork_audit).close()
    except HaulworkError as error:
        raise pytest.UsageError(f"--haulwork-audit: {error}") from None


def _first_folder(config: pytest.Config) -> Path:
    """No project is known before the collection, so the first path to collect stands for it."""
    argument = next(iter(config.args), "").partition("::")[0]
    path = Path(os.path.realpath(config.invocation_params.dir / argument))
    return next(folder for folder in (path, *path.parents) if os.path.isdir(folder))

"""The settings with which the real database reads dates and times, so that it stores what the tests showed."""

import os
import re

from pytest_haulwork.core.sqltext import without_comments
from pytest_haulwork.definitions.project import Project
from pytest_haulwork.sql.database import READING_SETTINGS
from pytest_haulwork.sql.scripts import read_script
from pytest_haulwork.versions.plan import PROJECT
from pytest_haulwork.warehouse.provider import Postgres

_NAMES_A_SETTING = re.compile(r"time\s*zone|datestyle|intervalstyle", re.IGNORECASE)


def reading_settings(project: Project, postgres: Postgres) -> dict[str, str]:
    """Only where `setup` might change them is the tests' warehouse built and asked."""
    scripts = (read_script(file, {}) for file in project.setup)
    if not any(_NAMES_A_SETTING.search(without_comments(script.text)) for script in scripts):
        return READING_SETTINGS
    if not postgres.is_available:
        return _the_databases_own()
    try:
        built = postgres.warehouse(project).built
    finally:
        postgres.close()
    fault = built.faults.get(PROJECT)
    if fault and fault.findings[0].where.file in {str(file.path) for file in project.setup}:
        return _the_databases_own()  # such as for an extension that only the real server has
    return {name: built.settings[name] for name in READING_SETTINGS}


def _the_databases_own() -> dict[str, str]:
    """`setup` stands for what was done there. libpq would put these variables in place of that."""
    for name in ("PGTZ", "PGDATESTYLE"):
        os.environ.pop(name, None)
    return {}

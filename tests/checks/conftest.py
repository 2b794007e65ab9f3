"""A database that stands for production."""

import pytest

from pytest_haulwork.database.sql.database import connect


@pytest.fixture
def production(database_url, production_sql):
    """A connection to it, after the SQL that the tests' own fixture `production_sql` gives."""
    with connect(database_url) as connection:
        connection.execute(production_sql)
        yield connection

"""Loading batches that a test has made."""

from types import SimpleNamespace

from pytest_haulwork.database.tables.table import Removals


def store(table, load, batches, removals=None):
    reader = SimpleNamespace(batches=lambda: iter(batches), removals=lambda: removals or Removals())
    with table.stage(load, lambda layout: reader) as staged:
        staged.read()
        return staged.merge().stored

"""The model of a runsql action."""

from pytest_haulwork.definitions.actions.base import Action, SqlFile, Surroundings, sql_files
from pytest_haulwork.definitions.yamlfile import Map


class RunSql(Action, frozen=True):
    files: tuple[SqlFile, ...]


def read_runsql(number: int, source: Map, around: Surroundings) -> RunSql:
    return RunSql(number, "runsql", source, sql_files(source, "file", around.folder))

"""ISO 8601 dates and times."""

from pytest_haulwork.columns.moments import TIMESTAMP


def parse_moment(kind: str, text: str) -> object:
    return TIMESTAMP.value_of(text)

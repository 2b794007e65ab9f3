import hashlib
import json
import tracemalloc

import pytest

from pytest_haulwork.core import sqltext

ROW = "(1234, 'Tänav number 1234', 1.5)"
ONE_STATEMENT = "INSERT INTO t VALUES " + ",\n".join([ROW] * 5000)
MANY_STATEMENTS = f"INSERT INTO t VALUES {ROW};\n" * 3000


@pytest.mark.parametrize("text", [ONE_STATEMENT, MANY_STATEMENTS], ids=["one", "many"])
def test_statements_take_a_few_times_their_text(text):
    list(sqltext.tokens("warm up"))
    tracemalloc.start()
    try:
        statements = list(sqltext.statements(text))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert statements[-1].verb == "insert"
    assert peak < 6 * len(text)


@pytest.mark.parametrize("text", ["", "-- nothing", ONE_STATEMENT], ids=["empty", "comment", "long"])
def test_the_digest_is_that_of_the_code_as_json(text):
    assert sqltext.digest_of(text) == hashlib.sha256(json.dumps(sqltext.code_of(text)).encode()).hexdigest()

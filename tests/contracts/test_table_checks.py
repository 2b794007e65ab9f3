import pytest
from kit import SIMPLE, fake, scenario


@pytest.mark.parametrize(
    ("contract", "said"),
    [
        ({"min_rows": 4}, "3 rows, fewer than"),
        ({"max_rows": 2}, "3 rows, more than"),
        ({"not_null": ["name"]}, "NULL in 1 of 3 rows\n    {name: null, id: 3}"),
        ({"unique": ["name"]}, "2 rows share 1 value"),
        ({"accepted_values": {"name": ["b"]}}, "in 2 of 3 rows"),
        ({"sql": ["check.sql"]}, "finds 1 violation\n    {odd: 30}"),
        ({"not_null": ["nmae"]}, "did you mean `name`?"),
    ],
)
def test_table_checks(project, contract, said):
    records = [{"id": 1, "name": "a"}, {"id": 2, "name": "a"}, {"id": 3, "name": None}]
    files = {"check.sql": "SELECT id * 10 AS odd FROM {{target_table}} WHERE id > 2"}
    project.run(task=SIMPLE, files=files, test=scenario(fake(records), contract=contract)).fails("s::result", said)
    passing = {"min_rows": 3, "max_rows": 3, "unique": [["id", "name"]], "accepted_values": {"name": ["a"]}}
    project.run(test=scenario(fake(records), contract=passing)).is_quiet()

"""What --haulwork-dapu does where there is no dapu, and the SQL that dapu's copy gets."""

import sys

import pytest
from kit import SIMPLE

from pytest_haulwork.checks.dapu.projectcopy import without_server_wide


@pytest.mark.parametrize("python", [sys.executable, "no/such/python"])
def test_without_dapu_it_is_a_usage_error(project, monkeypatch, python):
    monkeypatch.setenv("HAULWORK_DAPU_PYTHON", python)
    run = project.run("--haulwork-dapu", task=SIMPLE)
    assert run.says("pip install dapu==0.8.10", "HAULWORK_DAPU_PYTHON").status == pytest.ExitCode.USAGE_ERROR


@pytest.mark.parametrize(
    "sql",
    [
        "CREATE ROLE\n  reader",
        "GRANT reader TO loader",
        "ALTER DATABASE dw SET a.b = 1",
        "GRANT ALL ON DATABASE dw TO a",
    ],
)
def test_what_concerns_the_server_is_left_out_and_the_lines_stay(sql):
    assert without_server_wide(f"{sql};\nSELECT 2") == "SELECT" + "\n" * sql.count("\n") + ";\nSELECT 2"


@pytest.mark.parametrize(
    "sql", ["GRANT SELECT ON items TO reader", "SET ROLE a", "CREATE USER MAPPING FOR a SERVER b", "-- CREATE ROLE a"]
)
def test_other_sql_stays(sql):
    assert without_server_wide(sql) == sql

"""Where a statement of dapu's that PostgreSQL has refused is reported."""

import pytest
from kit import task

from pytest_haulwork.checks.dapu.driver.messages import Refusal
from pytest_haulwork.checks.dapu.verdicts import findings_for_job
from pytest_haulwork.definitions.project import Project


@pytest.mark.parametrize(
    ("sql", "offset"),
    [("SELECT 1;\nSELECT (\n", 19), ("SELECT '\u2028';\nSELECT (\n", 12)],
    ids=["at the end of the input", "after another kind of line break"],
)
def test_the_refused_line_is_shown(project, sql, offset):
    project.write(task=task({"do": "runsql", "file": "a.sql"}), files={"a.sql": sql})
    model = Project(project.root / "routes").files("shop.public.items").task
    [finding] = findings_for_job(model, [Refusal(sql, "syntax error", "42601", offset, number=1)], is_success=False)
    assert (finding.where.line, finding.details) == (2, ("SELECT (",))

"""The audit, on a database that dapu itself has made."""

import pytest
from dapu_lab import Task

pytestmark = pytest.mark.dapu


def test_a_swallowed_migration_is_named(dapu_lab):
    project = dapu_lab.new_project()
    database = dapu_lab.new_database()

    def night(task):
        assert dapu_lab.dapu({"items": task}, project, database)["items"].ending == "success"
        return dapu_lab.plugin({"items": task}, f"--haulwork-audit={dapu_lab.url(database)}", project=project)["items"]

    first = night(Task())
    assert first.status == "passed", first.output

    # The first night's row makes this fail in production, though it passes on an empty table.
    migration = "ALTER TABLE {{target_schema}}.{{target_table}} ADD phone text NOT NULL"
    second = night(Task(files={"ver/002.sql": migration}))
    assert second.status == "failed"
    assert "ver/002.sql:1: production lacks the column `phone`" in second.output
    assert "dapu has recorded this file as applied" in second.output

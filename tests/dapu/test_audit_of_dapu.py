"""The audit, on a database that dapu itself has made."""

import pytest
from dapu_lab import Reply, Task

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


@pytest.fixture
def warehouse(dapu_lab):
    """Gives a function for a night of dapu's, one for SQL, and one for the audit."""
    project = dapu_lab.new_project()
    database = dapu_lab.new_database()

    def night(task):
        return dapu_lab.dapu({"items": task}, project, database)["items"].ending

    def sql(statement):
        with dapu_lab.connect(database) as connection:
            connection.execute(statement)

    def audit():
        return dapu_lab.plugin({"items": Task()}, f"--haulwork-audit={dapu_lab.url(database)}", project=project)[
            "items"
        ]

    return night, sql, audit


def test_a_failing_task_is_not_running(warehouse):
    night, _, audit = warehouse
    assert night(Task(replies=[Reply({}, status=404)])) == "failure"
    assert "the task is failing under dapu" in audit().output


@pytest.mark.parametrize(
    ("stop", "said"),
    [
        (
            "INSERT INTO meta.reconf (task_id, task_option, task_newvalue) "
            "VALUES ('items.public.items', 'blacklist', 'yes')",
            "it is blacklisted",
        ),
        ("UPDATE meta.stopper SET paused = 1", "dapu is paused"),
        ("UPDATE meta.registry SET last_end_ts = last_end_ts - interval '9 days'", "finished this task for 9 days"),
    ],
)
def test_a_stopped_task_is_not_running(warehouse, stop, said):
    night, sql, audit = warehouse
    assert night(Task()) == "success"
    sql(stop)
    verdict = audit()
    assert (verdict.status, said in verdict.output) == ("failed", True), verdict.output

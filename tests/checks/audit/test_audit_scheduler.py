"""`not-running`, on tables like dapu's. tests/checks/dapu has the same on dapu's own."""

from pathlib import Path

import pytest
from kit import SIMPLE

from pytest_haulwork.definitions.project import Conf
from pytest_haulwork.rules.dapu.meta import meta_ddl, registration_sql

META = Conf(Path(__file__).parent)  # no conf.yaml is there, so it has dapu's defaults
ITEMS = "shop.public.items"
SOURCE = "shop.public.source"


def ended(ago, task_id=ITEMS):
    return f"UPDATE meta.registry SET last_end_ts = now() - interval '{ago}' WHERE task_id = '{task_id}';"


def job(status, ago, failures=0, task_id=ITEMS):
    columns = "task_id, status, failure_count, created_ts, last_start_ts"
    then = f"now() - interval '{ago}'"
    return f"INSERT INTO meta.agenda ({columns}) VALUES ('{task_id}', {status}, {failures}, {then}, {then});"


def reconf(option, value):
    return f"INSERT INTO meta.reconf (task_id, task_option, task_newvalue) VALUES ('{ITEMS}', '{option}', '{value}');"


@pytest.fixture(autouse=True)
def registered(production):
    production.execute(meta_ddl(META) + registration_sql(META, [ITEMS, SOURCE]))
    production.execute("UPDATE meta.registry SET table_version = 1, actions = '[]', keep_pause = '23 hours'")


@pytest.mark.parametrize(
    ("state", "said"),
    [
        ("UPDATE meta.stopper SET paused = 1", "dapu is paused"),
        ("UPDATE meta.route SET disabled = 'worker'", "its route is disabled"),
        (reconf("blacklist", "YES") + ended("9 days"), "it is blacklisted"),
        (job(1, "3 days") + job(13, "2 hours", 3) + job(0, "1 hour"), "after 3 tries; it last succeeded 3 days ago"),
        (job(0, "1 hour", 1), "its last job has failed"),
        (job(14, "9 hours", 1), "was cut off"),
        (ended("4 days"), "has not finished this task for 4 days, though its `keep_pause` is 23:00:00"),
        ("UPDATE meta.registry SET def_ts = now() - interval '5 days'", "for 5 days"),
        ("UPDATE meta.registry SET synced_until_ts = '2999-01-01'", "watermark, 2999-01-01"),
        ("UPDATE meta.registry SET synced_until_ts = 'infinity'", "watermark, infinity"),
    ],
)
def test_a_task_that_dapu_does_not_run(audit, production, state, said):
    production.execute(state)
    assert audit().fails("audit", said).output.count("[not-running]\n    fix") == 1


@pytest.mark.parametrize(
    "state",
    [
        ended("3 days"),
        ended("20 days") + reconf("keep_pause", "7 days"),
        reconf("blacklist", "no"),
        job(13, "2 days", 3) + job(1, "1 day", 2),
        "UPDATE meta.registry SET synced_until_ts = now() + interval '1 minute'",
    ],
)
def test_a_task_that_runs_is_not_reported(audit, production, state):
    production.execute(state)
    audit().is_quiet()


@pytest.mark.parametrize(
    ("state", "is_late"),
    [
        (ended("30 days") + ended("30 days", SOURCE), False),
        (ended("30 days") + ended("1 hour", SOURCE), True),
        (ended("5 days") + ended("2 days", SOURCE), True),
        (ended("1 day") + ended("1 minute", SOURCE), False),
        (ended("30 days") + ended("1 minute", SOURCE) + job(0, "1 minute"), False),
        (ended("30 days") + ended("1 hour", SOURCE) + job(13, "1 hour", 3, SOURCE), False),
    ],
)
def test_a_task_that_only_depends_starts(audit, production, state, is_late):
    production.execute("UPDATE meta.registry SET (run_morning, run_workhours, run_evening) = (false, false, false)")
    production.execute(state)
    files = {"/routes/shop/public/source/haulwork.yaml": {"actions": []}}
    run = audit(task=SIMPLE | {"depends": [SOURCE]}, files=files)
    assert run["items/haulwork.yaml::audit"] == ("failed" if is_late else "passed")
    assert (f"though {SOURCE}, which starts it" in run.output) == is_late


def test_a_watermark_that_a_time_zone_may_explain_warns(audit, production):
    production.execute("UPDATE meta.registry SET synced_until_ts = now() + interval '3 hours'")
    audit().is_green().says("lies in the future", "time zone")


def test_files_before_upgrade_after_are_not_pending(audit, production):
    production.execute("UPDATE meta.registry SET table_version = 0")
    audit(task=SIMPLE | {"upgrade_after": 1}).is_quiet()

"""A cron job that appended with version 0.2.0 doubles nothing after the upgrade."""

from datetime import UTC, date, datetime
from pathlib import Path

import pytest
from clikit import ITEMS, ends
from kit import reply
from windowkit import APPEND, windowed

from pytest_haulwork.definitions import window

DAYS = "SELECT id / 10 - 58, count(*) FROM items GROUP BY 1"  # of March


def three_records(request):
    number = (date.fromisoformat(request.query["from"]) - date(2026, 1, 1)).days
    return reply([{"id": number * 10 + place} for place in range(3)])


def span(start, end):
    return "--start", f"2026-03-0{start}", "--end", f"2026-03-0{end}"


@pytest.fixture
def night(project, api, run, sql, monkeypatch):
    """Runs the task on a day of March. 0.2.0 last ran on the 3rd."""
    sql(Path(__file__).with_name("left_by_0_2_0.sql").read_text())
    api.routes["*"] = three_records
    project.write(task=windowed(**APPEND), ddl="CREATE TABLE items (id int)")

    def run_on(day, *words):
        class Clock(datetime):
            fromisoformat = datetime.fromisoformat

            @classmethod
            def now(cls, zone):
                return datetime(2026, 3, day, 2, tzinfo=UTC)

        monkeypatch.setattr(window, "datetime", Clock)
        return run(ITEMS, *words)

    return run_on


def test_an_upgrade_between_two_nights(night, sql):
    assert "lacks" not in ends(night(4), 0)
    ends(night(4), 0, "already appended")
    ends(night(6), 0)
    assert sql(DAYS) == [(day, 3) for day in range(1, 6)]


@pytest.mark.parametrize("words", [(), span(1, 2)])
def test_a_window_that_it_has_appended_is_refused_until_that_is_said(night, sql, words):
    ends(night(3, *words), 1, "has those rows from before", "--assume-loaded")
    ends(night(3, "--assume-loaded", *span(1, 3)), 0)
    ends(night(4), 0)
    assert sql(DAYS) == [(1, 3), (2, 3), (3, 3)]


def test_equal_rows_may_be_meant(api, night, sql):
    api.routes["*"] = reply([{"id": 600}])
    ends(night(4), 1, "--forget")
    ends(night(4, "--forget", *span(3, 4)), 0)
    ends(night(4), 0)
    ends(night(5), 0)
    assert sql("SELECT count(*) FROM items WHERE id = 600") == [(3,)]


def test_a_backfill_first_doubles_nothing(night, sql):
    ends(night(4, "--start", "2026-02-28", "--end", "2026-03-01"), 0)
    ends(night(4), 0, "may have appended 2026-03-01 to 2026-03-03", "--assume-loaded")
    assert sql(DAYS) == [(day, 3) for day in range(4)]


@pytest.mark.parametrize("nights_before", [0, 1])
def test_since_is_refused_until_the_rows_are_accounted_for(project, night, sql, nights_before):
    for _ in range(nights_before):
        ends(night(4), 0)
    project.write(task=windowed(keys={"window": {"since": "2026-02-28"}}, **APPEND))
    ends(night(4), 1, "has rows from before", "--assume-loaded")
    ends(night(4, "--assume-loaded", *span(1, 3)), 0)
    ends(night(4), 0)
    assert sql(DAYS) == [(day, 3) for day in range(4)]

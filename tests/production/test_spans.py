from datetime import UTC, datetime, timedelta

from hypothesis import given
from hypothesis import strategies as st

from pytest_haulwork.definitions.window import Length, Window
from pytest_haulwork.production.windows.coverage import Spans

FIRST = datetime(2026, 1, 1, tzinfo=UTC)
PAIRS = st.tuples(st.integers(0, 12), st.integers(0, 12))


def window_of(pair):
    return Window(*(FIRST + timedelta(days=day) for day in sorted(pair)))


def days_of(windows):
    return {day for window in windows for day in range((window.start - FIRST).days, (window.end - FIRST).days)}


@given(st.lists(PAIRS, max_size=5), st.lists(PAIRS, max_size=5))
def test_spans_are_sets_of_moments(first, second):
    left, right = list(map(window_of, first)), list(map(window_of, second))
    assert days_of(Spans(left) | Spans(right)) == days_of(left) | days_of(right)
    assert days_of(Spans(left) & Spans(right)) == days_of(left) & days_of(right)
    assert days_of(Spans(left) - Spans(right)) == days_of(left) - days_of(right)
    shrinking = Spans(left)
    for window in right:
        shrinking.remove(window)
    assert list(shrinking) == list(Spans(left) - Spans(right))


def test_the_last_days_end_at_midnight():
    week = Window.last(Length.parse("7 days"))
    assert (week.end, week.end - week.start) == (Window.previous_day().end, timedelta(days=7))

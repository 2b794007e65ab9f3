from decimal import Decimal

import pytest

from pytest_haulwork.contracts.drift.summary import unfit_types
from pytest_haulwork.contracts.drift.values import ColumnValues, changed_meaning, new_values
from pytest_haulwork.core.findings import Position
from pytest_haulwork.definitions.actions import Column
from pytest_haulwork.definitions.yamlfile import as_if_written


def column(type, name="v", format=None):
    return Column(
        as_if_written({"name": name, "from": "data", "data": name, "type": type, "format": format}, Position(""))
    )


def same_records(type, before, after, format=None):
    pairs = list(zip(before, after, strict=True))
    return ColumnValues(column(type, format=format), before, after, pairs, has_common_keys=True, is_key=False)


def numbers(text):
    return [Decimal(word) for word in text.split()]


def times(*hours, day=1, zone="Z"):
    return [f"2026-03-{day:02}T{hour:02}:00:00{zone}" for hour in hours]


@pytest.mark.parametrize(
    ("type", "before", "after", "said"),
    [
        ("decimal", [995, 250, 0, 70], numbers("9.95 2.5 0 0.7"), "995 → 9.95, a hundredth in 3 of 3 records"),
        ("decimal", ["1.5", "2", "3"], ["1500", "2000", "3000"], "1,000 times as much"),
        ("decimal", ["995", "250", "70"], ["9,95", "2,50", "0,70"], "a hundredth in 3 of 3"),
        ("int", [1000, 2549, 730], [10, 25, 7], "in 3 of 3"),
        ("int", [12, 45, 7, 130, 22, 61], [7, 28, 4, 81, 14, 38], "times as much in 6 of 6"),
        ("decimal", numbers("1.05 0.35 0.19"), numbers("1.69 0.56 0.31"), "1.6 times as much"),
        ("timestamptz", times(3, zone="-05:00") + times(4, 5, zone="-04:00"), times(3, 4, 5), "the same clock time"),
        ("int", [1, 2, 3], [-1, -2, -3], "-1 times as much"),
        ("int", [0, 5, 9], [0, 0, 0], "5 → 0, zero in 3 of 3"),
        ("text", ["a", "b", "c"], ["", "", ""], "empty in 3 of 3"),
        ("timestamptz", times(3, 4, 5), times(1, 2, 3), "2 hours earlier in 3 of 3"),
        ("timestamptz", times(3), times(3, zone=""), "had an offset and now have none"),
        ("text", times(3, zone=""), times(3), "had no offset and now have one"),
        ("text", ["paid", "paid", "paid"], ["PAID", "PAID", "PAID"], "another letter case"),
        ("text", ["FI", "FI", "EE"], ["Finland", "Finland", "Estonia"], '"FI" → "Finland", a new text for each'),
    ],
)
def test_one_rule_explains_the_change(type, before, after, said):
    assert said in changed_meaning(same_records(type, before, after))


@pytest.mark.parametrize(
    ("type", "before", "after"),
    [
        ("decimal", [100, 200, 300], [105, 210, 315]),
        ("int", [4, 9, 20], [400, 31, 22]),
        ("int", [1, 2, 3, 1, 2], [2, 3, 4, 2, 4]),
        ("int", [20, 21, 22], [14, 15, 16]),
        ("decimal", numbers("1 2 3"), numbers("1e-7 9e-8 5e-9")),
        ("int", [1, 1, 1], [2, 2, 2]),
        ("int", [1, 2], [100, 200]),
        ("int", [5, 5, 5], [0, 0, 0]),
        ("bool", [True, False, True], [False, False, False]),
        ("timestamptz", times(3, 4, 5, zone="+02:00"), times(4, 5, 6, zone="+03:00")),
        ("timestamptz", times(3, 4, 5), times(3, 4, 5, day=2)),
        ("timestamptz", times(3, 3, 3), times(5, 5, 5)),
        ("text", ["new", "new", "open"], ["open", "open", "paid"]),
        ("text", ["new", "new", "open"], ["paid", "paid", "paid"]),
        ("text", ["a", "b", "c"], ["x", "y", "z"]),
        ("text", ["v1.0", "v1.0", "v2.0"], ["v1.1", "v1.1", "v2.1"]),
        ("bool", ["true", "true", "false"], ["TRUE", "TRUE", "FALSE"]),
        ("decimal", numbers("1e999 1e-999 3"), numbers("1e-999 1e999 4")),
    ],
)
def test_ordinary_life_is_no_drift(type, before, after):
    assert changed_meaning(same_records(type, before, after)) is None


def test_times_are_read_by_their_format():
    before = [1_700_000_000, 1_700_000_500, 1_700_009_000]
    values = same_records("timestamptz", before, [time + 19_800 for time in before], "epoch")
    assert "5 hours 30 minutes later" in changed_meaning(values)


@pytest.mark.parametrize(
    ("name", "after", "is_drift"),
    [
        ("price", [100, 200, 300, 400, 500], True),
        ("price", [100, 200, 300, 400], False),
        ("price", [10, 20, 80, 400, 500], False),
        ("price", [-1, 200, 300, 400, 500], False),
        ("order_id", [100, 200, 300, 400, 500], False),
    ],
)
def test_the_median_of_other_records(name, after, is_drift):
    values = ColumnValues(column("int", name), [1, 2, 3, 4, 5], after, [], has_common_keys=False, is_key=False)
    assert bool(changed_meaning(values)) == is_drift


def test_the_median_needs_numbers_but_no_type_and_shows_the_ranges():
    def said(before, after):
        return changed_meaning(ColumnValues(column("text"), before, after, [], has_common_keys=False, is_key=False))

    before, after = [1, 2, 3, 4, 5], [100, 200, 300, 400, 5000]
    assert "its range was 1 to 5, and is now 100 to 5,000" in said(before, after)
    assert said(list(map(str, before)), list(map(str, after))) is None


def test_records_that_another_column_pairs_show_their_factor():
    before, after = [1, 2, 3, 4, 5], [100, 200, 300, 400, 500]
    pairs = list(zip(before, after, strict=True))
    values = ColumnValues(column("int"), before, after, pairs, has_common_keys=False, is_key=False)
    assert "100 times as much in 5 of 5" in changed_meaning(values)


def test_only_a_column_of_few_values_lists_new_ones():
    assert new_values(same_records("text", list("aabb"), list("aabc"))) == '"c"'
    assert new_values(same_records("text", list("abde"), list("aabc"))) is None


@pytest.mark.parametrize(
    ("type", "known", "found", "unfit"),
    [
        ("text", {"text"}, {"text", "null", "an object"}, {"an object"}),
        ("text", {"null"}, {"an object"}, set()),
        ("jsonb", {"text"}, {"an object"}, set()),
        ("int", {"a number"}, {"text"}, set()),
        ("int", {"a number"}, {"a boolean"}, {"a boolean"}),
        ("bool", {"a number"}, {"a boolean"}, set()),
    ],
)
def test_the_rule_about_types(type, known, found, unfit):
    assert unfit_types(column(type), known, found, may_be_respelled=True) == unfit

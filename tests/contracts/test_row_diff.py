from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_haulwork.contracts.rows.diff import RowPart, compare_rows

NAMES = ["id", "day", "total"]
rows = st.lists(st.tuples(st.integers(0, 4), st.integers(0, 2), st.none() | st.integers(0, 2)), max_size=8)


def plain_parts(rows):
    parts = [rows[start : start + 1000] for start in range(0, len(rows), 1000)]
    return map(RowPart, parts, parts)


def compare(old, new, *key, **options):
    return compare_rows(NAMES, plain_parts(old), plain_parts(new), key, **options)


@settings(derandomize=True, max_examples=200, database=None)
@given(rows, rows, st.sampled_from([(), ("id",)]))
def test_applying_the_diff_to_the_old_rows_gives_the_new(old, new, key):
    diff = compare(old, new, *key, keep=None)
    gone = Counter([*diff.removed_rows, *(before for before, _ in diff.changed_rows)])
    come = Counter([*diff.added_rows, *(after for _, after in diff.changed_rows)])
    assert (gone, come) == (Counter(old) - Counter(new), Counter(new) - Counter(old))
    assert bool(diff) == (Counter(old) != Counter(new))


def test_all_rows_are_counted_and_a_few_are_kept():
    old = [(number, 1, 30) for number in range(2500)]
    new = [(number, 1, 3000) for number in range(1, 2502)]
    diff = compare(old, new, "id", keep=2)
    assert diff.summary() == "2 rows added, 1 removed, 2,499 changed in total"
    assert diff.examples() == [
        "{id: 1} total: 30 → 3000",
        "{id: 2} total: 30 → 3000",
        "removed {id: 0, day: 1, total: 30}",
    ]


def test_many_rows_without_a_key_are_paired_by_the_columns_that_stay():
    old = [(number, number % 7, 1) for number in range(1000)]
    new = [(number, number % 7, 2) for number in reversed(range(1000))]
    assert compare(old, new).summary() == "1,000 rows changed in total"


def test_rows_with_other_keys_are_not_paired():
    assert compare([(1, 1, 1)], [(2, 1, 1)], "id").summary() == "1 row added, 1 removed"

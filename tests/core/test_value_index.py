"""Known values are found in a text, however many of them there are."""

from hypothesis import given
from hypothesis import strategies as st

from pytest_haulwork.core.escapes import ValueIndex
from pytest_haulwork.core.masking import Secrets

TEXTS = st.text("ab12 -õ", max_size=10)


@given(st.lists(TEXTS.map(lambda text: f"x{text}y"), min_size=1, max_size=5), TEXTS, TEXTS)
def test_a_value_is_found_among_many_as_it_is_among_few(values, before, after):
    few, many = ValueIndex(), ValueIndex()
    for number in range(200):
        many.add(f"other-{number}-value")
    for value in values:
        few.add(value)
        many.add(value)
    text = before + after.join(values).upper() + after
    found = {(start, value) for start, _, value in many.find(text)}
    assert found == {(start, value) for start, _, value in few.find(text)}
    assert {value for _, value in found} == set(values)


def test_each_of_many_secrets_is_masked_even_inside_a_word():
    secrets = Secrets()
    tokens = [f"zq{number}x{number}tok" for number in range(100, 400)] + ["onlyletters"]
    for token in tokens:
        secrets.add(token)
    assert [secrets.mask(f"a{token.upper()}b") for token in tokens] == ["a***b"] * len(tokens)


def test_a_value_that_is_added_by_its_first_word_is_not_found_inside_another():
    index = ValueIndex()
    index.add_by_first_word("rose karu")
    assert list(index.find("Primrose Karu, Rose Karu")) == [(15, 24, "rose karu")]

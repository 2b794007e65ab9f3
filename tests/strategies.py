"""Hypothesis strategies that several tests share."""

from hypothesis import strategies as st

texts = st.text(st.characters(codec="utf-8"), max_size=6) | st.text('\\N\t\n\r",{}. ', max_size=4)
decimals = st.decimals(-1000, 1000, places=2)
scalars = st.none() | st.booleans() | st.integers(-2, 2) | st.integers() | decimals | texts
JSON = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner), max_leaves=8
)

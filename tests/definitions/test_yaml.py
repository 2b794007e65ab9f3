"""Each fast path gives what the plain way gives."""

import yaml
from hypothesis import given
from hypothesis import strategies as st

from pytest_haulwork.definitions.yamlfile import parse_yaml

texts = st.text(st.characters(codec="utf-8"), max_size=6) | st.text('\\N\t\n\r",{}. ', max_size=4)
decimals = st.decimals(-1000, 1000, places=2)
scalars = st.none() | st.booleans() | st.integers(-2, 2) | st.integers() | decimals | texts
values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner), max_leaves=8
)


FORMS = "{}.a|{}.b|{}[0]|{}[-1]|{}[]|{}[*].a|{}[1:]|{}.*|{}[?{}]|({} || {})|({} && {})|(!{})"
FORMS += "|({} == {})|({} != {})|({} > {})"
FORMS += "|[{}, {}]|{{x: {}}}|length({})|not_null({}, {})|sum({})|to_string({})|max_by({}, &a)|abs({})"


@given(
    st.lists(
        st.sampled_from(["NO", "010", "1_0", "12:30", "0x1f", "~", "on", "1e3", "'1'", "a b", "-5", "0o7"]), min_size=1
    )
)
def test_definitions_are_read_as_pyyaml_reads_them(words):
    text = f"base: &b {{k: {words[0]}, j: 1}}\nmerged: {{j: 2, <<: *b}}\nlist:\n" + "".join(
        f"- {word}\n" for word in words
    )
    assert parse_yaml(text, "f", as_dapu=True).value == yaml.safe_load(text)

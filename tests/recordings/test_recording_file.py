"""Each fast path gives what the plain way gives."""

from hypothesis import given
from hypothesis import strategies as st

from pytest_haulwork.core import jsontext
from pytest_haulwork.definitions.yamlfile import parse_yaml
from pytest_haulwork.recordings.file import yaml_lines

texts = st.text(st.characters(codec="utf-8"), max_size=6) | st.text('\\N\t\n\r",{}. ', max_size=4)
decimals = st.decimals(-1000, 1000, places=2)
scalars = st.none() | st.booleans() | st.integers(-2, 2) | st.integers() | decimals | texts
values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner), max_leaves=8
)


FORMS = "{}.a|{}.b|{}[0]|{}[-1]|{}[]|{}[*].a|{}[1:]|{}.*|{}[?{}]|({} || {})|({} && {})|(!{})"
FORMS += "|({} == {})|({} != {})|({} > {})"
FORMS += "|[{}, {}]|{{x: {}}}|length({})|not_null({}, {})|sum({})|to_string({})|max_by({}, &a)|abs({})"


@given(st.dictionaries(texts, st.lists(values, max_size=30) | values))
def test_recordings_read_back_as_written(mapping):
    written = {"fakes": [{"reply": {"json": mapping}}]}
    assert jsontext.frozen(parse_yaml("\n".join(yaml_lines(written)), "f").value) == jsontext.frozen(written)

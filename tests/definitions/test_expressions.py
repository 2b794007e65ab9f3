"""Each fast path gives what the plain way gives."""

from decimal import Decimal

import jmespath
from hypothesis import given, settings
from hypothesis import strategies as st
from jmespath.visitor import Options

from pytest_haulwork.core import jsontext
from pytest_haulwork.definitions import jinja
from pytest_haulwork.definitions.paths import SEARCH_ERRORS, ExactFunctions, json_path
from pytest_haulwork.definitions.templates import template
from pytest_haulwork.http.building import _in_url

texts = st.text(st.characters(codec="utf-8"), max_size=6) | st.text('\\N\t\n\r",{}. ', max_size=4)
decimals = st.decimals(-1000, 1000, places=2)
scalars = st.none() | st.booleans() | st.integers(-2, 2) | st.integers() | decimals | texts
values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner), max_leaves=8
)


FORMS = "{}.a|{}.b|{}[0]|{}[-1]|{}[]|{}[*].a|{}[1:]|{}.*|{}[?{}]|({} || {})|({} && {})|(!{})"
FORMS += "|({} == {})|({} != {})|({} > {})"
FORMS += "|[{}, {}]|{{x: {}}}|length({})|not_null({}, {})|sum({})|to_string({})|max_by({}, &a)|abs({})"
expressions = st.recursive(
    st.sampled_from(["a", "b", "c", "@", "`1`", "'x'", "`true`"]),
    lambda inner: st.builds(
        str.format, st.sampled_from([*FORMS.replace("||", "\0").split("|"), "{} | {}"]), inner, inner
    ),
    max_leaves=5,
).map(lambda text: text.replace("\0", "||"))


@settings(max_examples=600)
@given(expressions, st.dictionaries(st.sampled_from("abc"), values, min_size=2))
def test_compiled_paths_agree_with_the_library(expression, record):
    def result(search):
        try:
            return jsontext.frozen(search())
        except SEARCH_ERRORS:
            return "error"

    plain = result(lambda: jmespath.search(expression, record, Options(custom_functions=ExactFunctions())))
    assert result(lambda: json_path(expression).search(record)) == plain
    assert result(lambda: json_path(expression).search_each([record])[0]) == plain


def test_path_functions_keep_numbers_exact():
    record = {"a": [Decimal("0.1"), Decimal("0.2")], "b": "1.10"}
    found = json_path("[sum(a), a[?@ == `0.1`], to_string(a[0]), to_number(b), type(a[0]), max(a)]").search(record)
    assert jsontext.spaced(found) == '[0.3, [0.1], "0.1", 1.10, "number", 0.2]'


@given(
    st.lists(st.sampled_from(["/a", "{{x}}", "{{ y }}", "}", " ", "?q=", "\n"])).map("".join),
    scalars.filter(lambda v: v is not None),
    texts,
)
def test_plain_templates_agree_with_jinja(text, x, y):
    assert template(text).render({"x": x, "y": y}, str, _in_url) == jinja.render(text, {"x": x, "y": y}, _in_url)

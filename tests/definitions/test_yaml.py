"""Our YAML reader gives the values that dapu's gives."""

import yaml
from hypothesis import given
from hypothesis import strategies as st

from pytest_haulwork.definitions.yamlfile import parse_yaml

SCALARS = ["NO", "010", "1_0", "12:30", "0x1f", "~", "on", "1e3", "'1'", "a b", "-5", "0o7", "&w word", "!!str no"]


@given(st.lists(st.sampled_from(SCALARS), min_size=1, unique=True))
def test_definitions_are_read_as_pyyaml_reads_them(words):
    items = "".join(f"- {word}\n" for word in words[1:])
    text = f"base: &b {{k: {words[0]}, j: 1}}\nmerged: {{j: 2, <<: *b}}\nlist:\n{items}"
    assert parse_yaml(text, "f", as_dapu=True).value == yaml.safe_load(text)

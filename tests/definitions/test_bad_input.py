"""Whatever is done to a file, the outcome is a finding with a position, never a crash."""

import copy
import json
import os
import shutil
from contextlib import closing

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from kit import ROOT, SIMPLE
from mutation import outcomes_of, places

from pytest_haulwork.scenarios.session import Options, Session

ODD = [
    None,
    True,
    0,
    -1,
    10**30,
    1.5,
    "",
    " ",
    "\0",
    "{{",
    "{{ x }}",
    "%A%",
    "../x",
    "/",
    "[",
    "a.b[",
    "2026-01-02",
    "é" * 300,
    [],
    [None],
    [[]],
    {},
    {"a": {}},
    [{}],
]
FILES = [
    "edu/route.yaml",
    "edu/register/programmes/haulwork.yaml",
    "edu/register/school_details/haulwork.yaml",
    "edu/register/school_details/haulwork.test.yaml",
    "edu/register/schools/data/reply.json",
    "crm/route.yaml",
    "crm/openapi.yaml",
    "crm/sales/deals/haulwork.yaml",
    "crm/sales/deals/haulwork.test.yaml",
    "queue/route.yaml",
    "queue/work/requests/haulwork.yaml",
    "queue/work/requests/haulwork.test.yaml",
]


def with_odd_value(text, draw):
    document = json.loads(json.dumps(yaml.safe_load(text), default=str))
    parent, key = draw(st.sampled_from(list(places(document))))
    parent[key] = copy.deepcopy(draw(st.sampled_from(ODD)))
    return json.dumps(document, indent=1, ensure_ascii=False).encode()


def with_odd_bytes(text, draw):
    data, start = text.encode(), draw(st.integers(0, len(text)))
    inserted = draw(
        st.sampled_from(
            [b"", b"\t", b"\n", b"\xff", b"*a", b"&a ", b"!!", b": ", b"- ", b"'", b"<<: ", b"\n---\n", b"? "]
        )
    )
    return data[:start] + inserted + data[start + draw(st.integers(0, 20)) :]


@pytest.mark.parametrize("name", FILES)
def test_mutated_files(tmp_path, server_url, name):
    routes = shutil.copytree(ROOT / "routes", tmp_path / "routes")
    path, text = routes / name, (routes / name).read_text()
    with closing(Session(Options(db=server_url))) as session:

        @settings(max_examples=int(os.environ.get("HAULWORK_MUTATIONS", 50)))
        @given(st.data())
        def check(data):
            path.write_bytes(
                data.draw(st.sampled_from([with_odd_value, with_odd_value, with_odd_bytes]))(text, data.draw)
            )
            for outcome in outcomes_of(session, routes, path):
                for finding in (*outcome.errors, *outcome.warnings):
                    assert not finding.message.startswith("unexpected"), finding
                    assert finding.where.file.startswith(str(routes)), finding
                    assert finding.where.line >= 1

        check()


def test_a_scenarios_key_under_live_is_only_unknown(project):
    run = project.run(task=SIMPLE, test={"live": {"given": 5, "now": 5, "expect": {"error": {"action": "x"}}}})
    run.fails("definition", "unknown key `given` in `live`", "unknown key `now`", "unknown key `expect` in `live`")
    assert "unexpected" not in run.output

"""Projects of any size, for us and for Tavern."""

import json
from pathlib import Path

import yaml

from benchmarks.api import record

DDL = """CREATE TABLE {{target_schema}}.{{target_table}} (
    id bigint NOT NULL, name text, active boolean, price numeric, opened date, note text, address jsonb, tags jsonb,
    CONSTRAINT ak_{{target_table}}_4_uniq UNIQUE (id));
"""
TYPES = dict(zip(record(1), ["int", "text", "bool", "decimal", "date", "text", "jsonb", "jsonb"], strict=True))
HARDER_PATHS = {
    "name": "join(' ', [name, address.city])",
    "active": "price > `100` && active",
    "note": "note || tags[0]",
    "address": "{town: address.city, code: address.zip}",
    "tags": "tags[?@ != 'a']",
}
SCHEMA = {
    "type": "array",
    "items": {
        "type": "object",
        "required": list(TYPES),
        "properties": {
            "id": {"type": "integer", "minimum": 0},
            "name": {"type": "string", "maxLength": 80},
            "price": {"type": "number"},
            "note": {"type": ["string", "null"]},
            "address": {"type": "object", "properties": {"zip": {"type": "string", "pattern": "^[0-9]{5}$"}}},
            "tags": {"type": "array", "items": {"type": "string"}},
        },
    },
}


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if not isinstance(content, str):
        dumper = yaml.CSafeDumper
        content = yaml.dump(json.loads(json.dumps(content)), Dumper=dumper, sort_keys=False, allow_unicode=True)
    path.write_text(content, "utf-8")


def actions(path, *, repeats=0, source=(), origin="data", paths=(), **load):
    fetch = {"do": "restapi", "api_source": {"api": "api", "path": path, **dict(source)}}
    if repeats:
        fetch["repeat"] = [{"params": {"n": number}} for number in range(repeats)]
    else:
        fetch["single_destination"] = {"file": "reply.json"}
    file = {"file": "unprocessed_files.json", "file_is_index": True} if repeats else {"file": "reply.json"}
    cols = [{"name": n, "from": origin, "data": dict(paths).get(n, n), "type": kind} for n, kind in TYPES.items()]
    return {"actions": [fetch, {"do": "json", "origin": file, "pkcols": ["id"], "cols": cols, **load}]}


def project(folder: Path, api, definition, *, tasks=1, ddl=False, test=None):
    write(folder / "pytest.ini", "[pytest]\n")
    write(folder / "routes/bench/route.yaml", {"runner": "haulwork", "api": {"url": api}})
    for number in range(tasks):
        task = folder / f"routes/bench/public/items_{number}"
        write(task / "haulwork.yaml", definition)
        if ddl:
            write(task / "ver/001.sql", DDL)
        if test:
            write(task / "haulwork.test.yaml", test)
    return folder


def fakes(count):
    listed = [{"path": f"/items/{number}", "reply": {"json": record(number)}} for number in range(count)]
    return {"scenarios": {"all": {"fakes": listed, "expect": {"row_count": count}}}}


def tavern_project(folder: Path, api, tests):
    write(folder / "pytest.ini", "[pytest]\n")
    stage = {
        "name": "get",
        "request": {"url": f"{api}/items/1", "method": "GET"},
        "response": {"status_code": 200, "json": record(1)},
    }
    for number in range(tests):
        write(folder / f"tests/test_{number}.tavern.yaml", {"test_name": f"item {number}", "stages": [stage]})
    return folder

"""The example routes, with each key misspelt or removed and each column or path renamed."""

import json
import shutil
from contextlib import closing

import yaml
from kit import ROOT
from mutation import outcomes_of, places

from pytest_haulwork.scenarios.session import Options, Session

RENAMED = {"name", "data", "extract", "path", "file", "records_path", "cursor_path", "api"}
# These tune the run or add a check. Without them, the same records are requested and stored.
TUNING = {"run", "keep_pause", "concurrency", "openapi", "validation", "repeat_index", "mode", "limit", "limit_param"}


def is_harmless(path, document, parent, key, change):
    if change == "misspelt":
        return False
    if (parent is document and key == "name") or parent[key] == "answer.json":  # a label, and a file that nothing reads
        return True
    ddl = "".join(file.read_text() for file in path.parent.glob("ver/*.sql"))
    # The real column converts the text just as well, and the constraint gives the key.
    is_implied = (key == "type" and "from" in parent and ddl) or (key == "pkcols" and "_4_uniq" in ddl)
    return change == "removed" and bool(key in TUNING or is_implied or (key, parent[key]) == ("type", "task"))


def mutants(path, document):
    for index in range(len(list(places(document)))):
        for change in ("misspelt", "removed", "renamed"):
            mutant = json.loads(json.dumps(document))
            parent, key = list(places(mutant))[index]
            value = parent[key]
            if is_harmless(path, mutant, parent, key, change):
                continue
            if change == "renamed" and isinstance(value, str) and (isinstance(key, int) or key in RENAMED):
                parent[key] = value.replace("[]", "") + "x"
            elif change == "misspelt" and isinstance(key, str):
                parent[key + "x"] = parent.pop(key)
            elif change == "removed" and isinstance(key, str):
                del parent[key]
            else:
                continue
            yield f"{key}: {json.dumps(value)[:40]} {change}", mutant


def is_alarm(outcome):
    """What fails under --haulwork-strict."""
    return bool(outcome.errors or outcome.warnings or outcome.tolerated)


def survivors(routes, session):
    names, total = [], 0
    for path in sorted([*routes.rglob("haulwork.yaml"), *routes.rglob("route.yaml")]):
        text = path.read_text()
        for name, mutant in mutants(path, yaml.safe_load(text)):
            path.write_text(json.dumps(mutant, indent=1))
            total += 1
            with closing(outcomes_of(session, routes, path)) as outcomes:
                if not any(map(is_alarm, outcomes)):
                    names.append(f"{path.relative_to(routes)}: {name}")
        path.write_text(text)
    return names, total


def test_harmful_mutants_are_caught(tmp_path, server_url):
    routes = shutil.copytree(ROOT / "routes", tmp_path / "routes")
    with closing(Session(Options(db=server_url))) as session:
        assert not any(map(is_alarm, outcomes_of(session, routes, routes / "any")))
        names, total = survivors(routes, session)
    print(f"{total - len(names)} of {total} caught. Survivors:", *names, sep="\n")
    assert 1 - len(names) / total >= 0.95

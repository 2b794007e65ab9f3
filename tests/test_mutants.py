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
            harmless = is_harmless(path, mutant, parent, key, change)
            if change == "renamed" and isinstance(value, str) and (isinstance(key, int) or key in RENAMED):
                parent[key] = value.replace("[]", "") + "x"
            elif change == "misspelt" and isinstance(key, str):
                parent[key + "x"] = parent.pop(key)
            elif change == "removed" and isinstance(key, str):
                del parent[key]
            else:
                continue
            yield f"{key}: {json.dumps(value)[:40]} {change}", mutant, harmless


def is_alarm(outcome):
    """What fails under --haulwork-strict."""
    return bool(outcome.errors or outcome.warnings or outcome.tolerated)


def verdicts(routes, session):
    """Each mutant's name, whether it is harmless, and whether it is caught."""
    for path in sorted([*routes.rglob("haulwork.yaml"), *routes.rglob("route.yaml")]):
        text = path.read_text()
        for name, mutant, harmless in mutants(path, yaml.safe_load(text)):
            path.write_text(json.dumps(mutant, indent=1))
            with closing(outcomes_of(session, routes, path)) as outcomes:
                yield f"{path.relative_to(routes)}: {name}", harmless, any(map(is_alarm, outcomes))
        path.write_text(text)


def test_harmful_mutants_are_caught(tmp_path, server_url):
    routes = shutil.copytree(ROOT / "routes", tmp_path / "routes")
    with closing(Session(Options(db=server_url))) as session:
        assert not any(map(is_alarm, outcomes_of(session, routes, routes / "any")))
        every = list(verdicts(routes, session))
    harmful = [(name, caught) for name, harmless, caught in every if not harmless]
    survivors = [name for name, caught in harmful if not caught]
    print(f"{sum(caught for _, _, caught in every)} of all {len(every)} caught")
    print(f"{len(harmful) - len(survivors)} of {len(harmful)} harmful ones caught. Survivors:", *survivors, sep="\n")
    assert len(survivors) / len(harmful) <= 0.05

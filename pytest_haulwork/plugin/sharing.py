"""Under xdist, a live scenario's items may land on several workers, but its requests are sent once."""

from collections.abc import Callable
from pathlib import Path

import msgspec
import pytest

from pytest_haulwork.actions.outcome import Outcome

Outcomes = dict[str, Outcome]


def once_among_workers(config: pytest.Config, key: str, run: Callable[[], Outcomes]) -> Outcomes:
    shared = getattr(config, "workerinput", {}).get("haulwork_folder")
    if shared is None:
        return run()
    import hashlib

    from pytest_haulwork.core.locks import locked_folder

    folder = Path(shared, hashlib.sha256(key.encode(errors="replace")).hexdigest())
    stored = folder / "outcomes.json"
    with locked_folder(folder):
        if not stored.exists():
            stored.write_bytes(msgspec.json.encode(run()))
        return msgspec.json.decode(stored.read_bytes(), type=Outcomes)

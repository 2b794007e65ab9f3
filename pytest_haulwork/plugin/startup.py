"""Getting to the first task quickly."""

import gc
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder

import pytest

_has_started = False


def speed_up(config: pytest.Config) -> None:
    """Once a process, because each freeze also keeps the garbage of any pytest run before it."""
    global _has_started
    if _has_started:
        return
    _has_started = True
    sys.meta_path.insert(0, _OwnModules())
    if gc.isenabled():
        gc.disable()  # what collection builds lives until the run ends
        config.add_cleanup(gc.enable)
        config.pluginmanager.register(_ResumeCollector())


class _OwnModules:
    """pytest rewrites the asserts of a plugin's modules, and does so on every run where it cannot cache bytecode."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, path) if name.startswith("pytest_haulwork.") else None


class _ResumeCollector:
    def pytest_collection_finish(self) -> None:
        gc.freeze()
        gc.enable()

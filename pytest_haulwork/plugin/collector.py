"""Python's cycle collector rests while tasks are collected: what is built then lives until the run ends."""

import gc

import pytest

_has_paused = False


def pause(config: pytest.Config) -> None:
    """Once a process, because each freeze also keeps the garbage of any pytest run before it."""
    global _has_paused
    if not _has_paused and gc.isenabled():
        _has_paused = True
        gc.disable()
        config.add_cleanup(gc.enable)
        config.pluginmanager.register(_Resume())


class _Resume:
    def pytest_collection_finish(self) -> None:
        gc.freeze()
        gc.enable()

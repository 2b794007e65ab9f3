"""Shortcuts that make a run start and end sooner, and that no other test can notice."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import pytest

_PACKAGE = "pytest_haulwork."
_PLUGIN_NAME = "haulwork-startup"
_OBJECTS_BETWEEN_SEARCHES = 50_000


def speed_up(config: pytest.Config) -> None:
    """Register the shortcuts, unless that is done."""
    if not config.pluginmanager.has_plugin(_PLUGIN_NAME):
        config.pluginmanager.register(_Shortcuts(), _PLUGIN_NAME)


@contextmanager
def plain_imports() -> Iterator[None]:
    """Import our modules and libraries from Python's own bytecode, past pytest's assertion rewriter.

    That would compile ours again in each fresh CI job, as it does any plugin's, and it slows every other import.
    """
    finders = sys.meta_path
    rewriters = [finder for finder in finders if hasattr(finder, "mark_rewrite")]
    others = [finder for finder in finders if finder not in rewriters]
    sys.meta_path = list(others)  # a list of its own, because another thread may be walking the old one
    try:
        yield
    finally:
        if sys.meta_path != others:  # a library has added its own
            finders[:] = [*rewriters, *sys.meta_path]
        sys.meta_path = finders


class _Shortcuts:
    """Lets Python search for garbage less often."""

    def __init__(self) -> None:
        self._has_frozen = False
        # Importing and collecting make little garbage, so it is seldom searched for.
        self._thresholds = gc.get_threshold()
        if 0 < self._thresholds[0] < _OBJECTS_BETWEEN_SEARCHES:
            gc.set_threshold(_OBJECTS_BETWEEN_SEARCHES)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """Keep what was collected out of the searches for garbage, which are a fifth of a short run.

        That is done only in a run with no code of the user's, which might wait for an object to be freed.
        """
        plugins = session.config.pluginmanager.list_name_plugin()
        has_conftest = any(name.endswith("conftest.py") for name, _ in plugins)
        has_other_tests = any(not type(item).__module__.startswith(_PACKAGE) for item in session.items)
        if has_conftest or has_other_tests or gc.get_freeze_count():
            self._restore_thresholds()
            return
        self._has_frozen = True
        gc.freeze()

    def pytest_sessionfinish(self) -> None:
        if self._has_frozen:
            gc.freeze()
            atexit.register(gc.freeze)  # the interpreter searches once more as it exits

    def undo(self) -> None:
        """Put the garbage collector back as it was, since the process may go on after `pytest.main`."""
        self._restore_thresholds()
        if self._has_frozen:
            gc.unfreeze()

    def _restore_thresholds(self) -> None:
        if gc.get_threshold()[0] == _OBJECTS_BETWEEN_SEARCHES:  # else the user's code has set its own
            gc.set_threshold(*self._thresholds)

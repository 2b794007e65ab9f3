"""How the process meets its surroundings: the logger `haulwork`, the variable `CI`, and SIGTERM."""

import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

LOGGER = logging.getLogger("haulwork")  # ask `isEnabledFor` first, so that a line costs nothing while it is off


def is_in_ci() -> bool:
    return os.environ.get("CI", "").lower() not in ("", "0", "false")


@contextmanager
def sigterm_as_interrupt() -> Iterator[None]:
    """Make SIGTERM raise KeyboardInterrupt, unless somebody else has set a handler for it."""
    is_ours = threading.current_thread() is threading.main_thread()
    if not is_ours or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGTERM) is signal.default_int_handler:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

"""A line on the terminal that shows long work going on."""

import shutil
import time
from collections.abc import Callable


class ProgressLine:
    """Shows progress after the cursor and erases it again, so that what the line held stays."""

    def __init__(self, write: Callable[[str], None], quiet_seconds: float = 0.5) -> None:
        self._write = write
        self._quiet_seconds = quiet_seconds
        self._due = 0.0
        self._shown = 0
        self._label = ""

    def start(self, label: str) -> None:
        """Begin a new piece of work. Nothing is shown if it ends within the quiet seconds."""
        self._label = label
        self._due = time.monotonic() + self._quiet_seconds

    def __call__(self, text: str) -> None:
        if (now := time.monotonic()) >= self._due:
            self._due = now + 0.1
            width = shutil.get_terminal_size().columns - 1  # a line that wraps cannot be erased
            self._replace(f" {self._label} {text}"[:width])

    def clear(self) -> None:
        if self._shown:
            self._replace("")

    def _replace(self, text: str) -> None:
        self._write("\b" * self._shown + "\x1b[K" + text)
        self._shown = len(text)

"""What plain templates and Jinja's have in common."""

from collections.abc import Callable
from typing import Any

from pytest_haulwork.core import jsontext

Escape = Callable[[str], str]

_GIVE_A_VALUE = "give it a value, or a default as in {{ x | default('a', true) }}"


class TemplateError(ValueError):
    """A template is invalid or cannot be filled. It carries the remedy."""

    def __init__(self, message: str, remedy: str = _GIVE_A_VALUE) -> None:
        super().__init__(message)
        self.remedy = remedy


def value_as_text(value: Any, name: str = "a value") -> str:
    """Return a value as a template writes it. Raises TemplateError for null."""
    if value is None:
        raise TemplateError(f"{name} is null")
    return jsontext.as_text(value)

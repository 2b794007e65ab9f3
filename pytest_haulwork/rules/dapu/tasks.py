"""Moved to names.py."""

from pytest_haulwork.rules.dapu.names import needs_quotes

__all__ = ["needs_quotes"]

"""The haulwork command."""

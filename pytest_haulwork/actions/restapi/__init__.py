"""The restapi action."""

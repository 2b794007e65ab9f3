"""git and the base."""

"""One scenario from start to end."""

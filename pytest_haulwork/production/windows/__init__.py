"""Which windows each task has loaded, and which it should load next."""

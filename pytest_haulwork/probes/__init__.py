"""A task's items. Each one beyond a scenario's steps has a module."""

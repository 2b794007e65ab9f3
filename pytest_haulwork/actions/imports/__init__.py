"""The export and excel actions."""

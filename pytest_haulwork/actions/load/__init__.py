"""The json action, and what any load of records shares."""

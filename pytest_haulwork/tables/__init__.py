"""Value conversion, the in-process table, and PostgreSQL."""

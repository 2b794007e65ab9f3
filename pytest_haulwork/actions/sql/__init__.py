"""The actions that are SQL: runsql, shadow and history."""

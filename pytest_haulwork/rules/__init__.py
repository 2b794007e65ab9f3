"""The gate: every rule's code and level, and the rules that a task's files alone decide."""

"""The keys of the actions that are SQL: runsql, shadow and history."""

from pytest_haulwork.definitions.keys.parts import file_names, mapping_of, names, text

# In the order in which they run.
SHADOW_STEPS = {
    "before": "SQL to run before the query.",
    "update": "SQL that changes the new rows, in {{target_table_shadow}}.",
    "hash_before": "SQL to run before the new rows are compared with the old.",
    "hash_after": "SQL to run after they are compared.",
    "afternew": "SQL to run when the table was replaced, such as its indexes and views.",
    "afterold": "SQL to run when the table was left as it was.",
    "after": "SQL to run last, either way.",
}
_STEP_TYPES = {"type": ["string", "array", "null"], "minItems": 0}

RUNSQL = mapping_of(
    "Run SQL files.",
    "file",
    do={},
    file=file_names("One file or a list."),
    key_columns=names("Fills {{key_columns}}."),
    data_columns=names("Fills {{data_columns}}."),
)
SHADOW = mapping_of(
    "Rebuild the table from a query.",
    "input",
    do={},
    input=file_names("The file with the query."),
    pkcol=names("The key. With it, a table whose rows have not changed is left as it is."),
    **{step: file_names(about) | _STEP_TYPES for step, about in SHADOW_STEPS.items()},
)
HISTORY = mapping_of(
    "Keep every version of another table's rows.",
    do={},
    imp=text("The table with today's rows; in the task's schema unless it names one."),
    curr=text("Another name for `imp`."),
    key_columns=names("The key columns to copy."),
    data_columns=names("The other columns to copy."),
)

"""The keys of the project's own files, which dapu reads."""

from pytest_haulwork.definitions.keys.parts import list_of, mapping_of, plain_name, text

CHANGES = {
    "type": "object",
    "required": ["files"],
    "properties": {"files": list_of("In order.", mapping_of("A step.", "file", file=text("SQL."), remarks={}))},
}
AGENTS = {"type": ["object", "null"]}
# dapu writes both names into SQL unquoted.
CONF = {
    "type": ["object", "null"],
    "properties": {
        "DAPU_SCHEMA": plain_name("The schema of dapu's own tables."),
        "DAPU_PREFIX": plain_name("What the names of dapu's own tables start with.", or_empty=True),
    },
}

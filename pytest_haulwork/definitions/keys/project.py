"""The keys of the project's own files, which dapu reads."""

from pytest_haulwork.definitions.keys.parts import list_of, mapping_of, text

CHANGES = {
    "type": "object",
    "required": ["files"],
    "properties": {"files": list_of("In order.", mapping_of("A step.", "file", file=text("SQL."), remarks={}))},
}
AGENTS = {"type": ["object", "null"]}

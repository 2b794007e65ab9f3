"""The keys of haulwork.yaml."""

from pytest_haulwork.definitions.keys.jsonload import JSON
from pytest_haulwork.definitions.keys.parts import (
    Schema,
    count,
    document,
    file_names,
    list_of,
    mapping_of,
    names,
    pointer,
    text,
    typed,
    when,
)
from pytest_haulwork.definitions.keys.restapi import RESTAPI

ACTIONS_NOT_RUN = ("export", "excel", "stream", "shadow", "history")
ACTIONS: dict[str, Schema] = {
    "restapi": RESTAPI,
    "json": JSON,
    "runsql": mapping_of(
        "Run SQL files.",
        "file",
        do={},
        file=file_names("One file or a list."),
        key_columns=names("Fills {{key_columns}}."),
        data_columns=names("Fills {{data_columns}}."),
    ),
    "filecopy": mapping_of(
        "Copy a file.",
        "origin",
        do={},
        origin=pointer("The file to copy.", "file"),
        destination=pointer("Where to; the same name in this task by default."),
    ),
}
BUILT_IN_ACTIONS = tuple(ACTIONS)
_FLAG = typed("boolean string integer", "Whether dapu may start the task at this time of day.")
DEFINITION = document(
    "haulwork.yaml",
    mapping_of(
        "A task that loads one table.",
        "actions",
        actions=list_of(
            "What the task does, in order.",
            {
                "type": "object",
                "required": ["do"],
                "properties": {"do": text("The action.", examples=[*ACTIONS, *ACTIONS_NOT_RUN])},
                "allOf": [when("do", [name], schema) for name, schema in ACTIONS.items()],
            },
        ),
        status={"description": "Anything but `active` skips the task.", "examples": ["active", "draft", "old"]},
        depends=names("Ids of the tasks that come first."),
        run=mapping_of(
            "When dapu runs the task.",
            keep_pause=text("The least time between runs, as a PostgreSQL interval."),
            morning=_FLAG,
            workhours=_FLAG,
            evening=_FLAG,
            priority=typed("integer", "The priority class."),
        ),
        upgrade=count("The last ver/ number to apply."),
        upgrade_after=count("The ver/ number that production's table already has."),
        upgrade_nondata=list_of("ver/ numbers that change no data.", {"type": "integer"}),
    ),
)

"""The schema of each kind of file, with the keys of test files, recordings and the project's own files."""

from pytest_haulwork.definitions.keys.parts import (
    Schema,
    choice,
    count,
    document,
    file_names,
    list_of,
    mapping_of,
    names,
    plain_name,
    text,
    typed,
)
from pytest_haulwork.definitions.keys.task import DEFINITION, HEADERS, METHOD, QUERY_VALUES, ROUTE
from pytest_haulwork.definitions.window import LENGTH_FORM, LENGTH_PATTERN

CONTRACT = mapping_of(
    "What must be true of the table and the replies, in every scenario and in live runs.",
    response_schema=typed(
        "object string array",
        "JSON Schema, a file or inline; a list gives one per restapi action.",
        items={"type": ["object", "string", "null"]},
    ),
    min_rows=count("The fewest rows that the table may have; 1 by default."),
    max_rows=count("The most rows that the table may have."),
    optional=names("Columns whose path may be absent from every record."),
    not_null=names("Columns that must not hold NULL."),
    unique=list_of("Columns, or lists of them, without duplicates.", file_names("A column or a list.")),
    accepted_values=typed(
        "object null", "For each column, the values that it may hold.", additionalProperties={"type": "array"}
    ),
    references=typed(
        "object null",
        "For each column, the column of another table in which its values must exist.",
        additionalProperties=text("As in `shop.raw.customers.id`."),
    ),
    sql=file_names("Queries that must return no row.") | {"minItems": 0},
    odcs=text("A file in the Open Data Contract Standard 3 that the table keeps to."),
    fresh=mapping_of(
        "In the audit, how old the newest row may be.",
        "column",
        "within",
        column=text("A date or timestamp column."),
        within=text("An interval, such as `26 hours` or `2 days`."),
    ),
)

_REPLY = mapping_of(
    "What the fake answers.",
    status=count("The HTTP status; 200 by default.", 100) | {"maximum": 599},
    headers=typed("object null", "The reply's headers.", additionalProperties=QUERY_VALUES),
    json={"description": "The body, as JSON."},
    file=text("A file that holds the body."),
    text=typed("string", "The body, as text."),
    error=choice("Fail instead of answering.", "timeout", "connection"),
)
FAKE = mapping_of(
    "A request and its reply. A request matches if it agrees with every key that is listed.",
    "reply",
    path=typed("string", "As in `api_source`, or a whole URL. {name} matches one segment."),
    api=text("The alias."),
    method=METHOD,
    query=typed("object null", "Values in the query string.", additionalProperties=QUERY_VALUES),
    headers=HEADERS,
    json={"description": "Values in the JSON body."},
    form=typed("object null", "Values in the form.", additionalProperties=QUERY_VALUES),
    reply=_REPLY | {"type": ["object", "array"], "items": _REPLY | {"type": "object"}, "minItems": 1},
)
RECORDED_FAKE = FAKE | {
    "properties": FAKE["properties"]
    | {
        "restapi": count("The number of the restapi action that sent the request, from 1.", 1),
        "base": typed("string", "The alias's `url`. With it, the request may have nothing that is not listed."),
        "body": typed("string", "A body that is neither JSON nor a form."),
        "hidden": typed("array", "The parts of the request whose values are not stored.", items={"type": "string"}),
    }
}

RECORDING_FORMAT = 4  # format 1 lacks `queried` and `redacted`, 2 a fake's `base`, and 3 `recorded_at`
_STAGE: dict[str, Schema] = {
    "window": mapping_of(
        "The run's window: `start` and `end` in ISO 8601, or `last`.",
        start=text("From."),
        end=text("Until."),
        last=text("A length such as `7 days`. The window ends at the last midnight in UTC."),
    ),
    "setup": file_names("SQL files that run after ver/ and `given`.") | {"minItems": 0},
    "files": typed("object null", "Files to place, each with its source.", additionalProperties=text("A file.")),
}
_MARK = {
    **mapping_of("A mark's name, or one with its reason.", xfail=text("Why it fails."), skip=text("Why it is off.")),
    "type": ["string", "object"],
    "pattern": "^[A-Za-z][A-Za-z0-9_]*$",
    "patternErrorMessage": "a mark's name, of letters, digits and _",
}
_SCENARIO = mapping_of(
    "One run against fakes.",
    marks=list_of("pytest's marks, as in `[slow, {xfail: reason}]`.", _MARK),
    given=file_names("Tasks, or `task::scenario`, that run first on the same database.") | {"minItems": 0},
    env=typed("object null", "Variables' values.", additionalProperties={"type": ["string", "number", "boolean"]}),
    now=text("The time that the task's SQL sees, and that the default window counts back from, in ISO 8601."),
    source=file_names("SQL files that run on an export's source database before the task.") | {"minItems": 0},
    source_rows=typed("array string", "What an export's query returns, or a file of that.", items={"type": "object"}),
    fakes=list_of("The API's replies. The first fake that matches a request answers it.", FAKE),
    made_up=text("A checksum of the replies that `haulwork init` wrote. They count as made up while it matches."),
    expect=mapping_of(
        "What must hold afterwards.",
        rows=typed("array string", "The whole table, or a .json, .yaml or .csv file.", items={"type": "object"}),
        row_count=count("Rows in the table."),
        requests=count("Requests sent, attempts included."),
        failed_params=typed("array", "Exactly the params that fail.", items={"type": "object"}),
        error=mapping_of(
            "The action that must fail.",
            "action",
            action=count("Its number, from 1.", 1),
            match=typed("string integer", "Text, or a regular expression, that the failure holds."),
        ),
    ),
    **_STAGE,
)
_IGNORE = names("Codes of the rules to switch off.")
TEST = document(
    "haulwork.test.yaml",
    mapping_of(
        "A task's contract and scenarios.",
        ignore=_IGNORE,
        contract=CONTRACT,
        live=mapping_of(
            "Settings for tests against the real API.",
            allow=list_of("Methods other than GET that may be sent.", METHOD),
            redact=names("Fields that recordings replace with stand-ins."),
            keep=names("Fields that recordings keep, though they look personal."),
            max_age=text("How old the recording may be.", pattern=LENGTH_PATTERN, patternErrorMessage=LENGTH_FORM),
            skip=typed("boolean", "Keep the task offline."),
            **_STAGE,
        ),
        scenarios=typed("object null", "Scenarios by name.", additionalProperties=_SCENARIO),
    ),
)
RECORDING = mapping_of(
    "The scenario `recorded`.",
    "format",
    format=count("The format's version.", 1),
    recorded_at=text("When the live run began, in ISO 8601."),
    limit=count("The repeats and pages that were sampled."),
    redacted=names("Fields that hold stand-ins, beside those of `live.redact`."),
    sparse=names("Fields that only some records of an earlier recording had."),
    queried=list_of(
        "What each `repeat_sql` found among the rows of other tasks.",
        mapping_of(
            "One query.",
            "restapi",
            "params",
            restapi=count("The number of the restapi action, from 1.", 1),
            sql=text("A digest of the query, without its comments and white space."),
            params=typed("array", "One mapping of params for each row.", items={"type": "object"}),
        ),
    ),
    **_SCENARIO["properties"] | {"fakes": list_of("The replies.", RECORDED_FAKE)},
)

PROJECT_TEST = mapping_of(
    "Test settings for every task.",
    ignore=names("Codes of the rules to switch off."),
    setup=file_names("SQL files that stand for what a DBA did. Only they run as a superuser.") | {"minItems": 0},
    sources=typed(
        "object null",
        "The databases that exports read, by the route's alias.",
        additionalProperties=file_names("SQL files that build it, such as the output of pg_dump."),
    ),
    postgres=mapping_of(
        "What production runs.",
        version=count("PostgreSQL's major version, such as 15.", 9),
        locale=text(
            "How the database sorts text, such as `en-US`, `et_EE.UTF-8` or `C`.",
            pattern=r"^[A-Za-z][A-Za-z0-9_.@=;-]*$",
            patternErrorMessage="a locale's name, such as en-US",
        ),
    ),
)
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

BY_NAME: dict[str, Schema] = {
    "definition": DEFINITION,
    "route": ROUTE,
    "test": TEST,
    "project": PROJECT_TEST,
    "recording": RECORDING,
    "changes": CHANGES,
    "agents": AGENTS,
    "conf": CONF,
    "fake": FAKE,
}

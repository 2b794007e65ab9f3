"""The JSON Schemas of users' files: what the gate checks and `haulwork schema` prints.

The functions at the top build them. Their `about` becomes a schema's description.
"""

from typing import Any

from pytest_haulwork.definitions.pagination import TYPES
from pytest_haulwork.definitions.window import LENGTH_FORM, LENGTH_PATTERN

Schema = dict[str, Any]

_DRAFT = "http://json-schema.org/draft-07/schema#"

ROUTE_SCALARS = ("name", "type", "alias", "runner")
AUTH_KEYS = {
    "public": (),
    "none": (),
    "basic": ("username", "password"),
    "bearer": ("token",),
    "token": ("token",),
    "bearer_token": ("token",),
    "api_key": ("name", "value"),
    "oauth2": ("token_url", "client_id"),
    "session": ("login",),
}
_SECONDS = {"exclusiveMinimum": 0, "maximum": 86_400}

# haulwork.yaml

_STATUS = {"type": "integer", "minimum": 200, "maximum": 599}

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

# dapu's own examples show these keys, but its code never reads them.
_NEVER_READ = {"description": "Has no effect."}
_SOME = {"type": "array", "minItems": 1}

STATUSES = ("active", "draft", "old")
PARTS_OF_THE_DAY = ("morning", "workhours", "evening")

RECORDING_FORMAT = 4  # format 1 lacks `queried` and `redacted`, 2 a fake's `base`, and 3 `recorded_at`


def mapping_of(about: str, *required: str, **properties: Schema) -> Schema:
    """Describe a mapping with only these keys. A trailing _ lets a key be a Python keyword, as in `in_`."""
    return {
        "description": about,
        "type": "object" if required else ["object", "null"],
        "required": list(required),
        "properties": {name.removesuffix("_"): schema for name, schema in properties.items()},
        "patternProperties": {"^x-": {}},
        "additionalProperties": False,
    }


def typed(types: str, about: str, **more: Any) -> Schema:
    """Describe a value of any of `types`, which are separated by spaces."""
    return {"description": about, "type": types.split() if " " in types else types, **more}


def text(about: str, **more: Any) -> Schema:
    return typed("string", about, minLength=1, **more)


def plain_name(about: str, *, or_empty: bool = False) -> Schema:
    """Describe a name that SQL takes without quotes."""
    name = r"[A-Za-z_\u0080-\uffff][A-Za-z0-9_$\u0080-\uffff]*"
    repeats = "?" if or_empty else ""
    form = "a name of letters, digits and _ that starts with no digit"
    return typed("string", about, pattern=f"^ *({name}){repeats} *$", patternErrorMessage=form)


def count(about: str, minimum: int = 0) -> Schema:
    return typed("integer", about, minimum=minimum)


def choice(about: str, *values: Any) -> Schema:
    return {"description": about, "enum": list(values)}


def list_of(about: str, items: Schema, **more: Any) -> Schema:
    """Describe a list of `items`, which may be left empty."""
    return typed("array null", about, items=items, **more)


def names(about: str) -> Schema:
    return list_of(about, {"type": "string", "minLength": 1})


def file_names(about: str) -> Schema:
    """Describe one file's name, or a list of at least one."""
    return typed("string array", about, minLength=1, minItems=1, items={"type": "string", "minLength": 1})


def when(key: str, values: list[str], then: Schema) -> Schema:
    """Return a schema that applies `then` to a mapping whose `key` has one of `values`."""
    return {"if": {"type": "object", "required": [key], "properties": {key: {"enum": values}}}, "then": then}


def any_case(*words: str) -> list[str]:
    """Return the words as they are, and in lower, upper and title case."""
    forms = list(words)
    for change in (str.lower, str.upper, str.title):
        forms += map(change, words)
    return list(dict.fromkeys(forms))


def pointer(about: str, *required: str, **more: Schema) -> Schema:
    """Describe a mapping that names a file by `type`, `dir` and `file`."""
    keys = mapping_of(
        about,
        *required,
        type=choice("`task` (default) for a task's folder, `fs` for any folder.", "task", "fs"),
        dir=text("Another task's id, or with `type: fs` a folder."),
        file=text("The file's name."),
        **more,
    )
    return keys | when("type", ["fs"], {"required": ["dir"]})


# route.yaml, and what an alias shares with a request

SCALAR = {"type": ["string", "number", "boolean", "null"]}


METHOD = choice("The HTTP method; GET by default.", *any_case("GET", "POST", "PUT", "PATCH", "DELETE"))
HEADERS = typed("object null", "Headers by name.", additionalProperties=SCALAR)
QUERY_VALUES = {"type": [*SCALAR["type"], "array"], "items": SCALAR}
PATH = typed("string null", "Joined to the alias's `url` with one slash.")
REQUEST: dict[str, Schema] = {
    "method": METHOD,
    "params": typed("object string null", "The query string's values.", additionalProperties=QUERY_VALUES),
    "headers": HEADERS,
    "body": typed("object array string null", "Text as it is; a mapping as JSON or a form, by Content-Type."),
    "timeout": mapping_of(
        "Seconds to wait (30 by default), or a mapping with `connect` and `read`.",
        connect=typed("number", "Seconds to connect.", **_SECONDS),
        read=typed("number", "Seconds to wait for data.", **_SECONDS),
    )
    | {"type": ["number", "object"], **_SECONDS},
    "retry": count("Further attempts after a timeout, a lost connection, 429, 500, 502, 503 or 504.")
    | {"maximum": 1000},
    "retry_on": typed("array", "More statuses to retry.", items={"type": "integer", "minimum": 100, "maximum": 599}),
    "error_path": text("JMESPath to an error in a 2xx reply. A value there fails the request."),
}
OPENAPI = mapping_of(
    "An OpenAPI document that replies must keep to.",
    file=text("The document's path, relative to this file."),
    url=text("The document's URL. It is fetched only in live runs."),
    validation=choice("What a mismatch does; `warn` by default.", "warn", "error", "off", False),
    operation_id=text("The operation, where the path does not tell."),
)
_CREDENTIAL = typed("string number", "Write a secret as %VARIABLE%.")
_AUTH_METHOD = text("How to authenticate; `public` by default.", examples=list(AUTH_KEYS))
_AUTH = mapping_of(
    "How requests are authenticated.",
    method=_AUTH_METHOD,
    **dict.fromkeys(["username", "password", "token", "value", "client_id", "client_secret"], _CREDENTIAL),
    refresh_token=typed("string number", "For OAuth2's refresh grant. Write it as %VARIABLE%."),
    name=text("The API key's header or parameter."),
    in_=choice("Where an API key (`header` by default) or OAuth2's client (`body`) goes.", "header", "query", "body"),
    token_url=text("Where OAuth2 tokens are issued."),
    scope=typed("string array", "The OAuth2 scope.", items={"type": "string"}),
    login=mapping_of("The request that opens a session.", api=text("Another alias."), path=PATH, **REQUEST)
    | {"type": "object"},
    token_path=text("JMESPath to the bearer token in the login's reply."),
    token_header=text("The header that takes that token; `Authorization` by default."),
    token_prefix=typed("string", "What stands before the token in that header; `Bearer` by default."),
)
_ALIAS = mapping_of(
    "An API that actions name in `api_source.api`.",
    "url",
    url=text("The API's root URL."),
    auth={
        "type": ["object", "null"],
        "properties": _AUTH["properties"],
        # A plugin's method may have keys of its own.
        "if": {"properties": {"method": {"enum": any_case(*AUTH_KEYS)}}},
        "then": _AUTH | {"properties": {name: {} for name in _AUTH["properties"]}},
        "allOf": [when("method", any_case(name), {"required": list(keys)}) for name, keys in AUTH_KEYS.items()]
        + [
            when("method", any_case(name), {"properties": {"in": {"enum": places}}})
            for name, places in {"api_key": ["header", "query"], "oauth2": ["body", "header"]}.items()
        ],
    },
    openapi=OPENAPI,
    **REQUEST,
)
ROUTE: Schema = {
    "$schema": _DRAFT,
    "title": "route.yaml",
    "type": ["object", "null"],
    "properties": {
        name: {"if": {"type": "object"}, "then": _ALIAS, "else": scalar}
        for name, scalar in {
            "name": typed("string", "The route's name for people."),
            "type": typed("string", "The kind of source, for dapu."),
            "alias": typed("string", "The source database's profile, for dapu."),
            "runner": choice("What loads this route in production; `dapu` by default.", "dapu", "haulwork"),
        }.items()
    },
    "patternProperties": {"^x-": {}},
    "additionalProperties": _ALIAS,
}
_KEYS_OF_TYPES = {
    name: count(key.about) if key.is_count else text(key.about)
    for kind in TYPES.values()
    for name, key in kind.own_keys.items()
}
_PAGINATION = mapping_of(
    "How to read all pages.",
    "type",
    type=choice("How the next page is asked for.", *TYPES),
    **_KEYS_OF_TYPES,
    in_=choice("Where the paging params go; `query` by default.", "query", "body"),
    limit=count("The page size to ask for.", 1),
    limit_param=text("The page size's parameter; `limit` by default."),
    has_more_path=text("JMESPath to a value whose false or null ends the read."),
    total_path=text("JMESPath to the number of items on all pages."),
    total_header=text("The header that holds the number of items on all pages."),
    end_status=list_of("Statuses that end the read after its first page.", _STATUS),
    max_pages=count("Stop after this many pages, with a warning.", 1),
)
RESTAPI = mapping_of(
    "Call an API and save its replies.",
    "api_source",
    do={},
    api_source=mapping_of(
        "The request.",
        "api",
        api=text("An alias from route.yaml."),
        path=PATH,
        format=choice("How to read the replies; by default as Content-Type says.", "json", "ndjson", "csv"),
        skip_status=list_of("Statuses that mean that there is no such record.", _STATUS),
        records_path=text("JMESPath to a page's records."),
        pagination=_PAGINATION,
        concurrency=count("How many of a repeat's requests are sent at once; 1 by default.", 1) | {"maximum": 256},
        openapi=OPENAPI,
        **REQUEST,
    ),
    single_destination=pointer("Where a single request's reply is saved.", "file"),
    repeat=list_of(
        "A list of `params`. One request is sent for each.",
        mapping_of("One request.", "params", params=typed("object", "The values that the request's templates use.")),
    ),
    repeat_sql=mapping_of(
        "One request for each row of a query.",
        "file",
        "mapping",
        file=text("The query's file."),
        mapping=typed(
            "object",
            "Each param's name, with the number of the query's column that gives it.",
            additionalProperties=count("From 1.", 1),
        ),
    ),
    repeat_index=pointer(
        "The list of saved replies; unprocessed_files.json by default.",
        mode=choice("Keep earlier entries (default), or delete them and their files.", "append", "override"),
    ),
    continue_on_error=typed("boolean", "Go on with the other params when one request fails."),
)

_COLUMN = mapping_of(
    "A column and where its value comes from.",
    "name",
    "from",
    name=text("The column's name in the table."),
    from_=choice("The record, the request's params, the child, or a constant.", "data", "params", "extract", "const"),
    data={"description": "A JMESPath, or the literal for `const`. Absent means the whole value."},
    type=text("How the value is converted; `text` by default.", examples=["int", "decimal", "bool", "jsonb", "date"]),
    format=text("How the API spells a date or time.", examples=["epoch", "epoch_ms", "%d.%m.%Y"]),
) | when("from", ["data", "params", "extract"], {"properties": {"data": {"type": ["string", "null"]}}})
JSON = mapping_of(
    "Load JSON files into the table.",
    "origin",
    "cols",
    do={},
    origin=pointer(
        "The file to load.",
        "file",
        file_is_index=typed("boolean", "True if the file is a repeat's index, which lists the replies to load."),
    ),
    extract=text("JMESPath to each record's child rows."),
    cols=typed("array", "The columns to fill.", items=_COLUMN, minItems=1),
    pkcols=names("The columns that identify a row."),
    strategy=choice("What happens to rows already there; `merge` by default.", "merge", "append", "replace"),
    deleted=text("JMESPath that is true for a record which deletes its row."),
    newest=text("A column. A record never replaces a row that has a later value there."),
    within=names("Columns, such as `order_id`. `replace` touches only the groups of rows that were read.")
    | {"minItems": 1},
)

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

EXPORT = mapping_of(
    "Merge the rows of a query on the route's source database.",
    "file",
    "cols",
    do={},
    file=file_names("The file with the query."),
    cols=names("The table's columns, in the order of the query's.") | _SOME,
    pkcols=names("The columns that a merge does not update."),
    to=choice("`direct` writes to the table.", "direct", "file"),
    changedetection=choice("`ts` reads only the rows that have changed.", "ts", "", None),
    ts_col=text("With `changedetection: ts`, the time of a row's last change."),
    pkcol=_NEVER_READ,
)
_EXCEL_COLUMN = mapping_of(
    "A column of the table.",
    "name",
    name=text("The column's name."),
    from_=text("The sheet's column.", pattern="^[A-Za-z]{1,3}$", patternErrorMessage="a column's letters, such as `b`"),
    transform=text("`to_date` or `to_hash`."),
    action=_NEVER_READ,
    fixed=_NEVER_READ,
    value=_NEVER_READ,
)
EXCEL = mapping_of(
    "Insert the rows of a spreadsheet.",
    "source",
    "cols",
    do={},
    source=mapping_of(
        "The spreadsheet.",
        "name",
        name=text("The file, in the folder of the route's profile."),
        sheet=count("The sheet's number; 1 by default.", 1),
        start_row=count("The first row of data; 1 by default.", 1),
    ),
    cols=list_of("The columns to fill.", _EXCEL_COLUMN) | _SOME,
    management=choice("Pass over a file that was loaded (default), or delete it once loaded.", "hash", "delete"),
    delete=choice(
        "Which old rows are deleted before the load; `month` by default.", "all", "year", "month", "day", "none"
    ),
    delete_date_column=text("The column that gives the year, month or day."),
    insert=choice("How rows are written.", "simple"),
)

FILECOPY = mapping_of(
    "Copy a file.",
    "origin",
    do={},
    origin=pointer("The file to copy.", "file"),
    destination=pointer("Where the copy goes; by default it gets the same name in this task."),
)

_FIXED_ACTIONS = {"restapi": RESTAPI, "json": JSON, "runsql": RUNSQL, "filecopy": FILECOPY}
# A plugin or an agent that takes one of these names brings its own keys, so they are checked apart from the file.
REPLACEABLE_ACTIONS = {"shadow": SHADOW, "history": HISTORY, "export": EXPORT, "excel": EXCEL}
ACTIONS = _FIXED_ACTIONS | REPLACEABLE_ACTIONS

_FLAG = typed("boolean string integer", "Whether dapu may start the task at this time of day.")
_SCHEDULE = mapping_of(
    "When dapu runs the task.",
    keep_pause=SCALAR | {"description": "The least time between runs, as a PostgreSQL interval."},
    **dict.fromkeys(PARTS_OF_THE_DAY, _FLAG),
    priority=typed("integer", "The priority class."),
)
_WINDOW = mapping_of(
    "How `haulwork run` catches up on missing windows.",
    since=text("The date or time from which windows count as missing."),
    step=text("The longest window, by default `1 day`.", pattern=LENGTH_PATTERN, patternErrorMessage=LENGTH_FORM),
)


def _definition(actions: dict[str, Schema]) -> Schema:
    action = {
        "type": "object",
        "required": ["do"],
        "properties": {"do": text("The action.", examples=list(ACTIONS))},
        "allOf": [when("do", [name], schema) for name, schema in actions.items()],
    }
    task = mapping_of(
        "A task that loads one table.",
        "actions",
        actions=list_of("What the task does, in order.", action),
        status={"description": "`draft` and `old` skip the task.", "examples": list(STATUSES)},
        depends=names("Ids of the tasks that come first."),
        run=_SCHEDULE,
        window=_WINDOW,
        upgrade=count("The last ver/ number to apply."),
        upgrade_after=count("The ver/ number that production's table already has."),
        upgrade_nondata=list_of("ver/ numbers that change no data.", {"type": "integer"}),
    )
    return {"$schema": _DRAFT, "title": "haulwork.yaml", **task}


DEFINITION = _definition(ACTIONS)
DEFINITION_WITHOUT_REPLACEABLE = _definition(_FIXED_ACTIONS)


# Test files and recordings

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
    "pattern": "^(?!skipif$|parametrize$)[A-Za-z][A-Za-z0-9_]*$",
    "patternErrorMessage": "a mark's name, of letters, digits and _; `skipif` and `parametrize` work only in Python",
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
TEST: Schema = {"$schema": _DRAFT, "title": "haulwork.test.yaml"} | mapping_of(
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

# The project's own files

PROJECT_TEST = mapping_of(
    "Test settings for every task.",
    ignore=_IGNORE,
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
    "agents": {"type": ["object", "null"]},
    "conf": CONF,
    "fake": FAKE,
}

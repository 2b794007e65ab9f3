"""The JSON Schemas of users' files: what the gate checks and `haulwork schema` prints."""

from typing import Any

Schema = dict[str, Any]

ROUTE_SCALARS = ("name", "type", "alias", "runner")
ACTIONS_NOT_RUN = ("export", "excel", "stream", "shadow", "history")
AUTH_KEYS = {
    "public": (),
    "none": (),
    "basic": ("username", "password"),
    "bearer": ("token",),
    "token": ("token",),
    "bearer_token": ("token",),
    "api_key": ("name", "value"),
    "oauth2": ("token_url", "client_id", "client_secret"),
    "session": ("login",),
}
PAGINATION_KEYS = {
    "next_url": ("next_url_path", "next_url_header"),
    "cursor": ("cursor_param", "cursor_path"),
    "page_number": ("page_param", "start_page"),
    "offset": ("offset_param",),
}
RECORDING_FORMAT = 1


def _mapping(about: str, *required: str, **properties: Schema) -> Schema:
    return {
        "description": about,
        "type": "object" if required else ["object", "null"],
        "required": list(required),
        "properties": {name.removesuffix("_"): schema for name, schema in properties.items()},
        "patternProperties": {"^x-": {}},
        "additionalProperties": False,
    }


def _typed(types: str, about: str, **more: Any) -> Schema:
    return {"description": about, "type": types.split() if " " in types else types, **more}


def _text(about: str, **more: Any) -> Schema:
    return _typed("string", about, minLength=1, **more)


def _count(about: str, minimum: int = 0) -> Schema:
    return _typed("integer", about, minimum=minimum)


def _choice(about: str, *values: Any) -> Schema:
    return {"description": about, "enum": list(values)}


def _list(about: str, items: Schema, **more: Any) -> Schema:
    return _typed("array null", about, items=items, **more)


def _names(about: str) -> Schema:
    return _list(about, {"type": "string", "minLength": 1})


def _files(about: str) -> Schema:
    return _typed("string array", about, minLength=1, minItems=1, items={"type": "string", "minLength": 1})


def _when(key: str, values: list[str], then: Schema) -> Schema:
    return {"if": {"type": "object", "required": [key], "properties": {key: {"enum": values}}}, "then": then}


def _any_case(*words: str) -> list[str]:
    return list(dict.fromkeys(form for change in (str, str.lower, str.upper, str.title) for form in map(change, words)))


def _document(title: str, schema: Schema) -> Schema:
    return {"$schema": "http://json-schema.org/draft-07/schema#", "title": title, **schema}


def _pointer(about: str, *required: str, **more: Schema) -> Schema:
    pointer = _mapping(
        about,
        *required,
        type=_choice("`task` (default) for a task's folder, `fs` for any folder.", "task", "fs"),
        dir=_text("Another task's id, or with `type: fs` a folder."),
        file=_text("The file's name."),
        **more,
    )
    return pointer | _when("type", ["fs"], {"required": ["dir"]})


_SCALAR = {"type": ["string", "number", "boolean", "null"]}
_SECONDS = {"exclusiveMinimum": 0, "maximum": 86_400}
_METHOD = _choice("The HTTP method; GET by default.", *_any_case("GET", "POST", "PUT", "PATCH", "DELETE"))
_HEADERS = _typed("object null", "Headers by name.", additionalProperties=_SCALAR)
_QUERY_VALUES = {"type": [*_SCALAR["type"], "array"], "items": _SCALAR}
_PATH = _typed("string null", "Joined to the alias's `url` with one slash.")
_REQUEST: dict[str, Schema] = {
    "method": _METHOD,
    "params": _typed("object string null", "The query string's values.", additionalProperties=_QUERY_VALUES),
    "headers": _HEADERS,
    "body": _typed("object array string null", "Text as it is; a mapping as JSON or a form, by Content-Type."),
    "timeout": _mapping(
        "Seconds (default 30), or `connect` and `read` apart.",
        connect=_typed("number", "Seconds to connect.", **_SECONDS),
        read=_typed("number", "Seconds to wait for data.", **_SECONDS),
    )
    | {"type": ["number", "object"], **_SECONDS},
    "retry": _count("Further attempts after a timeout, a lost connection, 429, 500, 502, 503 or 504.")
    | {"maximum": 1000},
}
_OPENAPI = _mapping(
    "An OpenAPI document that replies must keep to.",
    file=_text("Relative to this file."),
    url=_text("Fetched only when live."),
    validation=_choice("What a mismatch does; `warn` by default.", "warn", "error", "off", False),
    operation_id=_text("The operation, where the path does not tell."),
)
_CREDENTIAL = _typed("string number", "Write a secret as %VARIABLE%.")
_AUTH_METHOD = _text("How to authenticate; `public` by default.", examples=list(AUTH_KEYS))
_AUTH = _mapping(
    "How requests are authenticated.",
    method=_AUTH_METHOD,
    **dict.fromkeys(["username", "password", "token", "value", "client_id", "client_secret"], _CREDENTIAL),
    name=_text("The API key's header or parameter."),
    in_=_choice("Where an API key (`header` by default) or OAuth2's client (`body`) goes.", "header", "query", "body"),
    token_url=_text("Where OAuth2 tokens are issued."),
    scope=_typed("string array", "The OAuth2 scope.", items={"type": "string"}),
    login=_mapping("The request that opens a session.", api=_text("Another alias."), path=_PATH, **_REQUEST)
    | {"type": "object"},
    token_path=_text("JMESPath to the bearer token in the login's reply."),
)
_ALIAS = _mapping(
    "An API that actions name in `api_source.api`.",
    "url",
    url=_text("The API's root URL."),
    auth={
        "type": ["object", "null"],
        "properties": _AUTH["properties"],
        # A plugin's method may have keys of its own.
        "if": {"properties": {"method": {"enum": _any_case(*AUTH_KEYS)}}},
        "then": _AUTH | {"properties": {name: {} for name in _AUTH["properties"]}},
        "allOf": [_when("method", _any_case(name), {"required": list(keys)}) for name, keys in AUTH_KEYS.items()]
        + [
            _when("method", _any_case(name), {"properties": {"in": {"enum": places}}})
            for name, places in {"api_key": ["header", "query"], "oauth2": ["body", "header"]}.items()
        ],
    },
    openapi=_OPENAPI,
    **_REQUEST,
)
ROUTE = _document(
    "route.yaml",
    {
        "type": ["object", "null"],
        "properties": {
            name: {"if": {"type": "object"}, "then": _ALIAS, "else": scalar}
            for name, scalar in {
                "name": _typed("string", "The route's name for people."),
                "type": _typed("string", "The kind of source, for dapu."),
                "alias": _typed("string", "The source database's profile, for dapu."),
                "runner": _choice("What loads this route in production; `dapu` by default.", "dapu", "haulwork"),
            }.items()
        },
        "patternProperties": {"^x-": {}},
        "additionalProperties": _ALIAS,
    },
)

_PAGINATION = _mapping(
    "How to read all pages.",
    "type",
    type=_choice("How the API tells the next page.", *PAGINATION_KEYS),
    next_url_path=_text("JMESPath to the next page's URL."),
    next_url_header=_text("`Link`, or a header that holds the next page's URL."),
    cursor_param=_text("The cursor's parameter; `cursor` by default."),
    cursor_path=_text("JMESPath to the next cursor."),
    page_param=_text("The page number's parameter; `page` by default."),
    start_page=_count("The first page's number; 1 by default."),
    offset_param=_text("The offset's parameter; `offset` by default."),
    limit=_count("The page size to ask for.", 1),
    limit_param=_text("The page size's parameter; `limit` by default."),
    has_more_path=_text("JMESPath to a flag whose false ends the read."),
    max_pages=_count("Stop after this many pages, with a warning.", 1),
) | _when("type", ["cursor"], {"required": ["cursor_path"]})
_COLUMN = _mapping(
    "A column and where its value comes from.",
    "name",
    "from",
    name=_text("The column's name in the table."),
    from_=_choice("The record, the request's params, the child, or a constant.", "data", "params", "extract", "const"),
    data={"description": "A JMESPath, or the literal for `const`. Absent means the whole value."},
    type=_text("How the value is converted; `text` by default.", examples=["int", "decimal", "bool", "jsonb", "date"]),
) | _when("from", ["data", "params", "extract"], {"properties": {"data": {"type": ["string", "null"]}}})
_ACTIONS: dict[str, Schema] = {
    "restapi": _mapping(
        "Call an API and save its replies.",
        "api_source",
        do={},
        api_source=_mapping(
            "The request.",
            "api",
            api=_text("An alias from route.yaml."),
            path=_PATH,
            records_path=_text("JMESPath to a page's records."),
            pagination=_PAGINATION,
            concurrency=_count("Repeated requests in flight; 1 by default.", 1) | {"maximum": 256},
            openapi=_OPENAPI,
            **_REQUEST,
        ),
        single_destination=_pointer("Where a single request's reply is saved.", "file"),
        repeat=_list("One request for each.", _mapping("One request.", "params", params=_typed("object", "Values."))),
        repeat_sql=_mapping(
            "One request for each row of a query.",
            "file",
            "mapping",
            file=_text("The query's file."),
            mapping=_typed("object", "Names, each with its column's place.", additionalProperties=_count("From 1.", 1)),
        ),
        repeat_index=_pointer(
            "The list of saved replies; unprocessed_files.json by default.",
            mode=_choice("Keep earlier entries (default), or delete them and their files.", "append", "override"),
        ),
        continue_on_error=_typed("boolean", "Go on after a failed param."),
    ),
    "json": _mapping(
        "Load JSON files into the table.",
        "origin",
        "cols",
        do={},
        origin=_pointer("The file to load.", "file", file_is_index=_typed("boolean", "It lists the files to load.")),
        extract=_text("JMESPath to each record's child rows."),
        cols=_typed("array", "The columns to fill.", items=_COLUMN, minItems=1),
        pkcols=_names("The columns that identify a row."),
        strategy=_choice("What happens to rows already there; `merge` by default.", "merge", "append", "replace"),
    ),
    "runsql": _mapping(
        "Run SQL files.",
        "file",
        do={},
        file=_files("One file or a list."),
        key_columns=_names("Fills {{key_columns}}."),
        data_columns=_names("Fills {{data_columns}}."),
    ),
    "filecopy": _mapping(
        "Copy a file.",
        "origin",
        do={},
        origin=_pointer("The file to copy.", "file"),
        destination=_pointer("Where to; the same name in this task by default."),
    ),
}
BUILT_IN_ACTIONS = tuple(_ACTIONS)
_FLAG = _typed("boolean string integer", "Whether dapu may start the task at this time of day.")
DEFINITION = _document(
    "haulwork.yaml",
    _mapping(
        "A task that loads one table.",
        "actions",
        actions=_list(
            "What the task does, in order.",
            {
                "type": "object",
                "required": ["do"],
                "properties": {"do": _text("The action.", examples=[*_ACTIONS, *ACTIONS_NOT_RUN])},
                "allOf": [_when("do", [name], schema) for name, schema in _ACTIONS.items()],
            },
        ),
        status={"description": "Anything but `active` skips the task.", "examples": ["active", "draft", "old"]},
        depends=_names("Ids of the tasks that come first."),
        run=_mapping(
            "When dapu runs the task.",
            keep_pause=_text("The least time between runs, as a PostgreSQL interval."),
            morning=_FLAG,
            workhours=_FLAG,
            evening=_FLAG,
            priority=_typed("integer", "The priority class."),
        ),
        upgrade=_count("The last ver/ number to apply."),
        upgrade_after=_count("The ver/ number that production's table already has."),
        upgrade_nondata=_list("ver/ numbers that change no data.", {"type": "integer"}),
    ),
)

_REPLY = _mapping(
    "What the fake answers.",
    status=_count("200 by default.", 100) | {"maximum": 599},
    headers=_typed("object null", "The reply's headers.", additionalProperties=_QUERY_VALUES),
    json={"description": "The body, as JSON."},
    file=_text("A file that holds the body."),
    text=_typed("string", "The body, as text."),
    error=_choice("Fail instead of answering.", "timeout", "connection"),
)
FAKE = _mapping(
    "A request and its reply. What is listed must match.",
    "reply",
    path=_typed("string", "As in `api_source`, or a whole URL. {name} matches one segment."),
    api=_text("The alias."),
    method=_METHOD,
    query=_typed("object null", "Values in the query string.", additionalProperties=_QUERY_VALUES),
    headers=_HEADERS,
    json={"description": "Values in the JSON body."},
    form=_typed("object null", "Values in the form.", additionalProperties=_QUERY_VALUES),
    reply=_REPLY | {"type": ["object", "array"], "items": _REPLY | {"type": "object"}, "minItems": 1},
)
_STAGE: dict[str, Schema] = {
    "window": _mapping("The run's window, in ISO 8601.", "start", "end", start=_text("From."), end=_text("Until.")),
    "setup": _files("SQL files that run after ver/.") | {"minItems": 0},
    "files": _typed("object null", "Files to place, each with its source.", additionalProperties=_text("A file.")),
}
_SCENARIO = _mapping(
    "One run against fakes.",
    env=_typed("object null", "Variables' values.", additionalProperties={"type": ["string", "number", "boolean"]}),
    fakes=_list("The first that matches answers.", FAKE),
    expect=_mapping(
        "What must hold afterwards.",
        rows=_typed("array string", "The whole table, or a .json, .yaml or .csv file.", items={"type": "object"}),
        row_count=_count("Rows in the table."),
        requests=_count("Requests sent, attempts included."),
        failed_params=_typed("array", "Exactly the params that fail.", items={"type": "object"}),
        error=_mapping(
            "The action that must fail.",
            "action",
            action=_count("Its number, from 1.", 1),
            match=_typed("string integer", "Text, or a regular expression, that the failure holds."),
        ),
    ),
    **_STAGE,
)
_IGNORE = _names("Codes of the rules to switch off.")
TEST = _document(
    "haulwork.test.yaml",
    _mapping(
        "A task's contract and scenarios.",
        ignore=_IGNORE,
        contract=_mapping(
            "What holds in every scenario, and live.",
            response_schema=_typed(
                "object string array",
                "JSON Schema, a file or inline; a list gives one per restapi action.",
                items={"type": ["object", "string", "null"]},
            ),
            min_rows=_count("1 by default."),
            max_rows=_count("The most rows."),
            optional=_names("Columns whose path may be absent from every record."),
            not_null=_names("Columns without NULL."),
            unique=_list("Columns, or lists of them, without duplicates.", _files("A column or a list.")),
            accepted_values=_typed("object null", "Values by column.", additionalProperties={"type": "array"}),
            sql=_files("Queries whose every row is a violation.") | {"minItems": 0},
        ),
        live=_mapping(
            "How the task meets the real API.",
            allow=_list("Methods other than GET that may be sent.", _METHOD),
            redact=_names("Fields that recordings replace with stand-ins."),
            skip=_typed("boolean", "Keep the task offline."),
            **_STAGE,
        ),
        scenarios=_typed("object null", "Scenarios by name.", additionalProperties=_SCENARIO),
    ),
)
PROJECT_TEST = _mapping("What holds for every task.", ignore=_IGNORE)
_RECORDED_FAKE = FAKE | {
    "properties": FAKE["properties"] | {"restapi": _count("Which restapi action asked, from 1.", 1)}
}
RECORDING = _mapping(
    "The scenario `recorded`.",
    "format",
    format=_count("The format's version.", 1),
    limit=_count("The repeats and pages that were sampled."),
    **_SCENARIO["properties"] | {"fakes": _list("The replies.", _RECORDED_FAKE)},
)
CHANGES = {
    "type": "object",
    "required": ["files"],
    "properties": {"files": _list("In order.", _mapping("A step.", "file", file=_text("SQL."), remarks={}))},
}
AGENTS = {"type": ["object", "null"]}

BY_NAME: dict[str, Schema] = {
    "definition": DEFINITION,
    "route": ROUTE,
    "test": TEST,
    "project": PROJECT_TEST,
    "recording": RECORDING,
    "changes": CHANGES,
    "agents": AGENTS,
    "fake": FAKE,
}

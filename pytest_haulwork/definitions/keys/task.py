"""The keys of haulwork.yaml and its actions, and those of route.yaml, whose aliases share keys with a request."""

from pytest_haulwork.definitions.keys.parts import (
    SCALAR,
    Schema,
    any_case,
    choice,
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
from pytest_haulwork.definitions.pagination import TYPES
from pytest_haulwork.definitions.window import LENGTH_FORM, LENGTH_PATTERN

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
ROUTE = document(
    "route.yaml",
    {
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
    },
)

_STATUS = {"type": "integer", "minimum": 200, "maximum": 599}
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

# dapu's own examples show these keys, but its code never reads them.
_NEVER_READ = {"description": "Has no effect."}
_SOME = {"type": "array", "minItems": 1}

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

STATUSES = ("active", "draft", "old")
PARTS_OF_THE_DAY = ("morning", "workhours", "evening")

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
    return document("haulwork.yaml", task)


DEFINITION = _definition(ACTIONS)
DEFINITION_WITHOUT_REPLACEABLE = _definition(_FIXED_ACTIONS)

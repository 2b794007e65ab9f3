"""The keys of a restapi action."""

from pytest_haulwork.definitions.keys.parts import choice, count, list_of, mapping_of, pointer, text, typed, when
from pytest_haulwork.definitions.keys.route import OPENAPI, PATH, REQUEST

PAGINATION_KEYS = {
    "next_url": ("next_url_path", "next_url_header"),
    "cursor": ("cursor_param", "cursor_path"),
    "page_number": ("page_param", "start_page"),
    "offset": ("offset_param",),
}

_PAGINATION = mapping_of(
    "How to read all pages.",
    "type",
    type=choice("How the API tells the next page.", *PAGINATION_KEYS),
    next_url_path=text("JMESPath to the next page's URL."),
    next_url_header=text("`Link`, or a header that holds the next page's URL."),
    cursor_param=text("The cursor's parameter; `cursor` by default."),
    cursor_path=text("JMESPath to the next cursor."),
    page_param=text("The page number's parameter; `page` by default."),
    start_page=count("The first page's number; 1 by default."),
    offset_param=text("The offset's parameter; `offset` by default."),
    limit=count("The page size to ask for.", 1),
    limit_param=text("The page size's parameter; `limit` by default."),
    has_more_path=text("JMESPath to a flag whose false ends the read."),
    max_pages=count("Stop after this many pages, with a warning.", 1),
) | when("type", ["cursor"], {"required": ["cursor_path"]})
RESTAPI = mapping_of(
    "Call an API and save its replies.",
    "api_source",
    do={},
    api_source=mapping_of(
        "The request.",
        "api",
        api=text("An alias from route.yaml."),
        path=PATH,
        records_path=text("JMESPath to a page's records."),
        pagination=_PAGINATION,
        concurrency=count("Repeated requests in flight; 1 by default.", 1) | {"maximum": 256},
        openapi=OPENAPI,
        **REQUEST,
    ),
    single_destination=pointer("Where a single request's reply is saved.", "file"),
    repeat=list_of("One request for each.", mapping_of("One request.", "params", params=typed("object", "Values."))),
    repeat_sql=mapping_of(
        "One request for each row of a query.",
        "file",
        "mapping",
        file=text("The query's file."),
        mapping=typed("object", "Names, each with its column's place.", additionalProperties=count("From 1.", 1)),
    ),
    repeat_index=pointer(
        "The list of saved replies; unprocessed_files.json by default.",
        mode=choice("Keep earlier entries (default), or delete them and their files.", "append", "override"),
    ),
    continue_on_error=typed("boolean", "Go on after a failed param."),
)

"""The model of `pagination`, with one class for each `type`. A new type needs a class here, listed in TYPES."""

from decimal import Decimal
from typing import Any, ClassVar, Protocol

from msgspec import Struct

from pytest_haulwork.core.findings import Position
from pytest_haulwork.definitions.yamlfile import Map

# What asks for one page: an offset, a page's number, a URL or a cursor. In a JSON body, a cursor may be any value.
Token = str | int | Decimal | list[Any] | dict[str, Any]
NO_TOKEN = ""  # the first request of a read by cursors or URLs has none


class Page(Protocol):
    """What a type needs to know of one reply in order to ask for the next."""

    items: list[Any]  # of the API's list

    @property
    def pointer(self) -> Token | None:
        """The cursor or URL that the reply gives at `Pagination.pointer`."""


class Key(Struct, frozen=True):
    """A key of `pagination` that only one type takes. It holds text, or a whole number from 0."""

    about: str
    is_count: bool = False


class Mark(Struct, frozen=True):
    """A JMESPath or a header at which a page gives its next token, its total or whether more pages follow."""

    key: str  # of `pagination`
    name: str  # the path or the header
    is_header: bool
    where: Position


class Pagination:
    """The `pagination` of one action: the keys that all types share, and the steps that each type fills in."""

    type: ClassVar[str]
    own_keys: ClassVar[dict[str, Key]]
    needs_one_of: ClassVar[tuple[str, ...]] = ()
    follows_urls: ClassVar[bool] = False
    param_key: ClassVar[str] = ""  # the key that names the parameter which takes the token
    usual_param: ClassVar[str | None] = None

    pointer: Mark | None = None  # where a page gives the next token; without it, an empty page ends the read

    def __init__(self, source: Map) -> None:
        self.source = source
        self.where = source.at()
        self.param: str | None = source.get(self.param_key, self.usual_param) if self.param_key else None
        self.in_body = source.get("in") == "body"
        self.limit = int(source["limit"]) if "limit" in source else None
        self.limit_param: str = source.get("limit_param", "limit")
        self.has_more = _mark(source, "has_more_path")
        self.total = _mark(source, "total_path") or _mark(source, "total_header")
        self.end_status = frozenset(int(status) for status, _ in source.entries("end_status"))
        self.max_pages = int(source["max_pages"]) if "max_pages" in source else None

    @property
    def marks(self) -> list[Mark]:
        """The paths and headers that are read from each page."""
        return [mark for mark in (self.pointer, self.has_more, self.total) if mark]

    @property
    def paths(self) -> list[Mark]:
        return [mark for mark in self.marks if not mark.is_header]

    @property
    def is_numbered(self) -> bool:
        """Whether we count the pages ourselves, so that only an empty page or a total ends the read."""
        return self.pointer is None

    def last_page(self, items: int) -> dict[Mark, Any]:
        """Return the value that a made-up page needs at each mark in order to be the only page."""
        values = ((self.pointer, None), (self.has_more, False), (self.total, items))
        return {mark: value for mark, value in values if mark}

    def first_token(self, given: int | None) -> Token:
        """Return the first page's token. `given` is the number that the request already has in `param`."""
        return NO_TOKEN

    def items_before(self, first: Token, page_size: int) -> int:
        """Return how many of the total's items come before the first page that is read."""
        return 0

    def next_token(self, current: Token, page: Page) -> Token | None:
        """Return the token of the page after `page`, which `current` has asked for. None ends the read."""
        return page.pointer


class NextUrl(Pagination):
    """Paging in which each page gives the URL of the next."""

    type = "next_url"
    own_keys: ClassVar = {
        "next_url_path": Key("JMESPath to the next page's URL."),
        "next_url_header": Key("`Link`, or a header that holds the next page's URL."),
    }
    follows_urls = True

    def __init__(self, source: Map) -> None:
        super().__init__(source)
        link = Mark("next_url_header", "Link", is_header=True, where=source.at())
        self.pointer = _mark(source, "next_url_path") or _mark(source, "next_url_header") or link


class Cursor(Pagination):
    """Paging in which each page gives a cursor to send for the next."""

    type = "cursor"
    own_keys: ClassVar = {
        "cursor_param": Key("The cursor's parameter; `cursor` by default."),
        "cursor_path": Key("JMESPath to the next cursor."),
        "cursor_header": Key("The header that holds the next cursor."),
    }
    needs_one_of = ("cursor_path", "cursor_header")
    param_key = "cursor_param"
    usual_param = "cursor"

    def __init__(self, source: Map) -> None:
        super().__init__(source)
        self.pointer = _mark(source, "cursor_path") or _mark(source, "cursor_header")


class PageNumber(Pagination):
    """Paging that counts pages up until one is empty."""

    type = "page_number"
    own_keys: ClassVar = {
        "page_param": Key("The page number's parameter; `page` by default."),
        "start_page": Key("The first page's number; 1 by default.", is_count=True),
    }
    param_key = "page_param"
    usual_param = "page"

    def first_token(self, given: int | None) -> int:
        return int(self.source.get("start_page", 1 if given is None else given))

    def items_before(self, first: Token, page_size: int) -> int:
        assert isinstance(first, int)
        return max(first - 1, 0) * page_size

    def next_token(self, current: Token, page: Page) -> Token | None:
        assert isinstance(current, int)
        return current + 1 if page.items else None


class Offset(Pagination):
    """Paging that counts items up until a page is empty."""

    type = "offset"
    own_keys: ClassVar = {"offset_param": Key("The offset's parameter; `offset` by default.")}
    param_key = "offset_param"
    usual_param = "offset"

    def first_token(self, given: int | None) -> int:
        return given or 0

    def items_before(self, first: Token, page_size: int) -> int:
        assert isinstance(first, int)
        # 1 is where some APIs start to count. Taking it for a skipped item would end the read one item early.
        return 0 if first == 1 else first

    def next_token(self, current: Token, page: Page) -> Token | None:
        assert isinstance(current, int)
        return current + len(page.items) if page.items else None


TYPES: dict[str, type[Pagination]] = {kind.type: kind for kind in (NextUrl, Cursor, PageNumber, Offset)}


def read_pagination(source: Map) -> Pagination | None:
    """Return the model of `pagination`. None if it is absent, or has an invalid `type`, which the gate reports."""
    kind = TYPES.get(source.get("type", ""))
    return kind(source) if kind else None


def _mark(source: Map, key: str) -> Mark | None:
    if key not in source:
        return None
    return Mark(key, source[key], is_header=key.endswith("_header"), where=source.at(key))

"""Where a JMESPath takes its result from, as trees of simpler paths."""

from pytest_haulwork.definitions.reads import Node, offers_alternatives

_ITSELF: Node = {"type": "identity", "children": []}
_LIST_ARGUMENT = {"map": 1, "sort": 0, "sort_by": 0, "reverse": 0, "max_by": 0, "min_by": 0}


def source_of(node: Node) -> Node:
    """The list that a path starts from: `orders` in `orders[?paid].lines[]`. If it reshapes none, the path itself."""
    return _inner_source(node) or node


def for_field(node: Node, name: str) -> Node | None:
    """`rows[].d` for the field `day` of `rows[].{day: d}`."""
    children = node["children"]
    if node["type"] == "multi_select_dict":
        return next((pair["children"][0] for pair in children if pair["value"] == name), None)
    if node["type"] in ("projection", "filter_projection"):
        last = 1  # a filter's condition comes after it
    elif node["type"] in ("pipe", "subexpression"):
        last = len(children) - 1
    else:
        return None
    inner = for_field(children[last], name)
    return inner and {**node, "children": [*children[:last], inner, *children[last + 1 :]]}


def _inner_source(node: Node) -> Node | None:
    children = node["children"]
    if offers_alternatives(node):
        sources = [source_of(child) for child in children]
        return None if sources == children else {**node, "children": sources}
    match node["type"]:
        case "projection" | "filter_projection":
            return source_of(children[0])
        case "value_projection":
            return {**node, "children": [children[0], _ITSELF]}
        case "flatten":
            return _before_flattening(node, children[0])
        case "subexpression" | "index_expression" | "pipe":
            return _in_chain(children)
        case "function_expression" if node["value"] in _LIST_ARGUMENT:
            return source_of(children[_LIST_ARGUMENT[node["value"]]])
        case "function_expression" if node["value"] in ("items", "values"):
            return node
    return None


def _before_flattening(flatten: Node, lists: Node) -> Node:
    """In `[a, b][]` and `_embedded.*[]`, the outer list is the path's own making and the inner ones are the API's."""
    maker = lists["children"][-1] if lists["type"] == "subexpression" else lists
    is_wildcard = maker["type"] == "value_projection" and maker["children"][1]["type"] == "identity"
    if is_wildcard or maker["type"] == "multi_select_list":
        return flatten
    return source_of(lists)


def _in_chain(links: list[Node]) -> Node | None:
    for index, link in enumerate(links):
        source = _ITSELF if link["type"] == "slice" else _inner_source(link)
        if source:
            return {"type": "pipe", "children": [*links[:index], source]}
    return None

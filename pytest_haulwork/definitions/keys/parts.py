"""Functions that build the JSON Schemas of users' files. `about` becomes a schema's description."""

from typing import Any

Schema = dict[str, Any]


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


def document(title: str, schema: Schema) -> Schema:
    return {"$schema": "http://json-schema.org/draft-07/schema#", "title": title, **schema}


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


SCALAR = {"type": ["string", "number", "boolean", "null"]}

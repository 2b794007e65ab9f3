"""The Link header, by RFC 8288. A quoted string may hold commas, semicolons and escaped quotes."""

import re

_QUOTED = r'"(?:[^"\\]|\\.)*+"'
_LINK = rf'<([^<>]*+)>((?:[^,"<]|{_QUOTED})*+)'
_PARAMETER = rf";\s*+([^\s;=]++)\s*+(?:=\s*+({_QUOTED}|[^;]*+))?"


def next_url_in(header: str, value: str) -> str | None:
    """A header of another name may hold links too, or the bare URL."""
    if header.lower() != "link" and not value.startswith("<"):
        return value.strip()
    for url, parameters in re.findall(_LINK, value):
        if "next" in _relations(parameters):
            return str(url)
    return None


def _relations(parameters: str) -> list[str]:
    """Only the first `rel` counts."""
    for name, value in re.findall(_PARAMETER, parameters):
        if name.lower() == "rel":
            unescaped = re.sub(r"\\(.)", r"\1", value.strip().strip("\"'"))
            return unescaped.lower().split()
    return []

"""Finding credentials and e-mail addresses inside a text."""

import re
from collections.abc import Iterator

from pytest_haulwork.core.secretnames import Holds, held_by, names_a_secret

Span = tuple[int, int]

# Compiled on first use: together they take 7 ms, and a run that passes needs few of them.
_URL_PASSWORD = r"://[^\s\0/:@'\"]*:([^\s\0/?#\"]+)@"
_NAMED_VALUE = r"""(?x)
    (?<![\w-]) (?P<name> [A-Za-z][\w-]{0,60}+ )
    (?: = (?P<bare> [^\s\0&;,"'<>\#\\]+ )
      | ["']? \ * (?: =>? | : ) \ * (?: " (?P<double> (?:[^"\\\n\0]|\\.)+ ) | ' (?P<single> (?:[^'\n\0]|'')+ ) ) )"""
_SQL_OPTION = r"(?i)\b(?:\w*password|\w*secret|\w+_key|\w+_token)\"?\s+(?:E?'((?:[^'\n\0]|'')+)|\$\w*\$([^$\n\0]+))"
_TOKEN_SHAPE = r"""(?xa) (?=[-egxsrAh]) (?:  # a quick look at the first letter
    (?<![A-Za-z0-9]) eyJ[\w-]{5,}+ \. [\w-]{2,}+ \. [\w-]*
  | -----BEGIN\ [A-Z ]*PRIVATE\ KEY[A-Z ]*----- [^\0]*? (?: -----END[A-Z ]*----- | (?=\0) | \Z )
  | (?: gh[pousr]_ | github_pat_ | glpat- | xox[abprs]- | [sr]k_live_ | [sr]k_test_ | AKIA | AIza ) [\w-]{16,}
  | hooks\.slack\.com/services/[\w/]+ )"""
_AFTER_SCHEME = r"(?:[Bb]earer|BEARER|Basic) +([\w.~+/=-]+)"
_EMAIL = r"(?<![\w.+-])\w[\w.+'-]{0,63}+@(?:[\w-]+\.)+(?!(?:png|jpe?g|gif|svg|webp)\b)[^\W\d_]{2,}"
_STANDS_FOR_A_VALUE = r"(\w+ )?(%\w+%|\{\{.*|\*\*\*.*)"
_RANDOM_LOOKING = r"\d.*[A-Za-z]|[A-Za-z].*\d|[a-z][A-Z].*[A-Z]"


def is_credential(name: str, value: str) -> bool:
    """For what an API says, where a `key` is usually a record's."""
    if held_by(name) is Holds.MAYBE_CREDENTIAL:
        return _looks_random(value, shortest=16 if name.lower() == "key" else 8)
    return held_by(name) is Holds.CREDENTIAL


def _is_placeholder(value: str) -> bool:
    """Whether it is only a variable, a template or a mask."""
    return bool(re.fullmatch(_STANDS_FOR_A_VALUE, value))


def named_values(text: str) -> Iterator[tuple[str, Span]]:
    """The values in a URL, a form, JSON, SQL or a repr whose names say secret, and the password of a URL."""
    if not any(sign in text for sign in "=\"'@"):
        return
    pattern = re.compile(_NAMED_VALUE)
    position = 0
    while match := pattern.search(text, position):
        position = match.end("name")  # the value may be a URL with names of its own
        if names_a_secret(match["name"]):
            yield match["name"], match.span(match.lastindex or 0)
            position = match.end()
    for match in re.finditer(_URL_PASSWORD, text):
        yield "password", match.span(1)


def may_hold_a_password(text: str) -> bool:
    """A quick look, before `passwords_in`."""
    return "@" in text or "passw" in text.lower()


def passwords_in(text: str) -> Iterator[Span]:
    """Where a password stands in a URL, in connection settings or in SQL."""
    if not may_hold_a_password(text):
        return
    spans = [span for name, span in named_values(text) if name.lower().endswith("password")]
    spans += [match.span(match.lastindex or 0) for match in re.finditer(_SQL_OPTION, text)]
    yield from (span for span in spans if not _is_placeholder(text[slice(*span)]))


def credentials_in(text: str) -> Iterator[Span]:
    """Where a credential stands, known by its name or by its shape."""
    spans = [match.span() for match in re.finditer(_TOKEN_SHAPE, text)]
    spans += [match.span(1) for match in re.finditer(_AFTER_SCHEME, text) if _looks_random(match[1], shortest=8)]
    if "'" in text or "$" in text:
        spans += [match.span(match.lastindex or 0) for match in re.finditer(_SQL_OPTION, text)]
    spans += [span for name, span in named_values(text) if is_credential(name, text[slice(*span)])]
    yield from (span for span in spans if not _is_placeholder(text[slice(*span)]))


def addresses_in(text: str) -> Iterator[Span]:
    """Where an e-mail address stands."""
    if "@" in text:
        yield from (match.span() for match in re.finditer(_EMAIL, text))


def _looks_random(value: str, shortest: int) -> bool:
    return len(value) >= shortest and " " not in value and bool(re.search(_RANDOM_LOOKING, value[:200]))

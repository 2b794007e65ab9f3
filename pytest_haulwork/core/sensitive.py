"""What counts as a credential or as personal: the one rule for names, and the shapes that give a value away."""

import re
from collections.abc import Iterator
from enum import Enum, auto
from functools import lru_cache

Span = tuple[int, int]


class Holds(Enum):
    """What a header, parameter, field or variable holds, to judge by its name."""

    DATA = auto()
    CREDENTIAL = auto()
    MAYBE_CREDENTIAL = auto()  # `key` or `signature`: the value has to tell
    PERSONAL_NUMBER = auto()


_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# The patterns below see a name's words in lower case, joined by _, without those that only say which one is meant.
_WHICH_ONE = re.compile(
    r"(_(value|hash|digest|string|str|text|plain|raw|json|base|b|pem|enc|encrypted|header|confirm|confirmation"
    r"|old|new|prod|production|staging|test|dev|live|v|e|formatted|home|work))+$"
)
_CURSOR = re.compile(
    r"(^|_)(page|paging|pagination|next|nextpage|prev|previous|cursor|continuation|continue|resume|resumption|scroll"
    r"|sync|delta|skip|start|starting|after|before|idempotency)_?(token|key)$"
)
_CREDENTIAL = re.compile(
    r"(password|passwd|passphrase|passcode|secret|credential)s?$|token$|(^|_)(authorization|pwd|jwt|cookie|bearer)$"
    r"|(^|_)(access|refresh|api|auth)_?tokens$"
    r"|(api|access|secret|private|auth|app|service|client|consumer|signing|encryption|master|session|subscription"
    r"|licen[cs]e)_?keys?$"
)
_MAYBE_CREDENTIAL = re.compile(r"(^|_)(key|auth|pass|sig|signature|hmac)$|sess(ion)?_?id$")
_KEY_OF_DATA = re.compile(
    r"(^|_)(sort|order|by|group|partition|primary|foreign|unique|natural|surrogate|range|row|cache|public|object"
    r"|project|issue|space|evaluated)_key$"
)
_PERSONAL_NUMBER = re.compile(
    r"(phone|telefon|(^|_)(tel|mobile|fax|msisdn|iban|bban|ssn|passport|isikukood|personnummer))s?"
    r"(_?(number|no|nr|num)s?|_(mobile|national|international|primary))?$"
    r"|(^|_)(personal|national)_?(code|id|identity|identification|insurance)(_?(code|number|no))?$"
    r"|(^|_)(id_?code|social_?security(_?number)?|bank_?accounts?|credit_?card)$"
    r"|(^|_)(personal|identity|cell|(bank_?)?account|(credit_?)?card)_?(number|no|nr|num)$"
)

_URL_PASSWORD = re.compile(r"://[^\s/:@'\"]*:([^\s/?#\"]+)@")
_NAMED_VALUE = re.compile(
    r"""(?<![\w-]) (?P<name> [A-Za-z][\w-]{0,60}+ )
        (?: = (?P<bare> [^\s\0&;,"'<>\#\\]+ )
          | ["']? \ * (?: =>? | : ) \ *
            (?: " (?P<double> (?:[^"\\\n\0]|\\.)+ ) | ' (?P<single> (?:[^'\n\0]|'')+ ) ) )""",
    re.VERBOSE,
)
_SQL_OPTION = re.compile(
    r"(?i)\b(?:\w*password|\w*secret|\w+_key|\w+_token)\"?\s+(?:E?'((?:[^'\n\0]|'')+)|\$\w*\$([^$\n\0]+))"
)
_TOKEN_SHAPE = re.compile(
    r"""eyJ[\w-]{5,} \. [\w-]{2,} \. [\w-]*
      | -----BEGIN\ [A-Z ]*PRIVATE\ KEY[A-Z ]*----- [^\0]*? (?: -----END[A-Z ]*----- | (?=\0) | \Z )
      | (?: gh[pousr]_ | github_pat_ | glpat- | xox[abprs]- | [sr]k_live_ | [sr]k_test_ | AKIA | AIza ) [\w-]{16,}
      | /services/T\w+/B\w+/\w+""",
    re.VERBOSE | re.ASCII,
)
_AFTER_SCHEME = re.compile(r"(?:[Bb]earer|BEARER|Basic) +([\w.~+/=-]+)")
_EMAIL = re.compile(r"(?<![\w.+-])\w[\w.+'-]{0,63}+@(?:[\w-]+\.)+(?!(?:png|jpe?g|gif|svg|webp)\b)[^\W\d_]{2,}")
_STANDS_FOR_A_VALUE = re.compile(r"%[A-Za-z_]\w{2,}%|^%\w+%$|\{\{|^\*\*\*")
_RANDOM_LOOKING = re.compile(r"\d.*[A-Za-z]|[A-Za-z].*\d|[a-z][A-Z].*[A-Z]")


@lru_cache(maxsize=4096)
def held_by(name: str) -> Holds:
    """The last word decides: `page_access_token` is a credential, `next_page_token` a cursor, `token_type` data."""
    words = "_".join(_WORD.findall(name[-200:])).lower()
    words = _WHICH_ONE.sub("", words)
    if _CURSOR.search(words) or _KEY_OF_DATA.search(words):
        return Holds.DATA
    if _CREDENTIAL.search(words):
        return Holds.CREDENTIAL
    if _MAYBE_CREDENTIAL.search(words):
        return Holds.MAYBE_CREDENTIAL
    return Holds.PERSONAL_NUMBER if _PERSONAL_NUMBER.search(words) else Holds.DATA


def names_a_secret(name: str) -> bool:
    """Whether what a user sends under this name is taken for a credential."""
    return held_by(name) in (Holds.CREDENTIAL, Holds.MAYBE_CREDENTIAL)


def is_credential(name: str, value: str) -> bool:
    """For what an API says, where a `key` is usually a record's."""
    if held_by(name) is Holds.MAYBE_CREDENTIAL:
        return _looks_random(value, shortest=16 if name.lower() == "key" else 8)
    return held_by(name) is Holds.CREDENTIAL


def is_placeholder(value: str) -> bool:
    """Whether it is a variable, a template or a mask."""
    return bool(_STANDS_FOR_A_VALUE.search(value))


def named_values(text: str) -> Iterator[tuple[str, Span]]:
    """The values in a URL, a form, JSON, SQL or a repr whose names say secret, and the password of a URL."""
    position = 0
    while match := _NAMED_VALUE.search(text, position):
        position = match.end("name")  # the value may be a URL with names of its own
        if names_a_secret(match["name"]):
            yield match["name"], match.span(match.lastindex or 0)
            position = match.end()
    for match in _URL_PASSWORD.finditer(text):
        yield "password", match.span(1)


def passwords_in(text: str) -> Iterator[Span]:
    """Where a password stands in a URL, in connection settings or in SQL."""
    if "://" not in text and "passw" not in text.lower():
        return
    spans = [span for name, span in named_values(text) if name.lower().endswith("password")]
    spans += [match.span(match.lastindex or 0) for match in _SQL_OPTION.finditer(text)]
    yield from (span for span in spans if not is_placeholder(text[slice(*span)]))


def credentials_in(text: str) -> Iterator[Span]:
    """Where a credential stands, known by its name or by its shape."""
    spans = [match.span() for match in _TOKEN_SHAPE.finditer(text)]
    spans += [match.span(1) for match in _AFTER_SCHEME.finditer(text) if _looks_random(match[1], shortest=8)]
    if "'" in text or "$" in text:
        spans += [match.span(match.lastindex or 0) for match in _SQL_OPTION.finditer(text)]
    if any(sign in text for sign in ("=", '"', "'", "://")):
        spans += [span for name, span in named_values(text) if is_credential(name, text[slice(*span)])]
    yield from (span for span in spans if not is_placeholder(text[slice(*span)]))


def addresses_in(text: str) -> Iterator[Span]:
    """Where an e-mail address stands."""
    if "@" in text:
        yield from (match.span() for match in _EMAIL.finditer(text))


def _looks_random(value: str, shortest: int) -> bool:
    return len(value) >= shortest and " " not in value and bool(_RANDOM_LOOKING.search(value[:200]))

"""Recognising credentials and personal data: by the name that holds them, and by their shape inside a text."""

import base64
import re
from collections.abc import Callable, Iterator
from enum import Enum, auto
from functools import lru_cache
from typing import Any

Span = tuple[int, int]

_SHORTEST_IBAN = 15

# Compiled on first use: together they take 7 ms, and a run that passes needs few of them.
_URL_PASSWORD = r"://[^\s\0/:@'\"]*:([^\s\0/?#\"]+)@"
_NAMED_VALUE = r"""(?x)
    (?<![\w-]) (?P<name> [A-Za-z][\w-]{0,60}+ )
    (?: = (?P<bare> [^\s\0&;,"'<>\#\\]+ )
      | ["']? \ * (?: =>? | : ) \ * (?: " (?P<double> (?:[^"\\\n\0]|\\.)+ ) | ' (?P<single> (?:[^'\n\0]|'')+ ) )
      | ["'] \ * : \ * (?P<number> -?\d+ (?:\.\d+)? )
      | > (?P<element> [^<\n\0]++ ) (?=</) )"""
_SQL_OPTION = r"(?i)\b(?:\w*password|\w*secret|\w+_key|\w+_token)\"?\s+(?:E?'((?:[^'\n\0]|'')+)|\$\w*\$([^$\n\0]+))"
_TOKEN_SHAPE = r"""(?xa) (?=[-egxsrAh]) (?:  # a quick look at the first letter
    (?<![A-Za-z0-9]) eyJ[\w-]{5,}+ \. [\w-]{2,}+ \. [\w-]*
  | -----BEGIN\ [A-Z ]*PRIVATE\ KEY[A-Z ]*----- [^\0]*? (?: -----END[A-Z ]*----- | (?=\0) | \Z )
  | (?: gh[pousr]_ | github_pat_ | glpat- | xox[abprs]- | [sr]k_live_ | [sr]k_test_ | AKIA | AIza ) [\w-]{16,}
  | hooks\.slack\.com/services/[\w/]+ )"""
_AFTER_SCHEME = r"([Bb]earer|BEARER|Basic) +([\w.~+/=-]+)"
_EMAIL = r"(?<![\w.+-])\w[\w.+'-]{0,63}+@(?:[\w-]+\.)+(?!(?:png|jpe?g|gif|svg|webp)\b)[^\W\d_]{2,}"
_STANDS_FOR_A_VALUE = r"(\w+ )?(%\w+%|\{\{.*|\*\*\*.*)"
_RANDOM_LOOKING = r"\d.*[A-Za-z]|[A-Za-z].*\d|[a-z][A-Z].*[A-Z]"
_KEY_OF_A_RECORD = r"(?i)(?:.*(?:customer|product|item|store|date|employee|invoice|business|hash|parent)[_-]?)key"
_CODE = r"""(?x) [A-Za-z]{0,12} (?:[-_]?[A-Z]{1,4})? [-_]? \d[\d_-]*  # CUST00012
    | [A-Z\d_-]{1,15}  # EU-WEST-1
    | [a-z]{2,12} (?: [-_] [a-z]{2,12} ){1,2} [-_]? \d{1,2}  # garden-tools2"""
_ACCOUNT_NUMBER = r"""(?xa) (?<![\w.+/-]) (?:
    (?P<iban> [A-Z]{2}\d\d (?: [A-Z\d]{11,30} | (?:\ [A-Z\d]{4}){2,7} (?:\ [A-Z\d]{1,3})? ) )
  | (?P<card> (?: 4\d{3} | 5[1-5]\d\d | 2[2-7]\d\d | 35\d\d | 6[025]\d\d ) (?: \d{12} | (?:[ -]\d{4}){3} )
      | 3[47]\d\d [ -]? \d{6} [ -]? \d{5} ) ) (?! \w | [.-]\d )"""


class Holds(Enum):
    """What a header, parameter, field or variable holds, to judge by its name."""

    DATA = auto()
    CREDENTIAL = auto()
    MAYBE_CREDENTIAL = auto()  # `key` or `signature`: the value has to tell
    PERSONAL_NUMBER = auto()
    MAYBE_PERSONAL_NUMBER = auto()  # `mobile` may be a count, and `account_number` a ledger's
    EMAIL = auto()
    PERSON_NAME = auto()
    BIRTH_DATE = auto()
    STREET = auto()
    MAYBE_STREET = auto()  # `address`: the value has to tell


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# At the end of a name these say only which one is meant, or in what form.
_WHICH_ONE = _set(
    "value hash digest string str text plain raw json base b pem enc encrypted header confirm confirmation old new "
    "prod production staging test dev live v e formatted home work primary national international"
)
_CREDENTIAL_ENDINGS = ("password", "passwd", "passphrase", "passcode", "secret", "credential")
_CREDENTIALS = _set("authorization pwd jwt cookie bearer otp totp cvv cvc")
_MAYBE_CREDENTIALS = _set("auth pass sig signature hmac")
_BEFORE_A_CURSOR = _set(
    "page paging pagination next nextpage prev previous cursor continuation continue resume resumption scroll sync "
    "delta skip start starting after before idempotency"
)
_BEFORE_A_CREDENTIAL = _set(
    "api xapi access refresh secret secretaccess private auth app service client consumer signing encryption master "
    "session subscription licence license"
)
_BEFORE_A_SECRET_CODE = _set("recovery backup verification auth authorization otp security reset")
_BEFORE_A_KEY_OF_DATA = _set(
    "sort order by group partition primary foreign unique natural surrogate range row cache public object project "
    "issue space evaluated"
)
_NUMBER_WORDS = ("number", "num", "nr", "no")
_PERSONAL_NUMBERS = _set(
    "tel telefon fax msisdn iban bban ssn passport isikukood personnummer personalcode personalid idcode "
    "nationalid nationalidentity nationalinsurance personalidentity identitycode socialsecurity bankaccount creditcard"
)
_BEFORE_A_PERSONAL_NUMBER = _set("personal identity id cell card mobile")
_DEVICES = ("microphone", "headphone", "earphone", "smartphone", "iphone")
_PEOPLE = _set(
    "person contact customer employee patient student holder cardholder buyer recipient guest passenger applicant "
    "candidate attendee subscriber beneficiary"
)
_NAME_PARTS = _set("first last middle given family full maiden birth legal real")
# Each is how a name may end, with its words glued together and without a last `s`.
_PERSONAL_ENDINGS = {
    **{f"{word}name": Holds.PERSON_NAME for word in _PEOPLE | _NAME_PARTS},
    **{f"name{word}": Holds.PERSON_NAME for word in _NAME_PARTS},
    **dict.fromkeys(_set("surname forename fname lname eesnimi perenimi perekonnanimi"), Holds.PERSON_NAME),
    **dict.fromkeys(_set("dob birthday birthdate dateofbirth datebirth birthdt born bornon bornat"), Holds.BIRTH_DATE),
    **dict.fromkeys(_set("street streetaddres streetname streetline addressline addrline housenumber"), Holds.STREET),
    **dict.fromkeys(_set("email emailaddres mailaddres epost"), Holds.EMAIL),
    **dict.fromkeys(_set("mobile accountnumber accountnum accountnr accountno"), Holds.MAYBE_PERSONAL_NUMBER),
    **dict.fromkeys(_set("addres addr aadres"), Holds.MAYBE_STREET),
}


@lru_cache(maxsize=4096)
def held_by(name: str) -> Holds:
    """Return what a name says that its value holds.

    The last word decides: `page_access_token` is a credential, `next_page_token` a cursor, and `token_type` data.
    """
    words = [word.lower() for word in _WORD.findall(name[-200:])]
    while len(words) > 1 and words[-1] in _WHICH_ONE:
        words.pop()
    *_, before, last = ["", "", *words]
    singular = last.removesuffix("s")
    if singular.endswith(_CREDENTIAL_ENDINGS) or last in _CREDENTIALS:
        return Holds.CREDENTIAL
    if singular == "code" and before in _BEFORE_A_SECRET_CODE:
        return Holds.CREDENTIAL
    for noun in ("token", "key"):
        if singular.endswith(noun):
            glued = singular.removesuffix(noun)
            return _token_or_key(glued or before, last.removeprefix(glued), is_glued=bool(glued))
    if last in _MAYBE_CREDENTIALS or (before + last).endswith(("sessionid", "sessid")):
        return Holds.MAYBE_CREDENTIAL
    return _personal_data(words)


def names_a_secret(name: str) -> bool:
    """Whether what a user sends under this name is taken for a credential."""
    return held_by(name) in (Holds.CREDENTIAL, Holds.MAYBE_CREDENTIAL)


def _token_or_key(before: str, noun: str, *, is_glued: bool) -> Holds:
    if before in _BEFORE_A_CURSOR:
        return Holds.DATA
    if noun == "token" or before in _BEFORE_A_CREDENTIAL:
        return Holds.CREDENTIAL
    is_some_key = noun == "key" and not is_glued and before not in _BEFORE_A_KEY_OF_DATA  # but no monkey
    return Holds.MAYBE_CREDENTIAL if is_some_key else Holds.DATA


def _personal_data(words: list[str]) -> Holds:
    """Return which personal data a name stands for. Words may be glued together, so each ending is tried."""
    for start in range(len(words)):
        ending = "".join(words[start:]).removesuffix("s")
        if ending in _PERSONAL_ENDINGS:
            return _PERSONAL_ENDINGS[ending]
        number_word = next((word for word in _NUMBER_WORDS if ending.endswith(word)), "")
        subject = ending.removesuffix(number_word).removesuffix("s")
        is_phone = subject.endswith("phone") and subject not in _DEVICES
        if is_phone or subject in _PERSONAL_NUMBERS:
            return Holds.PERSONAL_NUMBER
        if number_word and subject in _BEFORE_A_PERSONAL_NUMBER:
            return Holds.PERSONAL_NUMBER
    return Holds.DATA


def is_credential(name: str, value: str) -> bool:
    """Whether a named value from an API is a credential. There, a `key` is usually a record's."""
    if held_by(name) is Holds.MAYBE_CREDENTIAL:
        if name.lower().endswith("key") and (re.fullmatch(_KEY_OF_A_RECORD, name) or re.fullmatch(_CODE, value)):
            return False
        return _looks_random(value, shortest=16 if name.lower() == "key" else 8)
    return held_by(name) is Holds.CREDENTIAL


def looks_like_a_secret(value: str) -> bool:
    """Whether a value has a credential's shape, whatever its name: a long random word, or a text with a token in it."""
    is_random_word = bool(re.fullmatch(r"[\w+/=~.-]+", value)) and _looks_random(value, shortest=16)
    has_long_part = bool(re.search(r"[A-Za-z\d]{12}", value))  # a timestamp or a host's name has none
    return (is_random_word and has_long_part) or any(credentials_in(value)) or any(passwords_in(value))


def _without_placeholders(text: str, spans: list[Span]) -> Iterator[Span]:
    """Yield the spans that are more than a variable, a template or a mask."""
    return (span for span in spans if not re.fullmatch(_STANDS_FOR_A_VALUE, text[slice(*span)]))


def pairs_in(text: str, is_wanted: Callable[[str], Any], *, with_numbers: bool = True) -> Iterator[tuple[str, Span]]:
    """Yield each wanted name in a URL, a form, JSON, XML, SQL or a repr, with where its value stands."""
    if not any(sign in text for sign in "=\"'>"):
        return
    pattern = re.compile(_NAMED_VALUE)
    position = 0
    while match := pattern.search(text, position):
        position = match.end("name")  # the value may be a URL with names of its own
        if (with_numbers or not match["number"]) and is_wanted(match["name"]):
            yield match["name"], match.span(match.lastindex or 0)
            position = match.end()


def named_values(text: str) -> Iterator[tuple[str, Span]]:
    """Yield each name in a text that names a secret, with where its value stands. A URL's password is one."""
    yield from pairs_in(text, names_a_secret, with_numbers=False)
    if "@" in text:
        yield from (("password", match.span(1)) for match in re.finditer(_URL_PASSWORD, text))


def may_hold_a_password(text: str) -> bool:
    """Whether `passwords_in` could find anything. This is much quicker to ask."""
    return "@" in text or "passw" in text.lower()


def passwords_in(text: str) -> Iterator[Span]:
    """Yield where a password stands in a URL, in connection settings or in SQL."""
    if not may_hold_a_password(text):
        return
    spans = [span for name, span in named_values(text) if name.lower().endswith("password")]
    spans += [match.span(match.lastindex or 0) for match in re.finditer(_SQL_OPTION, text)]
    yield from _without_placeholders(text, spans)


def credentials_in(text: str) -> Iterator[Span]:
    """Yield where a credential stands, known by its name or by its shape."""
    spans = [match.span() for match in re.finditer(_TOKEN_SHAPE, text)]
    spans += [match.span(2) for match in re.finditer(_AFTER_SCHEME, text) if _suits_scheme(match[1], match[2])]
    if "'" in text or "$" in text:
        spans += [match.span(match.lastindex or 0) for match in re.finditer(_SQL_OPTION, text)]
    spans += [span for name, span in named_values(text) if is_credential(name, text[slice(*span)])]
    yield from _without_placeholders(text, spans)


def addresses_in(text: str) -> Iterator[Span]:
    if "@" in text:
        yield from (match.span() for match in re.finditer(_EMAIL, text))


def account_numbers_in(text: str) -> Iterator[Span]:
    """Yield where an IBAN or a card's number stands. Their check digits tell them from other codes."""
    for match in re.finditer(_ACCOUNT_NUMBER, text):
        if match["card"] and _passes_luhn(re.sub("[ -]", "", match["card"])):
            yield match.span()
        elif match["iban"]:
            # A word in capitals may follow, and pass for the last group.
            readings = (match["iban"], match["iban"].rpartition(" ")[0])
            if iban := next(filter(_is_iban, readings), None):
                yield match.start(), match.start() + len(iban)


def _passes_luhn(number: str) -> bool:
    digits = [int(digit) for digit in reversed(number)]
    doubled = [sum(divmod(2 * digit, 10)) for digit in digits[1::2]]
    return (sum(digits[::2]) + sum(doubled)) % 10 == 0


def _is_iban(text: str) -> bool:
    compact = text.replace(" ", "")
    if len(compact) < _SHORTEST_IBAN:
        return False
    rearranged = compact[4:] + compact[:4]
    return int("".join(str(int(character, 36)) for character in rearranged)) % 97 == 1


def _suits_scheme(scheme: str, value: str) -> bool:
    """Whether a value is a credential of this scheme. `Basic` is a common word, so `user:password` must follow."""
    if scheme != "Basic":
        return _looks_random(value, shortest=8)
    try:
        decoded = base64.b64decode(value.rstrip(".=") + "==").decode()
    except ValueError:
        return False
    return ":" in decoded and decoded.isprintable()


def _looks_random(value: str, shortest: int) -> bool:
    return len(value) >= shortest and " " not in value and bool(re.search(_RANDOM_LOOKING, value[:200]))

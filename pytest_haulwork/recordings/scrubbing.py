"""Replies and requests without their secrets. The same value gets the same stand-in, so a recording still replays."""

import re
from typing import Any
from urllib.parse import urlsplit

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.core import jsontext
from pytest_haulwork.http.variables import stand_in_for
from pytest_haulwork.recordings.redaction import Keys, Redactor, stand_in_like


class Scrubber:
    def __init__(self, context: ActionContext, redactor: Redactor, follows_urls: bool, kept_keys: set[str]) -> None:
        self._context, self._redactor, self._kept_keys = context, redactor, kept_keys
        self._stand_ins: dict[str, str] = {}
        self.env = {name: self._variable(name, follows_urls) for name in context.variables.values}

    def _variable(self, name: str, follows_urls: bool) -> str:
        variables, secrets = self._context.variables, self._context.secrets
        value, use = variables.values[name], variables.uses[name]
        if not variables.is_masked(name):
            return value
        stand_in = use.stand_in
        if use.is_url:
            parts, value = urlsplit(value), value.rstrip("/")
            origin = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
            secrets.add(origin, f"%{name}%")
            self._stand_ins.setdefault(origin, stand_in)
            # A next URL that is relative to the host makes sense only under the same path.
            stand_in += parts.path.rstrip("/") * (follows_urls and not use.is_secret)
        elif stand_in == stand_in_for(name) and (
            not re.search(r"[g-zG-Z]", value) or (len(value) < len(stand_in) and not use.is_secret)
        ):
            stand_in = stand_in_like(value, 90_000_001 + len(self._stand_ins))
        return self._stand_ins.setdefault(value.strip(), stand_in)

    def text(self, text: str) -> str:
        return self._redactor.text(self._context.secrets.substitute(text, self._stand_in))

    def replays(self, text: str) -> bool:
        """Whether a replay sends the scrubbed text. It does for a variable, but not for a secret in the definition."""
        secrets, labels = self._context.secrets, []

        def note(secret: str) -> str:
            labels.append(secrets.label_of(secret))
            return self._stand_in(secret)

        return secrets.substitute(text, note) == self.text(text) and all(label.startswith("%") for label in labels)

    def reply(self, value: Any) -> Any:
        text = jsontext.dumps(value).decode()
        is_clean = not self._redactor.stand_ins and "\\" not in text and self.text(text) == text
        return value if is_clean else self._value(value, (), False)

    def _value(self, value: Any, keys: Keys, hidden: bool) -> Any:
        if isinstance(value, dict):
            return {
                self._key(key, hidden): self._value(
                    item, (*keys, key), hidden or self._redactor.hides((*keys, key), item)
                )
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [self._value(item, keys, hidden) for item in value]
        if hidden:
            return self._redactor.stand_ins.get(jsontext.frozen(value), value)
        if type(value) is int:
            digits = self._context.secrets.substitute(str(value), self._stand_in)
            return self._redactor.number(int(digits)) if digits.lstrip("-").isdecimal() else 0
        return self.text(value) if isinstance(value, str) else value

    def _key(self, key: str, hidden: bool) -> str:
        if key in self._kept_keys:
            return key
        if key.isidentifier():
            return self._context.secrets.substitute(key, self._stand_in)
        return str(self._redactor.stand_ins.get(key, key)) if hidden else self.text(key)

    def _stand_in(self, secret: str) -> str:
        return self._stand_ins.setdefault(secret, f"masked-{len(self._stand_ins) + 1}")

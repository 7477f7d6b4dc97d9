"""Reading switches and lists from environment variables."""

import os

_TRUE = ("1", "true", "yes", "on")
_FALSE = ("0", "false", "no", "off")


class SettingError(ValueError):
    """An environment variable holds a value that cannot be used. Never a reason to fall back."""


def read_switch(name: str, default: bool) -> bool:
    value = os.environ.get(name, "").strip()
    if not value:
        return default
    if value.lower() not in _TRUE + _FALSE:
        raise SettingError(f"{name} is {value!r}; use {'/'.join(_TRUE)} or {'/'.join(_FALSE)}")
    return value.lower() in _TRUE


def split_names(text: str) -> tuple[str, ...]:
    """Names separated by commas or spaces, in lower case."""
    return tuple(text.lower().replace(",", " ").split())

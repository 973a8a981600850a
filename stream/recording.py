"""Settings as a checkpoint records them, so that an edit is noticed and the past can be run as it was."""

import re
from contextlib import suppress
from dataclasses import fields, is_dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from streamcell.stream.durations import spelled

_SECRET = re.compile(r"passw|secret|token|credential|api_?key|auth|dsn|ur[il]$", re.IGNORECASE)
_ADDRESS_WITH_LOGIN = re.compile(r"://[^/]*@")


class _NotPlain(Exception):
    pass


def recorded(settings: dict[str, Any]) -> dict[str, Any]:
    """Those that are plain values, or tables of them."""
    kept = {}
    for name, value in settings.items():
        with suppress(_NotPlain):
            kept[name] = _plain(value)
    return kept


def may_be_secret(name: object, value: Any) -> bool:
    """By its name, or that of anything within it."""
    if isinstance(value, dict):
        return any(may_be_secret(f"{name}.{key}", item) for key, item in value.items())
    if isinstance(value, list):
        return any(may_be_secret(name, item) for item in value)
    return isinstance(value, str) and bool(_SECRET.search(str(name)) or _ADDRESS_WITH_LOGIN.search(value))


def settings_of(instance: Any) -> dict[str, Any]:
    return {field.name: getattr(instance, field.name) for field in fields(instance) if field.init}


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, timedelta):
        return spelled(value)
    if isinstance(value, Path):
        return str(value)
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if is_dataclass(value) and all(field.repr for field in fields(value)):
        return _plain(settings_of(value))
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    raise _NotPlain

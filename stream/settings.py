"""Sources, steps and sinks are their own settings: the same class reads a TOML table or Python keywords."""

import difflib
import functools
import re
from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast, dataclass_transform, get_args

from pydantic import AfterValidator, ConfigDict, Field, ValidationError, ValidationInfo
from pydantic.dataclasses import dataclass
from pydantic_core import ErrorDetails

from streamcell.stream.errors import InputError, SettingError

Settings = TypeVar("Settings")

# Errors never echo their input, which may be a password.
_STRICT = ConfigDict(
    extra="forbid", hide_input_in_errors=True, arbitrary_types_allowed=True, defer_build=True
)
_UNKNOWN = "unexpected_keyword_argument"
_PLAIN_WORDS = {
    r"^(Input|String|List|Dictionary|Tuple|Value) should": "it should",
    r"^Value error, | after validation|, (unable to parse|got a number) .*": "",
    r"a dictionary or an instance of \w+|a valid dictionary": "a table",
    "a valid integer": "a whole number",
    "a valid string": "text, in quotes",
    "a valid boolean.*": "true or false",
    "a valid (list|tuple)": "a list, in square brackets",
    "a valid number": "a number",
}


@dataclass_transform(kw_only_default=True, eq_default=False)
def settings(cls: type[Settings]) -> type[Settings]:
    """A validated, keyword-only dataclass that refuses unknown keys. A mistake raises an `InputError`."""
    made: Any = dataclass(cls, config=_STRICT, kw_only=True, eq=False)
    validate = made.__init__

    @functools.wraps(validate)
    def initialise(self: Settings, /, *positional: Any, **given: Any) -> None:
        if positional:
            raise InputError(f"{cls.__name__} takes its settings by name, as in {fields(made)[0].name}=...")
        try:
            validate(self, **given)
        except ValidationError as error:
            raise mistake_in(error, made, given) from None
        finally:
            # pydantic builds its validator at the first call, and puts its own constructor back.
            made.__init__ = initialise

    made.__init__ = initialise
    return cast(type[Settings], made)


def is_settings_class(cls: type) -> bool:
    """A subclass with a constructor of its own is not."""
    return "__pydantic_fields__" in vars(next(base for base in cls.__mro__ if "__init__" in vars(base)))


def mistake_in(
    error: ValidationError, cls: type, given: Any, where: str = "", others: Sequence[str] = ()
) -> SettingError:
    """The one of pydantic's complaints that is the cause. `others` are further keys that the table may have."""

    def rank(problem: ErrorDetails) -> tuple[bool, int, bool]:
        # A misspelt key is also a missing one. Of a union's complaints, that of the type meant goes deepest.
        return problem["type"] != _UNKNOWN, -len(_keys(problem, given)), problem["type"].endswith("_type")

    problem = min(error.errors(), key=rank)
    keys = _keys(problem, given)
    where = (where + "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys)).lstrip(".")
    if problem["type"] == _UNKNOWN:
        known = [*setting_names(cls, keys[:-1]), *(others if len(keys) == 1 else ())]
        near = difflib.get_close_matches(str(keys[-1]).lower(), known, n=1)
        return SettingError(where, " is not a setting" + (f"; did you mean {near[0]}?" if near else ""))
    if problem["type"] == "missing":
        return SettingError(where, " is required")
    message = problem["msg"]
    for pattern, words in _PLAIN_WORDS.items():
        message = re.sub(pattern, words, message)
    return SettingError(where, f": {message}" if where else message)


def setting_names(kind: Any, keys: Sequence[str | int] = ()) -> list[str]:
    """Those of a settings class, or of the table that `keys` lead to within it."""
    if not (isinstance(kind, type) and is_dataclass(kind)):
        return [name for part in get_args(kind) for name in setting_names(part, keys)]
    types = {field.name: field.type for field in fields(kind)}
    return setting_names(types.get(str(keys[0])), keys[1:]) if keys else list(types)


def _keys(problem: ErrorDetails, value: Any) -> list[str | int]:
    """Where a problem is. pydantic also puts the names of a union's types into its location."""
    keys: list[str | int] = []
    for key in problem["loc"]:
        if key in (value if isinstance(value, dict) else range(len(value) if isinstance(value, list) else 0)):
            keys.append(key)
            value = value[key]
    return [*keys, problem["loc"][-1]] if problem["type"] == "missing" else keys


def beside_configuration(path: Path, info: ValidationInfo) -> Path:
    folder: Path = info.context["folder"] if info.context else Path()
    return folder / path.expanduser()


LocalPath = Annotated[Path, AfterValidator(beside_configuration)]
FieldName = Annotated[str, Field(min_length=1)]

"""Sources, steps and sinks are their own settings: the same class reads a TOML table or Python keywords."""

from pathlib import Path
from typing import Annotated, TypeVar, cast, dataclass_transform

from pydantic import AfterValidator, ConfigDict, Field, ValidationInfo
from pydantic.dataclasses import dataclass

Settings = TypeVar("Settings")

# Errors never echo their input, which may be a password.
_STRICT = ConfigDict(
    extra="forbid", hide_input_in_errors=True, arbitrary_types_allowed=True, defer_build=True
)


@dataclass_transform(kw_only_default=True, eq_default=False)
def settings(cls: type[Settings]) -> type[Settings]:
    """A validated, keyword-only dataclass that refuses unknown keys."""
    return cast(type[Settings], dataclass(cls, config=_STRICT, kw_only=True, eq=False))


def beside_configuration(path: Path, info: ValidationInfo) -> Path:
    folder: Path = info.context["folder"] if info.context else Path()
    return folder / path.expanduser()


LocalPath = Annotated[Path, AfterValidator(beside_configuration)]
FieldName = Annotated[str, Field(min_length=1)]

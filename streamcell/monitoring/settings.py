"""The `[http]` and `[logging]` tables."""

from typing import Annotated, Literal

from pydantic import Field

from stream.settings import settings


@settings
class Http:
    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = 9464


@settings
class Logging:
    format: Literal["text", "json"] = "text"
    level: Literal["debug", "info", "warning", "error"] = "info"

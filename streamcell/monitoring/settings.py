"""The `[http]` and `[logging]` tables."""

from contextlib import suppress
from ipaddress import ip_address
from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, SecretStr

from streamcell.stream.errors import InputError
from streamcell.stream.settings import settings

SHORTEST_TOKEN = 16
PORT_MEND = "set another port or host in [http]"


@settings
class Http:
    host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = 9464
    """0 takes any free port, which the log names."""
    token: SecretStr | None = None
    """The live page's password. Without one, the page is served only if `host` is a loopback address."""
    stuck_seconds: PositiveFloat = 60
    """/healthz fails once a step has held one batch for this long."""

    def __post_init__(self) -> None:
        if self.token is not None and len(self.token.get_secret_value().strip()) < SHORTEST_TOKEN:
            raise InputError(
                f"token must have at least {SHORTEST_TOKEN} characters; `openssl rand -hex 16` makes one"
            )

    @property
    def withholds_page(self) -> bool:
        """Whether that is certain before the host's name is looked up."""
        with suppress(ValueError):
            return not (self.token or ip_address(self.host).is_loopback)
        return False


@settings
class Logging:
    format: Literal["text", "json"] = "text"
    level: Literal["debug", "info", "warning", "error"] = "info"

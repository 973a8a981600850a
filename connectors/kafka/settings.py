"""How to reach the cluster, and the names of what a flow keeps there."""

import ssl
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, SecretStr, StringConstraints

from streamcell.stream.errors import InputError
from streamcell.stream.settings import LocalPath, settings

TopicName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9._-]{1,249}$")]


@settings
class TLS:
    ca_file: LocalPath | None = None
    """Without it, the system's authorities are trusted."""
    certificate_file: LocalPath | None = None
    key_file: LocalPath | None = None
    key_password: SecretStr | None = None

    def context(self) -> ssl.SSLContext:
        for path in (self.ca_file, self.certificate_file, self.key_file):
            if path and not path.is_file():
                raise InputError(f"kafka.tls names {path}, which is not a file")
        try:
            context = ssl.create_default_context(cafile=self.ca_file)
            if self.certificate_file:
                # Never None, or OpenSSL would ask on the terminal.
                password = self.key_password.get_secret_value() if self.key_password else ""
                context.load_cert_chain(self.certificate_file, self.key_file, password)
        except ssl.SSLError as error:
            raise InputError(
                f"kafka.tls cannot be loaded ({error.reason or 'unreadable key'}); "
                "the files must be PEM, and key_password must open the key"
            ) from None
        return context


@settings
class SASL:
    username: str
    mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"] = "SCRAM-SHA-512"
    password: SecretStr | None = None
    password_file: LocalPath | None = None

    def __post_init__(self) -> None:
        if (self.password is None) == (self.password_file is None):
            raise InputError("give either password or password_file")

    def secret(self) -> str:
        """Read for each new connection, so that a rotated file takes effect."""
        if self.password_file:
            return self.password_file.read_text(encoding="utf-8-sig").rstrip("\r\n")
        assert self.password
        return self.password.get_secret_value()


@settings
class Kafka:
    brokers: Annotated[
        list[Annotated[str, StringConstraints(pattern=r"^[^/@\s,]+:\d{1,5}$")]], Field(min_length=1)
    ]
    delivery: Literal["exactly-once", "at-least-once"] = "exactly-once"
    tls: TLS | None = None
    sasl: SASL | None = None
    session_seconds: Annotated[float, Field(ge=0.5, le=1800)] = 10.0
    """How long a silent worker keeps its tasks."""

    @property
    def heartbeat_seconds(self) -> float:
        return min(1.0, self.session_seconds / 6)

    def connection(self) -> dict[str, Any]:
        """The keywords that every aiokafka client takes."""
        protocol = "SSL" if self.tls else "PLAINTEXT"
        options: dict[str, Any] = {
            "bootstrap_servers": self.brokers,
            "security_protocol": f"SASL_{protocol}" if self.sasl else protocol,
            "ssl_context": self.tls.context() if self.tls else None,
            "client_id": "streamcell",
        }
        if self.sasl:
            options["sasl_mechanism"] = self.sasl.mechanism
            options["sasl_plain_username"] = self.sasl.username
            options["sasl_plain_password"] = self.sasl.secret()
        return options


class OnKafka:
    """A source or sink that makes its flow keep its state in Kafka."""

    topic: str
    kafka: Kafka
    """Set by the pipeline."""


@dataclass(frozen=True)
class FlowNames:
    pipeline: str
    flow: str

    @property
    def group(self) -> str:
        return f"{self.pipeline}.{self.flow}"

    @property
    def state_topic(self) -> str:
        return f"{self.group}.state"

    @property
    def dead_topic(self) -> str:
        return f"{self.group}.dead"

    @property
    def keys_topic(self) -> str:
        return f"{self.group}.keys"

    @property
    def replay_group(self) -> str:
        """It remembers which dead letters were sent back. It is also that transaction's id."""
        return f"{self.group}.replay"

    def transactional_id(self, task: int | str) -> str:
        return f"{self.group}.{task}"

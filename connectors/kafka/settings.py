"""How to reach the cluster, and the names of what a flow keeps there."""

import re
import ssl
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Annotated, Literal, TypeVar

from pydantic import Field, SecretStr, StringConstraints

from streamcell.stream.errors import InputError
from streamcell.stream.settings import LocalPath, settings

TopicName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9._-]{1,249}$")]
_ExtensionName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z]+$")]
_ExtensionValue = Annotated[str, StringConstraints(pattern=r"^[ -~]+$")]
_Value = TypeVar("_Value")
# The client's secret travels in the request, so only this host may be asked without TLS.
_SAFE_URL = re.compile(r"(https://[^/@\s]+|http://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?)(/|$)")


@settings
class TLS:
    ca_file: LocalPath | None = None
    """Without it, the system's authorities are trusted."""
    certificate_file: LocalPath | None = None
    key_file: LocalPath | None = None
    key_password: SecretStr | None = None
    key_password_file: LocalPath | None = None

    def __post_init__(self) -> None:
        if self.key_password and self.key_password_file:
            raise InputError("give key_password or key_password_file, not both")

    def context(self) -> ssl.SSLContext:
        try:
            context = ssl.create_default_context(cafile=self.ca_file)
            # From Python 3.13 this refuses certificates without an Authority Key Identifier, such as Strimzi's.
            context.verify_flags &= ~ssl.VERIFY_X509_STRICT
            if self.certificate_file:
                # Never None, or OpenSSL would ask on the terminal.
                password = secret(self.key_password, self.key_password_file)
                context.load_cert_chain(self.certificate_file, self.key_file, password)
        except ssl.SSLError as error:
            raise InputError(
                f"kafka.tls cannot be loaded ({error.reason or 'unreadable key'}); "
                "the files must be PEM, and key_password must open the key"
            ) from None
        return context


_USER = (("username", "username_file"), ("password", "password_file"))
_CLIENT = (("token_url",), ("client_id", "client_id_file"), ("client_secret", "client_secret_file"))


@settings
class SASL:
    mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER", "AWS_MSK_IAM"] = (
        "SCRAM-SHA-512"
    )
    username: str | None = None
    username_file: LocalPath | None = None
    password: SecretStr | None = None
    password_file: LocalPath | None = None
    token_url: str | None = None
    token_ca_file: LocalPath | None = None
    client_id: str | None = None
    client_id_file: LocalPath | None = None
    client_secret: SecretStr | None = None
    client_secret_file: LocalPath | None = None
    scope: str | None = None
    extensions: dict[_ExtensionName, _ExtensionValue] | None = None
    """Sent to the broker with the token, as Confluent Cloud's `logicalCluster` is."""
    region: Annotated[str, StringConstraints(pattern=r"^[a-z0-9-]+$")] | None = None

    def __post_init__(self) -> None:
        needs: dict[str, tuple[tuple[str, ...], ...]] = {
            "OAUTHBEARER": _CLIENT,
            "AWS_MSK_IAM": (("region",),),
        }
        unused = {field.name for field in fields(self) if getattr(self, field.name) is not None}
        for choice in needs.get(self.mechanism, _USER):
            if len(unused.intersection(choice)) != 1:
                raise InputError(f"give {'either ' * (len(choice) > 1)}{' or '.join(choice)}")
            unused.difference_update(choice)
        if self.mechanism == "OAUTHBEARER":
            unused -= {"token_ca_file", "scope", "extensions"}
        if unused := unused - {"mechanism"}:
            raise InputError(f"{min(unused)} is not used with the mechanism {self.mechanism}")
        if self.token_url is not None and not _SAFE_URL.match(self.token_url):
            raise InputError("token_url must start with https://, and hold no user name or password")


@settings
class SchemaRegistry:
    url: str
    """Several, with commas between them, are tried in turn."""
    username: str | None = None
    password: SecretStr | None = None
    password_file: LocalPath | None = None
    token: SecretStr | None = None
    token_file: LocalPath | None = None
    tls: TLS | None = None

    def __post_init__(self) -> None:
        self.urls = [url.strip().rstrip("/") for url in self.url.split(",")]
        if not all(re.fullmatch(r"https?://[^/@\s?#]+[^@\s?#]*", url) for url in self.urls):
            raise InputError("url must start with https:// or http://, and hold no user name or password")
        if self.tls and not all(url.startswith("https") for url in self.urls):
            raise InputError("tls is set, so url must start with https://")
        logins = (self.password, self.password_file, self.token, self.token_file)
        if sum(login is not None for login in logins) > 1:
            raise InputError("give only one of password, password_file, token and token_file")
        if (self.username is None) != (self.password is None and self.password_file is None):
            raise InputError("username goes with password or password_file")


@settings
class Kafka:
    brokers: Annotated[
        list[Annotated[str, StringConstraints(pattern=r"^[^/@\s,]+:\d{1,5}$")]], Field(min_length=1)
    ]
    delivery: Literal["exactly-once", "at-least-once"] = "exactly-once"
    tls: TLS | None = None
    sasl: SASL | None = None
    schema_registry: SchemaRegistry | None = None
    session_seconds: Annotated[float, Field(ge=0.5, le=1800)] = 10.0
    """How long a silent worker keeps its tasks."""
    transaction_seconds: Annotated[float, Field(ge=10, le=86_400)] = 300.0
    """A snapshot is one transaction, and may be gigabytes. One that cannot finish would be tried for ever."""

    def __post_init__(self) -> None:
        if self.sasl and self.sasl.mechanism == "AWS_MSK_IAM" and not self.tls:
            raise InputError("AWS_MSK_IAM needs TLS; add tls = {}")

    @property
    def heartbeat_seconds(self) -> float:
        return min(1.0, self.session_seconds / 6)

    def tool_options(self) -> str:
        """How Kafka's own scripts reach the cluster, for the commands that messages suggest."""
        login = " --command-config CLIENT.properties" if self.tls or self.sasl else ""
        return f"--bootstrap-server {self.brokers[0]}{login}"

    def secrets(self) -> list[str]:
        """Those given as text, to be masked in the log."""
        return [value.get_secret_value().strip() for value in _settings_of(SecretStr, self, "kafka").values()]

    def files(self) -> dict[str, Path]:
        """Those that a login is read from, by their settings' names."""
        return _settings_of(Path, self.tls, "kafka.tls") | _settings_of(Path, self.sasl, "kafka.sasl")


def _settings_of(kind: type[_Value], value: object, where: str) -> dict[str, _Value]:
    if isinstance(value, kind):
        return {where: value}
    found: dict[str, _Value] = {}
    for field in fields(value) if is_dataclass(value) else ():
        found |= _settings_of(kind, getattr(value, field.name), f"{where}.{field.name}")
    return found


def secret(given: SecretStr | str | None, file: Path | None) -> str:
    if file:
        try:
            return file.read_text(encoding="utf-8-sig").rstrip("\r\n")
        except UnicodeDecodeError:
            raise InputError(f"{file} is not UTF-8 text; save it as UTF-8") from None
    return given.get_secret_value() if isinstance(given, SecretStr) else given or ""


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
    def ledger_topic(self) -> str:
        return f"{self.group}.ledger"

    @property
    def replay_group(self) -> str:
        """Its offsets show how far `replay` has come. It is also that transaction's id."""
        return f"{self.group}.replay"

    def transactional_id(self, task: int | str) -> str:
        return f"{self.group}.{task}"

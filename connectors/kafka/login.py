"""A worker's credentials: taken up again when their files change, and blamed when they are the cause."""

import asyncio
import logging
import ssl
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from aiokafka import errors

from streamcell.connectors.kafka.internals import Access, ask_bootstrap_brokers
from streamcell.connectors.kafka.settings import Kafka, secret
from streamcell.connectors.kafka.sharing import shared
from streamcell.connectors.kafka.tokens import ClientCredentials, ClientRefused, MskIam, NoToken
from streamcell.stream.errors import InputError, StreamcellError
from streamcell.stream.threads import cancel_all

log = logging.getLogger("streamcell")

POLL_SECONDS = 5.0
REFUSED_SECONDS = 45.0
_REFUSALS = (errors.SaslAuthenticationFailed, errors.AuthenticationFailedError, ClientRefused)


class Login:
    def __init__(self, kafka: Kafka) -> None:
        self._kafka = kafka
        self._contents = self._read_files()
        self.access = self._new_access()
        self._refused_since: float | None = None
        self._warned: str | None = None

    @property
    def problem(self) -> str | None:
        """Why connecting fails just now."""
        return self._explain(self.access.failure) if self.access.failure else None

    def require_hope(self) -> None:
        """A secret from the configuration or the environment is renewed only by a restart, so make way for one."""
        sasl = self._kafka.sasl
        if not (sasl and (sasl.password or sasl.client_secret) and self._refused_since):
            return
        if time.monotonic() - self._refused_since > REFUSED_SECONDS:
            raise StreamcellError(
                f"{self.problem}. A secret that is given as a file is renewed without a restart"
            )

    async def keep(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            try:
                warning = await self._take_up_changes()
            except (InputError, OSError) as error:
                warning = f"Kafka's changed credentials are not in use yet: {error}"
            is_refused = isinstance(self.access.failure, _REFUSALS)
            self._refused_since = (self._refused_since or time.monotonic()) if is_refused else None
            if isinstance(self.access.failure, (*_REFUSALS, NoToken, ssl.SSLError)):
                warning = warning or self.problem
            if warning and warning != self._warned:
                log.warning("%s", warning)
            self._warned = warning

    async def _take_up_changes(self) -> str | None:
        """The old ones serve until the new have worked once: a file may change before the broker knows of it."""
        if (contents := self._read_files()) == self._contents:
            return None
        candidate = self._new_access()
        try:
            await ask_bootstrap_brokers(candidate)
        except errors.KafkaError:
            return f"Kafka's changed credentials are not in use yet: {self._explain(candidate.failure)}"
        self._contents, self.access.options, self.access.failure = contents, candidate.options, None
        log.info("Kafka's changed credentials are in use")
        return None

    def _read_files(self) -> list[bytes]:
        for setting, path in self._kafka.files().items():
            if not path.is_file():
                raise InputError(f"{setting} names {path}, which is not a file")
        return [path.read_bytes() for path in self._kafka.files().values()]

    def _new_access(self) -> Access:
        tls, sasl = self._kafka.tls, self._kafka.sasl
        options: dict[str, Any] = {
            "security_protocol": "SASL_" * bool(sasl) + ("SSL" if tls else "PLAINTEXT"),
            "ssl_context": tls.context() if tls else None,
        }
        if sasl and (tokens := {"OAUTHBEARER": ClientCredentials, "AWS_MSK_IAM": MskIam}.get(sasl.mechanism)):
            options |= {"sasl_mechanism": "OAUTHBEARER", "sasl_oauth_token_provider": tokens(sasl)}
        elif sasl:
            options |= {
                "sasl_mechanism": sasl.mechanism,
                "sasl_plain_username": secret(sasl.username, sasl.username_file),
                "sasl_plain_password": secret(sasl.password, sasl.password_file),
            }
        return Access(self._kafka.brokers, options)

    def _explain(self, failure: Exception | None) -> str:
        mechanism = self._kafka.sasl and self._kafka.sasl.mechanism
        match failure:
            case NoToken():
                cause = failure.args[0]
            case ssl.SSLCertVerificationError():
                cause = f"its certificate is not trusted ({failure.verify_message}); check kafka.tls.ca_file"
            case errors.SaslAuthenticationFailed() if mechanism == "AWS_MSK_IAM":
                cause = (
                    "it refused the IAM token; check kafka.sasl.region, and the right kafka-cluster:Connect"
                )
            case errors.SaslAuthenticationFailed() if mechanism == "OAUTHBEARER":
                cause = f"it refused the token ({failure.args[0]}); check kafka.sasl.scope and extensions"
            case errors.SaslAuthenticationFailed() | errors.AuthenticationFailedError():
                cause = "it refused the user name or password; check kafka.sasl"
            case errors.UnsupportedSaslMechanismError():
                cause = "it does not offer that SASL mechanism; check kafka.sasl.mechanism"
            case TimeoutError():
                cause = "no answer; check kafka.brokers, and that it runs"
            case OSError() if not isinstance(failure, ssl.SSLError | ConnectionResetError):
                cause = f"{failure}; check kafka.brokers, and that it runs"
            case _:
                cause = "it closed the connection; check that kafka.tls and kafka.sasl match its listener"
                if self._kafka.tls and self._kafka.tls.certificate_file:
                    cause += ", and that certificate_file has not expired"
        return f"cannot connect to Kafka at {', '.join(self._kafka.brokers)}: {cause}"


@shared
@asynccontextmanager
async def open_login(kafka: Kafka) -> AsyncIterator[Login]:
    login = Login(kafka)
    keeping = asyncio.create_task(login.keep())
    try:
        yield login
    finally:
        await cancel_all([keeping])

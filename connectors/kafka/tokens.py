"""Bearer tokens for SASL OAUTHBEARER: from an OAuth 2 server (RFC 6749, 4.4), or signed for Amazon MSK's IAM."""

import asyncio
import base64
import ssl
import time
from abc import abstractmethod
from urllib.parse import quote_plus

from aiokafka.abc import AbstractTokenProvider
from aiokafka.errors import KafkaConnectionError

from streamcell.connectors.kafka.settings import SASL, secret
from streamcell.stream.errors import InputError, shown
from streamcell.stream.threads import abandonable

_FETCH_SECONDS = 8.0
# Every connection asks, and a server that fails should not hear from them all.
_RETRY_SECONDS = 2.0
# For a server that does not say how long its tokens last.
_ASSUMED_LIFETIME = 120.0


class NoToken(KafkaConnectionError):  # type: ignore[misc]
    """To aiokafka, one more reason to connect again later. Its argument names the cause and the fix."""


class ClientRefused(NoToken):
    pass


class Tokens(AbstractTokenProvider):  # type: ignore[misc]
    """A worker's connections share one token for the first half of its life."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._last: str | NoToken = ""
        self._fetched = self._renew_at = 0.0

    async def token(self) -> str:
        async with self._lock:
            if (now := time.monotonic()) >= self._renew_at:
                try:
                    self._last, lifetime = await self._fetch()
                    self._fetched, self._renew_at = now, now + lifetime / 2
                except NoToken as error:
                    self._last, self._renew_at = error, time.monotonic() + _RETRY_SECONDS
        if isinstance(self._last, NoToken):
            raise type(self._last)(*self._last.args)
        return self._last

    def discard(self) -> None:
        """The broker refused the token. Its signing key may have been replaced."""
        self._renew_at = min(self._renew_at, self._fetched + _RETRY_SECONDS)

    @abstractmethod
    async def _fetch(self) -> tuple[str, float]:
        """A token, and the seconds that it lasts."""


class ClientCredentials(Tokens):
    def __init__(self, sasl: SASL) -> None:
        super().__init__()
        self._sasl = sasl
        client = (
            secret(sasl.client_id, sasl.client_id_file),
            secret(sasl.client_secret, sasl.client_secret_file),
        )
        self._authorization = "Basic " + base64.b64encode(":".join(map(quote_plus, client)).encode()).decode()
        try:
            self._tls = ssl.create_default_context(cafile=sasl.token_ca_file)
        except ssl.SSLError:
            raise InputError("kafka.sasl.token_ca_file cannot be loaded; it must be PEM") from None

    def extensions(self) -> dict[str, str]:
        return self._sasl.extensions or {}

    async def _fetch(self) -> tuple[str, float]:
        import aiohttp

        url, scope = str(self._sasl.token_url), self._sasl.scope
        server = f"the token server {url.partition('?')[0]}"
        try:
            async with (
                aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(_FETCH_SECONDS)) as session,
                session.post(
                    url,
                    data={"grant_type": "client_credentials"} | ({"scope": scope} if scope else {}),
                    headers={"Authorization": self._authorization},
                    ssl=self._tls,
                    allow_redirects=False,
                ) as response,
            ):
                status, answer = response.status, await response.json(content_type=None)
        except aiohttp.ClientConnectorCertificateError:
            raise NoToken(
                f"the certificate of {server} is not trusted; check kafka.sasl.token_ca_file"
            ) from None
        except (aiohttp.ClientError, TimeoutError):
            raise NoToken(f"{server} does not answer; check kafka.sasl.token_url") from None
        except ValueError:
            status, answer = response.status, None
        answer = answer if isinstance(answer, dict) else {}
        if status in (400, 401, 403):
            raise ClientRefused(
                f"{server} refused the client ({shown(answer.get('error', status))}); "
                "check kafka.sasl.client_id, client_secret and scope"
            )
        if status != 200 or not isinstance(token := answer.get("access_token"), str):
            raise NoToken(f"{server} answered with status {status} and no token; check kafka.sasl.token_url")
        # Some servers send the number as text.
        lifetime = str(answer.get("expires_in"))
        return token, float(lifetime) if lifetime.isdecimal() else _ASSUMED_LIFETIME


class MskIam(Tokens):
    """AWS's own signer finds the credentials as any of its SDKs would."""

    # A token ends with the temporary credentials that signed it, and the signer does not say when that is.
    _LIFETIME = 120.0

    def __init__(self, sasl: SASL) -> None:
        super().__init__()
        try:
            from aws_msk_iam_sasl_signer.MSKAuthTokenProvider import generate_auth_token
        except ImportError:
            raise InputError("AWS_MSK_IAM needs an extra: pip install 'streamcell[aws]'") from None
        self._sign = lambda: generate_auth_token(sasl.region)

    async def _fetch(self) -> tuple[str, float]:
        try:
            token, _ = await abandonable(self._sign)
        except Exception as error:
            # The signer uses the credentials without looking whether it found any.
            cause = "none were found" if isinstance(error, AttributeError) else error
            raise NoToken(
                f"no AWS credentials can sign in ({cause}); give the worker a role, or set AWS_PROFILE"
            ) from None
        return token, self._LIFETIME

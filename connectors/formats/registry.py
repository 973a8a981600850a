"""A client of Confluent's Schema Registry API. It waits out an outage, and fetches a schema with its references."""

import asyncio
import base64
import logging
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, NamedTuple
from urllib.parse import quote

import aiohttp
import orjson

from streamcell.connectors.kafka.settings import SchemaRegistry, secret
from streamcell.stream.errors import InputError, StreamcellError

log = logging.getLogger("streamcell")

FIRST_PAUSE, LONGEST_PAUSE = 0.1, 5.0
_SECONDS_BETWEEN_WARNINGS = 60.0
_TIMEOUT = aiohttp.ClientTimeout(total=10)
_MEDIA_TYPE = "application/vnd.schemaregistry.v1+json"
_MOST_REFERENCES = 1000
# No such subject, version or schema; a schema that is incompatible or invalid; a subject that is read-only.
ABSENT = (40401, 40402, 40403)
INCOMPATIBLE = (409, 40901)
_REFUSALS = (*ABSENT, *INCOMPATIBLE, 422, 42201, 42205, 42208, 42209)


class Schema(NamedTuple):
    kind: str
    """AVRO, PROTOBUF or JSON."""
    text: str
    """For Protobuf, a FileDescriptorProto in base64 if the registry can give one."""
    references: dict[str, str]
    """The texts that it names, directly or not, each after those that it needs."""
    id: int | None = None
    guid: str | None = None


class Refusal(StreamcellError):
    """The registry's own answer, which asking again would not change."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


class _Unavailable(Exception):
    def __init__(self, problem: str, is_login: bool = False) -> None:
        super().__init__(problem)
        self.is_login = is_login


class Registry:
    def __init__(self, settings: SchemaRegistry, session: aiohttp.ClientSession, patience: float) -> None:
        self._settings, self._session, self._patience = settings, session, patience
        self._urls = list(settings.urls)
        self._has_answered = False

    async def schema(self, name: int | str, subject: str | None = None) -> Schema:
        """By id or by GUID. The subject says in which context to look."""
        path = f"schemas/{'ids' if isinstance(name, int) else 'guids'}/{name}"
        return await self._whole(await self._fetch(path, {"subject": subject} if subject else {}))

    async def latest(self, subject: str) -> Schema | None:
        try:
            found = await self._fetch(f"subjects/{quote(subject, safe='')}/versions/latest", {})
        except Refusal as refusal:
            if refusal.code in ABSENT:
                return None
            raise
        return await self._whole(found)

    async def register(self, subject: str, kind: str, text: str) -> Schema:
        body = {"schema": text} | ({} if kind == "AVRO" else {"schemaType": kind})
        found = await self._ask("POST", f"subjects/{quote(subject, safe='')}/versions", {}, body, "id")
        return Schema(kind, text, {}, found["id"], found.get("guid"))

    async def _fetch(self, path: str, query: dict[str, str]) -> dict[str, Any]:
        found = await self._ask("GET", path, query)
        if found.get("schemaType") == "PROTOBUF":
            return await self._ask("GET", path, query | {"format": "serialized"})
        return found

    async def _whole(self, found: dict[str, Any]) -> Schema:
        texts: dict[str, str] = {}
        seen: set[str] = set()

        async def follow(schema: dict[str, Any]) -> None:
            for reference in schema.get("references") or ():
                if reference["name"] not in seen and len(seen) < _MOST_REFERENCES:
                    seen.add(reference["name"])
                    path = (
                        f"subjects/{quote(reference['subject'], safe='')}/versions/{reference['version']:d}"
                    )
                    await follow(other := await self._fetch(path, {"deleted": "true"}))
                    texts[reference["name"]] = other["schema"]

        await follow(found)
        return Schema(
            found.get("schemaType", "AVRO"), found["schema"], texts, found.get("id"), found.get("guid")
        )

    async def _ask(
        self, method: str, path: str, query: dict[str, str], body: Any = None, needs: str = "schema"
    ) -> dict[str, Any]:
        """A login that has never worked is a mistake. One that stops working may be in the middle of a rotation."""
        start, warned, pause = time.monotonic(), -math.inf, FIRST_PAUSE
        while True:
            for _ in range(len(self._urls)):
                try:
                    answer = await self._ask_once(method, f"{self._urls[0]}/{path}", query, body, needs)
                except _Unavailable as error:
                    problem = f"the Schema Registry at {self._urls[0]} {error}"
                    is_mistake = error.is_login and not self._has_answered
                    self._urls.append(self._urls.pop(0))
                else:
                    if warned > -math.inf:
                        log.info("the Schema Registry at %s answers again", self._urls[0])
                    return answer
            if is_mistake or time.monotonic() - start > self._patience:
                raise StreamcellError(problem)
            if time.monotonic() - warned > _SECONDS_BETWEEN_WARNINGS:
                warned = time.monotonic()
                log.warning("%s; waiting for it", problem)
            await asyncio.sleep(pause)
            pause = min(2 * pause, LONGEST_PAUSE)

    async def _ask_once(
        self, method: str, url: str, query: dict[str, str], body: Any, needs: str
    ) -> dict[str, Any]:
        tls = self._settings.tls
        try:
            # A redirect would take the login elsewhere. Files are read each time, so that rotated ones take effect.
            async with self._session.request(
                method,
                url,
                params=query,
                data=body and orjson.dumps(body),
                headers={"Accept": f"{_MEDIA_TYPE}, application/json", "Content-Type": _MEDIA_TYPE}
                | self._login(),
                ssl=tls.context() if tls else True,
                allow_redirects=False,
            ) as response:
                status, data = response.status, await response.read()
        except aiohttp.ClientConnectorCertificateError as error:
            cause = getattr(error.certificate_error, "verify_message", "it is not trusted")
            raise _Unavailable(
                f"has a wrong certificate ({cause}); set schema_registry.tls.ca_file", True
            ) from None
        except FileNotFoundError as error:
            raise _Unavailable(
                f"needs {error.filename or 'a file in its tls'}, which is missing", True
            ) from None
        except (aiohttp.ClientError, OSError) as error:
            raise _Unavailable(f"cannot be reached ({str(error) or 'it does not answer'})") from None
        except (
            ValueError
        ) as error:  # a login or a certificate that cannot be used; it must not blame a record
            cause = (
                str(error).replace("kafka.tls", "its tls")
                if isinstance(error, InputError)
                else "it is malformed"
            )
            raise _Unavailable(f"cannot be sent the login: {cause}", True) from None
        try:
            answer = dict(orjson.loads(data))
        except (ValueError, TypeError):
            answer = {}
        if status == 200 and needs in answer:
            self._has_answered = True
            return answer
        if answer.get("error_code") in _REFUSALS:
            self._has_answered = True
            raise Refusal(answer["error_code"], f"{' '.join(str(answer.get('message')).split()):.500}")
        if status in (401, 403):
            fix = (
                "check its username and password, or token" if status == 401 else "check the account's rights"
            )
            raise _Unavailable(f"refuses the request (HTTP {status}); {fix}", True)
        # A proxy answers so while the registry behind it is away.
        raise _Unavailable(
            f"answers HTTP {status}" + ", and not as a registry does; check its url" * (status < 429)
        )

    def _login(self) -> dict[str, str]:
        given = self._settings
        if given.username is not None:
            pair = f"{given.username}:{secret(given.password, given.password_file)}"
            return {"Authorization": f"Basic {base64.b64encode(pair.encode()).decode()}"}
        token = secret(given.token, given.token_file).strip()
        return {"Authorization": f"Bearer {token}"} if token else {}


@asynccontextmanager
async def open_registry(settings: SchemaRegistry, patience: float = math.inf) -> AsyncIterator[Registry]:
    """After `patience` seconds, an outage is an error."""
    async with aiohttp.ClientSession(
        timeout=_TIMEOUT, connector=aiohttp.TCPConnector(force_close=True)
    ) as session:
        yield Registry(settings, session, patience)

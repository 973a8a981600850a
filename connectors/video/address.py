"""Stream addresses, whose passwords and tokens must never be shown."""

import re
from dataclasses import dataclass, field
from urllib.parse import quote, unquote

from streamcell.stream.errors import InputError

SCHEMES = ("rtsp", "rtsps", "http", "https", "rtmp", "rtmps", "udp", "tcp", "rtp")
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://(.*)", re.DOTALL)
_HOST = re.compile(r"(?:\[[0-9A-Fa-f:.]+\]|[\w.-]+)(?::[0-9]{1,5})?(?=[/?]|$)", re.ASCII)
_ESCAPED = re.compile(r"(?:[^@/#?%]|%[0-9A-Fa-f]{2})*")


@dataclass(frozen=True)
class Address:
    scheme: str
    shown: str
    """Scheme, host and port. Cameras also take passwords and tokens in the path and in the query."""
    secret: str = field(repr=False)
    """For FFmpeg alone."""


def is_address(text: str) -> bool:
    return bool(_SCHEME.fullmatch(text.strip()))


def parse_address(text: str, username: str | None = None, password: str | None = None) -> Address:
    """A password in the address may be percent-encoded, or be written as it is."""
    match = _SCHEME.fullmatch(text.strip())
    assert match
    scheme, rest = match[1].lower(), match[2]
    if scheme not in SCHEMES:
        raise InputError(f"a stream address must start with one of {', '.join(SCHEMES)}")
    login = ""
    if "@" in rest and not (username and _HOST.match(rest)):
        login, _, rest = rest.rpartition("@")
        # The last @ could as well be part of a path or a query, and a guess would send the password astray.
        could_be_host = _HOST.match(login) or any(_HOST.match(part) for part in login.split("@")[1:])
        has_path = re.search(r"[/?]", login)
        is_like_host = re.match(r"[^/?]*[.:][^/?]*/|localhost/", rest)
        if has_path and (_HOST.match(login) or (could_be_host and ("?" in login or not is_like_host))):
            raise InputError(
                "the address can be read in two ways because of an @ in it; "
                "give the login as `username` and `password`, or percent-encode the password and the path"
            )
    if not (host := _HOST.match(rest)) or re.search(r"[\x00-\x1f]", rest):
        raise InputError(f"the address must look like {scheme}://user:password@host:port/path")
    user, _, secret = login.partition(":")
    if _ESCAPED.fullmatch(secret):
        secret = unquote(secret)
    user, secret = username or unquote(user), secret if password is None else password
    if secret and not user:
        raise InputError("a `password` needs a `username`")
    login = f"{quote(user, safe='')}:{quote(secret, safe='')}@" if user else ""
    return Address(scheme, f"{scheme}://{host[0]}", f"{scheme}://{login}{rest}")

"""The certificates that the system trusts, in the one form that FFmpeg takes: a file."""

import ssl
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_HASHED = "[0-9a-f]" * 8 + ".[0-9]*"


@contextmanager
def system_authorities() -> Iterator[Path | None]:
    """OpenSSL's bundle, joined in a temporary file with any certificates that only its folder has."""
    paths = ssl.get_default_verify_paths()
    bundle = Path(paths.cafile) if paths.cafile else None
    known = bundle.read_bytes() if bundle else b""
    files = sorted(Path(paths.capath).glob(_HASHED)) if paths.capath else []
    others = [text for file in files if file.is_file() and (text := file.read_bytes().strip()) not in known]
    if not others:
        yield bundle
        return
    with tempfile.TemporaryDirectory() as folder:
        joined = Path(folder, "authorities.pem")
        joined.write_bytes(b"\n".join([known, *others, b""]))
        yield joined

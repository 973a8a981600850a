"""The one format of everything stored: model files, checkpoints and state topics.

    b"SCEL" | CRC-32 of the rest, big-endian | msgpack [kind, version, content]

Arrays are msgpack extension 1: msgpack [dtype, shape, bytes in C order]. Nothing is pickled.
"""

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import msgpack
import numpy as np

from streamcell.stream.errors import InputError

_MAGIC = b"SCEL"
_ARRAY = 1


def pack(kind: str, version: int, content: Any) -> bytes:
    """Serialise plain values and numeric arrays. Tuples come back as lists.

    A `partial` stands for its result, so that a large content need not be in memory all at once.
    """
    packer = msgpack.Packer(default=_plain, autoreset=False)
    packer.pack([kind, version, content])
    with packer.getbuffer() as body:
        return b"".join((_MAGIC, zlib.crc32(body).to_bytes(4), body))


def unpack(data: bytes, kind: str, version: int, origin: str) -> Any:
    """The content, or an error that names `origin` if it is damaged, newer or of another kind."""
    if data[:4] != _MAGIC:
        raise InputError(f"{origin} is not a streamcell {kind}")
    body = memoryview(data)[8:]
    if zlib.crc32(body).to_bytes(4) != data[4:8]:
        raise InputError(f"{origin} is cut short or damaged (wrong checksum); restore it from a copy")
    try:
        stored_kind, stored_version, content = msgpack.unpackb(
            body, ext_hook=_unpack_array, strict_map_key=False
        )
        is_newer = stored_version > version
    except (ValueError, TypeError) as error:
        raise InputError(f"{origin} is not a streamcell {kind}: {error}") from None
    if stored_kind != kind:
        raise InputError(f"{origin} holds a {stored_kind}, not a {kind}")
    if is_newer:
        raise InputError(
            f"{origin} has format {stored_version}, and this streamcell reads up to {version}; "
            "upgrade streamcell"
        )
    return content


def save(path: str | os.PathLike[str], kind: str, version: int, content: Any) -> None:
    data = pack(kind, version, content)
    with replacing(Path(path)) as draft:
        draft.write_bytes(data)


def load(path: str | os.PathLike[str], kind: str, version: int) -> Any:
    with Path(path).open("rb") as file:
        # A wrong file may be a huge one.
        data = file.read() if file.peek().startswith(_MAGIC) else b""
    return unpack(data, kind, version, str(path))


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write. It becomes `path`, whole and on disk, only if the block succeeds."""
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: the folder {path.parent} does not exist")
    draft = path.with_name(f".{path.stem}.{os.getpid()}.draft{path.suffix}")
    try:
        yield draft
        sync(draft)
        draft.replace(path)
        sync(path.parent)
    finally:
        draft.unlink(missing_ok=True)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _plain(value: object) -> object:
    if isinstance(value, partial):
        return value()
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return msgpack.ExtType(_ARRAY, msgpack.packb([value.dtype.str, value.shape, value.tobytes()]))
    raise TypeError(f"cannot store a {type(value).__name__}")


def _unpack_array(_code: int, data: bytes) -> object:
    dtype, shape, raw = msgpack.unpackb(data)
    return np.frombuffer(raw, dtype).reshape(shape).copy()

"""The one format of everything stored: model files, checkpoints and state topics.

    b"SCEL" | CRC-32 of the rest, big-endian | msgpack [kind, version, content]

Arrays are msgpack extension 1: msgpack [dtype, shape, bytes in C order]. In the state of a user's step, tuples, sets,
deques, counters, dates, NumPy's scalars and long whole numbers have extensions too. Nothing is pickled.
"""

import os
import zlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import date, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any

import msgpack
import numpy as np

from streamcell.stream.errors import InputError

_MAGIC = b"SCEL"
_ARRAY, _SCALAR = 1, 11
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, list, set, dict, deque, Counter)}
# Each type's extension number, what is written for it, and how it is made again.
_EXACT: dict[type, tuple[int, Callable[[Any], Any], Callable[[Any], Any]]] = {
    tuple: (2, list, tuple),
    set: (3, list, set),
    frozenset: (4, list, frozenset),
    deque: (5, lambda queue: [list(queue), queue.maxlen], lambda parts: deque(*parts)),
    Counter: (6, dict, Counter),
    OrderedDict: (7, dict, OrderedDict),
    datetime: (8, datetime.isoformat, datetime.fromisoformat),
    date: (12, date.toordinal, date.fromordinal),
    timedelta: (13, lambda span: span // timedelta.resolution, lambda count: count * timedelta.resolution),
    defaultdict: (
        10,
        lambda table: [_factory_name(table.default_factory), dict(table)],
        lambda parts: defaultdict(_FACTORIES.get(parts[0]), parts[1]),
    ),
    int: (9, hex, partial(int, base=16)),
}
_MAKERS = {code: make for code, _, make in _EXACT.values()} | {_SCALAR: lambda array: array[()]}


def pack(kind: str, version: int, content: Any, *, exact: bool = False) -> bytes:
    """Serialise plain values and numeric arrays. Unless `exact`, tuples come back as lists.

    A `partial` stands for its result, so that a large content need not be in memory all at once.
    """
    packer = msgpack.Packer(default=_exact if exact else _plain, strict_types=exact, autoreset=False)
    packer.pack([kind, version, content])
    with packer.getbuffer() as body:
        return b"".join((_MAGIC, zlib.crc32(body).to_bytes(4), body))


def as_stored(content: Any) -> Any:
    """What would come back if it were stored."""
    return unpack(pack("", 1, content), "", 1, "")


def unpack(data: bytes, kind: str, version: int, origin: str) -> Any:
    """The content, or an error that names `origin` if it is damaged, newer or of another kind."""
    stored_version, content = unpack_any_version(data, kind, origin)
    if stored_version > version:
        raise InputError(
            f"{origin} has format {stored_version}, and this streamcell reads up to {version}; "
            "upgrade streamcell"
        )
    return content


def unpack_any_version(data: bytes, kind: str, origin: str) -> tuple[int, Any]:
    if data[:4] != _MAGIC:
        raise InputError(f"{origin} is not a streamcell {kind}")
    body = memoryview(data)[8:]
    if zlib.crc32(body).to_bytes(4) != data[4:8]:
        raise InputError(f"{origin} is cut short or damaged (wrong checksum); restore it from a copy")
    try:
        stored_kind, version, content = _unpacked(body)
        version = int(version)
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f"{origin} is not a streamcell {kind}: {error}") from None
    if stored_kind != kind:
        raise InputError(f"{origin} holds a {stored_kind}, not a {kind}")
    return version, content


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
    if isinstance(value, np.ndarray) and not hasattr(value, "mask") and _is_numeric(value.dtype):
        dtype = np.lib.format.dtype_to_descr(value.dtype)
        return msgpack.ExtType(_ARRAY, msgpack.packb([dtype, value.shape, value.tobytes()]))
    raise TypeError(f"cannot store a {type(value).__name__}")


def _is_numeric(dtype: np.dtype[Any]) -> bool:
    if dtype.names:
        return all(_is_numeric(dtype[name].base) for name in dtype.names)
    return dtype.kind in "biuf"


def _factory_name(factory: Any) -> str:
    if factory not in (None, *_FACTORIES.values()):
        raise TypeError(f"cannot store a defaultdict of {factory!r}")
    return factory.__name__ if factory else ""


def _exact(value: object) -> object:
    """Refuses a subclass, such as a named tuple or an enum, which would come back as its base."""
    if type(value) in _EXACT:
        code, plain, _ = _EXACT[type(value)]
        return msgpack.ExtType(code, msgpack.packb(plain(value), default=_exact, strict_types=True))
    if isinstance(value, np.number | np.bool_) and _is_numeric(value.dtype):
        return msgpack.ExtType(_SCALAR, msgpack.packb(_plain(np.asarray(value))))
    if type(value) in (np.ndarray, np.str_, np.bytes_):
        return _plain(value)
    raise TypeError(f"cannot store a {type(value).__name__}")


def _unpacked(data: Any) -> Any:
    unpackb = partial(msgpack.unpackb, data, ext_hook=_extension, strict_map_key=False)
    try:
        return unpackb()
    except TypeError:  # a tuple that is a key was written as a list
        return unpackb(object_pairs_hook=lambda pairs: {_hashable(key): value for key, value in pairs})


def _hashable(key: Any) -> Any:
    return tuple(map(_hashable, key)) if isinstance(key, list) else key


def _extension(code: int, data: bytes) -> object:
    if code != _ARRAY:
        return _MAKERS[code](_unpacked(data))
    dtype, shape, raw = msgpack.unpackb(data)
    return np.frombuffer(raw, np.lib.format.descr_to_dtype(dtype)).reshape(shape).copy()

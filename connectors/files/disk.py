"""What the writers of files share: the lock, and their refusals."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from streamcell.stream.contracts import TaskContext
from streamcell.stream.errors import StreamcellError


def open_locked(path: Path, shown: Path | None = None) -> BinaryIO:
    file = path.open("a+b")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise StreamcellError(
            f"another sink or process writes to {shown or path}; give each a file of its own"
        ) from None
    return file


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StreamcellError(f"cannot write {path}: {error.strerror or error}") from None


def refuse_existing(path: Path, task: TaskContext) -> None:
    if not task.overwrite:
        raise StreamcellError(f"{path} exists; move it away, or pass --overwrite")


def changed_since_checkpoint(path: Path) -> StreamcellError:
    return StreamcellError(
        f"{path} is not as it was at the last checkpoint; put it back, "
        "give the sink a new file name, or pass --overwrite to go on in an empty file"
    )

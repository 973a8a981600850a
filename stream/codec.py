"""What a format must do: turn messages into records, and records into messages."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, ValidationInfo

from streamcell.stream.batch import Batch, Record
from streamcell.stream.errors import InputError, SettingError, is_about_the_record
from streamcell.stream.registry import CODECS, build, find_class
from streamcell.stream.rows import Rows
from streamcell.stream.times import TimeField

Headers = Sequence[tuple[str, bytes]]


class Message(NamedTuple):
    value: bytes
    headers: Headers = ()


class Codec:
    """Give it `decode`, `encode` or both. Either may wait, as for a schema.

    What they raise makes the guilty message a dead letter, but an OSError or a StreamcellError stops the flow.
    """

    uses_headers = False
    time: TimeField | None = None
    """The field that holds a decoded record's time, where the flow names none."""

    def attach(self, flow: Any) -> None:
        """Called once, when a flow that reads this format is built."""

    @asynccontextmanager
    async def open(self, connector: Any) -> AsyncIterator["Codec"]:
        """The codec that one task uses with this source or sink."""
        yield self

    async def decode(
        self, values: Sequence[bytes], headers: Sequence[Headers] | None
    ) -> Sequence[Record | Sequence[Record | InputError] | InputError]:
        """For each message its record, a list of records, or why there is none."""
        raise NotImplementedError(f"{type(self).__name__} cannot be read")

    async def encode(self, records: Sequence[Record]) -> Sequence[bytes | Message | InputError]:
        """For each record its message, or why there is none."""
        raise NotImplementedError(f"{type(self).__name__} cannot be written")

    def self_contained(self, values: list[Any], headers: Sequence[Headers]) -> list[Any]:
        """The messages as they could be read without their headers, which a dead letter does not keep."""
        return values

    def rows(self, values: Sequence[Any]) -> Rows | None:
        """A faster `decode` that keeps the bytes and reads only the fields that are asked for, if these allow it."""
        return None

    def appended(self, batch: Batch) -> Sequence[bytes] | None:
        """A faster `encode` that appends the added fields to what `rows` kept, if this batch allows it."""
        return None


async def each_or_why_not(convert: Callable[[slice], Awaitable[Sequence[Any]]], count: int) -> list[Any]:
    """What a codec gives for all items at once. If it raises, what it gives or raises for each."""
    return await _within(convert, 0, count) if count else []


# A closure that called itself would be a cycle, and leave every chunk to the garbage collector.
async def _within(convert: Callable[[slice], Awaitable[Sequence[Any]]], start: int, stop: int) -> list[Any]:
    try:
        results = list(await convert(slice(start, stop)))
    except Exception as error:
        if isinstance(error, OSError):
            error.add_note("A codec's OSError is taken for an outage. For a bad message, raise InputError.")
        if not is_about_the_record(error) or isinstance(error, OSError | NotImplementedError):
            raise
        if stop - start > 1:
            middle = (start + stop) // 2
            return await _within(convert, start, middle) + await _within(convert, middle, stop)
        return [error if isinstance(error, InputError) else InputError(f"the codec raised {error!r}")]
    if len(results) != stop - start:
        raise TypeError(f"a codec gave {len(results)} results for {stop - start} items")
    return results


def codec_of(setting: Any, folder: Path | None = None) -> Codec:
    """From a name, `module:Class`, a table with one of those as its `type`, or a codec itself."""
    if isinstance(setting, Codec):
        return setting
    table = dict(setting) if isinstance(setting, dict) else {"type": setting}
    try:
        cls = find_class("codecs", table.pop("type", None), Codec, folder)
    except SettingError as error:
        raise InputError(error.problem[2:] if error.problem[0] == ":" else f"it{error.problem}") from None
    codec: Codec = build(cls, table, folder)
    return codec


def _checked(setting: Any, info: ValidationInfo) -> Any:
    is_plain_name = isinstance(setting, str) and setting in CODECS
    return setting if is_plain_name else codec_of(setting, info.context and info.context["folder"])


CodecSetting = Annotated[Any, AfterValidator(_checked)]

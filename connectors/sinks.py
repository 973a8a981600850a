"""The settings that sinks of records share: which fields they write, under what names, and when."""

from collections import Counter
from typing import Annotated

from pydantic import Field

from streamcell.connectors.deadband import Deadband
from streamcell.stream.contracts import Operator, Sink
from streamcell.stream.durations import Duration, milliseconds
from streamcell.stream.errors import InputError
from streamcell.stream.settings import FieldName, settings


@settings
class RecordSink(Sink):
    fields: Annotated[list[FieldName], Field(min_length=1)] | None = None
    rename: dict[FieldName, FieldName] = Field(default_factory=dict)
    """The flow's names, and those to write. The other settings take the flow's."""
    deadband: Annotated[dict[FieldName, Annotated[float, Field(ge=0)]], Field(min_length=1)] | None = None
    """A record is written only if one of these fields has moved by more than so much."""
    heartbeat: Duration | None = None
    """With `deadband`: a record is also written when the last is this old."""

    def __post_init__(self) -> None:
        if self.heartbeat is not None and not self.deadband:
            raise InputError("heartbeat needs a deadband beside it")
        if self.fields and (unknown := self.rename.keys() - set(self.fields)):
            raise InputError(
                f"rename has {min(unknown)!r}, which is not in fields; both take the flow's names"
            )
        for name, count in Counter(map(self.written_name, dict.fromkeys(self.fields or self.rename))).items():
            if count > 1:
                raise InputError(f"rename would give two fields the name {name!r}")
        heartbeat = None if self.heartbeat is None else milliseconds(self.heartbeat)
        self._gate = Deadband(self.deadband, heartbeat) if self.deadband else None

    @property
    def gate(self) -> Operator | None:
        return self._gate

    def written_name(self, name: str) -> str:
        return self.rename.get(name, name)

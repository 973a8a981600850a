"""Signs, in a flow's first records, that it is not set up as its user means it to be."""

import difflib
import logging
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise
from typing import Any

from streamcell.operators.soft_sensor.settings import SampleSettings
from streamcell.stream.batch import Batch, Record
from streamcell.stream.contracts import Operator
from streamcell.stream.flow import Flow, ReadsFields

log = logging.getLogger("streamcell")

_RECORDS_FOR_POOLING, _LONGEST_TEXT = 600, 200
_SAMPLES_FOR_FIELDS, _LABELS_FOR_FIELDS = 1000, 20
_UNIT_NAME = re.compile(
    r"(^|[^a-z])(unit|device|machine|asset|equipment|turbine|engine|pump|well|line|site|plant|station|host|sensor)"
    r"[_ -]?(id|no|nr|number|name)?$",
    re.IGNORECASE,
)
_STATE_NAME = re.compile(r"quality|status|state|mode|flag|alarm|reason|rule|decision", re.IGNORECASE)


def pooling_notice(flow: Flow, records: Sequence[Record]) -> str | None:
    """A line that says so, if these samples of a flow without `key` seem to come from several units."""
    if flow.key or not any(isinstance(step.operator, SampleSettings) for step in flow.steps):
        return None
    required, optional = flow.fields_read(flow.feeds[0])
    time = flow.feeds[0].time
    used = {
        *required,
        *optional,
        *flow.added_fields,
        "_id",
        "_time",
        *((time.field, time.clock) if time else ()),
    }
    # Where each message has one tag, fields such as the tag's id take turns too. So look at one tag's messages.
    kinds: dict[Any, list[dict[str, Any]]] = {}
    for leaves in map(dict, map(_leaves, records[:_RECORDS_FOR_POOLING])):
        tags = [leaves.get(step.operator.tag) for step in flow.steps if hasattr(step.operator, "tag")]
        kinds.setdefault((*tags, *sorted(used & leaves.keys())) if tags else (), []).append(leaves)
    columns: dict[str, list[Any]] = {}
    for leaves in max(kinds.values(), key=len, default=()):
        for name, value in leaves.items():
            if type(value) is not float:
                columns.setdefault(name, []).append(value)
    found = [
        (units, name)
        for name, values in columns.items()
        if name not in used and (units := count_units(name, values))
    ]
    if not found:
        return None
    units, name = max(found, key=lambda pair: (bool(_UNIT_NAME.search(pair[1])), pair[0]))
    return (
        f"flow {flow.name} has no `key`, so the {units} values of {name!r} in its first records are pooled in one "
        f'model; if they are different units, set key = "{name}"'
    )


def _leaves(record: Record, prefix: str = "", depth: int = 3) -> Iterator[tuple[str, Any]]:
    for name, value in record.items():
        if type(value) in (str, int, float):
            yield f"{prefix}{name}", value[:_LONGEST_TEXT] if type(value) is str else value
        elif isinstance(value, dict) and depth:
            yield from _leaves(value, f"{prefix}{name}.", depth - 1)


def count_units(name: str, values: list[Any]) -> int:
    """How many units a field seems to name: it is called so, or it is text whose values take turns."""
    count = len(set(values))
    if count < 2 or _STATE_NAME.search(name):
        return 0
    if _UNIT_NAME.search(name):
        return count
    switches = sum(one != other for one, other in pairwise(values))
    is_text = all(
        isinstance(value, str) and not re.fullmatch(r"[-+.,:/0-9eETZ ]*([AP]M)?", value) for value in values
    )
    is_shared = max(Counter(values).values()) < 0.7 * len(values)
    return count if is_text and is_shared and switches >= max(20, 0.4 * len(values), 2 * count - 1) else 0


class PoolingWatch:
    """Logs the notice, if `step` is the first in its flow that could."""

    def __init__(self, step: Operator, flow: Flow | None) -> None:
        self._flow = flow
        readers = (
            [each.operator for each in flow.steps if isinstance(each.operator, ReadsFields)] if flow else []
        )
        self.is_done = not (flow and not flow.key and readers[0] is step)
        self._records: list[Record] = []

    def see(self, batch: Batch) -> None:
        if self.is_done or not self._flow:
            return
        before = len(self._records)
        first = batch.select(range(min(len(batch), _RECORDS_FOR_POOLING - before)))
        # Whole records may be large.
        self._records += (dict(_leaves(record)) for record in first.to_records())
        if any(before < count <= len(self._records) for count in (20, 100, _RECORDS_FOR_POOLING)):
            if notice := pooling_notice(self._flow, self._records):
                log.warning("%s", notice)
            if notice or len(self._records) == _RECORDS_FOR_POOLING:
                self.is_done, self._records = True, []


class Watch:
    """Looks at a sample step's first records in this process, and then costs nothing."""

    def __init__(self, step: SampleSettings, flow: Flow | None, sample_fields: Collection[str]) -> None:
        self._pooling = PoolingWatch(step, flow)
        self._is_labelled_apart = bool(flow and flow.labels)
        self._targets = set(step.targets if step.learn else ())
        self._fields = set(sample_fields)
        self._names: dict[bool, set[str]] = {False: set(), True: set()}
        self._samples = self._labels = 0

    @property
    def is_done(self) -> bool:
        return self._pooling.is_done and not (self._targets or self._fields)

    def notices(self, batch: Batch) -> Iterator[str]:
        """Each goes after the step's title."""
        self._pooling.see(batch)
        for is_label, part in ((False, batch), (True, batch.labels)):
            if part:
                self._names[is_label] = {str(name) for name in part.record(0)}
                self._targets = {name for name in self._targets if not part.rows_with(name)}
        self._fields = {name for name in self._fields if not batch.rows_with(name)}
        self._samples += len(batch)
        self._labels += len(batch.labels or ())
        is_late = self._samples >= _SAMPLES_FOR_FIELDS
        if self._labels >= _LABELS_FOR_FIELDS if self._is_labelled_apart else is_late:
            where = f"{self._labels:,} labels" if self._is_labelled_apart else f"{self._samples:,} records"
            for name in sorted(self._targets):
                hint = self._hint(name, self._is_labelled_apart)
                yield f"is learning nothing: none of the first {where} has the target {name!r}{hint}"
            self._targets = set()
        if is_late:
            for name in sorted(self._fields):
                yield f"found no field {name!r} in its first {self._samples:,} records{self._hint(name, False)}"
            self._fields = set()

    def _hint(self, name: str, in_labels: bool) -> str:
        by_case = {other.casefold(): other for other in self._names[in_labels]}
        near = difflib.get_close_matches(name.casefold(), by_case, n=1)
        return f"; did you mean {by_case[near[0]]!r}?" if near else ""

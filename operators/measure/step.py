"""The `measure` step: a picture in, the readings of its tools out."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, PlainValidator

from streamcell.operators.cellular.frame_step import (
    PICTURE_FIELD,
    STATE_FIELD,
    FrameStep,
    Relearn,
    seconds_of,
)
from streamcell.operators.cellular.frames import as_raster
from streamcell.operators.cellular.survey import survey
from streamcell.operators.cellular.video import History, InTurn
from streamcell.operators.cellular.watch import CameraState, CameraWatch
from streamcell.operators.measure.area_tools import CircleTool, CounterTool, ObjectsTool
from streamcell.operators.measure.counting import Crossings
from streamcell.operators.measure.line_tools import EdgeTool, WidthTool
from streamcell.operators.measure.reading import Reading
from streamcell.operators.measure.sampling import View
from streamcell.operators.measure.tool import Positive, Tool
from streamcell.pictures.marks import Mark, Marked
from streamcell.pictures.picture import Frame
from streamcell.stream.batch import Batch, Record
from streamcell.stream.errors import InputError, SettingError
from streamcell.stream.quality import BAD_INPUT, GOOD, QUALITY_NAMES, SUSPECT
from streamcell.stream.registry import build
from streamcell.stream.settings import FieldName, settings
from streamcell.stream.state import KeyedState

TOOLS = {
    "edge": EdgeTool,
    "width": WidthTool,
    "circle": CircleTool,
    "objects": ObjectsTool,
    "counter": CounterTool,
}
_DOUBT = "_doubt"  # a field, only while the step works on the record
_DOUBTS = {
    "moved": "the camera may have moved",
    "blocked": "the camera may be blocked",
    "blurred": "the camera may be blurred",
}
"""After one odd look. The state waits for more, but a hand before the lens spoils the first reading."""
_MOST_QUICK = 4  # frames


def _tools(given: Any) -> dict[str, Tool]:
    if not (isinstance(given, Mapping) and given):
        raise InputError(
            'give at least one, such as tools.web = { type = "edge", from = [0, 50], to = [200, 50] }'
        )
    tools = {}
    for name, tool in given.items():
        if not (isinstance(name, str) and re.fullmatch(r"[^\W_]\w*", name)):
            raise InputError(
                f"the name {name!r} begins the tool's fields, so it should be letters, digits and _"
            )
        kind = TOOLS.get(str(tool.get("type"))) if isinstance(tool, Mapping) else None
        if not (kind or isinstance(tool, Tool)):
            raise SettingError(f"{name}.type", f" should be one of {', '.join(TOOLS)}")
        tools[name] = build(kind, dict(tool), where=name, others=("from", "to")) if kind else tool
    return tools


@dataclass
class _Measuring(History):
    crossings: dict[str, Crossings] = field(default_factory=dict)
    is_told: bool = False
    """Whether an earlier step tells of a fault in the last frame."""

    @property
    def fault(self) -> CameraState:
        return "good" if self.is_told else self.watch.state


@settings
class MeasureStep(FrameStep):
    tools: Annotated[dict[str, Any], PlainValidator(_tools)]
    """By name: tools, or tables of their settings with a `type`."""
    mm_per_pixel: Positive | None = None
    relearn: Relearn | None = None
    """How long a moved camera's view takes to become the normal one. By default, only a change of `aimed` does that."""
    aimed: Annotated[str, BeforeValidator(str)] = ""
    """Any note, such as a date. Changing it says that the tools fit what the camera now shows."""
    name: FieldName = "measure"

    def __post_init__(self) -> None:
        super().__post_init__()
        kinds = [type(tool) for tool in self.tools.values()]
        self._has_few_calipers = len(kinds) <= 2 * _MOST_QUICK and set(kinds) <= {EdgeTool, WidthTool}
        self._counters = {name: tool for name, tool in self.tools.items() if isinstance(tool, CounterTool)}
        self._names = [
            (f"{name}_quality", f"{name}_reason", [f"{name}_{output}" for output in tool.outputs])
            for name, tool in self.tools.items()
        ]
        fields = [*self.added_fields, STATE_FIELD]
        if twice := [name for name in fields if fields.count(name) > 1]:
            raise InputError(f"two tools would give the field {twice[0]!r}; rename one")

    @property
    def added_fields(self) -> Sequence[str]:
        return [name for quality, reason, outputs in self._names for name in (*outputs, quality, reason)]

    def new_state(self, key: str | None) -> _Measuring:
        return _Measuring()

    def dump_state(self, value: _Measuring) -> Any:  # type: ignore[override]
        crossings = {name: vars(own) for name, own in value.crossings.items()}
        return value.dump(False) | {"crossings": crossings, "is_told": value.is_told}

    def load_state(self, key: str | None, dumped: Any) -> _Measuring:
        crossings = {name: Crossings(**own) for name, own in dumped["crossings"].items()}
        return _Measuring(**vars(History.load(dumped)), crossings=crossings, is_told=dumped["is_told"])

    def edit_state(self, key: str | None, dumped: Any, before: Mapping[str, Any]) -> Any:
        """A counter that was changed keeps its total, and forgets on which side its objects were."""
        old, new = before.get("tools", {}), self.recorded_settings().get("tools", {})
        kept = {
            name: own if old.get(name) == new[name] else {"total": own["total"]}
            for name, own in dumped["crossings"].items()
            if name in new
        }
        is_aimed_anew = before.get("aimed", "") != self.aimed
        return dumped | {"crossings": kept} | ({"watch": {}} if is_aimed_anew else {})

    def warm_up(self) -> None:
        down, across = np.mgrid[:48, :96]
        pair = np.where(np.hypot(down - 24, np.abs(across - 48) - 12) < 14, 200, 0).astype(np.uint8)
        blocks = np.where(np.abs(down - 24) + np.abs(np.abs(across - 48) - 12) < 15, 200, 0).astype(np.uint8)
        line: Any = {"start": (0, 24), "end": (95, 24)}
        for tool in self.tools.values():
            own = type(tool)(**line if hasattr(tool, "start") else {})
            for picture in (pair, blocks):  # circles part the first, and the watershed the second
                own.measure(picture)
        watch = CameraWatch()
        for _ in range(2):
            watch.look(survey(as_raster(pair)))

    async def process(self, batch: Batch, state: KeyedState) -> Batch:
        batch = await self._fill_all(batch, state)
        records = batch.records
        faults = batch.suspect
        batch.mark_suspect(
            {row: doubt for row, record in enumerate(records) if (doubt := record.pop(_DOUBT, None))}
        )
        for quality, reason, outputs in self._names:
            qualities = []
            for row, record in enumerate(records):
                if reason not in record:
                    qualities.append(GOOD)
                    continue
                is_null = record[reason] is not None
                # A fault of the camera is the better reason for finding nothing, but a mere doubt is not.
                record[reason] = faults.get(row) or record[reason] or batch.suspect.get(row)
                qualities.append(BAD_INPUT if is_null else SUSPECT if record[reason] else GOOD)
                record[quality] = QUALITY_NAMES[qualities[-1]]
            batch.qualities.update(dict.fromkeys(outputs, np.array(qualities, np.intp)))
        return batch

    def _advice(self, fault: str) -> str:
        if self.relearn or fault == "frozen":
            return ""
        return f"; put it right, or check the tools of step {self.name} and change its `aimed`"

    def _is_quick(self, batch: Batch) -> bool:
        if not self._has_few_calipers or len(batch) > _MOST_QUICK:
            return False
        return all(type(record.get(self.field or PICTURE_FIELD)) is Frame for record in batch.records)

    def _fill(self, record: Record, history: _Measuring, turn: InTurn) -> None:  # type: ignore[override]
        field, picture = self._picture_in(record)
        (raster, seen), picture.findings = picture.findings or (None, None), None
        view = View.of(raster or as_raster(self._pixels_of(picture)), self.mm_per_pixel or 1.0)
        if seen:
            view.survey = seen
        with turn():
            view.scales = history.size.scales(*view.size, self.size)
            history.size.note(*view.size)
        found = {name: self._read(name, view) for name in self.tools}
        with turn():
            elapsed = history.clock.advance(seconds_of(record))
            self._watch(record, history, view, elapsed)
            for name, tool in self._counters.items():
                found[name] = tool.count(
                    view, found[name], history.crossings.setdefault(name, Crossings()), elapsed
                )
        for (quality, reason, outputs), reading in zip(self._names, found.values(), strict=True):
            record.update(zip(outputs, reading.values(), strict=True))
            record[quality], record[reason] = None, reading.reason
        view.release()
        state = record.get(STATE_FIELD, "good")
        record[field] = Marked(picture, view.size, lambda: self._marks(view, found, state))

    def _read(self, name: str, view: View) -> Any:
        """A counter only looks, since it counts in its turn."""
        try:
            return self._counters[name].look(view) if name in self._counters else self.tools[name].read(view)
        except InputError as error:
            raise InputError(f"tool {name}: {error}") from None

    def _watch(self, record: Record, history: _Measuring, view: View, elapsed: float) -> None:
        """With a watch of its own: a view that an earlier step has come to take for normal may not fit the tools."""
        watch = history.watch
        if watch.is_due(elapsed):
            watch.look(view.survey, self.relearn.total_seconds() if self.relearn else None)
        history.is_told = not self.is_first and record.get(STATE_FIELD, "good") != "good"
        if not history.is_told:
            record[STATE_FIELD] = watch.state
        if doubt := _DOUBTS.get(watch.verdict):
            record[_DOUBT] = doubt

    def _marks(self, view: View, readings: dict[str, Reading], state: str) -> Iterator[Mark]:
        if state != "good":
            yield Mark("fault", [(0, view.size[1])], f"camera {state}")
        for name, reading in readings.items():
            places = list(self.tools[name].place_marks(view))
            yield from (*places, *reading.marks())
            corner = np.min(places[0].points, axis=0)
            words = reading.reason or "  ".join(map(" ".join, self._spelled(reading)))
            yield Mark(
                "fault" if reading.reason or state != "good" else "found", [corner], f"{name}: {words}"
            )

    def readings_in(self, record: Record) -> list[tuple[str, str]]:
        """Each value or reason, by name and in words."""
        readings = []
        for name, tool in self.tools.items():
            values = {output: record[f"{name}_{output}"] for output in tool.outputs}
            readings += [(f"{name} {output}", words) for output, words in self._spelled(values)]
            readings += [(name, reason) for reason in [record[f"{name}_reason"]] if reason]
        return readings

    def _spelled(self, values: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        """Each of a tool's numbers with its name and unit."""
        for name, value in values.items():
            if isinstance(value, int):
                yield name, f"{value:,}"
            elif name == "cover":
                yield name, f"{value:.1%}"
            elif isinstance(value, float):
                digits = max(0, 2 - int(np.floor(np.log10(self.mm_per_pixel or 1) + 0.7)))
                yield name, f"{value:.{digits}f} {'mm' if self.mm_per_pixel else 'px'}"

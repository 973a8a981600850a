"""Reads a TOML configuration into a Pipeline. Each error is one line that names the key."""

import difflib
import functools
import os
import re
import tomllib
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast

from pydantic import Field, StrictBool, StrictFloat, TypeAdapter, ValidationError

from streamcell.pipeline import Pipeline
from streamcell.stream.contracts import Operator
from streamcell.stream.errors import InputError
from streamcell.stream.flags import QualityFlags
from streamcell.stream.flow import Flow, FlowInput, Step
from streamcell.stream.settings import FieldName, mistake_in, setting_names, settings
from streamcell.stream.times import TimeField

Built = TypeVar("Built")
Table = dict[str, Any]

# By name, so that a pipeline imports only what it uses.
SOURCES = {
    "kafka": "streamcell.connectors.kafka.source.KafkaSource",
    "file": "streamcell.connectors.files.source.FileSource",
    "video": "streamcell.connectors.video.source.VideoSource",
}
STEPS = {
    "rbf": "streamcell.operators.soft_sensor.rbf.RBFStep",
    "fuzzy": "streamcell.operators.soft_sensor.fuzzy.FuzzyStep",
    "assemble": "streamcell.operators.preparation.assemble.AssembleStep",
    "edges": "streamcell.operators.cellular.operator.EdgeStep",
}
SINKS = {
    "kafka": "streamcell.connectors.kafka.sink.KafkaSink",
    "file": "streamcell.connectors.files.sink.FileSink",
    "video": "streamcell.connectors.video.sink.VideoSink",
}
LARGEST_FILE = 2**20
_adapter: Callable[[Any], TypeAdapter[Any]] = functools.cache(TypeAdapter)
_VARIABLE = re.compile(r"\$(\$)?\{(\w+)\}")


@settings
class _FlowTable:
    source: Table
    steps: Annotated[list[Table], Field(max_length=100)]
    key: FieldName | None = None
    time: FieldName | Table | None = None
    labels: Table | None = None
    queries: Table | None = None
    one_task: StrictBool = False
    missing: StrictFloat | list[StrictFloat] | None = None
    quality: QualityFlags | None = None


@settings
class _QueriesTable:
    """What a table has beside the settings of its source."""

    sink: Table
    key: FieldName | None = None


@settings
class _LabelsTable:
    key: FieldName | None = None
    id: FieldName | None = None
    sample_id: FieldName | None = None
    time: FieldName | Table | None = None
    arrived: FieldName | Table | None = None


def load_pipeline(path: str | os.PathLike[str]) -> Pipeline:
    path = Path(path)
    try:
        # A pipe or a device has no size to ask for.
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(LARGEST_FILE + 1)
        if len(text) > LARGEST_FILE:
            raise InputError(f"it is over {LARGEST_FILE:,} characters, too large for a configuration")
        return _Builder(path.parent).pipeline(_expand(_parse(text), ""))
    except OSError as error:
        raise InputError(f"cannot read {error.filename or path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text, as TOML must be; save it as UTF-8") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply") from None
    except InputError as error:
        raise InputError(f"{path}: {_one_line(str(error))}") from None


class _Builder:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def pipeline(self, document: Table) -> Pipeline:
        tables = document.get("flows")
        if tables is not None and not isinstance(tables, dict):
            raise InputError("flows must be tables, each written [flows.NAME]")
        if tables is not None:
            document["flows"] = [self._flow(name, table, f"flows.{name}") for name, table in tables.items()]
        pipeline = self._build(Pipeline, document, "")
        pipeline.folder = self._folder
        return pipeline

    def _flow(self, name: str, table: Any, where: str) -> Flow:
        flow = self._build(_FlowTable, table, where)
        if not flow.steps:
            raise InputError(f"{where}.steps is empty; add a [[{where}.steps]] table")
        steps = [self._step(step, f"{where}.steps[{number}]") for number, step in enumerate(flow.steps)]
        if not any(step.sink for step in steps) and not flow.queries:
            raise InputError(f"no step of {where} has a sink, so its results would go nowhere")
        source = self._typed(SOURCES, flow.source, f"{where}.source")
        time = self._time(flow.time, f"{where}.time")
        labels = None if flow.labels is None else self._labels(flow.labels, f"{where}.labels")
        queries = None if flow.queries is None else self._queries(flow.queries, f"{where}.queries")
        try:
            return Flow(
                name,
                source,
                steps,
                key=flow.key,
                time=time,
                labels=labels,
                queries=queries,
                one_task=flow.one_task,
                missing=[flow.missing] if isinstance(flow.missing, float) else flow.missing or (),
                quality=flow.quality,
            )
        except InputError as error:
            raise InputError(f"{where}: {error}") from None

    def _step(self, table: Table, where: str) -> Step:
        sink = self._sink(table, where)
        return Step(self._typed(STEPS, table, where, ["sink"]), sink)

    def _labels(self, table: Table, where: str) -> FlowInput:
        source, own = self._source_beside(_LabelsTable, table, where)
        if not (own.id or own.time):
            raise InputError(
                f"{where} needs `id`, the field that names a label's sample, or `time`, the field that says when "
                'the sample was taken ("_time" for the Kafka timestamp)'
            )
        if own.sample_id and not own.id:
            raise InputError(f"{where}.sample_id needs `id` beside it")
        if own.arrived and not source.is_finite:
            raise InputError(f"{where}.arrived is for files; a topic's labels arrive when they are sent")
        time = self._time(own.time, f"{where}.time")
        arrived = self._time(own.arrived, f"{where}.arrived", like=time)
        return FlowInput(source, own.key, time, id=own.id, sample_id=own.sample_id, arrived=arrived)

    def _queries(self, table: Table, where: str) -> FlowInput:
        source, own = self._source_beside(_QueriesTable, table, where)
        return FlowInput(source, own.key, sink=self._typed(SINKS, own.sink, f"{where}.sink"))

    def _source_beside(self, cls: type[Built], table: Table, where: str) -> tuple[Any, Built]:
        names = setting_names(cls)
        own = {name: table.pop(name) for name in names if name in table}
        return self._typed(SOURCES, table, where, names), self._build(cls, own, where)

    def _sink(self, owner: Table, where: str) -> Any:
        return self._typed(SINKS, owner.pop("sink"), f"{where}.sink") if "sink" in owner else None

    def _time(self, setting: Any, where: str, like: TimeField | None = None) -> TimeField | None:
        """A bare field name is read as `like` is."""
        if setting in (None, "_time"):
            return None
        if like and isinstance(setting, str):
            return replace(like, field=setting, clock=None)
        return self._build(TimeField, {"field": setting} if isinstance(setting, str) else setting, where)

    def _typed(self, classes: dict[str, str], table: Any, where: str, others: Sequence[str] = ()) -> Any:
        """`others` are the table's keys that were read already."""
        if not isinstance(table, dict):
            raise InputError(f'{where} must be a table, such as {{ type = "{next(iter(classes))}", ... }}')
        kind = table.get("type")
        if not isinstance(kind, str) or kind not in classes:
            near = difflib.get_close_matches("type", table.keys() - {"type"}, n=1, cutoff=0.7)
            hint = f"; is {near[0]} misspelt?" if near and kind is None else ""
            raise InputError(f"{where}.type must be one of {', '.join(map(repr, classes))}{hint}")
        own = {key: value for key, value in table.items() if key != "type"}
        return self._build(class_named(classes[kind]), own, where, others)

    def _build(self, cls: type[Built], table: Any, where: str, others: Sequence[str] = ()) -> Built:
        try:
            return cast(Built, _adapter(cls).validate_python(table, context={"folder": self._folder}))
        except ValidationError as error:
            mistake = mistake_in(error, cls, table, where, others)
        if "is not a setting" in mistake.problem and (
            home := _home_of(mistake.where.rpartition(".")[2], cls)
        ):
            raise InputError(f"{mistake.where} is not a setting here; it belongs in {home}")
        raise mistake


def class_named(path: str) -> Any:
    module, _, name = path.rpartition(".")
    return getattr(import_module(module), name)


def _home_of(key: str, cls: type) -> str | None:
    """Where a setting goes that is easily written under the wrong heading."""
    if issubclass(cls, Operator):
        return "the flow's table, above its steps" if key in setting_names(_FlowTable) else None
    return (
        "a step" if key in ("tolerance", "dead_time", "window", "max_wait", "max_waiting", "lags") else None
    )


def _parse(text: str) -> Table:
    # tomllib's time grows with the square of a key's parts.
    if re.search(r"(?:\.[\w-]++){100}", text):
        raise RecursionError
    try:
        return tomllib.loads(text)
    except ValueError as error:
        problem = f"it is not TOML: {str(error).partition('; use sys')[0]}"
    # Pasted text brings curly quotes and no-break spaces, which look right. The line may hold a password.
    if place := re.search(r"line (\d+), column (\d+)", problem):
        letter = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1]
        if not letter.isascii():
            problem += f": it has a {unicodedata.name(letter, 'stray character').lower()} there"
    raise InputError(problem)


def _one_line(text: str) -> str:
    """Keys and names may hold any character, and any number of them."""
    text = re.sub(r"(\S{120})\S{4,}", r"\1...", text)
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def _expand(value: Any, where: str) -> Any:
    """Replace ${NAME} in every string by the environment's value. $${NAME} stays as ${NAME}."""
    if isinstance(value, dict):
        return {key: _expand(item, f"{where}.{key}".lstrip(".")) for key, item in value.items()}
    if isinstance(value, list):
        return [_expand(item, f"{where}[{number}]") for number, item in enumerate(value)]
    if not isinstance(value, str):
        return value

    def lookup(match: re.Match[str]) -> str:
        if match[1]:
            return match[0][1:]
        if match[2] not in os.environ:
            raise InputError(f"{where} needs the environment variable {match[2]}, which is not set")
        return os.environ[match[2]]

    return _VARIABLE.sub(lookup, value)

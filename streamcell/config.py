"""Reads a TOML configuration into a Pipeline. Each error is one line that names the key."""

import difflib
import os
import re
import tomllib
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast

from pydantic import Field, StrictBool, StrictFloat, StrictInt

from streamcell.operators.preparation.flags import QualityFlags
from streamcell.pipeline import Pipeline
from streamcell.stream.contracts import Operator, Sink, Source
from streamcell.stream.durations import Duration
from streamcell.stream.errors import InputError, SettingError
from streamcell.stream.flow import MOST_KEYS, Flow, FlowInput, Step
from streamcell.stream.registry import BUILT_IN, STEPS, build, find_class
from streamcell.stream.settings import FieldName, is_settings_class, setting_names, settings
from streamcell.stream.times import TimeField

Built = TypeVar("Built")
Table = dict[str, Any]

_BASES = {"sources": Source, "steps": Operator, "sinks": Sink}
LARGEST_FILE = 2**20
_VARIABLE = re.compile(r"\$(\$)?\{(\w+)\}")


@settings
class _FlowTable:
    source: Table | Annotated[list[Table], Field(min_length=1, max_length=100)]
    steps: Annotated[list[Table], Field(max_length=100)]
    key: FieldName | None = None
    time: FieldName | Table | None = None
    labels: Table | None = None
    queries: Table | None = None
    one_task: StrictBool = False
    missing: StrictFloat | list[StrictFloat] | None = None
    quality: QualityFlags | None = None
    key_expiry: Duration | None = None
    max_keys: Annotated[StrictInt, Field(ge=1)] = MOST_KEYS


@settings
class _SamplesTable:
    """What a table has beside the settings of its source."""

    key: FieldName | None = None
    time: FieldName | Table | None = None


@settings
class _QueriesTable:
    sink: Table | list[Table]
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
        secrets: set[str] = set()
        return _Builder(path.parent, secrets).pipeline(_expand(_parse(text), "", secrets))
    except OSError as error:
        raise InputError(f"cannot read {error.filename or path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text, as TOML must be; save it as UTF-8") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply") from None
    except InputError as error:
        raise InputError(f"{path}: {_one_line(str(error))}") from None


class _Builder:
    def __init__(self, folder: Path, secrets: set[str]) -> None:
        """`secrets` are the texts that came from the environment."""
        self._folder = folder
        self._secrets = secrets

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
        side_sinks = (getattr(step.operator, name) for step in steps for name in step.operator.side_outputs)
        if not (any(step.sink for step in steps) or any(side_sinks) or flow.queries):
            raise InputError(f"no step of {where} has a sink, so its results would go nowhere")
        source = self._sources(flow.source, f"{where}.source")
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
                key_expiry=flow.key_expiry,
                max_keys=flow.max_keys,
            )
        except InputError as error:
            raise InputError(f"{where}: {error}") from None

    def _sources(self, setting: Table | list[Table], where: str) -> Any:
        if isinstance(setting, dict):
            return self._typed("sources", setting, where)
        inputs = []
        for number, table in enumerate(setting):
            source, own = self._source_beside(_SamplesTable, table, f"{where}[{number}]")
            inputs.append(FlowInput(source, own.key, self._time(own.time, f"{where}[{number}].time")))
        return inputs

    def _step(self, table: Table, where: str) -> Step:
        sink = self._sinks(table.pop("sink"), f"{where}.sink") if "sink" in table else None
        cls = self._class("steps", table, where)
        is_built_in = table.pop("type") in STEPS
        # A class declares them with a tuple. A property could not be read before the step exists.
        for name in table.keys() & (cls.side_outputs if isinstance(cls.side_outputs, tuple | list) else ()):
            table[name] = self._sinks(table[name], f"{where}.{name}")
        operator = self._build(cls, table, where, ["sink"])
        if not is_built_in:
            operator.secret_settings = [name for name, value in table.items() if self._holds_secret(value)]
            operator.given_keywords = None if is_settings_class(cls) else table
        return Step(operator, sink)

    def _holds_secret(self, value: Any) -> bool:
        if isinstance(value, dict | list):
            return any(map(self._holds_secret, value.values() if isinstance(value, dict) else value))
        return isinstance(value, str) and value in self._secrets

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
        return FlowInput(source, own.key, sink=self._sinks(own.sink, f"{where}.sink"))

    def _source_beside(self, cls: type[Built], table: Table, where: str) -> tuple[Any, Built]:
        names = setting_names(cls)
        own = {name: table.pop(name) for name in names if name in table}
        return self._typed("sources", table, where, names), self._build(cls, own, where)

    def _sinks(self, setting: Any, where: str) -> Any:
        if isinstance(setting, list):
            return [self._typed("sinks", table, f"{where}[{number}]") for number, table in enumerate(setting)]
        return self._typed("sinks", setting, where)

    def _time(self, setting: Any, where: str, like: TimeField | None = None) -> TimeField | None:
        """A bare field name is read as `like` is."""
        if setting is None:
            return None
        if like and isinstance(setting, str):
            return replace(like, field=setting, clock=None)
        return self._build(TimeField, {"field": setting} if isinstance(setting, str) else setting, where)

    def _typed(self, kind: str, table: Any, where: str, others: Sequence[str] = ()) -> Any:
        """`others` are the table's keys that were read already."""
        cls = self._class(kind, table, where)
        return self._build(cls, {key: value for key, value in table.items() if key != "type"}, where, others)

    def _class(self, kind: str, table: Any, where: str) -> Any:
        if not isinstance(table, dict):
            raise InputError(
                f'{where} must be a table, such as {{ type = "{next(iter(BUILT_IN[kind]))}", ... }}'
            )
        try:
            return find_class(kind, table.get("type"), _BASES[kind], self._folder)
        except SettingError as error:
            near = [] if "type" in table else difflib.get_close_matches("type", table, n=1, cutoff=0.7)
            raise InputError(f"{where}.type{error}{f'; is {near[0]} misspelt?' if near else ''}") from error

    def _build(self, cls: type[Built], table: Any, where: str, others: Sequence[str] = ()) -> Built:
        try:
            return cast(Built, build(cls, table, self._folder, where, others))
        except SettingError as mistake:
            if "is not a setting" in mistake.problem and (
                place := _place_of(mistake.where.rpartition(".")[2], cls)
            ):
                raise InputError(f"{mistake.where} is not a setting here; it belongs in {place}") from None
            raise


def _place_of(key: str, cls: type) -> str | None:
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


def _expand(value: Any, where: str, secrets: set[str]) -> Any:
    """Replace ${NAME} in every string by the environment's value. $${NAME} stays as ${NAME}."""
    if isinstance(value, dict):
        return {key: _expand(item, f"{where}.{key}".lstrip("."), secrets) for key, item in value.items()}
    if isinstance(value, list):
        return [_expand(item, f"{where}[{number}]", secrets) for number, item in enumerate(value)]
    if not isinstance(value, str):
        return value

    def lookup(match: re.Match[str]) -> str:
        if match[1]:
            return match[0][1:]
        if match[2] not in os.environ:
            raise InputError(f"{where} needs the environment variable {match[2]}, which is not set")
        return os.environ[match[2]]

    if (expanded := _VARIABLE.sub(lookup, value)) != value:
        secrets.add(expanded)
    return expanded

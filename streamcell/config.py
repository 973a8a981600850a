"""Reads a TOML configuration into a Pipeline. Each error is one line that names the key."""

import difflib
import inspect
import os
import re
import tomllib
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from stream.errors import InputError
from stream.flow import Feed, Flow, Step
from stream.settings import FieldName, settings
from stream.times import TimeField
from streamcell.pipeline import Pipeline

Built = TypeVar("Built")
Table = dict[str, Any]

# By name, so that a pipeline imports only what it uses.
SOURCES = {
    "kafka": "connectors.kafka.source.KafkaSource",
    "file": "connectors.files.source.FileSource",
    "video": "connectors.video.source.VideoSource",
}
STEPS = {
    "rbf": "operators.samples.rbf.RBFStep",
    "fuzzy": "operators.samples.fuzzy.FuzzyStep",
    "edges": "operators.cellular.operator.EdgeStep",
}
SINKS = {
    "kafka": "connectors.kafka.sink.KafkaSink",
    "file": "connectors.files.sink.FileSink",
    "video": "connectors.video.sink.VideoSink",
}
LARGEST_FILE = 2**20
_VARIABLE = re.compile(r"\$(\$)?\{(\w+)\}")


@settings
class _FlowTable:
    source: Table
    steps: list[Table]
    key: FieldName | None = None
    time: FieldName | Table | None = None
    labels: Table | None = None
    queries: Table | None = None
    one_task: bool = False


def load_pipeline(path: str | os.PathLike[str]) -> Pipeline:
    path = Path(path)
    try:
        if path.stat().st_size > LARGEST_FILE:
            raise InputError(f"it is over {LARGEST_FILE:,} bytes, too large for a configuration")
        document = _expand(tomllib.loads(path.read_text(encoding="utf-8-sig")), "")
        return _Builder(path.parent).pipeline(document)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text, as TOML must be; save it as UTF-8") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply") from None
    except (InputError, tomllib.TOMLDecodeError) as error:
        raise InputError(f"{path}: {error}") from None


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
        return Flow(
            name,
            self._typed(SOURCES, flow.source, f"{where}.source"),
            steps,
            key=flow.key,
            time=self._time(flow.time, f"{where}.time"),
            labels=self._feed(flow.labels, f"{where}.labels"),
            queries=self._feed(flow.queries, f"{where}.queries"),
            one_task=flow.one_task,
        )

    def _step(self, table: Table, where: str) -> Step:
        sink = self._sink(table, where)
        return Step(self._typed(STEPS, table, where), sink)

    def _feed(self, table: Table | None, where: str) -> Feed | None:
        if table is None:
            return None
        key, time = table.pop("key", None), self._time(table.pop("time", None), f"{where}.time")
        sink = self._sink(table, where)
        return Feed(self._typed(SOURCES, table, where), key, time, sink=sink)

    def _sink(self, owner: Table, where: str) -> Any:
        return self._typed(SINKS, owner.pop("sink"), f"{where}.sink") if "sink" in owner else None

    def _time(self, setting: Any, where: str) -> TimeField | None:
        if setting is None:
            return None
        return self._build(TimeField, {"field": setting} if isinstance(setting, str) else setting, where)

    def _typed(self, classes: dict[str, str], table: Any, where: str) -> Any:
        kind = table.get("type") if isinstance(table, dict) else None
        if not isinstance(kind, str) or kind not in classes:
            raise InputError(f"{where}.type must be one of {', '.join(map(repr, classes))}")
        module, _, name = classes[kind].rpartition(".")
        own = {key: value for key, value in table.items() if key != "type"}
        return self._build(getattr(import_module(module), name), own, where)

    def _build(self, cls: type[Built], table: Any, where: str) -> Built:
        try:
            return TypeAdapter(cls).validate_python(table, context={"folder": self._folder})
        except ValidationError as error:
            raise InputError(_describe(error, cls, where)) from None


def _describe(error: ValidationError, cls: type, where: str) -> str:
    # A misspelt key is also a missing one, and the misspelling is the cause.
    problem = min(error.errors(), key=lambda problem: problem["type"] != "unexpected_keyword_argument")
    for part in problem["loc"]:
        if isinstance(part, int):
            where += f"[{part}]"
        elif problem["type"] == "unexpected_keyword_argument" or _is_key(part):
            where = f"{where}.{part}" if where else part
    if problem["type"] == "unexpected_keyword_argument":
        known = [*inspect.signature(cls).parameters, "sink"] if len(problem["loc"]) == 1 else []
        near = difflib.get_close_matches(str(problem["loc"][-1]), known, n=1)
        return f"{where} is not a setting" + (f"; did you mean {near[0]}?" if near else "")
    if problem["type"] == "missing":
        return f"{where} is required"
    message = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    message = re.sub(r"a dictionary or an instance of \w+|a valid dictionary", "a table", message)
    return f"{where}: {message}" if where else message


def _is_key(part: str) -> bool:
    """pydantic also puts the names of a union's types into a location."""
    return part.isidentifier() and part.islower() and part not in ("str", "int", "float", "bool")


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

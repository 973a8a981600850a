"""Finds the class that a `type` names, and builds it from a table of settings."""

import difflib
import functools
import hashlib
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from importlib import import_module, invalidate_caches
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from streamcell.stream.errors import SettingError
from streamcell.stream.settings import is_settings_class, mistake_in

# By name, so that a pipeline imports only what it uses.
SOURCES = {
    "kafka": "streamcell.connectors.kafka.source:KafkaSource",
    "file": "streamcell.connectors.files.source:FileSource",
    "video": "streamcell.connectors.video.source:VideoSource",
}
STEPS = {
    "rbf": "streamcell.operators.soft_sensor.rbf:RBFStep",
    "fuzzy": "streamcell.operators.soft_sensor.fuzzy:FuzzyStep",
    "assemble": "streamcell.operators.preparation.assemble:AssembleStep",
    "compute": "streamcell.operators.shaping.steps:ComputeStep",
    "filter": "streamcell.operators.shaping.steps:FilterStep",
    "edges": "streamcell.operators.cellular.operator:EdgeStep",
    "measure": "streamcell.operators.measure.step:MeasureStep",
}
SINKS = {
    "kafka": "streamcell.connectors.kafka.sink:KafkaSink",
    "file": "streamcell.connectors.files.sink:FileSink",
    "video": "streamcell.connectors.video.sink:VideoSink",
}
CODECS = {
    "msgpack": "streamcell.connectors.codecs:MsgpackCodec",
    "json": "streamcell.connectors.codecs:JSONCodec",
    "avro": "streamcell.connectors.formats.registered:Avro",
    "protobuf": "streamcell.connectors.formats.registered:Protobuf",
    "json-schema": "streamcell.connectors.formats.registered:JsonSchema",
    "influx": "streamcell.connectors.formats.influx:Influx",
}
# An installed package adds names of its own as entry points of the group "streamcell.<kind>".
BUILT_IN = {"sources": SOURCES, "steps": STEPS, "sinks": SINKS, "codecs": CODECS}

_CLASS_PATH = re.compile(r"(?!\d)\w+(\.(?!\d)\w+)*:\w+")
_adapter: Callable[[Any], TypeAdapter[Any]] = functools.cache(TypeAdapter)


def class_named(path: str) -> Any:
    module, _, name = path.partition(":")
    return getattr(import_module(module), name)


def built_in_name(kind: str, cls: type) -> str | None:
    return next((n for n, path in BUILT_IN[kind].items() if path == f"{cls.__module__}:{cls.__name__}"), None)


def find_class(kind: str, name: object, base: type, folder: Path | None = None) -> Any:
    """A built-in name, an entry point's, or `module:Class` beside the configuration or installed."""
    if isinstance(name, str) and name in BUILT_IN[kind]:
        return class_named(BUILT_IN[kind][name])
    from importlib.metadata import entry_points

    installed = {point.name: point.value for point in entry_points(group=f"streamcell.{kind}")}
    path = installed.get(name, name) if isinstance(name, str) else ""
    if not _CLASS_PATH.fullmatch(path):
        known = ", ".join(map(repr, [*BUILT_IN[kind], *sorted(installed)]))
        raise SettingError("", f' must be one of {known}, or "module:Class"')
    module_name, _, class_name = path.partition(":")
    module = _imported(module_name, None if name in installed else folder)
    if not hasattr(module, class_name):
        near = difflib.get_close_matches(class_name, dir(module), n=1)
        hint = f"; did you mean {near[0]}?" if near else ""
        raise SettingError("", f": the module {module_name} has no {class_name}{hint}")
    cls = getattr(module, class_name)
    if not (isinstance(cls, type) and issubclass(cls, base)):
        raise SettingError("", f": {path} must be a subclass of streamcell.{base.__name__}")
    if inspect.isabstract(cls):
        raise SettingError("", f": {path} must define {', '.join(sorted(vars(cls)['__abstractmethods__']))}")
    return cls


def build(
    cls: Any, table: Any, folder: Path | None = None, where: str = "", others: Sequence[str] = ()
) -> Any:
    """An instance with these settings. `others` are further keys that the table could have had."""
    if is_settings_class(cls):
        try:
            return _adapter(cls).validate_python(table, context={"folder": folder or Path()})
        except ValidationError as error:
            raise mistake_in(error, cls, table, where, others) from None
    takes_nothing = cls.__init__ is object.__init__
    parameters = {} if takes_nothing else inspect.signature(cls).parameters
    named = {name: p for name, p in parameters.items() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        for key in (key for key in table if key not in named):
            near = difflib.get_close_matches(key.lower(), [*named, *others], n=1)
            hint = f"; did you mean {near[0]}?" if near else ""
            raise SettingError(f"{where}.{key}".lstrip("."), f" is not a setting{hint}")
    for name in (name for name, p in named.items() if p.default is p.empty and name not in table):
        raise SettingError(f"{where}.{name}".lstrip("."), " is required")
    try:
        return cls(**table)
    except (TypeError, ValueError) as error:
        raise SettingError(where, f": {error}" if where else str(error)) from error


def _imported(name: str, folder: Path | None) -> Any:
    try:
        return import_module(_beside(name, folder) if folder else name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f".{error.name}.".endswith(
            tuple(f".{part}." for part in name.split("."))
        ):
            raise SettingError(
                "", f": there is no module {name}; put its file beside the configuration, or install it"
            ) from None
        last = traceback.extract_tb(error.__traceback__)[-1]
        place = "" if isinstance(error, SyntaxError) else f" ({last.filename}, line {last.lineno})"
        raise SettingError(
            "", f": importing {name} failed: {type(error).__name__}: {error}{place}"
        ) from error


def _beside(name: str, folder: Path) -> str:
    """What to import for a module that may lie in this folder. It never hides an installed one from others."""
    location, top = str(folder.resolve()), name.partition(".")[0]
    invalidate_caches()
    own = PathFinder.find_spec(top, [location])
    if own is None:
        return name
    if location not in sys.path:
        sys.path.append(location)
    usual = getattr(sys.modules[top], "__spec__", None) if top in sys.modules else find_spec(top)
    if usual and (usual.origin == own.origin or own.origin is None):
        return name
    package = f"_beside_{hashlib.sha256(location.encode()).hexdigest()[:12]}"
    if package not in sys.modules:
        spec = ModuleSpec(package, None, is_package=True)
        spec.submodule_search_locations = [location]
        sys.modules[package] = module_from_spec(spec)
    return f"{package}.{name}"

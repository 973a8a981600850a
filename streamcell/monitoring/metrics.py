"""Every metric: its name, its meaning, where it is read, and how several workers' values combine.

Labels come from the configuration alone, so the series are fixed at start-up. Reading happens in the
monitor's thread, and touches only plain numbers.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import accumulate, islice
from typing import Any, NamedTuple

from prometheus_client import ProcessCollector

from streamcell.connectors.video.meter import VideoMeter
from streamcell.operators.cellular.frame_step import FrameStep
from streamcell.operators.soft_sensor.meter import Census, TargetMeter
from streamcell.operators.soft_sensor.step import SampleStep
from streamcell.stream.flow import Flow
from streamcell.stream.meters import LATENCY_BOUNDS
from streamcell.stream.state import KeyedState
from streamcell.stream.task import Task

_STARTED = time.monotonic()

Series = tuple[str, ...]
"""A metric's name, then its label values."""


class Metric(NamedTuple):
    name: str
    """A counter's ends in _total."""
    meaning: str
    read: Callable[[Any], float | Mapping[str, float]] = float
    """Takes its scope's subject. With `split`, it gives a value for each of that label's values."""
    combine: Callable[[Iterable[float]], float] = sum
    split: str | None = None


class Scope(NamedTuple):
    labels: tuple[str, ...]
    subjects: Callable[[Flow], Iterable[tuple[tuple[str, ...], Any]]]
    """In one flow, each subject with its label values."""
    metrics: list[Metric]


def _age(moments: Iterable[float | None]) -> float:
    """The age of the oldest, by the monotonic clock."""
    return max((time.monotonic() - moment for moment in moments if moment is not None), default=0.0)


def _tasks(flow: Flow) -> list[Task]:
    return flow.meter.tasks.copy()


def step_seconds(flow: Flow) -> float:
    return _age(task.busy_since for task in _tasks(flow))


def _latency_buckets(flow: Flow) -> dict[str, float]:
    bounds = [*map(str, LATENCY_BOUNDS), "+Inf"]
    return dict(zip(bounds, accumulate(flow.meter.latency_counts.copy()), strict=True))


def _steps(flow: Flow) -> Iterator[tuple[tuple[str, str], list[KeyedState]]]:
    for step in flow.steps:
        name = step.operator.state_name
        yield (flow.name, name), [task.states[name] for task in _tasks(flow)]


def _models(flow: Flow) -> Iterator[tuple[tuple[str, str], Census]]:
    for step, (labels, states) in zip(flow.steps, _steps(flow), strict=True):
        if isinstance(step.operator, SampleStep):
            yield labels, step.operator.meter.census(states)


def _targets(flow: Flow, only_learned: bool = False) -> Iterator[tuple[tuple[str, str, str], TargetMeter]]:
    for step in flow.steps:
        if isinstance(step.operator, SampleStep) and (step.operator.learn or not only_learned):
            for target in step.operator.meter.targets:
                yield (flow.name, step.operator.state_name, target.target), target


def _label_age(target: TargetMeter) -> float:
    return _age([_STARTED]) if target.last_label_at is None else time.time() - target.last_label_at


def _assemblers(flow: Flow) -> Iterator[tuple[tuple[str, str], Mapping[str, float]]]:
    for step in flow.steps:
        if counts := getattr(getattr(step.operator, "meter", None), "counts", None):
            yield (flow.name, step.operator.state_name), counts


def _cameras(flow: Flow) -> Iterator[tuple[tuple[str], VideoMeter]]:
    if isinstance(meter := getattr(flow.source, "meter", None), VideoMeter):
        yield (flow.name,), meter


def _watchers(flow: Flow) -> Iterator[tuple[tuple[str], FrameStep]]:
    """The first step that reads pictures. Later ones see the same cameras."""
    steps = (step.operator for step in flow.steps if isinstance(step.operator, FrameStep))
    return (((flow.name,), step) for step in islice(steps, 1))


LATENCY = "latency_seconds"
FLOW_METRICS = [
    Metric("records_in_total", "Samples, labels, queries and frames read.", lambda f: f.meter.records_in),
    Metric("records_out_total", "Records that the sinks took.", lambda f: f.meter.records_out),
    Metric("dead_letters_total", "Records that could not be used.", lambda f: f.meter.dead_letters),
    Metric("filtered_total", "Records that a step filtered out.", lambda f: f.meter.filtered),
    Metric("expired_keys_total", "Keys whose state key_expiry deleted.", lambda f: f.meter.expired_keys),
    Metric("bad_clocks_total", "Samples dated far from those around them.", lambda f: f.meter.bad_clocks),
    Metric("lag_records", "Records waiting at the sources.", lambda f: sum(t.merge.lag for t in _tasks(f))),
    Metric(
        f"{LATENCY}_bucket",
        "Time from a record's arrival in the worker until its last sink took it.",
        _latency_buckets,
        split="le",
    ),
    Metric(f"{LATENCY}_sum", "", lambda f: f.meter.latency_seconds),
    Metric(
        "queue_bytes",
        "Output that the broker has not acknowledged.",
        lambda f: sum(task.context.store.queued_bytes for task in _tasks(f)),
    ),
    Metric("commits_total", "Commits of state and positions.", lambda f: f.meter.commits),
    Metric(
        "commit_age_seconds",
        "Time since the last commit, in the task where it is longest. An idle flow does not commit.",
        lambda f: _age(task.committer.last_commit for task in _tasks(f)),
        max,
    ),
    Metric("snapshots_total", "Snapshots that wrote a model.", lambda f: f.meter.snapshots),
    Metric(
        "snapshot_age_seconds",
        "Time since the last snapshot, in the task where it is longest.",
        lambda f: _age(task.committer.last_snapshot for task in _tasks(f)),
        max,
    ),
    Metric("rebalances_total", "Times that the group's tasks were dealt out.", lambda f: f.meter.rebalances),
    Metric("task_restarts_total", "Tasks started again after a broker's fault.", lambda f: f.meter.restarts),
    Metric("tasks", "Tasks running here. A standby has none.", lambda f: len(f.meter.tasks)),
    Metric("ready", "1 once kernels are compiled and state is restored.", lambda f: f.meter.is_ready, min),
    Metric("broker_connected", "0 while Kafka cannot be reached.", lambda f: f.meter.is_connected, min),
    Metric("step_running_seconds", "How long the step now running has held its batch.", step_seconds, max),
]
STEP_METRICS = [
    Metric(
        "state_bytes", "Memory that the step's models hold.", lambda states: sum(s.nbytes for s in states)
    ),
    Metric(
        "keys", "Keys that have state in the step.", lambda states: sum(len(s) - (None in s) for s in states)
    ),
    Metric("spilled_keys", "Keys whose state is on disk.", lambda states: sum(s.spilled for s in states)),
]
MODEL_METRICS = [
    Metric("model_parts", "Regions or rules, over the keys in use.", lambda census: census.parts),
    Metric("waiting_samples", "Samples kept for a late label.", lambda census: census.waiting_samples),
    Metric("early_labels", "Labels waiting for their sample.", lambda census: census.early_labels),
    Metric(
        "drifting_keys",
        "Keys whose offset has moved by more than noise explains.",
        lambda census: census.drifting_keys,
    ),
]
TARGET_METRICS = [
    Metric("answers_total", "Values served, by quality.", lambda t: t.qualities, split="quality"),
    Metric("labels_total", "Labels, by what became of them.", lambda t: t.labels, split="outcome"),
    Metric("labels_scored_total", "Labels that the two error sums cover.", lambda t: t.scored),
    Metric("squared_error_total", "Squared error of the values served.", lambda t: t.squared_error),
    Metric(
        "hold_last_squared_error_total",
        "Squared error of holding the last label instead.",
        lambda t: t.hold_last_squared_error,
    ),
]
LEARNING_METRICS = [
    Metric("label_age_seconds", "Time since a label was learned, or else since the start.", _label_age, min),
]
ASSEMBLY_METRICS = [
    Metric("assembly_total", "Tag messages by what became of them, and the rows made.", dict, split="outcome")
]
CAMERA_METRICS = [
    Metric("camera_frames_total", "Frames received.", lambda camera: camera.frames),
    Metric("camera_dropped_frames_total", "Live frames replaced by a newer one unread.", lambda c: c.drops),
    Metric("camera_skipped_frames_total", "Frames left out to keep to max_fps.", lambda c: c.skipped),
    Metric("camera_damaged_frames_total", "Frames that could not be decoded.", lambda c: c.corrupt),
    Metric("camera_reconnects_total", "Attempts to open the camera after the first.", lambda c: c.reconnects),
    Metric("camera_connected", "1 while the camera delivers here.", lambda c: c.is_connected, max),
    Metric(
        "camera_frame_age_seconds",
        "Time since the last good frame, or else since the start.",
        lambda camera: _age([camera.last_frame or _STARTED]),
        min,
    ),
]
WATCH_METRICS = [
    Metric(
        "camera_state",
        "Cameras that are frozen, blocked, blurred or moved.",
        FrameStep.camera_faults,
        split="state",
    )
]
SCOPES = [
    Scope(("flow",), lambda flow: [((flow.name,), flow)], FLOW_METRICS),
    Scope(("flow", "step"), _steps, STEP_METRICS),
    Scope(("flow", "step"), _models, MODEL_METRICS),
    Scope(("flow", "step", "target"), _targets, TARGET_METRICS),
    Scope(("flow", "step", "target"), partial(_targets, only_learned=True), LEARNING_METRICS),
    Scope(("flow", "step"), _assemblers, ASSEMBLY_METRICS),
    Scope(("flow",), _cameras, CAMERA_METRICS),
    Scope(("flow",), _watchers, WATCH_METRICS),
]


# These have no scope. The monitor and the supervisor fill them in.
PIPELINE_METRICS = [
    Metric("uptime_seconds", "Time since the command started.", combine=max),
    Metric("workers", "Worker processes that answer."),
    Metric("worker_restarts_total", "Workers of --workers that died and were replaced."),
    Metric("stuck", "1 while /healthz fails.", combine=max),
    Metric("event_loop_delay_seconds", "How overdue the engine's event loop is.", combine=max),
]
# Under their usual names, summed over the workers and their supervisor. Only Linux has them.
PROCESS_METRICS = [
    Metric("process_cpu_seconds_total", "User and system CPU time."),
    Metric("process_resident_memory_bytes", "Resident memory."),
    Metric("process_open_fds", "Open file descriptors."),
]

LABELS: dict[str, tuple[str, ...]] = {}
METRICS: dict[str, Metric] = {}
for _scope in [Scope((), lambda flow: (), PIPELINE_METRICS + PROCESS_METRICS), *SCOPES]:
    for _metric in _scope.metrics:
        METRICS[_metric.name] = _metric
        LABELS[_metric.name] = (*_scope.labels, _metric.split) if _metric.split else _scope.labels


def read_flows(flows: Iterable[Flow]) -> dict[Series, float]:
    values: dict[Series, float] = {(metric.name,): 0.0 for metric in PIPELINE_METRICS}
    for flow in flows:
        for scope in SCOPES:
            for labels, subject in scope.subjects(flow):
                for metric in scope.metrics:
                    value = metric.read(subject)
                    if isinstance(value, Mapping):
                        values |= {(metric.name, *labels, part): float(value[part]) for part in value}
                    else:
                        values[metric.name, *labels] = float(value)
    return values


def read_process() -> dict[Series, float]:
    samples = (sample for family in ProcessCollector(registry=None).collect() for sample in family.samples)
    values: dict[Series, float] = {("uptime_seconds",): _age([_STARTED])}
    return values | {(sample.name,): sample.value for sample in samples if sample.name in METRICS}


def is_cumulative(series: Series) -> bool:
    return series[0].endswith("_total") or series[0].startswith(LATENCY)

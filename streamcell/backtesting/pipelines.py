"""The backtest of a configuration: its flows run on files, and nothing that it names is written."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import UTC, tzinfo
from pathlib import Path
from typing import Any

from streamcell.backtesting.assessment import Setting
from streamcell.backtesting.contest import Contest, Wanted
from streamcell.backtesting.result import Backtest
from streamcell.backtesting.running import run
from streamcell.config import load_pipeline
from streamcell.connectors.codecs import written_records
from streamcell.connectors.files.source import FileSource
from streamcell.connectors.memory import MemorySink, MemorySource
from streamcell.operators.soft_sensor.step import SampleStep
from streamcell.stream.batch import Batch
from streamcell.stream.contracts import Operator, Sink, Source
from streamcell.stream.errors import InputError, counted
from streamcell.stream.flow import Flow, FlowInput, Step
from streamcell.stream.times import TimeField

_MOST_NOTES = 8


@dataclass
class StandIns:
    """Files in place of one flow's topics."""

    samples: Source | None = None
    time: TimeField | None = None
    labels: Source | None = None
    sampled: TimeField | None = None
    arrived: TimeField | None = None
    zone: tzinfo | None = None
    """For the report's dates."""


@dataclass
class PipelineBacktest:
    has_models: bool
    flows: dict[str, dict[str, int]] = field(default_factory=dict)
    """For each, its counts of records."""
    results: list[Backtest] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """Of flows and models that have no result to carry them."""


class _Kept(MemorySink):
    """Keeps the records that a sink would have written."""

    def __init__(self, sink: Sink) -> None:
        super().__init__(sink.fields)
        self._sink = sink

    @property
    def gate(self) -> Operator | None:
        return self._sink.gate

    async def write(self, batch: Batch) -> None:
        self.records += written_records(batch, self.fields, getattr(self._sink, "rename", None))


def run_pipeline(
    path: Path,
    flow_name: str | None,
    step_name: str | None,
    stand_ins: StandIns,
    wanted: Wanted,
    for_saving: bool,
) -> PipelineBacktest:
    """A flow that reads what another writes runs after it, on those records."""
    pipeline = load_pipeline(path)
    flows = [pipeline.flow(flow_name)] if flow_name else list(pipeline.flows)
    models = [
        step.operator.state_name
        for flow in flows
        for step in flow.steps
        if isinstance(step.operator, SampleStep)
    ]
    if step_name and step_name not in models:
        raise InputError(f"{path} has no model step {step_name!r}; it has {', '.join(models) or 'none'}")
    if for_saving and len(models) > 1 and not step_name:
        raise InputError(f"`save` writes one model; choose it with `step`: {', '.join(models)}")
    written = {_address(sink) for flow in flows for sink in flow.sinks} - {None}
    read = {_address(feed.source) for flow in flows for feed in flow.feeds}
    firsts = [flow for flow in flows if _address(flow.source) not in written]
    if (stand_ins.samples or stand_ins.labels) and len(firsts) > 1:
        raise InputError(
            f"say with `flow` which flow the files are for: {', '.join(flow.name for flow in firsts)}"
        )
    outputs: dict[Any, list[MemorySink]] = {address: [] for address in written & read}
    whole = PipelineBacktest(bool(models))
    for flow in _writers_first(flows):
        _replay(
            flow,
            stand_ins if flow in firsts else StandIns(zone=stand_ins.zone),
            outputs,
            step_name,
            wanted,
            whole,
        )
    return whole


def _address(end: Source | Sink) -> Any:
    path = getattr(end, "path", None)
    return getattr(end, "topic", None) or (Path(path).resolve() if path else None)


def _writers_first(flows: list[Flow]) -> Iterator[Flow]:
    waiting = list(flows)
    while waiting:
        unwritten = {_address(sink) for flow in waiting for sink in flow.sinks} - {None}
        ready = [
            flow for flow in waiting if not any(_address(feed.source) in unwritten for feed in flow.feeds)
        ]
        if not ready:
            raise InputError(
                f"the flows {', '.join(flow.name for flow in waiting)} read each other; choose one with `flow`"
            )
        waiting = [flow for flow in waiting if flow not in ready]
        yield from ready


def _replay(
    flow: Flow,
    stand_ins: StandIns,
    outputs: dict[Any, list[MemorySink]],
    step_name: str | None,
    wanted: Wanted,
    whole: PipelineBacktest,
) -> None:
    def kept(sinks: list[Sink]) -> list[Sink]:
        """Stand-ins for those that a later flow reads."""
        made: list[Sink] = []
        for sink in sinks:
            if (address := _address(sink)) in outputs:
                outputs[address].append(stand_in := _Kept(sink))
                made.append(stand_in)
        return made

    samples = [feed for feed in flow.feeds if feed.role == "samples"]
    if stand_ins.samples and samples[1:]:
        raise InputError(
            f"flow {flow.name} has several sources; put their files in a copy of the configuration"
        )
    if stand_ins.labels and not flow.labels:
        raise InputError(f"flow {flow.name} has no labels table, so it takes its labels from the samples")
    samples = [_from_file(flow, feed, stand_ins.samples, outputs, time=stand_ins.time) for feed in samples]
    labels = flow.labels and _from_file(
        flow, flow.labels, stand_ins.labels, outputs, time=stand_ins.sampled, arrived=stand_ins.arrived
    )
    steps, contests = [], []
    for step in flow.steps:
        steps.append(Step(step.operator, kept(step.sinks)))
        for name in step.operator.side_outputs:
            given = getattr(step.operator, name)
            setattr(
                step.operator, name, kept(given if isinstance(given, list) else [given] * bool(given)) or None
            )
        model = step.operator
        if isinstance(model, SampleStep) and model.estimates_label and step_name in (None, model.state_name):
            contests.append(contest := Contest(model, bool(flow.key), wanted))
            steps += [Step(rival) for rival in list(contest.steps.values())[1:]]
    replayed = replace(flow, source=samples, steps=steps, labels=labels, queries=None, dead_letters=None)
    states, warnings = run(replayed)

    meter = replayed.meter
    whole.flows[flow.name] = {
        "read": meter.records_in,
        "filtered": meter.filtered,
        "dead_letters": meter.dead_letters,
    }
    notes = [text for text in dict.fromkeys(warnings) if not _is_told_otherwise(text)][:_MOST_NOTES]
    if labels and isinstance(labels.source, FileSource) and not labels.arrived:
        notes.append(
            "labels are released as soon as their samples are taken, which flatters; say when with `arrived`"
        )
    count = len(whole.results)
    for contest in contests:
        model = contest.step
        for place, target in enumerate(model.targets):
            rows = sum(found.rows for found in contest.findings[place].keys.values())
            description = (
                f"{target} from {counted(len(model.inputs), 'input')}, by step {model.state_name} of flow "
                f"{flow.name}: {rows:,} rows from {', '.join(feed.source.identity for feed in samples)}."
            )
            own = (
                notes
                + ["the model starts from a file; if that has seen these rows, the errors flatter"]
                * model.starts_trained
            )
            time = samples[0].time
            zone = stand_ins.zone or (time and time.tzinfo) or UTC
            setting = Setting(description, rows, flow.key, zone, time is not None, meter.dead_letters, own)
            setting.names = {"flow": flow.name, "step": model.state_name}
            result = Backtest(contest, place, states, setting)
            if result.errors.scored:
                whole.results.append(result)
            else:
                whole.notes.append(
                    f"no label of {target} could be scored in step {model.state_name}: "
                    + result.why_nothing_was_scored()
                )
    if len(whole.results) == count:
        whole.notes += notes


def _is_told_otherwise(warning: str) -> bool:
    """Rivals repeat what the model says, and a result has notes of its own on these."""
    return any(
        words in warning for words in (" beside ", "could not join", "more than noise explains", "gain o")
    )


def _from_file(
    flow: Flow, feed: FlowInput, stand_in: Source | None, outputs: dict[Any, list[MemorySink]], **times: Any
) -> FlowInput:
    feed = replace(feed, **{name: time for name, time in times.items() if time})
    if stand_in:
        return replace(feed, source=stand_in)
    if (address := _address(feed.source)) in outputs:
        records = [record for sink in outputs[address] for record in sink.records]
        stamps: list[Any] = [record.get("_time") for record in records]
        return replace(feed, source=MemorySource(records, times=None if None in stamps else stamps))
    if not feed.source.is_finite:
        setting = "`labels`" if feed.role == "labels" else "`source`"
        raise InputError(
            f"flow {flow.name} reads {feed.source.identity}, which never ends; give a file with {setting}"
        )
    return feed

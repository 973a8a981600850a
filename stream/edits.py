"""What becomes of stored state when the configuration has been edited.

An edit is refused, or applied to every key and committed with one snapshot. The records logged before it are first
run again by the flow as it was, so that the past is never rewritten under new settings.
"""

import logging
from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from typing import Any

from streamcell.stream.checkpoint import Checkpoint, is_internal
from streamcell.stream.contracts import Operator
from streamcell.stream.entries import dumped_in
from streamcell.stream.errors import InputError, StreamcellError
from streamcell.stream.flow import Flow, FlowInput, Step
from streamcell.stream.registry import STEPS, build, class_named
from streamcell.stream.state import KeyedState
from streamcell.stream.times import TimeField

log = logging.getLogger("streamcell")

Identity = dict[str, Any]


class StateMisfit(StreamcellError):
    """The stored state cannot go on under this configuration."""


def check_fit(checkpoint: Checkpoint, flow: Flow, tasks: int) -> None:
    """A new step fits, and starts from nothing. So does a missing one, whose state is kept for its return."""
    if not (checkpoint.has_started or checkpoint.entries):
        return
    stored, wanted = checkpoint.identity, flow.identity(tasks)
    for setting in ("source", "key"):
        if stored[setting] != wanted[setting]:
            raise _misfit(flow, f"its {setting} was {stored[setting]!r} and is now {wanted[setting]!r}")
    for number, source in enumerate(stored.get("more_sources", ())):
        if source not in wanted["more_sources"][number : number + 1]:
            raise _misfit(flow, f"its source number {number + 2} was {source!r}, and new ones go at the end")
    if stored["tasks"] != tasks:
        raise partitions_changed(flow, stored["tasks"], tasks)
    last_run = dict(stored["order"]) if "order" in stored else stored["steps"]
    missing = [name for name in dormant_steps(checkpoint, flow) if name in last_run]
    if missing and (new := [name for name in wanted["steps"] if name not in stored["steps"]]):
        raise _misfit(flow, f"step {missing[0]!r} is no longer there, and {new[0]!r} is new", missing[0])
    for step in flow.steps:
        name = step.operator.state_name
        if (before := _settings_before(stored, wanted, name)) is None:
            continue
        for setting, now in wanted["steps"][name].items():
            if (was := stored["steps"][name].get(setting, now)) != now:
                raise _misfit(flow, f"step {name!r} had {setting} {was!r} and now has {now!r}", name)
        if reason := step.operator.check_edit(before):
            raise _misfit(flow, f"step {name!r} {reason}", name)


def dormant_steps(checkpoint: Checkpoint, flow: Flow) -> list[str]:
    """Those that have state and are not in this configuration, as on an old worker during an update."""
    present, holding = {step.operator.state_name for step in flow.steps}, checkpoint.steps_with_state
    stored = checkpoint.identity.get("steps", ()) if checkpoint.has_started or checkpoint.entries else ()
    return [name for name in stored if name not in present and (holding is None or name in holding)]


def identity_after(checkpoint: Checkpoint, flow: Flow, tasks: int) -> Identity:
    """The flow's own, and what is stored of the dormant steps."""
    identity, stored = flow.identity(tasks), checkpoint.identity
    for name in dormant_steps(checkpoint, flow):
        identity["steps"][name] = stored["steps"][name]
        identity["settings"][name] = stored.get("settings", {}).get(name, {})
    return identity


def apply_edits(
    checkpoint: Checkpoint, flow: Flow, states: Mapping[str, KeyedState], in_use: list[KeyedState]
) -> None:
    """Make every key of each edited step fit, and delete what belongs to nothing any more."""
    stored, wanted = checkpoint.identity, flow.identity(0)
    for step in flow.steps:
        operator, name = step.operator, step.operator.state_name
        if (before := _settings_before(stored, wanted, name)) is not None:
            state = states[name]
            for key in state:
                dumped = operator.edit_state(key, dumped_in(operator, state.entry(key)), before)
                state[key] = operator.load_state(key, dumped)
            state.rebalance()
    dormant = dormant_steps(checkpoint, flow)
    for name, state in states.items():
        if name in dormant:
            log.warning(
                "flow %s has no step %r any more, and keeps its state; `streamcell state reset CONFIG %s --step %s` "
                "discards it",
                *(flow.name, name, flow.name, name),
            )
        elif state not in in_use and (is_internal(name) or name not in wanted["steps"]):
            for key in state:
                del state[key]


def former_flow(flow: Flow, stored: Identity) -> Flow:
    """The flow as it was when `stored` was its identity."""
    try:
        steps = [step for name, kind in stored["order"] if (step := _former_step(flow, stored, name, kind))]
        settings = stored["flow"]
        feeds = {
            feed.name: _former_input(feed, settings["inputs"][feed.name])
            for feed in flow.feeds
            if feed.name in settings["inputs"]
        }
        quality = settings.get("quality")
        return Flow(
            flow.name,
            [feed for feed in feeds.values() if feed.role == "samples"],
            steps,
            key=flow.key,
            labels=feeds.get("labels"),
            queries=feeds.get("queries"),
            missing=settings["missing"],
            quality=quality and class_named("streamcell:QualityFlags")(**quality),
            key_expiry=settings["key_expiry"],
        )
    except (InputError, OSError, TypeError) as error:
        raise cannot_run_the_past(flow, error) from error


def cannot_run_the_past(flow: Flow, error: Exception) -> StateMisfit:
    return StateMisfit(
        f"flow {flow.name} was edited after a crash, and its last records cannot be run again under the old "
        f"settings ({error}); undo the edit, start and stop it once, and then edit it"
    )


def partitions_changed(flow: Flow, before: int, now: int) -> StateMisfit:
    return StateMisfit(
        f"flow {flow.name} keeps its keys' models in {before} partitions and now has {now}, so keys may have "
        f"moved; stop all workers and run `streamcell state repartition CONFIG {flow.name}`"
    )


def _settings_before(stored: Identity, wanted: Identity, name: str) -> dict[str, Any] | None:
    """None if the step is new, or as it was."""
    if name not in stored.get("steps", ()):
        return None
    before: dict[str, Any] = stored["steps"][name] | stored.get("settings", {}).get(name, {})
    is_same = (stored["steps"][name], before) == (
        wanted["steps"][name],
        wanted["steps"][name] | wanted["settings"][name],
    )
    return None if is_same else before


def _former_step(flow: Flow, stored: Identity, name: str, kind: str | None) -> Step | None:
    """None for a user's step that is gone. Stored state never says what code to import."""
    settings = stored["settings"][name]
    for step in flow.steps:
        if step.operator.state_name == name:
            # A step whose state was reset has no past settings.
            was_reset = name not in stored["steps"]
            return Step(
                step.operator.with_settings(step.operator.recorded_settings() if was_reset else settings),
                step.sink,
            )
    if kind not in STEPS or name not in stored["steps"]:
        return None
    cls = class_named(STEPS[kind])
    operator: Operator = build(
        cls, {key: settings[key] for key in settings.keys() & cls.__dataclass_fields__}
    )
    return Step(operator)


def _former_input(feed: FlowInput, settings: dict[str, Any]) -> FlowInput:
    source = copy(feed.source)
    vars(source).update(settings["source"])
    times = {name: settings[name] and TimeField(**settings[name]) for name in ("time", "arrived")}
    changes: dict[str, Any] = settings | times | {"source": source}
    return replace(feed, **changes)


def _misfit(flow: Flow, difference: str, step: str | None = None) -> StateMisfit:
    return StateMisfit(
        f"the stored state of flow {flow.name} does not fit the configuration: {difference}; undo the edit, "
        f"give this pipeline a `name` of its own, or discard that state with "
        f"`streamcell state reset CONFIG {flow.name}{f' --step {step}' if step else ''}`"
    )

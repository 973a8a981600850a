"""What the `rbf` and `fuzzy` steps share: a soft sensor for each key, driven by a batch's columns."""

import logging
import time
from abc import abstractmethod
from collections.abc import Sequence
from copy import deepcopy
from typing import Any, ClassVar, TypeVar

import numpy as np

from streamcell.operators.learning.learner import ANSWER_WIDTH, LABEL, RECEIPT, Floats, Learner
from streamcell.operators.learning.model import SampleModel
from streamcell.operators.preparation.watermark import FAULTS
from streamcell.operators.soft_sensor.answers import AnswerWriter
from streamcell.operators.soft_sensor.config_warnings import Watch
from streamcell.operators.soft_sensor.join import NO_CLAIMS, id_numbers, new_claims
from streamcell.operators.soft_sensor.keys import Shares, Strays, deal_claims
from streamcell.operators.soft_sensor.labels import ANSWERED, FACTS_WIDTH, TIME, tally
from streamcell.operators.soft_sensor.matching import WITH_ID
from streamcell.operators.soft_sensor.meter import (
    LEARNED,
    NO_MODEL,
    OUTCOME_NAMES,
    UNMATCHED,
    Comparison,
    SampleMeter,
    Sizes,
    TargetMeter,
)
from streamcell.operators.soft_sensor.reading import Reader
from streamcell.operators.soft_sensor.sensor import Outcome, Sensor
from streamcell.operators.soft_sensor.settings import SampleSettings
from streamcell.stream.batch import Batch
from streamcell.stream.durations import spelled
from streamcell.stream.errors import InputError
from streamcell.stream.flow import Flow, FlowInput, Reading
from streamcell.stream.settings import settings
from streamcell.stream.state import KeyedState
from streamcell.stream.threads import off_loop
from streamcell.stream.validity import Validity

log = logging.getLogger("streamcell")

Model = TypeVar("Model", bound=SampleModel)

HORIZON = "horizon"
"""A query's field: for how many more rows its inputs stay as they are."""

# From about here a batch's arithmetic takes longer than the hop to a thread and back.
_OFF_LOOP_ROWS = 128
_MOST_COMPARED = 50


@settings
class SampleStep(SampleSettings):
    type_name: ClassVar[str]

    def __post_init__(self) -> None:
        super().__post_init__()
        self.meter = SampleMeter(list(map(TargetMeter, self.targets, self.outputs)))
        self.template = self.make_model()
        if self.model:
            self._check_fit(self.template, str(self.model))
        self._reader = Reader(self, self.meter, f"step {self.state_name}", None, Validity())
        self._watch = Watch(self, None, ())
        self._writer = AnswerWriter(self, Validity())

    @abstractmethod
    def make_model(self) -> SampleModel:
        """The model that makes and restores learners. Loaded from `model`, it holds those to start from."""

    @abstractmethod
    def details(self, output: str, answers: Floats) -> dict[str, Any]:
        """The model's own fields beside the value, as columns."""

    @property
    def estimates_label(self) -> bool:
        """Whether the value can be compared with the label. A latent feature cannot."""
        return True

    def _load_or_make(self, cls: type[Model], **given: Any) -> Model:
        given = {name: value for name, value in given.items() if value is not None}
        if not self.model:
            return cls(**given)
        model = cls.load(self.model)
        for name, value in given.items():
            if (own := getattr(model, name)) != value:
                raise InputError(f"{self.model} has its own {name}, {own!r}; leave {name} out")
        return model

    # The step in its flow

    @property
    def identity(self) -> dict[str, Any]:
        return {"type": self.type_name, "inputs": self.features, "target": self.targets}

    @property
    def is_read_only_in_queries(self) -> bool:
        return True

    @property
    def added_fields(self) -> Sequence[str]:
        nothing = np.empty((0, ANSWER_WIDTH))
        return [
            name
            for output in self.outputs
            for name in (output, *self.details(output, nothing), f"{output}_quality", f"{output}_reason")
        ]

    def attach(self, flow: Flow) -> None:
        later = [step.operator for step in flow.steps]
        later = later[later.index(self) :]
        if early := [n for step in later for n in step.added_fields if n in (*self.inputs, *self.targets)]:
            raise InputError(
                f"step {self.state_name} reads {early[0]!r} before it is made; reorder the steps"
            )
        validity = Validity(flow.missing, flow.quality, frozenset(flow.added_fields))
        title = f"step {self.state_name} of flow {flow.name}"
        self._reader = Reader(self, self.meter, title, flow.labels, validity)
        self._writer = AnswerWriter(self, validity)
        flags = [flag for name in self.inputs if (flag := validity.flag_of(name))]
        # Only some inputs may have a flag. A pattern that fits none is a mistake.
        expected = [*self._controls(), *(flags if len(set(flags)) == 1 else ())]
        self._watch = Watch(self, flow, expected)

    def fields_read(self, flow: Flow, feed: FlowInput) -> Reading:
        required, optional = list(self.inputs), list(self.targets)
        if feed.role == "labels":
            required = [feed.id] if feed.id else []
        elif feed.role == "queries":
            optional = [HORIZON]
        else:
            required += self._controls()
            if self.learn and not flow.labels and not self.model:
                required += self.targets
        flags = [flow.quality.flag_of(name) for name in (*required, *optional)] if flow.quality else []
        return Reading(required, [*optional, *filter(None, flags)], self.added_fields)

    def _controls(self) -> list[str]:
        sampled_at = self.sampled_at.field if self.sampled_at else None
        names = (self._reader.sample_id, self.freeze_if, self.new_if, self.new_if_changed, sampled_at)
        return [name for name in names if name]

    def warm_up(self) -> None:
        self.template.warm_up()
        if self.model:
            self.state_from(self.template)
        sensor = self._sensor([self.template.new_learner(len(self.features)) for _ in self.targets])
        inputs, facts = np.zeros((1, len(self.inputs))), np.zeros((1, FACTS_WIDTH))
        claims = new_claims(1, WITH_ID, 0, 0, id_numbers(["1"])) if sensor.join else NO_CLAIMS
        counts = np.zeros((len(self.targets), len(OUTCOME_NAMES)), np.int64)
        outcomes = sensor.advance(inputs, np.zeros((len(self.targets), 1)), facts, claims, list(counts))
        tally(outcomes[0][1], counts[0], np.zeros(3))
        sensor.query(inputs, np.zeros(1))
        if self.new_if_changed:
            id_numbers(["1"])

    # State. The key None holds no model, but the labels of keys that have none yet.

    def new_state(self, key: str | None) -> Sensor | Strays:
        if key is None:
            return Strays({})
        if self.model:
            return self.state_from(self.template)
        return self._sensor([self.template.new_learner(len(self.features)) for _ in self.targets])

    def dump_state(self, value: Sensor | Strays) -> Any:
        return list(value.claims.items()) if isinstance(value, Strays) else value.state()

    def load_state(self, key: str | None, dumped: Any) -> Sensor | Strays:
        try:
            if key is None:
                return Strays(dict(dumped))
            sensor = self._sensor([self.template.restore_learner(state) for state in dumped["learners"]])
            sensor.history = self.derived.restore_history(dumped["history"])
            sensor.restore(dumped)
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(
                f"the stored state of {self._reader.title} is not valid for key {key!r} ({error}); "
                "replace it with `streamcell state import` or `streamcell state reset`"
            ) from None
        return sensor

    def state_bytes(self, value: Sensor | Strays) -> int:
        return 500 * value.count if isinstance(value, Strays) else value.nbytes

    def state_from(self, model: SampleModel) -> Sensor:
        """One key's state that starts as a copy of `model`."""
        self._check_fit(model, "the model")
        return self._sensor([model.restore_learner(deepcopy(learner.state())) for learner in model.learners])

    def model_from(self, value: Sensor) -> SampleModel:
        """One key's state as a model that can be saved."""
        return self.template.clone().adopt(value.learners, self.features, self.targets)

    def _sensor(self, learners: list[Learner]) -> Sensor:
        return Sensor(learners, self._reader.rules, self.derived.new_history(), self._reader.waits)

    def _check_fit(self, model: SampleModel, origin: str) -> None:
        if not isinstance(model, type(self.template)):
            raise InputError(f"{origin} is a {model.kind}, which a step of type {self.type_name} cannot use")
        if not model.learners:
            raise InputError(f"{origin} has learned nothing; train it before saving it")
        if model.input_names not in (None, self.features):
            raise InputError(
                f"{origin} is for the inputs {model.input_names}, not {self.features}; "
                "give the step the same inputs, lags, averages and changes, in that order"
            )
        if model.target_names not in (None, self.targets) or len(model.learners) != len(self.targets):
            wanted = model.target_names or f"{len(model.learners)} unnamed"
            raise InputError(
                f"{origin} is for the target(s) {wanted}, not {self.targets}; give the step the same"
            )
        if model.input_names is None:
            # It was trained on an array. This refuses another number of inputs.
            model.predict(np.empty((0, len(self.features))))

    # Batches

    async def process(self, batch: Batch, state: KeyedState) -> Batch:
        if not (batch or batch.labels):
            return batch
        if not (self._watch.is_done or batch.is_query or batch.is_replay):
            for notice in self._watch.notices(batch):
                log.warning("%s %s", self._reader.title, notice)
        inputs = self._reader.numbers(batch, self.inputs)
        work = self._query if batch.is_query else self._advance
        if len(batch) + len(batch.labels_due) < _OFF_LOOP_ROWS:
            answers = work(batch, state, inputs)
        else:
            answers = await off_loop(work, batch, state, inputs)
        if batch:
            for meter, own in zip(self.meter.targets, answers, strict=True):
                self._writer.write(batch, meter, inputs, own, self.details(meter.output, own))
        return batch

    def _query(self, batch: Batch, state: KeyedState, inputs: Floats) -> list[Floats]:
        shares = Shares(batch.keys)
        inputs, horizons = shares.gathered(inputs), shares.gathered(batch.numbers([HORIZON])[:, 0].copy())
        parts = [state.peek(key).query(inputs[a:b], horizons[a:b]) for key, (a, b) in shares.spans.items()]
        return [shares.scattered(np.concatenate(own)) for own in zip(*parts, strict=True)]

    def _advance(self, batch: Batch, state: KeyedState, inputs: Floats) -> list[Floats]:
        reader, shares, is_counted = self._reader, Shares(batch.keys), not batch.is_replay
        labels, facts = reader.targets(batch, batch.is_replay), reader.facts(batch)
        if reader.needs_time and batch and batch.records[-1]["_time"] is None:
            batch.unusable = (
                f"step {self.state_name} works by time, and the record has none; set the flow's `time`"
            )
        if shares.order is not None:
            inputs, facts, labels = (
                inputs[shares.order],
                facts[shares.order],
                labels.take(shares.order, axis=1),
            )
        meters = self.meter.targets if is_counted else list(map(TargetMeter, self.targets, self.outputs))
        counts = [meter.label_counts for meter in meters]
        before = [counted.tolist() for counted in counts]

        spans = shares.spans
        claims: dict[str, Floats] = {}
        if batch.labels or None in state:
            claims, given_up = deal_claims(*reader.claims(batch), shares, state, self.max_waiting)
            spans = spans | {key: (0, 0) for key in claims if key not in spans}
            for target in given_up:
                counts[target][NO_MODEL] += 1
        sizes = self.meter.sizes.setdefault(state, Sizes())
        answers = [np.empty((len(batch), ANSWER_WIDTH)) for _ in meters]
        scores = [meter.score if self.estimates_label else np.zeros(3) for meter in meters]
        for key, (start, end) in spans.items():
            sensor: Sensor = state[key]
            faults = sensor.join.clock.item(FAULTS) if sensor.join else 0.0
            outcomes = sensor.advance(
                inputs[start:end], labels[:, start:end], facts[start:end], claims.get(key, NO_CLAIMS), counts
            )
            for target, (own, events) in enumerate(outcomes):
                answers[target][start:end] = own
                if len(events):
                    tally(events, counts[target], scores[target])
            sizes.note(key, sensor.size)
            if sensor.join and is_counted:
                self.meter.bad_clocks += int(sensor.join.clock.item(FAULTS) - faults)
                self._note_comparisons(key, sensor, outcomes)

        for target, meter in enumerate(meters):
            if meter.label_counts[LEARNED] > before[target][LEARNED]:
                meter.last_label_at = time.time()
            if is_counted and meter.label_counts[UNMATCHED] > before[target][UNMATCHED]:
                self._warn_of_unmatched(meter)
        return list(map(shares.scattered, answers))

    def _note_comparisons(self, key: str, sensor: Sensor, outcomes: list[Outcome]) -> None:
        assert sensor.join
        for meter, (_, events) in zip(self.meter.targets, outcomes, strict=True):
            for event in events[-_MOST_COMPARED:].tolist() if self.estimates_label else ():
                if event[ANSWERED] == event[ANSWERED]:
                    when = sensor.join.samples.item(int(event[RECEIPT]), TIME)
                    meter.recent.append(
                        Comparison(key, int(when) if when == when else None, event[LABEL], event[ANSWERED])
                    )

    def _warn_of_unmatched(self, meter: TargetMeter) -> None:
        how = (
            f"has their id in {self._reader.sample_id!r}"
            if self._reader.sample_id
            else f"lies within the tolerance ({spelled(self.tolerance)}) of their time; check the time zones"
        )
        self._reader.warn(
            "unmatched",
            f"could not join {meter.label_counts[UNMATCHED]:,} label(s) of {meter.target}: no waiting sample {how}. "
            f"Samples wait for max_wait ({spelled(self.max_wait)}), and at most max_waiting ({self.max_waiting:,})",
        )

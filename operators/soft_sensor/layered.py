"""What the `rbf` and `fuzzy` steps share: the settings of the models' layers, model files, and fleets."""

import hashlib
import logging
import time
from abc import abstractmethod
from collections.abc import Mapping
from copy import deepcopy
from datetime import timedelta
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field, StrictBool

from streamcell.operators.learning.core import Kind
from streamcell.operators.learning.layered import LayeredLearner
from streamcell.operators.learning.learner import OFFSET, Effect, Floats, Learner
from streamcell.operators.learning.model import SampleModel
from streamcell.operators.learning.setup import MOST_FORECASTS, Setup, gain_bounds
from streamcell.operators.soft_sensor.categories import Known
from streamcell.operators.soft_sensor.effects import InputEffect, effects_of, gain_warnings
from streamcell.operators.soft_sensor.fleet import Common
from streamcell.operators.soft_sensor.sensor import Sensor
from streamcell.operators.soft_sensor.settings import Range, range_of, require_among
from streamcell.operators.soft_sensor.step import SampleStep
from streamcell.operators.soft_sensor.stored import Columns
from streamcell.stream.durations import Duration, milliseconds
from streamcell.stream.errors import InputError
from streamcell.stream.flow import Flow
from streamcell.stream.settings import FieldName, LocalPath, settings

log = logging.getLogger("streamcell")

Model = TypeVar("Model", bound=SampleModel)
_Horizon = Annotated[int, Field(ge=1, le=100_000, strict=True)]
_FEWEST_LABELS_TO_REVIEW = 30
_SECONDS_BETWEEN_REVIEWS = 60.0


@settings
class LayeredStep(SampleStep):
    model: LocalPath | None = None
    """A model file from which each new key starts."""
    dynamics: Literal["auto", "off"] | None = None
    gains: dict[FieldName, Literal["+", "-"] | Range] = Field(default_factory=dict)
    forecast: Annotated[list[_Horizon], Field(max_length=MOST_FORECASTS)] = Field(default_factory=list)
    extras: list[Literal["gains", "steady", "offset", "contributions"]] = Field(default_factory=list)
    ramp: Duration = timedelta()
    share: StrictBool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_among("gains", self.gains, self.numeric_inputs, "one of the numeric inputs")
        self.template = self.make_model()
        self._first_categories = self._categories_of(self.template, str(self.model)) if self.model else {}
        self._digest = self.model and hashlib.sha256(self.model.read_bytes()).hexdigest()
        self._setups = [self._setup(target) for target in self.targets]
        self._layout = self._setups[0].layout(len(self.features))
        # A model refuses here what it cannot do.
        self._blanks = [self.template.new_learner(len(self.features), setup) for setup in self._setups]
        self._gains_matter = bool(self.gains or "gains" in self.extras)
        self._warned_of: set[str] = set()
        self._next_review = (_FEWEST_LABELS_TO_REVIEW, 0.0)

    @abstractmethod
    def make_model(self) -> SampleModel:
        """The model that makes and restores learners. Loaded from `model`, it holds those to start from."""

    def _load_or_make(self, cls: type[Model], **given: Any) -> Model:
        given = {name: value for name, value in given.items() if value is not None}
        if not self.model:
            return cls(**given)
        model = cls.load(self.model)
        for name, value in given.items():
            if (own := getattr(model, name)) != value:
                raise InputError(f"{self.model} has its own {name}, {own!r}; leave {name} out")
        return model

    def _setup(self, target: str) -> Setup:
        """The step's settings, over those that a model file was made with."""
        places = {name: span.start for name, span in self.encoding.spans.items()}
        own = self.template.setup_for(len(self.features), self.template.input_names)
        ranges = {places[name]: (low, high) for name, (low, high) in self.input_range.items()}
        gains = {places[name]: gain_bounds(stated) for name, stated in self.gains.items()}
        return Setup(
            sources=tuple(self.derived.sources),
            depths=tuple(self.derived.depths),
            changes=tuple(self.derived.is_change),
            averages=tuple(self.derived.is_average),
            indicators=frozenset(
                at for at, name in enumerate(self.encoding.owners) if name in self.categories
            ),
            input_ranges={**own.input_ranges, **ranges},
            output_range=range_of(self.output_range, target) or own.output_range,
            dynamics=self.dynamics == "auto" if self.dynamics else own.dynamics,
            gains={**own.gains, **gains},
            ramp_ms=milliseconds(self.ramp),
            forecast=self.forecast_rows,
            extras=frozenset(self.extras) - {"offset"},
            share=self.share,
        )

    @property
    def is_shared(self) -> bool:
        return self.share

    @property
    def starts_trained(self) -> bool:
        return bool(self.model)

    @property
    def needs_time(self) -> bool:
        return super().needs_time or bool(self.ramp)

    @property
    def forecast_rows(self) -> tuple[int, ...]:
        return tuple(sorted(set(self.forecast)))

    @property
    def answer_width(self) -> int:
        return self._layout.width

    def details(self, output: str, answers: Floats) -> dict[str, Any]:
        fields, layout, spans = super().details(output, answers), self._layout, self.encoding.spans
        ahead = answers[:, layout.forecast]
        for place, rows in enumerate(self.forecast_rows):
            fields[f"{output}_ahead_{rows}"] = ahead[:, 2 * place]
            fields[f"{output}_ahead_{rows}_std"] = ahead[:, 2 * place + 1]
        if "gains" in self.extras:
            gains = answers[:, layout.gains]
            fields |= {f"{output}_gain_{name}": gains[:, spans[name].start] for name in self.numeric_inputs}
        if "steady" in self.extras:
            fields[f"{output}_steady"] = answers[:, layout.steady]
        if "offset" in self.extras:
            fields[f"{output}_offset"] = answers[:, OFFSET]
        if "contributions" in self.extras:
            parts = answers[:, layout.contributions]
            fields |= {
                f"{output}_contribution_{name}": parts[:, span].sum(axis=1) for name, span in spans.items()
            }
        return fields

    def attach(self, flow: Flow) -> None:
        super().attach(flow)
        self._gains_matter |= flow.queries is not None

    def warm_up(self) -> None:
        self.template.warm_up()
        super().warm_up()

    @property
    def layered_kind(self) -> Kind | None:
        """None for a published method, which has no layers."""
        blank = self._blanks[0]
        return blank.core.kind if isinstance(blank, LayeredLearner) else None

    def effects(self, sensor: Sensor, target: int = 0) -> list[InputEffect]:
        """What the model has found of each input."""
        learner: Any = sensor.learners[target]
        found: list[Effect] = learner.effects()
        if not found:  # a published method
            return []
        return effects_of(found, self.encoding, sensor.known, learner.row_ms)

    def review(self, key: str, sensor: Sensor) -> None:
        """Warn of gains that cannot be trusted, where they are used: early on, and then once a minute."""
        learned, (due_labels, due_time) = sensor.learners[0].labels_learned, self._next_review
        if not self._gains_matter or self.is_silent or learned < _FEWEST_LABELS_TO_REVIEW:
            return
        if learned < due_labels and time.monotonic() < due_time:
            return
        self._next_review = (max(2 * learned, due_labels), time.monotonic() + _SECONDS_BETWEEN_REVIEWS)
        for place, target in enumerate(self.targets):
            for warning in gain_warnings(self.effects(sensor, place), self.gains, target):
                if warning not in self._warned_of and len(self._warned_of) < 100:
                    self._warned_of.add(warning)
                    log.warning("%s%s: %s", self._reader.title, f", key {key!r}" * bool(key), warning)

    # Learners and model files

    def new_learner(self, target: int) -> Learner:
        if self.model:
            return self._copy_of(self.template, target)
        if isinstance(blank := self._blanks[target], LayeredLearner):
            return blank.twin()
        return self.template.new_learner(len(self.features), self._setups[target])

    def restore_learner(self, target: int, state: dict[str, Any], columns: Columns = None) -> Learner:
        return self.template.restore_learner(state, self._setups[target], columns)

    def first_categories(self) -> Known:
        return deepcopy(self._first_categories)

    def state_from(self, model: SampleModel) -> Sensor | Common:
        """One key's state that starts as a copy of `model`; with `share`, that of the key None."""
        known = self._categories_of(model, "the model")
        learners = [self._copy_of(model, target) for target in range(len(self.targets))]
        return self._holding(learners, known, self.share)

    def model_from(self, value: Sensor | Common) -> SampleModel:
        """The inverse: a model that can be saved."""
        return self.template.clone().adopt(
            value.learners, self.features_with(value.known).names, self.targets
        )

    def _copy_of(self, model: SampleModel, target: int) -> Learner:
        learner: Any = model.restore_learner(deepcopy(model.learners[target].state()), self._setups[target])
        learner.start_unit()
        copy: Learner = learner
        return copy

    def _categories_of(self, model: SampleModel, origin: str) -> Known:
        """The values that a model's columns stand for. Refuses a model that does not fit the step."""
        if not isinstance(model, type(self.template)):
            raise InputError(f"{origin} is a {model.kind}, which a step of type {self.type_name} cannot use")
        if not model.learners:
            raise InputError(f"{origin} has learned nothing; train it before saving it")
        known = self.encoding.known_in(model.input_names or ())
        if model.input_names not in (None, self.features_with(known).names):
            raise InputError(
                f"{origin} is for the inputs {model.input_names}, not {self.features}; "
                "give the step the same inputs, categories, lags, averages and changes, in that order"
            )
        if model.target_names not in (None, self.targets) or len(model.learners) != len(self.targets):
            wanted = model.target_names or f"{len(model.learners)} unnamed"
            raise InputError(
                f"{origin} is for the target(s) {wanted}, not {self.targets}; give the step the same"
            )
        if model.n_features_in_ != len(self.features):
            raise InputError(
                f"{origin} has {model.n_features_in_} input(s), and the step has {len(self.features)}"
            )
        return known

    # Edited settings

    @property
    def identity(self) -> dict[str, Any]:
        return super().identity | {"share": self.share}

    def recorded_settings(self) -> dict[str, Any]:
        return super().recorded_settings() | {"model_digest": self._digest}

    def check_edit(self, before: Mapping[str, Any]) -> str | None:
        if self.share and not before.get("share"):
            return "had a model for each key, and now has share"
        if self._digest and before.get("model_digest", self._digest) != self._digest:
            return f"did not start from {self.model} as it is now (leave `model` out to keep what it has learned)"
        return super().check_edit(before)

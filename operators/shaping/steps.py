"""The `compute` and `filter` steps."""

import difflib
import logging
import re
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from streamcell.operators.shaping.evaluation import Evaluator, Results
from streamcell.operators.shaping.expression import Expression
from streamcell.operators.shaping.functions import TRUTH, Kind
from streamcell.stream.batch import Batch
from streamcell.stream.contracts import Operator
from streamcell.stream.errors import InputError, SettingError
from streamcell.stream.flow import Flow, FlowInput, Reading
from streamcell.stream.quality import BAD_INPUT, QUALITY_NAMES, SUSPECT, WARMING_UP
from streamcell.stream.settings import FieldName, settings
from streamcell.stream.state import KeyedState

log = logging.getLogger("streamcell")

_MOST_FIELDS = 1000


class _ExpressionStep(Operator):
    is_read_only_in_queries = True
    _needed: list[str]
    """The fields that come from outside the step."""
    _tested: set[str]
    _flow: Flow | None = None
    _number = 1
    """Among the flow's steps of its type. A sink's position is filed under the name, which an edit must not change."""
    name: str | None

    @property
    def state_name(self) -> str:
        kind = type(self).__name__.removesuffix("Step").lower()
        return self.name or (f"{kind}_{self._number}" if self._number > 1 else kind)

    def attach(self, flow: Flow) -> None:
        self._flow = flow
        operators = [step.operator for step in flow.steps]
        place = operators.index(self)
        self._number = 1 + sum(isinstance(own, type(self)) and not own.name for own in operators[:place])
        for later in operators[place + 1 :]:
            for name in set(self._needed).intersection(later.added_fields):
                raise InputError(f"step {self.state_name} reads {name!r}, which only a later step adds")

    def fields_read(self, flow: Flow, feed: FlowInput) -> Reading:
        if feed.role == "labels":
            return Reading()
        flags = [flag for name in self._needed if (flag := flow.validity.flag_of(name))]
        if feed.role == "queries":
            return Reading(optional=[*self._needed, *flags], provided=self.added_fields)
        return Reading(self._needed, flags, self.added_fields)

    def _evaluate(self, evaluator: Evaluator, batch: Batch) -> Results:
        return evaluator(batch, self._flow.feeds[0].time if self._flow else None)

    def _absent(self, batch: Batch) -> tuple[str, bool] | None:
        """What to say of a field that no record has, and whether it looks misspelt. TI102 is no misspelt TI101."""
        if not (absent := [name for name in self._needed if not batch.rows_with(name)]):
            return None
        others = {other.casefold(): other for other in map(str, batch.record(0)) if other not in self._needed}
        for name in absent:
            unlike = [
                other for other in others if other == name.casefold() or _letters(other) != _letters(name)
            ]
            if name not in self._tested and (
                near := difflib.get_close_matches(name.casefold(), unlike, 1, 0.75)
            ):
                hint = f"did you mean {others[near[0]]!r}?"
                return (
                    f"step {self.state_name} reads the field {name!r}, which the records lack ({hint})",
                    True,
                )
        return f"step {self.state_name} reads the field {absent[0]!r}, which the records lack", False


@settings
class ComputeStep(_ExpressionStep):
    """Adds fields, each from an SQL expression over the record's other fields."""

    fields: Annotated[dict[FieldName, str], Field(min_length=1, max_length=_MOST_FIELDS)]
    """An expression may read the fields above it."""
    name: FieldName | None = None

    def __post_init__(self) -> None:
        stages: list[dict[str, Expression]] = [{}]
        needed: dict[str, None] = {}
        for name, text in self.fields.items():
            expression = _parsed(text, f"fields.{name}")
            for field in expression.fields:
                if field not in self.fields:
                    needed[field] = None
                elif not any(field in stage for stage in stages):
                    fix = "give the result a new name" if field == name else f"put {field} above it"
                    raise SettingError(
                        f"fields.{name}", f": it reads {field!r} before that is computed; {fix}"
                    )
            if stages[-1].keys() & set(expression.fields):
                stages.append({})
            stages[-1][name] = expression
        self._stages = [(Evaluator(list(stage.values())), stage) for stage in stages]
        self._needed = list(needed)
        self._tested = {name for stage in stages for own in stage.values() for name in own.tested}
        self._is_checked = False

    @property
    def added_fields(self) -> Sequence[str]:
        return [name + ending for name in self.fields for ending in ("", "_quality", "_reason")]

    async def process(self, batch: Batch, state: KeyedState) -> Batch:
        if not batch:
            return batch
        if not (self._is_checked or batch.is_query or batch.is_replay):
            self._check(batch)
        for evaluator, stage in self._stages:
            results = self._evaluate(evaluator, batch)
            for place, (name, expression) in enumerate(stage.items()):
                quality, reasons = self._quality(batch, results, place, name, expression)
                batch.add(name, results.values(place, expression))
                batch.qualities[name] = quality
                texts = map(QUALITY_NAMES.__getitem__, quality.tolist()) if reasons else ["good"] * len(batch)
                batch.add(f"{name}_quality", texts)
                batch.add_at(f"{name}_reason", reasons)
        return batch

    def _check(self, batch: Batch) -> None:
        """A field may be rare, as a lab result is. Only one that looks misspelt stops a new flow."""
        problem, is_misspelt = self._absent(batch) or ("", False)
        if is_misspelt:
            batch.unusable = problem
        elif problem:
            log.warning("%s so far", problem)
        self._is_checked = not is_misspelt

    def _quality(
        self, batch: Batch, results: Results, place: int, name: str, expression: Expression
    ) -> tuple[Any, dict[int, str]]:
        """The worst of the inputs that have a value. One that has none counts if the result shows it or hides it."""
        is_null = results.nulls(place)
        if not (results.has_gaps or is_null.any()):
            return batch.inherited_quality(expression.fields)
        quality, reasons = batch.inherited_quality(())
        is_explained = np.zeros(len(batch), bool)
        for reading in expression.readings:
            field, is_gap = reading[0], results.gaps(reading)
            given = batch.qualities.get(field, 0)
            own = np.where(is_gap, 0, given)
            own[is_gap & is_null] = BAD_INPUT
            own[is_gap & is_null & (given == WARMING_UP)] = WARMING_UP
            if reading in expression.passed_over:
                own[is_gap & ~is_null] = SUSPECT
            is_worse, is_explained = own > quality, is_explained | is_gap
            is_added = bool(self._flow and f"{field}_reason" in self._flow.added_fields)
            reasons |= {row: f"{field} is {QUALITY_NAMES[own[row]]}" for row in _rows(is_worse & ~is_gap)}
            if rows := _rows(is_worse & is_gap):
                reasons |= results.reasons(reading, rows, is_added)
            np.maximum(quality, own, out=quality)
        quality[is_null & ~is_explained] = BAD_INPUT
        return quality, reasons | dict.fromkeys(_rows(is_null & ~is_explained), f"{name} has no finite value")


@settings
class FilterStep(_ExpressionStep):
    """Keeps the records for which an SQL condition is true. As in SQL, one that is null is not."""

    where: str
    name: FieldName | None = None

    def __post_init__(self) -> None:
        self._condition = _parsed(self.where, "where", TRUTH)
        self._evaluator = Evaluator([self._condition])
        self._needed, self._tested = self._condition.fields, self._condition.tested

    async def process(self, batch: Batch, state: KeyedState) -> Batch:
        if not batch:
            return batch
        (condition,) = self._evaluate(self._evaluator, batch).outputs
        is_kept = (condition.fill_null(False) if condition.has_nulls() else condition).to_numpy()
        if batch.is_query:
            # A controller waits for its answer.
            batch.mark_suspect(
                dict.fromkeys(_rows(~is_kept), f"the filter {self.where} would not pass this record")
            )
            return batch
        if condition.null_count() == len(batch) and (absent := self._absent(batch)):
            batch.unusable = absent[0]
        return batch.keep(is_kept)


def _parsed(text: str, where: str, kind: Kind | None = None) -> Expression:
    try:
        return Expression(text, kind)
    except InputError as error:
        raise SettingError(where, f": {error}") from None


def _letters(name: str) -> str:
    return re.sub("[0-9]", "", name.casefold())


def _rows(mask: Any) -> list[int]:
    rows: list[int] = np.flatnonzero(mask).tolist()
    return rows

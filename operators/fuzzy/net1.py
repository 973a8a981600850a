"""NET1: a small network with one latent input beside the real ones, which the approximator learns to supply.

The *teacher* is trained with a latent value that is tuned for each row to lower that row's loss. Those values
are the approximator's labels. They encode the true labels, so the network that decides is trained afresh on the
approximator's out-of-fold values.
"""

import math
from typing import Any, NamedTuple, Self

import numpy as np

from streamcell.operators.fuzzy.growth import with_ones
from streamcell.operators.fuzzy.scaling import CEILING, FLOOR, FRAME_HEIGHT, GAIN, MEAN, find_frame
from streamcell.operators.learning.learner import Floats
from streamcell.operators.learning.states import checked, require
from streamcell.stream.jit import kernel

_HIDDEN = 16
_MOST_ROWS = 20_000  # that a network is trained on
_ROUNDS = 200
_LATENT_PULL = 0.002  # towards 0, or a latent value would grow for as long as that made its class surer
_LATENT_REACH = 6.0


class Net1(NamedTuple):
    """One tanh layer, and outputs that see it and the inputs. One output is a number; several score classes."""

    frame: Floats
    first: Floats  # [input or 1, hidden]
    second: Floats  # [hidden or input or 1, output]
    level: float  # of a numeric target
    unit: float

    @classmethod
    def fit(cls, inputs: Floats, labels: Floats, classes: int, tunes_last: bool = False) -> Self:
        """`classes` is 0 for numbers. With `tunes_last`, the last input is only where each latent value starts."""
        from scipy.optimize import minimize

        random = np.random.default_rng(0)
        rows = random.permutation(len(labels))[:_MOST_ROWS]
        inputs, labels = inputs[rows], labels[rows]
        frame = find_frame(inputs)
        if tunes_last:
            frame[:, -1] = 0, 1, -_LATENT_REACH, _LATENT_REACH
        level, unit = (0.0, 1.0) if classes else (float(labels.mean()), float(labels.std()) or 1.0)
        wanted = np.eye(classes)[labels.astype(np.intp)] if classes else ((labels - level) / unit)[:, None]
        design = with_ones((np.clip(inputs, frame[FLOOR], frame[CEILING]) - frame[MEAN]) * frame[GAIN])
        first = random.normal(0, 1 / math.sqrt(design.shape[1]), (design.shape[1], _HIDDEN))
        second = np.zeros((_HIDDEN + design.shape[1], wanted.shape[1]))
        # Strong decay makes the teacher lean on the latent value. Otherwise that would hold only the noise.
        decay = 0.03 if tunes_last else (2.0 if classes else 0.5) / len(rows)
        latent_unit = math.sqrt(len(rows))  # evens out the curvature between latent values and weights

        def loss(numbers: Floats) -> tuple[float, Floats]:
            weights, latent = np.split(numbers, [first.size + second.size])
            first.flat[:], second.flat[:] = np.split(weights, [first.size])
            if tunes_last:
                design[:, -2] = latent * latent_unit
            hidden = np.tanh(design @ first)
            outputs = hidden @ second[:_HIDDEN] + design @ second[_HIDDEN:]
            if classes:
                outputs -= np.logaddexp.reduce(outputs, axis=1, keepdims=True)
                total, by_output = -np.vdot(outputs, wanted), np.exp(outputs) - wanted
            else:
                by_output = outputs - wanted
                total = np.vdot(by_output, by_output) / 2
            by_output /= len(rows)
            by_hidden = by_output @ second[:_HIDDEN].T * (1 - hidden * hidden)
            by_weights = np.concatenate(
                [design.T @ by_hidden, hidden.T @ by_output, design.T @ by_output], axis=None
            )
            by_latent = (by_hidden @ first[-2] + by_output @ second[-2])[: len(latent)] * latent_unit
            penalty = decay * weights @ weights + _LATENT_PULL * latent @ latent
            gradient = np.append(by_weights + decay * weights, by_latent + _LATENT_PULL * latent)
            return total / len(rows) + penalty / 2, gradient

        start = np.concatenate([first, second, design[:, -2] / latent_unit if tunes_last else []], axis=None)
        rounds = _ROUNDS // 10 if tunes_last else _ROUNDS
        loss(minimize(loss, start, jac=True, method="L-BFGS-B", options={"maxiter": rounds}).x)
        return cls(frame, first, second, level, unit)

    @classmethod
    def fit_teacher(cls, inputs: Floats, labels: Floats, classes: int) -> Self:
        start = labels
        if classes:
            # One number can only line the classes up. Those that lie near each other become neighbours.
            frame = find_frame(inputs)
            points = (np.clip(inputs, frame[FLOOR], frame[CEILING]) - frame[MEAN]) * frame[GAIN]
            members = np.eye(classes)[labels.astype(np.intp)]
            centres = members.T @ points / np.maximum(members.sum(axis=0), 1)[:, None]
            along = centres @ np.linalg.svd(centres - centres.mean(axis=0), full_matrices=False)[2][0]
            start = members @ np.argsort(np.argsort(along if along[0] <= along[-1] else -along))
        start = (start - start.mean()) / (start.std() or 1.0)
        return cls.fit(np.column_stack([inputs, start]), labels, classes, tunes_last=True)

    def decide(self, inputs: Floats) -> Floats:
        """Each row's number or class index; NaN where an input is NaN."""
        decisions = np.empty(len(inputs))
        _decide(self.frame, self.first, self.second, inputs, decisions)
        return self.level + self.unit * decisions

    def latent_values(self, inputs: Floats, labels: Floats) -> Floats:
        """The last input at which each row's loss is least; NaN where the label is none of the network's."""
        latent = np.empty(len(inputs))
        samples = np.column_stack([inputs, latent])
        _tune_latent(self.frame, self.first, self.second, samples, (labels - self.level) / self.unit, latent)
        return latent

    @classmethod
    def restore(cls, state: dict[str, Any], n_inputs: int, classes: int) -> Self:
        first = checked(state["first"], (n_inputs + 1, None), "NET1 weights")
        second = checked(state["second"], (first.shape[1] + n_inputs + 1, classes or 1), "NET1 weights")
        require(state["unit"] > 0, "NET1 weights")
        frame = checked(state["frame"], (FRAME_HEIGHT, n_inputs), "NET1 scales")
        return cls(frame, first, second, float(state["level"]), float(state["unit"]))


# Loops, not matrix products: BLAS rounds a row differently in batches of different sizes.
@kernel()
def _outputs(
    frame: Floats, first: Floats, second: Floats, sample: Floats, layer: Floats, outputs: Floats
) -> None:
    hidden = first.shape[1]
    for j in range(len(sample)):
        layer[hidden + j] = (
            min(max(sample[j], frame[FLOOR, j]), frame[CEILING, j]) - frame[MEAN, j]
        ) * frame[GAIN, j]
    layer[-1] = 1.0
    for unit in range(hidden):
        drive = 0.0
        for j in range(len(first)):
            drive += layer[hidden + j] * first[j, unit]
        layer[unit] = math.tanh(drive)
    for output in range(len(outputs)):
        outputs[output] = 0.0
        for unit in range(len(layer)):
            outputs[output] += layer[unit] * second[unit, output]


@kernel()
def _decide(frame: Floats, first: Floats, second: Floats, inputs: Floats, decisions: Floats) -> None:
    layer, outputs = np.empty(len(second)), np.empty(second.shape[1])
    for row in range(len(inputs)):
        _outputs(frame, first, second, inputs[row], layer, outputs)
        best = 0
        for output in range(len(outputs)):
            best = output if outputs[output] > outputs[best] else best
        decisions[row] = outputs[0] if len(outputs) == 1 else best
        for x in inputs[row]:
            decisions[row] = math.nan if math.isnan(x) else decisions[row]


@kernel()
def _tune_latent(
    frame: Floats, first: Floats, second: Floats, samples: Floats, labels: Floats, latent: Floats
) -> None:
    """Searches a grid, then finer ones around its best point."""
    layer, outputs = np.empty(len(second)), np.empty(second.shape[1])
    for row in range(len(samples)):
        label, step, best, lowest = labels[row], _LATENT_REACH / 6, math.nan, math.inf
        is_known = len(outputs) == 1 or 0 <= label < len(outputs)
        for level in range(8 if is_known else 0):
            centre, reach = (best, 1) if level else (0.0, 6)
            for place in range(-reach, reach + 1, 2 if level else 1):
                samples[row, -1] = value = centre + place * step
                _outputs(frame, first, second, samples[row], layer, outputs)
                if len(outputs) == 1:
                    loss = abs(outputs[0] - label) * abs(outputs[0] - label) / 2
                else:
                    odds = 0.0
                    for output in outputs:
                        odds += math.exp(output - outputs[int(label)])
                    loss = math.log(odds)
                loss += _LATENT_PULL * value * value / 2
                if loss < lowest:
                    best, lowest = value, loss
            step /= 2
        latent[row] = best

"""What a backtest hands to its user."""

import os
from pathlib import Path
from typing import Any

from streamcell.backtesting import wording
from streamcell.backtesting.assessment import Assessment
from streamcell.backtesting.findings import HOLD_LAST, LINEAR, MEAN, KeyFindings
from streamcell.stream.stored import replacing


class Backtest(Assessment):
    """`print` it for the figures. `summary()` has them as plain values."""

    def __repr__(self) -> str:
        return "\n".join(wording.figures(self))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model, for a live step to start from."""
        self.model().save(path)
        self.saved_as = os.fspath(path)

    def report(self, path: str | os.PathLike[str]) -> None:
        write_report([self], Path(path))

    def summary(self) -> dict[str, Any]:
        errors, kind, setting = self.errors, self.kind, self.setting
        rmse, late = errors.rmse, errors.late_rmse
        return setting.names | {
            "rows": setting.rows,
            "verdict": wording.verdict(self),
            "knows_nothing": self.knows_nothing,
            "rmse": rmse[kind],
            "hold_last_rmse": rmse[HOLD_LAST],
            "linear_rmse": rmse[LINEAR],
            "mean_rmse": rmse[MEAN],
            "second_half_rmse": late[kind],
            "second_half_hold_last_rmse": late[HOLD_LAST],
            "second_half_linear_rmse": late[LINEAR],
            "second_half_mean_rmse": late[MEAN],
            "mae": errors.mae[kind],
            "target_std": self.findings.label_deviation,
            "interval_coverage": self.findings.coverage,
            "scored": errors.scored,
            "type": kind,
            "target": self.target,
            "inputs": self.step.inputs,
            "effects": {each.name: each.figures() for each in self.effects},
            "keys": {key: self._figures_of(found) for key, found in self.findings.ranked()}
            if setting.key
            else None,
            "labels": self.labels,
            "qualities": self.meter.qualities,
            "unreadable_rows": setting.unreadable_rows,
            "notes": self.notes,
        }

    def _figures_of(self, found: KeyFindings) -> dict[str, Any]:
        scored = found.errors.scored
        rmse, late = (found.errors.rmse, found.errors.late_rmse) if scored else ({}, {})
        return {
            "rows": found.rows,
            "scored": scored,
            "rmse": rmse.get(self.kind),
            "hold_last_rmse": rmse.get(HOLD_LAST),
            "second_half_rmse": late.get(self.kind),
            "loses": found.loses if scored else None,
            "drift": found.drift,
            "drifting": found.is_drifting,
        }


def write_report(results: list[Backtest], path: Path) -> None:
    from streamcell.backtesting.report import page

    with replacing(path) as draft:
        draft.write_text(page(results), encoding="utf-8")

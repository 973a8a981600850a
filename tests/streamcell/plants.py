"""Tables to backtest."""

from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd

START = datetime(2026, 1, 5, tzinfo=UTC)


def plant(rows=6000):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.random((rows, 3)).round(5), columns=["a", "b", "idle"])
    frame["y"] = (np.sin(5 * frame.a) + 0.3 * frame.b + 0.02 * rng.normal(size=rows)).round(7)
    frame["when"] = [(START + timedelta(minutes=row)).isoformat() for row in range(rows)]
    return frame


def fleet():
    """Unit 3's labels are noise, and unit 11 has none."""
    frame = plant(1440).assign(unit=lambda frame: frame.index % 12)
    frame["y"] += frame.unit
    frame.loc[frame.unit == 3, "y"] = np.random.default_rng(1).normal(0, 0.1, 120)
    return frame.assign(y=frame.y.where((frame.unit != 11) & (frame.index // 12 % 4 == 0)))

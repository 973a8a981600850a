"""Writes pumps.csv: ten days of 40 like pumps, with a row an hour and a measured head twice a day.

Each pump has an offset of its own. P-17 begins to wear on the seventh day.
"""

from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np

START = datetime(2026, 5, 4, tzinfo=UTC)
PUMPS, HOURS = 40, 240
WORN, WEAR_BEGINS = 17, 144

rng = np.random.default_rng(0)
offsets = rng.normal(0, 1, PUMPS)
lines = ["time,unit,flow,speed,head"]
for hour in range(HOURS):
    for pump in range(PUMPS):
        flow, speed = rng.uniform(20, 80), rng.uniform(0.7, 1)
        wear = 0.03 * max(0, hour - WEAR_BEGINS) * (pump == WORN)
        head = 60 * speed**2 - 12 * np.tanh(flow / 50) ** 4 + offsets[pump] - wear + rng.normal(0, 0.2)
        measured = f"{head:.2f}" if (hour + pump) % 12 == 0 else ""
        lines.append(
            f"{(START + timedelta(hours=hour)).isoformat()},P-{pump:02},{flow:.1f},{speed:.3f},{measured}"
        )
Path("pumps.csv").write_text("\n".join(lines), encoding="utf-8")

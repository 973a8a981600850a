"""One reading of a worker, or of several: the metrics, and what the probes object to."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, Self

from prometheus_client import generate_latest
from prometheus_client.core import Metric as Family

from streamcell.monitoring.metrics import LABELS, LATENCY, METRICS, Series, is_cumulative


@dataclass
class Report:
    values: dict[Series, float] = field(default_factory=dict)
    stuck: list[str] = field(default_factory=list)
    """Why /healthz fails."""
    unready: list[str] = field(default_factory=list)
    """Why /readyz fails."""

    @classmethod
    def combined(cls, reports: Iterable["Report"]) -> Self:
        total = cls()
        values = defaultdict(list)
        for report in reports:
            total.stuck += report.stuck
            total.unready += report.unready
            for series, value in report.values.items():
                values[series].append(value)
        total.values = {series: METRICS[series[0]].combine(each) for series, each in values.items()}
        return total

    def counts(self) -> "Report":
        """What stays true of a worker after it has gone."""
        return Report({series: value for series, value in self.values.items() if is_cumulative(series)})

    def to_plain(self) -> dict[str, Any]:
        return vars(self) | {"values": list(self.values.items())}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> Self:
        return cls(
            {tuple(series): value for series, value in plain["values"]}, plain["stuck"], plain["unready"]
        )

    def exposition(self, pipeline: str) -> bytes:
        """In Prometheus's text format."""
        collector: Any = SimpleNamespace(collect=lambda: self._families(pipeline))
        return generate_latest(collector)

    def _families(self, pipeline: str) -> Iterator[Family]:
        families: dict[str, Family] = {}
        for (name, *label_values), value in self.values.items():
            prefix = "" if name.startswith("process_") else "streamcell_"
            if name.startswith(LATENCY):
                stem, kind, meaning = LATENCY, "histogram", METRICS[f"{LATENCY}_bucket"].meaning
            else:
                stem, meaning = name.removesuffix("_total"), METRICS[name].meaning
                kind = "gauge" if stem == name else "counter"
            if stem not in families:
                families[stem] = Family(prefix + stem, meaning, kind)
            labels = {"pipeline": pipeline, **dict(zip(LABELS[name], label_values, strict=True))}
            families[stem].add_sample(prefix + name, labels, value)
            if labels.get("le") == "+Inf":
                others = {label: labels[label] for label in labels if label != "le"}
                families[stem].add_sample(f"{prefix}{stem}_count", others, value)
        return iter(families.values())

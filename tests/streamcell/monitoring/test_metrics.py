import re
from pathlib import Path

import numpy as np
import pytest

from streamcell.monitoring.metrics import LATENCY, METRICS, read_flows
from streamcell.monitoring.report import Report
from streamcell.stream.errors import InputError
from tests.streamcell.monitoring.flows import flow_of, fuzzy, rbf, watched
from tests.streamcell.running import Metrics, samples


async def test_the_figures_are_those_of_the_records_written():
    flow = flow_of(fuzzy(), rbf())
    async with watched(flow) as endpoint:
        await flow.source.pour(samples(200))
        halfway = await endpoint.metrics()
        await flow.source.pour([*samples(200, 200), InputError("cut short"), {"a": "x", "b": 1}])
        metrics = await endpoint.metrics()

    sink = flow.steps[1].sink
    assert metrics("records_in_total") == metrics("latency_seconds_count") == 402
    assert metrics("latency_seconds_bucket", le="+Inf") == 402
    assert (metrics("records_out_total"), metrics("dead_letters_total")) == (2 * 401, 1)
    assert (metrics("lag_records"), metrics("tasks"), metrics("ready")) == (0, 1, 1)
    for quality in ("good", "warming_up", "bad_input"):
        written = sink.column("prediction_quality").count(quality)
        assert metrics("answers_total", step="prediction", quality=quality) == written > 0

    labels, served = (np.array(sink.column(name)[:400], float) for name in ("y", "prediction"))
    for name, expected in {
        "labels_scored_total": 200,
        "squared_error_total": ((labels - served)[200:] ** 2).sum(),
        "hold_last_squared_error_total": (np.diff(labels[199:]) ** 2).sum(),
    }.items():
        assert metrics(name, step="prediction") - halfway(name, step="prediction") == pytest.approx(expected)
    assert metrics("label_age_seconds", step="prediction") < 30
    for step in ("virtual", "prediction"):
        assert metrics("model_parts", step=step) >= 1
        assert metrics("state_bytes", step=step) > 1000


async def test_series_exist_from_the_start_and_keys_and_errors_add_none():
    flow = flow_of(rbf(), key="unit")
    unstarted = Metrics(Report(read_flows([flow])).exposition("plant").decode())
    async with watched(flow) as endpoint:
        await flow.source.pour([*samples(500, units=500), *(InputError(f"fault {n}") for n in range(500))])
        metrics = await endpoint.metrics()
    assert (metrics("keys"), metrics("dead_letters_total")) == (500, 500)
    assert {series for series in metrics.series if series[0].startswith("streamcell_")} == unstarted.series


def test_a_step_that_does_not_learn_has_no_label_age_to_alert_on():
    values = read_flows([flow_of(fuzzy(learn=False), rbf())])
    assert [series[2] for series in values if series[0] == "label_age_seconds"] == ["prediction"]


def test_a_field_name_stays_text_in_a_label():
    target = 'NOx "dry"\\\nµg/m³} 1'
    text = Report(read_flows([flow_of(rbf(target=target))])).exposition("plant").decode()
    assert Metrics(text)("labels_scored_total", target=target) == 0


def test_latency_counts_records_up_to_and_including_each_bound():
    flow = flow_of(rbf())
    for seconds, records in ((0.001, 10), (0.0011, 5), (99.0, 1)):
        flow.meter.observe_latency(seconds, records)
    metrics = Metrics(Report(read_flows([flow])).exposition("plant").decode())
    bounds = ("0.0005", "0.001", "0.0025", "10.0", "+Inf")
    assert [metrics("latency_seconds_bucket", le=bound) for bound in bounds] == [0, 10, 15, 15, 16]
    assert metrics("latency_seconds_sum") == pytest.approx(99.0155)


def test_workers_combine_by_what_each_metric_means():
    names = (
        "records_in_total",
        "ready",
        "commit_age_seconds",
        "camera_frame_age_seconds",
        "camera_connected",
    )
    owner = Report({(name, "f"): value for name, value in zip(names, (7, 1, 3, 0.1, 1), strict=True)})
    starting = Report({(name, "f"): value for name, value in zip(names, (2, 0, 0, 900, 0), strict=True)})
    assert list(Report.combined([owner, starting]).values.values()) == [9, 0, 3, 0.1, 1]
    assert owner.counts().values == {("records_in_total", "f"): 7}


def test_the_manual_lists_every_metric_and_no_other():
    manual = (Path(__file__).parents[3] / "docs/operations.md").read_text()
    section = manual.partition("## Metrics")[2].partition("\n## ")[0]
    first_cells = "".join(re.findall(r"^\|([^|]*)\|", section, re.MULTILINE))
    assert set(re.findall(r"`(\w+)`", first_cells)) == {
        LATENCY if LATENCY in name else name for name in METRICS
    }

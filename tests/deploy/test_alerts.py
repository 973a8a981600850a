"""Runs the alert rules in promtool, on a healthy pipeline with one thing wrong at a time."""

import json
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from streamcell.monitoring.metrics import LABELS
from tests.tools import need

ROOT = Path(__file__).parents[2]
RULES = ROOT / "deploy/prometheus/alerts.yml"
ALERTS = [rule for group in yaml.safe_load(RULES.read_text())["groups"] for rule in group["rules"]]

# Each series as "start+step a minute". A name may be followed by the value of its own label.
HEALTHY = {
    "up": "1+0",
    "uptime_seconds": "0+60",
    "workers": "1+0",
    "worker_restarts_total": "0+0",
    "stuck": "0+0",
    "ready": "1+0",
    "broker_connected": "1+0",
    "tasks": "1+0",
    "rebalances_total": "1+0",
    "records_in_total": "0+600",
    "dead_letters_total": "0+1",
    "commits_total": "0+60",
    "lag_records": "5+0",
    "answers_total good": "0+590",
    "answers_total bad_input": "0+10",
    "answers_total suspect": "0+0.1",
    "drifting_keys": "0+0",
    "labels_total learned": "0+10",
    "labels_total unmatched": "0+1",
    "labels_scored_total": "0+10",
    "squared_error_total": "0+10",
    "hold_last_squared_error_total": "0+40",
    "label_age_seconds": "5+0",
    "camera_frame_age_seconds": "0.03+0",
    "camera_state": "0+0",
    "camera_frames_total": "0+1800",
    "camera_dropped_frames_total": "0+20",
    "camera_damaged_frames_total": "0+0",
}
STILL = {"records_in_total": "9+0", "dead_letters_total": "0+0", "commits_total": "3+0"}
# What is wrong, the minute at which to look, and the only alert that may fire.
CASES = {
    "healthy": ({}, 70, None),
    "an idle topic, at first": (STILL | {"lag_records": "0+0"}, 20, None),
    "a backlog that shrinks": ({"lag_records": "90000-500"}, 30, None),
    "a standby, or a file that has ended": (
        STILL | {"lag_records": "0+0", "tasks": "0+0", "camera_frame_age_seconds": "0+60"},
        70,
        None,
    ),
    "too few labels to judge": ({"squared_error_total": "0+99", "labels_scored_total": "0+0.1"}, 70, None),
    "many workers rolled once": ({"workers": "8+0", "rebalances_total": "0+3"}, 30, None),
    "no answer": ({"up": "0+0"}, 3, "Down"),
    "no target at all": ({"up": None}, 3, "Down"),
    "one of several pipelines vanishes": ({"ready": "1 1 1 stale _"}, 12, "PipelineGone"),
    "all vanish": ({"ready": "1 1 1 stale _", "up": "0+0"}, 12, "Down"),
    "a wedged step": ({"stuck": "1+0"}, 2, "Stuck"),
    "an outage": (STILL | {"broker_connected": "0+0", "ready": "0+0"}, 20, "BrokerUnreachable"),
    "an endless restore": ({"ready": "0+0"}, 11, "NotReady"),
    "a sink that takes nothing": (STILL, 8, "Stalled"),
    "commits that hang": ({"commits_total": "3+0"}, 5, "NotCommitting"),
    "too slow": ({"lag_records": "1000+100"}, 15, "FallingBehind"),
    "an idle topic, for long": (STILL | {"lag_records": "0+0"}, 40, "NoInput"),
    "unusable records": ({"dead_letters_total": "0+30"}, 15, "DeadLetters"),
    "dying workers": ({"worker_restarts_total": "0+1"}, 5, "Restarting"),
    "a dying command": ({"uptime_seconds": "50 9 50 9 50 9+0"}, 7, "Restarting"),
    "moving tasks": ({"rebalances_total": "0+1"}, 25, "Rebalancing"),
    "a poor model": ({"squared_error_total": "0+90"}, 40, "WorseThanHoldLast"),
    "a dead sensor": ({"answers_total good": "0+1"}, 20, "PoorQuality"),
    "a frozen transmitter": ({"answers_total suspect": "0+200"}, 40, "SuspectValues"),
    "a fouling pump": ({"drifting_keys": "1+0"}, 65, "UnitDrifting"),
    "a silent lab": ({"label_age_seconds": "90000+60"}, 5, "LabelsStopped"),
    "a lab in another zone": ({"labels_total learned": "0+0"}, 25, "LabelsUnmatched"),
    "a dark camera": ({"camera_frame_age_seconds": "0+60"}, 4, "CameraDown"),
    "a knocked camera": ({"camera_state": "1+0"}, 2, "CameraFault"),
    "an overloaded camera": ({"camera_dropped_frames_total": "0+900"}, 15, "CameraDropping"),
}


def input_series(name, values):
    name, _, own = name.partition(" ")
    labels = {"job": "streamcell", "instance": "host"}
    if name != "up":
        labels |= {
            label: own if label in ("quality", "outcome") else "x" for label in ("pipeline", *LABELS[name])
        }
        name = f"streamcell_{name}"
    selector = ",".join(f'{label}="{value}"' for label, value in labels.items())
    return {"series": f"{name}{{{selector}}}", "values": f"{values}x80"}


def test_each_fault_fires_its_own_alert_and_no_other(tmp_path):
    tests = [
        {
            "name": title,
            "interval": "1m",
            "input_series": [input_series(*pair) for pair in (HEALTHY | faults).items() if pair[1]],
            "promql_expr_test": [
                {
                    "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                    "eval_time": f"{minute}m",
                    "exp_samples": [{"labels": f'{{alertname="Streamcell{alert}"}}', "value": 1}]
                    if alert
                    else [],
                }
            ],
        }
        for title, (faults, minute, alert) in CASES.items()
    ]
    path = tmp_path / "tests.yml"
    path.write_text(json.dumps({"rule_files": [str(RULES)], "evaluation_interval": "1m", "tests": tests}))
    result = subprocess.run([need("promtool"), "test", "rules", path], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_prometheus_configuration_is_valid():
    subprocess.run([need("promtool"), "check", "config", RULES.with_name("prometheus.yml")], check=True)


@pytest.mark.parametrize("rule", ALERTS, ids=lambda rule: rule["alert"])
def test_an_alert_has_a_case_and_a_runbook_entry(rule):
    assert rule["alert"] in {f"Streamcell{alert}" for *_, alert in CASES.values()}
    page, _, anchor = rule["annotations"]["runbook"].partition("#")
    assert anchor == rule["alert"].lower()
    assert re.search(rf"^## {rule['alert']}\n\n\w", (ROOT / page).read_text(), re.MULTILINE)

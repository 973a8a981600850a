"""A real Prometheus scrapes the live demo."""

import json
import re
import subprocess
from pathlib import Path

import aiohttp
import yaml

from tests.kafka.broker import free_ports
from tests.kafka.clients import eventually
from tests.streamcell.running import Command
from tests.tools import need

DEPLOY = Path(__file__).parents[2] / "deploy"
VARIABLES = {"$pipeline": "demo", "$flow": ".+", "$__rate_interval": "1m", "$window": "1m"}


async def test_the_metrics_pass_promtool_and_every_dashboard_query_returns_data(tmp_path):
    prometheus, promtool = need("prometheus"), need("promtool")
    demo_port, port = free_ports(2)
    settings = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())
    settings["global"] = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
    settings["rule_files"] = [str(DEPLOY / "prometheus" / name) for name in settings["rule_files"]]
    settings["scrape_configs"][0]["static_configs"] = [{"targets": [f"127.0.0.1:{demo_port}"]}]
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(settings))
    dashboard = json.loads((DEPLOY / "grafana/dashboard.json").read_text())

    async def ask(path, **parameters):
        async with aiohttp.request(
            "GET", f"http://127.0.0.1:{port}/api/v1/{path}", params=parameters
        ) as response:
            answer = await response.json()
        assert answer["status"] == "success", (parameters, answer)
        return answer["data"]

    async def numbers(query):
        for name, value in VARIABLES.items():
            query = query.replace(name, value)
        return [
            row["value"][1] for row in (await ask("query", query=query))["result"] if row["value"][1] != "NaN"
        ]

    with (
        Command(
            f"--web.listen-address=127.0.0.1:{port}",
            program=[prometheus, "--config.file=prometheus.yml", "--storage.tsdb.path=data"],
            cwd=tmp_path,
        ) as server,
        Command("demo", "--live", "--port", demo_port) as demo,
    ):
        await demo.ready()
        await server.says("Server is ready")
        text = (await demo.get("/metrics"))[1]
        subprocess.run([promtool, "check", "metrics"], input=text, text=True, check=True)  # noqa: ASYNC221

        await eventually(lambda: numbers("min(increase(streamcell_labels_scored_total[1m])) > 5"))
        queries = [target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", ())]
        assert len(queries) > 30
        assert [query for query in queries if not await numbers(query)] == []
        for variable in dashboard["templating"]["list"]:
            if variable["type"] == "query":
                selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
                assert await numbers(f"count({selector} unless on ({label}) vector(0))")

        rules = [rule for group in (await ask("rules"))["groups"] for rule in group["rules"]]
        assert {rule["health"] for rule in rules} == {"ok"}
        assert "firing" not in {rule["state"] for rule in rules}
        for selector in {
            found for rule in rules for found in re.findall(r"streamcell_\w+(?:{.*?})?", rule["query"])
        }:
            assert await numbers(selector), selector

"""The formats through the command line, on a broker."""

import asyncio
import json

import pytest

from streamcell import load_pipeline
from streamcell.cli import main
from streamcell.connectors.kafka.publish import publish
from streamcell.connectors.kafka.settings import Kafka
from tests.kafka.clients import messages


def command(capsys, *arguments):
    with pytest.raises(SystemExit) as stopped:
        main(list(map(str, arguments)))
    output = capsys.readouterr()
    assert stopped.value.code == 0, output.err
    return output.out


def config(folder, name, brokers, registry, source, sink):
    (path := folder / "plant.toml").write_text(f"""
        name = "{name}"
        kafka = {{ brokers = {brokers}, schema_registry = {{ url = "{registry.url}" }} }}
        [flows.f]
        source = {{ type = "kafka", topic = "{name}", format = "{source}" }}
        [[flows.f.steps]]
        type = "compute"
        fields = {{ ratio = "fuel / air" }}
        sink = {{ type = "kafka", topic = "{name}-out", format = {sink}, rename = {{ ratio = "r" }} }}
    """)
    return path


@pytest.mark.parametrize(("source", "sink"), [("avro", "protobuf"), ("json-schema", "avro")])
def test_a_table_is_fed_checked_run_through_an_outage_and_tailed(
    capsys, tmp_path, name, brokers, registry, source, sink
):
    path = config(tmp_path, name, brokers, registry, source, f'{{ type = "{sink}", id_in = "header" }}')
    (tmp_path / "t.csv").write_text("fuel,air\n8,2\n9,0\n")
    command(capsys, "feed", tmp_path / "t.csv", "--topic", name, "--format", source, "--config", path)
    assert '"r":4.0' in command(capsys, "check", path)

    async def run():
        registry.outage, before, stop = 503, len(registry.requests), asyncio.Event()
        pipeline = load_pipeline(path)
        running = asyncio.create_task(pipeline.run(stop))
        while len(registry.requests) < before + 3 and not running.done():
            await asyncio.sleep(0.01)
        registry.outage = None
        await messages(brokers, f"{name}-out", at_least=2)
        stop.set()
        await running
        return pipeline.flows[0].meter

    assert asyncio.run(run()).dead_letters == 0
    tail = ["tail", f"{name}-out", "--no-follow", "--brokers", ",".join(brokers)]
    found = list(map(json.loads, command(capsys, *tail, "--registry", registry.url).splitlines()))
    assert [(record["r"], record["ratio_quality"]) for record in found] == [(4, "good"), (None, "bad_input")]
    assert "give --registry" in command(capsys, *tail)


def test_line_protocol_brings_its_own_time(capsys, tmp_path, name, brokers, registry):
    async def send():
        async with publish(Kafka(brokers=brokers), name) as publisher:
            await publisher.send(
                [None], [b"kiln fuel=8,air=2 1747202400000000000\nkiln fuel=9,air=3 1747202460000000000"]
            )

    asyncio.run(send())
    shown = command(capsys, "check", config(tmp_path, name, brokers, registry, "influx", '"json"'))
    assert '"_time":1747202460000,"r":3.0' in shown
    assert (
        command(capsys, "tail", name, "--no-follow", "--brokers", ",".join(brokers)).count(
            '"measurement":"kiln"'
        )
        == 2
    )
    with pytest.raises(
        AssertionError, match='line protocol, as Telegraf sends it; set the source\'s format = "influx"'
    ):
        command(capsys, "check", config(tmp_path, name, brokers, registry, "json", '"json"'))


def test_check_tries_a_sinks_subject_and_registers_nothing(capsys, tmp_path, name, brokers, registry):
    path = config(tmp_path, name, brokers, registry, "json", '"avro"')
    command(capsys, "check", path)
    assert not registry.subjects
    registry.answer("POST", f"/subjects/{name}-out-value/versions", {}, {"schema": '"string"'})
    with pytest.raises(AssertionError, match="a schema of another program's"):
        command(capsys, "check", path)

"""`check`, `tail`, `replay` and `state`."""

import asyncio
import json

import orjson
import pytest

from streamcell import LocalRBF, load_pipeline
from streamcell.cli import main
from tests.kafka.broker import free_ports
from tests.kafka.clients import admin_client, messages, produce, records, running
from tests.streamcell.running import kafka_config, samples


@pytest.fixture
def command(capsys):
    """Gives the exit status and all that was printed."""

    def run(arguments):
        with pytest.raises(SystemExit) as end:
            main(arguments)
        return end.value.code, "".join(capsys.readouterr())

    return lambda *arguments: asyncio.to_thread(run, list(map(str, arguments)))


async def run_until(config, brokers, name, count):
    async with running(load_pipeline(config)):
        return await records(brokers, f"{name}-out", count, seconds=200)


async def test_check_shows_the_first_results_and_writes_nothing(command, tmp_path, brokers, name, caplog):
    labels = f'labels = {{ type = "kafka", topic = "{name}-lab", id = "a" }}'
    config = kafka_config(tmp_path, brokers, name, flow=labels)
    status, printed = await command("check", config)
    assert status == 0
    assert f"a run would create {name}-in, {name}-lab, {name}-out" in printed
    await produce(brokers, f"{name}-in", [*samples(120, units=40), b"torn"])
    status, printed = await command("check", config, "--records", 1)
    assert status == 0
    assert f"step prediction -> {name}-out: 120 record(s)" in printed
    assert f'"_id":"{name}-in:0:0"' in printed
    assert "dead letters" in printed
    assert 'set key = "unit"' in caplog.text
    async with admin_client(brokers) as admin:
        assert [topic for topic in await admin.list_topics() if name in topic] == [f"{name}-in"]


async def test_check_goes_on_from_stored_state_and_refuses_what_does_not_fit(
    command, tmp_path, brokers, name
):
    config = kafka_config(tmp_path, brokers, name)
    await produce(brokers, f"{name}-in", samples(100))
    await run_until(config, brokers, name, 100)
    await produce(brokers, f"{name}-in", samples(1, first=30))
    status, printed = await command("check", config)
    assert (status, "has 1 model(s)" in printed, '"prediction_quality":"good"' in printed) == (0, True, True)
    config.write_text(config.read_text().replace('["a", "b"]', '["a"]'))
    assert (await command("check", config))[0] == 0
    config.write_text(config.read_text().replace('target = "y"', 'target = "b"'))
    status, printed = await command("check", config)
    assert status == 1
    assert "had target ['y'] and now has ['b']" in printed


async def test_check_names_the_wrong_format(command, tmp_path, brokers, name):
    await produce(brokers, f"{name}-in", map(orjson.dumps, samples(3)))
    status, printed = await command("check", kafka_config(tmp_path, brokers, name))
    assert status == 1
    assert 'format = "json"' in printed


async def test_a_broker_that_is_not_there_is_one_line(command, name):
    (port,) = free_ports(1)
    status, printed = await command("tail", name, "--brokers", f"127.0.0.1:{port}")
    assert status == 1
    assert printed.startswith(f"streamcell: cannot connect to Kafka at 127.0.0.1:{port}: ")
    assert printed.count("\n") == 1


async def test_tail_decodes_both_formats_and_creates_no_topic(command, brokers, name):
    options = ("tail", name, "--brokers", brokers[0])
    assert await command(*options) == (1, f"streamcell: there is no topic {name!r}\n")
    await produce(brokers, name, [{"x": 0}, {"x": 1, "data": b"abc"}, b'{"x": "\\u001b[2J"}', b"\xc1"])
    _, printed = await command(*options, "--no-follow", "--last", 3)
    first, second, third = map(json.loads, printed.splitlines())
    assert (first, second) == ({"x": 1, "data": "<3 bytes>"}, {"x": "\x1b[2J"})
    assert "unreadable" in third
    assert "\x1b" not in printed
    assert await command(*options, "--from-start", "--count", 2, "--binary") == (
        0,
        '{"x":0}\n{"x":1,"data":"YWJj"}\n',
    )


async def test_replay_sends_each_dead_letter_back_once(command, tmp_path, brokers, name):
    config = kafka_config(tmp_path, brokers, name)
    clashing = [record | {"prediction": 1} for record in samples(2)]
    await produce(brokers, f"{name}-in", [*samples(3), *clashing], key="unit")
    await produce(brokers, f"{name}-in", [None])
    async with running(load_pipeline(config)):
        await records(brokers, f"{name}.main.dead", 3, seconds=200)
    assert await command("replay", config, "main") == (
        0,
        f"2 sent to {name}-in\n1 left, having no original\n",
    )
    assert await command("replay", config, "main") == (0, "There are no new dead letters.\n")
    held = [
        (message.key, message.value, message.timestamp) for message in await messages(brokers, f"{name}-in")
    ]
    assert held[6:] == held[3:5]


async def test_a_model_goes_out_to_a_file_and_in_under_another_key(command, tmp_path, brokers, name):
    config, file = kafka_config(tmp_path, brokers, name, flow='key = "unit"'), tmp_path / "u0.model"
    await produce(brokers, f"{name}-in", samples(200, units=2))
    await run_until(config, brokers, name, 200)
    _, printed = await command("state", "list", config, "--keys")
    assert all(
        part in printed for part in ("step prediction: 2 model(s)", "'u1':", f"{name}-in:0: next is 200")
    )

    model = ("--step", "prediction", "--key")
    assert (await command("state", "export", config, "main", file, *model, "u0"))[0] == 0
    assert "--overwrite" in (await command("state", "export", config, "main", file, *model, "u0"))[1]
    assert "--yes" in (await command("state", "import", config, "main", file, *model, "new"))[1]
    assert (await command("state", "import", config, "main", file, *model, "new", "--yes"))[0] == 0
    assert (await command("state", "reset", config, "main", "--key", "u1", "--yes"))[0] == 0

    await produce(brokers, f"{name}-in", [{"unit": unit, "a": 0.4, "b": 0.6} for unit in ("u0", "new", "u1")])
    original, copy, forgotten = (
        row["prediction"] for row in (await run_until(config, brokers, name, 203))[200:]
    )
    assert original == LocalRBF.load(file).predict_one({"a": 0.4, "b": 0.6})
    # Another unit does not get the quick part of this one's offset.
    assert copy == pytest.approx(original, abs=0.005)
    assert forgotten is None


async def test_a_replaced_file_stops_its_flow_and_skip_keeps_the_model(command, tmp_path):
    config, table = tmp_path / "files.toml", tmp_path / "in.jsonl"
    config.write_text("""
        name = "files"
        state_dir = "state"
        [flows.main]
        source = { type = "file", path = "in.jsonl" }
        steps = [{ type = "rbf", inputs = ["a", "b"], target = "y", sink = { type = "file", path = "out.jsonl" } }]
    """)
    for rows in (20, 100):
        table.write_bytes(b"\n".join(map(orjson.dumps, samples(rows))))
        await load_pipeline(config).run()
    assert await command("state", "skip", config, "main") == (0, "There is nothing to skip.\n")
    table.write_bytes(b"\n".join(map(orjson.dumps, samples(5, first=40))))
    assert "state skip" in (await command("check", config))[1]
    assert "is gone" in (await command("state", "skip", config, "main"))[1]
    await load_pipeline(config).run()
    outputs = list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))
    assert len(outputs) == 105
    assert outputs[100]["prediction"] == pytest.approx(outputs[100]["y"], abs=0.05)

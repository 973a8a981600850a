import asyncio
import io
import json
import signal
import sys

import av
import msgpack
import numpy as np
import pytest
from PIL import Image

from streamcell.cli import main
from streamcell.connectors.tables import Table
from tests.kafka.clients import create_topic, messages


def feed(capsys, *arguments):
    with pytest.raises(SystemExit) as stopped:
        main(["feed", *map(str, arguments)])
    output = capsys.readouterr()
    return stopped.value.code, output.out + output.err


@pytest.fixture
def table(tmp_path):
    path = tmp_path / "t.csv"
    path.write_text("Unit ;x\n" + "".join(f"{row % 5};{row / 7}\n" for row in range(50)).replace(".", ","))
    return path


@pytest.fixture
def to(brokers, name):
    return ["--topic", name, "--brokers", ",".join(brokers)]


@pytest.mark.parametrize(("form", "load"), [("msgpack", msgpack.unpackb), ("json", json.loads)])
def test_a_topic_gets_the_values_that_a_file_flow_gets(capsys, table, to, brokers, name, form, load):
    assert feed(capsys, table, *to, "--format", form) == (0, f"Sent 50 rows to {name}.\n")
    sent = [load(message.value) for message in asyncio.run(messages(brokers, name))]
    assert (
        sent
        == next(Table(table).pieces()).records()
        == [{"Unit": row % 5, "x": row / 7} for row in range(50)]
    )


def test_keys_keep_their_order_and_a_bad_row_is_reported(capsys, table, to, brokers, name):
    asyncio.run(create_topic(brokers, name, partitions=3))
    table.write_text(table.read_text() + "torn\n")
    code, output = feed(capsys, table, *to, "--key", "unit")
    assert code == 1
    assert "Sent 50 rows" in output
    assert "1 row could not be sent; the first: line 52 of t.csv has 1 cell" in output
    sent = asyncio.run(messages(brokers, name))
    assert len({message.partition for message in sent}) > 1
    assert [msgpack.unpackb(m.value)["x"] for m in sent if m.key == b"3"] == [
        row / 7 for row in range(3, 50, 5)
    ]


def test_a_video_goes_as_jpeg_frames(capsys, tmp_path, to, brokers, name):
    with av.open(tmp_path / "v.mp4", "w") as container:
        stream = container.add_stream("mpeg4", rate=10, width=64, height=48)
        for grey in (30, 120, 210):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((48, 64, 3), grey, np.uint8))))
        container.mux(stream.encode())
    assert feed(capsys, tmp_path / "v.mp4", *to) == (0, f"Sent 3 frames to {name}.\n")
    frames = [Image.open(io.BytesIO(message.value)) for message in asyncio.run(messages(brokers, name))]
    assert {(frame.format, frame.size) for frame in frames} == {("JPEG", (64, 48))}
    assert [np.mean(frame) for frame in frames] == pytest.approx([30, 120, 210], abs=4)


async def test_a_loop_keeps_its_rate_and_ends_with_a_true_count(table, to, brokers, name):
    command = [sys.executable, "-m", "streamcell", "feed", table, *to, "--loop", "--rate", "200"]
    process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    try:
        await messages(brokers, name, at_least=120)
    finally:
        process.send_signal(signal.SIGINT)
        output, _ = await process.communicate()
    sent = await messages(brokers, name)
    assert (process.returncode, output.decode()) == (0, f"Sent {len(sent):,} rows to {name}.\n")
    assert [msgpack.unpackb(message.value)["x"] for message in sent] == [
        row % 50 / 7 for row in range(len(sent))
    ]
    assert sent[-1].timestamp - sent[0].timestamp > 0.5 * 1000 * len(sent) / 200


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("a,b\n1,2\n", ["--key", "c"], "no column 'c'; its columns are a, b"),
        ("a,b\n1,2\n", ["--rate", "0"], "--rate must be above 0"),
        ("a,b\n", [], "has no rows"),
        ("a,b\n1,2\n", ["--format", "avro"], "--format avro needs --registry URL"),
        ("a,b\n1,2\n", ["--format", "influx"], "can be read, but not written"),
        ("a;b\n1.234;2\n", [], "set --decimal"),
    ],
)
def test_mistakes_get_one_line_and_make_no_topic(capsys, table, to, brokers, name, content, options, message):
    table.write_text(content)
    code, output = feed(capsys, table, *to, *options)
    assert (code, output.count("\n")) == (1, 1)
    assert message in output
    assert asyncio.run(messages(brokers, name)) == []

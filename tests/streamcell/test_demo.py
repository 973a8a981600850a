import re
import signal

from streamcell.demo import plant
from streamcell.demo.summary import FRAMES, SAMPLES
from tests.streamcell.running import Command


async def test_the_demo_ends_with_its_figures_and_leaves_no_files(tmp_path):
    with Command("demo", cwd=tmp_path, env={"TMPDIR": str(tmp_path), "COLUMNS": "100"}) as demo:
        assert await demo.exit_status() == 0
        text = demo.log
    assert f"{SAMPLES:,} samples in" in text
    assert f"{FRAMES} frames of 640x360 in" in text
    garbled = sum("unit" not in record for record in plant.samples(0, SAMPLES))
    assert re.search(rf"\b{garbled}\s+garbled", text)
    for model in ("Fuzzy soft sensor", "Local RBF network"):
        ours, held = map(float, re.search(rf"{model} +\w+ +[\d,]+ +([\d.]+) +([\d.]+)", text).groups())
        # No model can do better than the labels' own noise.
        assert 0.5 <= ours < 0.7 * held
    assert re.search(r"If .* is ", text)
    assert len(re.findall("[\u2801-\u28ff]", text)) > 200
    assert not any(tmp_path.iterdir())


async def test_the_live_demo_prints_its_address_and_goes_on_until_interrupted():
    with Command("demo", "--live", "--port", 0) as demo:
        await demo.ready()
        assert (await demo.says(r"The live page is at (\S+)"))[1] == f"{demo.address}/"
        assert "<title>streamcell</title>" in (await demo.get("/"))[1]
        frames = (await demo.metrics())("camera_frames_total")
        await demo.reaches("camera_frames_total", frames + 3)
        with Command("demo", "--live", "--port", demo.address.rpartition(":")[2]) as second:
            assert await second.exit_status() == 1
            assert second.log.endswith("(address already in use); choose another with --port\n")
        assert await demo.stopped(signal.SIGINT) == 0
        assert "Traceback" not in demo.log

import asyncio
import base64
import io
import struct
import tracemalloc
import zlib

import msgpack
import numpy as np
import orjson
import pytest
from PIL import Image

from streamcell.connectors.codecs import encode
from streamcell.connectors.kafka.settings import Kafka
from streamcell.connectors.kafka.sink import KafkaSink
from streamcell.connectors.kafka.source import KafkaSource
from streamcell.connectors.memory import MemorySink, MemorySource
from streamcell.operators.cellular.density import densities
from streamcell.operators.cellular.model import SOCeNN
from streamcell.operators.cellular.operator import EdgeStep
from streamcell.operators.soft_sensor.rbf import RBFStep
from streamcell.pictures.bitmap import Bitmap
from streamcell.pictures.edge_maps import edges_as_bits, edges_as_png, read_edges, strength_as_image
from streamcell.pictures.picture import Still
from streamcell.pipeline import Pipeline
from streamcell.stream.contracts import Operator
from streamcell.stream.errors import InputError
from streamcell.stream.flow import Flow, Step
from tests.connectors.video.clips import edge_flow, edge_records, image_file, results, run, scene
from tests.kafka.clients import create_topic, eventually, messages, produce, records, running

PICTURE = scene(0, 97, 65)
PNG = image_file(PICTURE)
KAFKA_LIMIT = 1_048_588


@pytest.fixture(scope="module")
def model():
    return SOCeNN.load()


async def edge_record(record=None, **step):
    (result,) = await edge_records(MemorySource([record or {"image": PNG}]), **step)
    return result


def declaring(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


async def test_each_encoding_holds_what_the_network_gives(model):
    edges = model.edges(PICTURE)
    png, bits, strength = [await edge_record(encoding=name) for name in ("png", "bits", "strength")]
    assert Image.open(io.BytesIO(png["data"])).mode == "1"
    assert np.array_equal(Image.open(io.BytesIO(png["data"])), edges)
    assert zlib.decompress(bits["data"]) == np.packbits(edges).tobytes()
    assert np.array_equal(Image.open(io.BytesIO(strength["data"])), model.strength(PICTURE))
    for record in (png, bits):
        assert np.array_equal(read_edges(orjson.loads(encode([record], "json")[0][0])), edges * 255)
    assert png["density"] == strength["density"] == edges.mean() > 0


async def test_the_network_and_the_threshold_are_the_steps_own(tmp_path, model):
    noisy = np.random.default_rng(0).integers(0, 99, PICTURE.shape, np.uint8) + PICTURE // 2
    SOCeNN.load("accurate").save(tmp_path / "own.socenn")
    record = await edge_record({"image": image_file(noisy)}, network=tmp_path / "own.socenn", threshold=0.05)
    assert np.array_equal(read_edges(record) > 0, SOCeNN.load("accurate").edges(noisy, 0.05))
    assert not np.array_equal(read_edges(record) > 0, model.edges(noisy))


async def test_a_region_and_its_grid(model):
    record = await edge_record(region=(3, 1, 90, 60), grid=(2, 3))
    edges = model.edges(PICTURE[1:61, 3:93])
    assert np.array_equal(read_edges(record) > 0, edges)
    assert [record[f"region_{name}"] for name in ("x", "y", "width", "height")] == [3, 1, 90, 60]
    cells = [[record[f"density_{row}_{column}"] for column in range(3)] for row in range(2)]
    assert cells == pytest.approx(edges.reshape(2, 30, 3, 30).mean(axis=(1, 3)))


@pytest.mark.parametrize("width", [2, 10, 64, 301])
def test_densities_and_encodings_of_a_map_at_any_width(width):
    edges = np.random.default_rng(0).random((1200, width)) < np.linspace(0.1, 1, width)
    whole, cells = densities(bitmap := Bitmap.of(edges), 3, 2)
    halves = [half.mean() for rows in np.split(edges, 3) for half in np.split(rows, [width // 2], axis=1)]
    assert [whole, *cells] == pytest.approx([edges.mean(), *halves])
    for encoding, data in {"png": edges_as_png(bitmap), "bits": edges_as_bits(bitmap)}.items():
        record = {"encoding": encoding, "data": data, "width": width, "height": 1200}
        assert np.array_equal(read_edges(record) > 0, edges)


async def test_a_one_pixel_picture_has_no_density_in_its_empty_cells():
    record = await edge_record({"image": image_file(PICTURE[:1, :1])}, scale=0.1)
    assert (record["width"], record["density"], record["density_0_0"]) == (1, 0, None)


def test_every_encoding_of_4k_noise_fits_the_default_limit_even_as_json(model):
    # Blocks of the network's own grain give the most edges that it can draw.
    noise = np.random.default_rng(0).integers(0, 256, (2160, 3840), np.uint8)
    edges = model.edges(noise[:540, :960].repeat(4, 0).repeat(4, 1), 0.01, contrast="off")
    assert edges.mean() > 0.1
    edges = Bitmap.of(edges)
    for data in (edges_as_png(edges), edges_as_bits(edges), strength_as_image(noise, EdgeStep().max_bytes)):
        assert len(base64.b64encode(data)) < KAFKA_LIMIT - 10_000
    assert Image.open(io.BytesIO(data)).size == (3840, 2160)


def with_orientation(pixels, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return image_file(np.ascontiguousarray(pixels), "JPEG", quality=100, subsampling=0, exif=exif)


def hidden_under_alpha():
    rgba = np.dstack([PICTURE, np.full(PICTURE.shape[:2], 255, np.uint8)])
    rgba[:4, :4] = 255, 0, 0, 0
    return image_file(rgba)


@pytest.mark.parametrize(
    "data",
    [
        lambda: with_orientation(PICTURE[:, ::-1], 2),
        lambda: with_orientation(PICTURE[::-1, ::-1], 3),
        lambda: with_orientation(np.rot90(PICTURE), 6),
        lambda: with_orientation(np.rot90(PICTURE, -1), 8),
        lambda: image_file(Image.fromarray(PICTURE).convert("CMYK"), "JPEG", quality=100),
        lambda: image_file(PICTURE, "JPEG", quality=100, subsampling=0, progressive=True),
        lambda: image_file(Image.fromarray(PICTURE).quantize()),
        lambda: image_file(np.rot90(PICTURE), "TIFF", tiffinfo={0x0112: 6}),
        lambda: image_file(PICTURE, "WEBP", lossless=True),
    ],
)
def test_stills_are_read_upright_and_in_their_true_colours(data):
    assert np.abs(Still(data()).pixels().astype(int) - PICTURE).max() < 8


@pytest.mark.parametrize("form", ["PNG", "TIFF", "PPM"])
def test_sixteen_bits_are_kept(form):
    grey = PICTURE[..., 0].astype(np.uint16) * 16 + 3
    assert np.array_equal(Still(image_file(grey, form)).pixels(), grey)


def test_what_alpha_hides_stays_hidden():
    pixels = Still(hidden_under_alpha()).pixels()
    assert (pixels[:4, :4] == 128).all()
    assert np.array_equal(pixels[4:], PICTURE[4:])


@pytest.mark.parametrize("size", [(8193, 10), (8000, 8000), (10_000, 10_000), (2**31 - 1, 2**31 - 1)])
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_huge_picture_is_refused_by_its_header(size):
    with pytest.raises(InputError, match=r"too large.*8K"):
        Still(declaring(*size)).pixels()


@pytest.mark.parametrize(
    ("record", "step"),
    [
        ({"image": PNG}, {}),
        ({"image": base64.encodebytes(PNG).decode()}, {}),
        ({"image": "data:image/png;base64," + base64.b64encode(PNG).decode()}, {}),
        ({"jpg": PNG, "blob": b"other"}, {}),
        ({"data": base64.b64encode(PNG).decode()}, {}),
        ({"frame": PNG}, {}),
        ({"left": image_file(scene(9)), "right": PNG}, {"field": "right"}),
    ],
)
async def test_the_picture_is_found_and_does_not_go_on(model, record, step):
    result = await edge_record(record | {"unit": 7}, grid=(1, 1), **step)
    assert np.array_equal(read_edges(result) > 0, model.edges(PICTURE))
    wanted = {"_id", "_time", "unit", "source", "frame", "width", "height", "density", "encoding", "data"}
    assert result.keys() == wanted | {"camera_state"}
    assert result["frame"] == 0


async def test_the_inputs_own_fields_are_kept():
    record = await edge_record({"image": PNG, "frame": 5000, "width": 1, "source": "cam-7"})
    assert (record["frame"], record["width"], record["source"]) == (5000, 97, "gate")
    assert (record["input_width"], record["input_source"]) == (1, "cam-7")
    assert "input_frame" not in record


async def test_a_second_edges_step_replaces_the_first_ones_fields():
    second = Step(EdgeStep(name="whole", encoding="bits", grid=(1, 2)), MemorySink())
    await run(edge_flow(MemorySource([{"image": PNG}]), region=(0, 0, 9, 9), after=[second]))
    assert second.sink.records == [await edge_record(encoding="bits", grid=(1, 2))]


async def test_bad_pictures_are_dead_letters_and_the_good_ones_flow():
    bad = {
        "damaged": {"image": image_file(PICTURE, "JPEG")[:-300]},
        "too large at 9000x9000": {"image": declaring(9000, 9000)},
        "is not JPEG": {"image": b"GIF89a"},
        "holds None": {"image": None},
        "base64": {"image": "caf\u00e9"},
        "no picture in 'image'": {"x": 1},
        "pictures in 'a' and 'b'": {"a": PNG, "b": PNG},
        "does not fit in a picture of 20x20": {"image": image_file(PICTURE[:20, :20])},
    }
    flow = await run(
        edge_flow(MemorySource([{"image": PNG}, *bad.values(), {"image": PNG}]), region=(0, 0, 50, 50))
    )
    assert [record["frame"] for record in results(flow)] == [0, 9]
    for reason, letter in zip(bad, flow.dead_letters.records, strict=True):
        assert reason in letter["reason"]


async def test_a_model_learns_from_the_grid():
    frames = [{"image": image_file(scene(place)), "place": place} for place in [0, 9, 22, 17] * 20]
    inputs = [f"density_0_{column}" for column in range(4)]
    learner = Step(RBFStep(inputs=inputs, target="place"), MemorySink())
    await run(edge_flow(MemorySource(frames), grid=(1, 4), after=[learner]))
    assert learner.sink.column("prediction")[-4:] == pytest.approx([0, 9, 22, 17], abs=2)


async def test_frames_from_a_topic_and_a_result_past_the_limit(brokers, name, model):
    noise = np.random.default_rng(0).integers(0, 256, (100, 100), np.uint8).repeat(5, 0).repeat(5, 1)
    await create_topic(brokers, f"{name}-edges", settings={"max.message.bytes": "3000"})
    await produce(brokers, name, [PNG, {"shot": PNG, "unit": 7}, PNG[:99], image_file(noise), PNG])
    flow = Flow(
        "gate", KafkaSource(topic=name), [Step(EdgeStep(threshold=0.01), KafkaSink(topic=f"{name}-edges"))]
    )
    async with running(Pipeline(name=name, flows=[flow], kafka=Kafka(brokers=brokers))):
        sent = await messages(brokers, f"{name}-edges", 3)
        cut, large = sorted(await records(brokers, f"{name}.gate.dead", 2), key=lambda letter: letter["_id"])
    found = [msgpack.unpackb(message.value) for message in sent]
    assert [(message.key, record["frame"]) for message, record in zip(sent, found, strict=True)] == [
        (b"gate", frame) for frame in (0, 1, 4)
    ]
    assert found[1]["unit"] == 7
    assert np.array_equal(read_edges(found[1]) > 0, model.edges(PICTURE, 0.01))
    assert (cut["data"], "damaged" in cut["reason"]) == (PNG[:99], True)
    assert "at most 3,000" in large["reason"]


async def test_a_stalled_flow_holds_few_of_the_waiting_frames_and_then_catches_up(brokers, name):
    class Stall(Operator):
        release = asyncio.Event()
        is_reached = False

        async def process(self, batch, state):
            self.is_reached = True
            await self.release.wait()
            return batch

    padded = image_file(PICTURE, "JPEG").ljust(200_000, b"\0")
    await produce(brokers, name, [padded] * 400)
    flow = edge_flow(KafkaSource(topic=name), after=[Step(stall := Stall())])
    tracemalloc.start()
    try:
        async with running(Pipeline(name=name, flows=[flow], kafka=Kafka(brokers=brokers))):
            await eventually(lambda: stall.is_reached)
            await asyncio.sleep(1)
            held = tracemalloc.get_traced_memory()[0]
            tracemalloc.stop()
            stall.release.set()
            await eventually(lambda: len(results(flow)) == 400)
    finally:
        tracemalloc.stop()
    assert held < 30e6
    assert [record["frame"] for record in results(flow)] == list(range(400))

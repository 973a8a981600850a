import asyncio
from contextlib import suppress
from random import Random

from streamcell.connectors.memory import MemorySink, MemorySource
from streamcell.pipeline import Pipeline
from streamcell.stream.errors import StreamcellError
from streamcell.stream.flow import Flow, Step
from tests.stream.trace import Trace, samples, traces


def run(folder, count):
    sink = MemorySink()
    flow = Flow("f", MemorySource(samples(count)), [Step(Trace(), sink)], "unit", dead_letters=MemorySink())
    asyncio.run(Pipeline(name="p", flows=[flow], state_dir=folder).run())
    return sink.column("trace")


def test_a_damaged_file_is_refused_or_gives_the_right_results(tmp_path):
    run(tmp_path, 10)
    path, random = tmp_path / "p.f.state", Random(0)
    whole = path.read_bytes()
    used = [place for place, byte in enumerate(whole) if byte]
    key = whole.index(b"Trace1") + 5
    flips = [(key, 4), *((random.choice(used), random.randint(1, 255)) for _ in range(150))]
    damaged = [whole[:place] + bytes([whole[place] ^ flip]) + whole[place + 1 :] for place, flip in flips]
    for content in [*damaged, *(whole[:size] for size in (0, 1, 100, 4096, len(whole) - 1))]:
        path.write_bytes(content)
        with suppress(StreamcellError):
            assert run(tmp_path, 20) == traces(samples(20), "unit")[10:]

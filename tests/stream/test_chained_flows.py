"""A flow that reads another's results must not make a doubtful value good."""

import numpy as np
import orjson
import pytest

from streamcell import FileSink, Flow, MemorySource, Pipeline, RBFStep, Step
from tests.stream.rig import count, ran, step


def results(count=300):
    """As another flow writes them."""
    values = np.random.default_rng(0).random(count).tolist()
    return [
        {"_id": f"a:{row}", "_time": row, "v": v, "v_quality": "good", "y": 2 * v}
        for row, v in enumerate(values)
    ]


async def served(sources):
    made = await ran([RBFStep(inputs=["v"], target="y", output="w")], [], source=sources)
    return made.out.records


@pytest.mark.parametrize("quality", ["stale", "extrapolating", "suspect"])
@pytest.mark.parametrize(("parts", "batch_size"), [(1, 7), (2, 1000)])
async def test_a_value_is_no_better_than_the_result_that_it_is_made_from(quality, parts, batch_size):
    records = results()
    records[280] |= {"v": 0.5, "y": 1.0, "v_quality": quality}
    found = await served([MemorySource(records[part::parts], batch_size) for part in range(parts)])
    assert [record["w_quality"] for record in found[279:282]] == ["good", quality, "good"]
    assert found[280]["w_reason"] == f"v is {quality}"


async def test_a_plants_own_field_of_that_name_is_only_data():
    records = results()
    records[280] = {"v": 0.5, "y": 1.0, "v_quality": "suspect"}
    records[281]["v_quality"] = {"any": "thing"}
    assert {record["w_quality"] for record in (await served([MemorySource(records)]))[279:283]} == {"good"}


@pytest.mark.parametrize("batch_size", [1, 2, 1000])
async def test_a_deadband_reports_each_change_of_an_inherited_quality(batch_size, tmp_path):
    records = [record | {"y": 1} for record in results(9)]
    records[3]["v_quality"] = records[4]["v_quality"] = "stale"
    steps = [Step(step(count), FileSink(path=tmp_path / "out.jsonl", deadband={"y": 1}))]
    await Pipeline(name="p", flows=[Flow("f", MemorySource(records, batch_size), steps)]).run()
    assert [orjson.loads(line)["n"] for line in (tmp_path / "out.jsonl").read_text().splitlines()] == [
        1,
        4,
        6,
    ]

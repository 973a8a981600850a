import pytest

from streamcell import MemorySource, Operator, SimulatedCrash, StreamcellError, settings
from tests.stream.rig import built, count, ran, step, stored_keys
from tests.stream.trace import Trace


@settings
class Total(Operator):
    gain: float = 1.0
    unit: str = "kg"
    field: str = "x"
    password: str = ""

    async def process(self, batch, state):
        totals = []
        for key, x in zip(batch.keys, batch.column(self.field), strict=True):
            state[key]["total"] = state[key].get("total", 0) + self.gain * (x or 0)
            totals.append(state[key]["total"])
        batch.add("total", totals)
        return batch

    def check_edit(self, before):
        return "cannot change its field" if before["field"] != self.field else None

    def edit_state(self, key, dumped, before):
        return {"total": dumped["total"] * (1000 if (before["unit"], self.unit) == ("kg", "g") else 1)}


RECORDS = [{"x": 1, "unit": row % 2} for row in range(12)]


@pytest.fixture(params=["stop", "kill"])
def after_ten(request, tmp_path, eager_commits):
    """Runs some steps over ten records, and then others over the last two."""

    async def run(before, after, first=None, **options):
        options |= {"key": "unit", "state_dir": tmp_path, "model_megabytes": 0.001}
        if request.param == "stop":
            await ran(before, RECORDS[:10], **options | (first or {}))
        else:
            killed = built(before, MemorySource(RECORDS, 2, crash_at=10), **options | (first or {}))
            with pytest.raises(SimulatedCrash):
                await killed.pipeline.run()
            assert len((await killed.backend.read())[0].commits) > 1
        return await ran(after, RECORDS, **options)

    return run


async def test_an_edit_applies_from_now_on_and_never_to_the_past(after_ten):
    assert (await after_ten([Total()], [Total(gain=100)])).out.column("total") == [105, 105]


async def test_an_edit_of_the_flow_does_not_reach_the_past_either(after_ten):
    made = await after_ten([Total()], [Total()], first={"missing": []}, missing=[1])
    assert made.out.column("total") == [5, 5]


async def test_an_edit_is_applied_to_every_key_once(after_ten, tmp_path):
    assert (await after_ten([Total()], [Total(unit="g")])).out.column("total") == [5001, 5001]
    again = await ran([Total(unit="g")], RECORDS + RECORDS[:2], key="unit", state_dir=tmp_path)
    assert again.out.column("total") == [5002, 5002]


async def test_a_step_can_refuse_an_edit(after_ten):
    with pytest.raises(StreamcellError, match=r"step 'Total' cannot change its field; undo.*--step Total"):
        await after_ten([Total()], [Total(field="unit")])


async def test_a_new_step_starts_from_nothing(after_ten):
    made = await after_ten([Total()], [step(count), Total()])
    assert (made.out.column("n"), made.out.column("total")) == ([1, 1], [6, 6])


async def test_a_renamed_step_is_refused(after_ten):
    with pytest.raises(StreamcellError, match="step 'Total' is no longer there, and 'Trace' is new"):
        await after_ten([Total()], [Trace()])


async def test_a_missing_step_keeps_its_state_until_it_is_back(tmp_path):
    options = {"key": "unit", "state_dir": tmp_path}
    await ran([Total(), step(count)], RECORDS[:4], **options)
    without = await ran([step(count)], RECORDS[:10], **options)
    assert await stored_keys(without, "Total") == ["0", "1"]
    back = await ran([Total(unit="g"), step(count)], RECORDS, **options)
    assert (back.out.column("total"), back.out.column("n")) == ([2001, 2001], [6, 6])


async def test_no_secret_is_stored(tmp_path):
    await ran([Total(password="hunter2")], RECORDS, state_dir=tmp_path)
    stored = (tmp_path / "p.f.state").read_bytes()
    assert b"gain" in stored
    assert b"hunter2" not in stored

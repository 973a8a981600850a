"""A step with a timer: it says when a unit has stopped reporting."""

from streamcell import Batch, Duration, KeyedState, Operator, settings


@settings
class Silence(Operator):
    """Passes records on with `silent = false`, and adds one with `silent = true` for a unit that sends none."""

    after: Duration

    added_fields = ("silent",)
    flushes_timers = False  # the end of a file is no silence

    async def process(self, batch: Batch, state: KeyedState) -> Batch:
        batch = batch.reject({row: "it has no time" for row, time in enumerate(batch.times) if time is None})
        patience = round(self.after.total_seconds() * 1000)
        for key, time in zip(batch.keys, batch.times, strict=True):
            unit = state[key]
            if unit:
                state.cancel_timer(key, unit["deadline"])
            unit["last_seen"], unit["deadline"] = time, time + patience
            state.set_timer(key, unit["deadline"])
        batch.add("silent", [False] * len(batch))
        return batch

    def on_timer(self, key: str, time: int, state: KeyedState) -> list[dict]:
        last_seen = state[key]["last_seen"]
        del state[key]
        return [{"silent": True, "last_seen": last_seen}]

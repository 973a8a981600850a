"""An operator that shows any lost, repeated or reordered record."""

from streamcell.stream.contracts import Operator


class Trace(Operator):
    """Its output depends on every earlier sample and label of the key, and on their order."""

    added_fields = ("trace",)

    def __init__(self, field="x"):
        self.field = field

    @property
    def identity(self):
        return {"field": self.field}

    async def process(self, batch, state):
        events = [
            (row, 1, key, record)
            for row, (key, record) in enumerate(zip(batch.keys, batch.records, strict=True))
        ]
        if batch.labels:
            labels = zip(batch.labels_due.tolist(), batch.labels.keys, batch.labels.records, strict=True)
            events += [(due, 0, key, record) for due, key, record in labels]
        for _, _, key, record in sorted(events, key=lambda event: event[:2]):
            kept = state.peek(key) if batch.is_query else state[key]
            record["trace"] = (kept.get("trace", 0) * 31 + record[self.field]) % 1_000_003
            if not batch.is_query:
                kept["trace"] = record["trace"]
        return batch


def samples(count, keys=3):
    return [{"x": row, "unit": row % keys} for row in range(count)]


def traces(records, key=None):
    """What Trace gives for these records in this order, worked out without the engine."""
    last, expected = {}, []
    for record in records:
        unit = record[key] if key else None
        last[unit] = (last.get(unit, 0) * 31 + record["x"]) % 1_000_003
        expected.append(last[unit])
    return expected


def by_x(outputs):
    return [output["trace"] for output in sorted(outputs, key=lambda output: output["x"])]

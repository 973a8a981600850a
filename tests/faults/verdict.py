"""Whether what a campaign committed is what an undisturbed run of the same order gives."""

import re
from collections import Counter

from streamcell.connectors.memory import MemorySink, MemorySource
from streamcell.pipeline import Pipeline
from tests.faults import plant
from tests.kafka.clients import records


class Violation(AssertionError):
    pass


def require(condition, message):
    if not condition:
        raise Violation(message)


async def judge(brokers, name, samples, labels, unusable, revision):
    """`samples` and `labels` map sample numbers to what was sent; `unusable` has the bytes of the rest."""
    for flow, key in plant.FLOWS.items():
        outputs = {}
        for output in plant.OUTPUTS:
            outputs[output] = await records(brokers, f"{name}-{flow}-{output}", len(samples), seconds=180)
            counts = Counter(record["sample"] for record in outputs[output])
            wrong = {number: counts[number] for number in samples if counts[number] != 1}
            wrong |= {number: count for number, count in counts.items() if number not in samples}
            require(not wrong, f"{flow}: {len(wrong)} input(s) do not have exactly one {output} record")
        letters = await records(brokers, f"{name}.{flow}.dead", len(unusable))
        require(
            sorted(letter["data"] for letter in letters) == sorted(unusable), f"{flow}: wrong dead letters"
        )
        last = {record["unit"]: record for record in outputs["prediction"]}
        require(
            all(f"tally{revision}" in record for record in last.values()), f"{flow}: a key missed an edit"
        )

        tasks = {}
        for record in outputs["prediction"]:
            tasks.setdefault(record["_id"].split(":")[1] if key else "", []).append(record)
        emitted = {record["sample"]: record["virtual"] for record in outputs["virtual"]}
        for committed in tasks.values():
            seen = Counter(number for record in committed for number in record["labels_before"])
            units = {record["unit"] for record in committed}
            own = [number for number, label in labels.items() if label["unit"] in units]
            require(all(seen[number] == 1 for number in own), f"{flow}: a label was lost or taken twice")
            for online, offline in zip(
                committed, await run_offline(flow, committed, samples, labels), strict=True
            ):
                require(emitted[online["sample"]] == online["virtual"], f"{flow}: the sinks disagree")
                require(
                    as_in_the_first_revision(online) == as_in_the_first_revision(offline),
                    f"{flow}: {online} differs from the offline run's {offline}",
                )


def as_in_the_first_revision(record):
    return {name: value for name, value in record.items() if not re.fullmatch(r"_id|tally[1-9]\d*", name)}


async def run_offline(flow, committed, samples, labels):
    """One task's records in the order that it committed them, with no broker and no fault."""
    late = [
        (2 * row, labels[number])
        for row, record in enumerate(committed)
        for number in record["labels_before"]
    ]
    sink = MemorySink()
    offline = plant.flow(
        flow,
        MemorySource(
            [samples[record["sample"]] for record in committed], times=range(1, 2 * len(committed), 2)
        ),
        MemorySource([label for _, label in late], times=[place for place, _ in late]),
        {"prediction": sink}.get,
        dead_letters=MemorySink(),
    )
    await Pipeline(name="offline", flows=[offline]).run()
    return sink.records

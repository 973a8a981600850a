"""The benchmarks' records as Avro. No field is optional, which is the fastest to read and write."""


def schema(*added: str) -> dict:
    names = [*(f"x{number}" for number in range(10)), "y", *added]
    return {
        "type": "record",
        "name": "Sample",
        "fields": [{"name": name, "type": "double"} for name in names],
    }

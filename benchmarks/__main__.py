"""Run benchmarks: each `bench_<name>.py` has a `run(data)` that prints its tables."""

import argparse
import importlib
from pathlib import Path

from threadpoolctl import threadpool_limits


def main() -> None:
    known = sorted(path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py"))
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("names", nargs="*", help=f"any of: {', '.join(known)} (default: all)")
    parser.add_argument(
        "--data", type=Path, required=True, help="the folder that docs/benchmarks.md describes"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(known):
        parser.error(f"no benchmark is named {', '.join(sorted(unknown))}")
    if not arguments.data.is_dir():
        parser.error(f"{arguments.data} is not a folder; docs/benchmarks.md says what it must hold")
    for name in arguments.names or known:
        benchmark = importlib.import_module(f"benchmarks.bench_{name}")
        with threadpool_limits(1):
            benchmark.run(arguments.data)


main()

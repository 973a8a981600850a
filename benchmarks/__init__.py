"""Each benchmark runs streamcell beside its peer. `python -m benchmarks --help` lists them."""

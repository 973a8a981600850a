"""The engine: batches, contracts, flows and checkpoints."""

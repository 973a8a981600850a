"""What an operator sees: metrics, probes, logs and the live page."""

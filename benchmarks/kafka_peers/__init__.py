"""Worker programs that the Kafka benchmarks start."""

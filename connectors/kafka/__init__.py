"""Kafka: sources, sinks, state and the ownership of tasks."""

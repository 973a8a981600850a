"""Replays a table through a soft sensor, beside simpler ways to predict."""

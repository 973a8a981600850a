"""Message formats beside JSON and msgpack: those of a Schema Registry, and InfluxDB line protocol."""

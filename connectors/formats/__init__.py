"""Message formats beside JSON and msgpack: those of a Schema Registry, and InfluxDB line protocol."""

FORMATS = {"AVRO": "avro", "PROTOBUF": "protobuf", "JSON": "json-schema"}
"""By the registry's names for them."""

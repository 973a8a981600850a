"""Steps that reshape records: computed fields, filters and the deadband of a sink."""

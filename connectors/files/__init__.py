"""Tables as a source and as a sink."""

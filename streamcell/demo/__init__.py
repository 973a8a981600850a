"""A simulated plant and a generated camera, for `streamcell demo` and the Compose file's feeder."""

"""Kernels that read and write messages in bulk, with no Python object for each. Only `loading` is light to import."""

"""The steps that take sensor samples."""

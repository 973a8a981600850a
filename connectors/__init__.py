"""Sources, sinks and record codecs."""

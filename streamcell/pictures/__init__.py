"""Pictures and edge maps in records, for operators and connectors alike."""

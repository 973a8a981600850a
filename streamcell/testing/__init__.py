"""The contract test kit: runs a user's step, source, sink or codec on the real engine, through what can go wrong."""

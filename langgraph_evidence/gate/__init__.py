"""The gate: a pause that only a signature ends."""

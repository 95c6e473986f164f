"""The format of the record: canonical JSON, values and rows. No I/O."""

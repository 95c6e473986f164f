"""The format of the record: canonical JSON, values and rows. No I/O."""

from langgraph_evidence.record import kinds as kinds  # `Row` makes rows of these classes.

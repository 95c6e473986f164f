"""One vocabulary for what the record says, and the blocks that every front shows."""

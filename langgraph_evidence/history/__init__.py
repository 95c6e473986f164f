"""What happened in a thread, as data: state, decisions, lineage and cost."""

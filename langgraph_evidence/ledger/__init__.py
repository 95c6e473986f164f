"""Reading, checking and adding to the record with no graph at hand."""

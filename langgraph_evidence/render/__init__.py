"""The record in words: statuses, warnings, and the sections that every front shows."""

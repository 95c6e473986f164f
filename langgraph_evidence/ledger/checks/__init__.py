"""Verifying the record, sealing it, and rebuilding the stock tables from it."""

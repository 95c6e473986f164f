"""Erasure, legal holds, and what an export withholds."""

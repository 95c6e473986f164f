"""Every check of the record, seals, and the verifier that an export carries."""

"""Who may approve what, and whether they did. No I/O beyond reading a policy file."""

"""What differs between the databases: one backend for each."""

"""What the tests share: programs, databases, keys and drivers."""

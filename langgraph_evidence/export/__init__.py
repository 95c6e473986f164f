"""A folder that can be read and checked without this package or the database."""

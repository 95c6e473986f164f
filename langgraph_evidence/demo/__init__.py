"""A refund desk that shows the library at work."""

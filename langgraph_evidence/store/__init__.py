"""All SQL. Logic is written once, as `ops`, and a `backend` holds what differs by database."""

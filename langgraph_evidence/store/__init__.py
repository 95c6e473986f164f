"""All SQL, for SQLite and Postgres. Logic yields statements; thin drivers run them."""

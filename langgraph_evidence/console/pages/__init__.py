"""The routes, by subject. Each page has a template of its own."""

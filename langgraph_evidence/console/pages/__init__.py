"""One module per page, each with a `router` and a template of the same name."""

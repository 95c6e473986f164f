"""A request's life: opening it, filing its receipts, closing it, and its index."""

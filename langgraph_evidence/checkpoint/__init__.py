"""The four savers, and what they learn about runs through callbacks."""

"""Explaining decisions and travelling through a thread, as data and in words."""

"""Readers of demonstration files, and how their episodes are fitted to an env."""

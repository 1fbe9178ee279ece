"""Saving and loading. docs/reference/formats.md describes the format."""

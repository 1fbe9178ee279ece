"""Whole episodes: their type and their storage."""

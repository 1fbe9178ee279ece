"""Spaces, protocols and atomic files. Imports neither torch nor SB3."""

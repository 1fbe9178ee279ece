"""Wrappers for single and vectorised envs."""

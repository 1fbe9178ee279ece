"""Replay for off-policy algorithms."""

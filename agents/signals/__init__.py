"""Reward providers inside the algorithms: each signal has its own discount and value head."""

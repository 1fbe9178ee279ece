"""Env parameters that are sampled, or move through lessons."""

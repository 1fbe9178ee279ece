"""Soft actor-critic on a memory that learns by predicting, for envs that give few steps."""

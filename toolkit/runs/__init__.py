"""A training run in a folder, and what can be done with its results."""

"""Training a model for each team, and matches between agents."""

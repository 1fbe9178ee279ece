"""Training a live Unity game, over the protocol of ML-Agents."""

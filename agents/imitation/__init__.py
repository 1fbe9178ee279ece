"""Learning from demonstrations by cloning, and taking them."""

"""Rewards beside the task's own: curiosity, novelty and imitation, and the wrapper that serves stock algorithms."""

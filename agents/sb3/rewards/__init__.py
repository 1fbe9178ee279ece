"""Reward providers for SB3's own algorithms, which offer no seam for them."""

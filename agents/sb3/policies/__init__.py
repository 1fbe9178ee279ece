"""The torch networks, as SB3 policies."""

"""Name a run's env, and build it again from that name."""

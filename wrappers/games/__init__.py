"""Games of several players as a VecEnv: teams and self-play."""

"""Two-team games as a VecEnv whose opponents are snapshots of the learner."""

"""Envs of any kind as one VecEnv, and the Feed that reads its steps as arrays."""

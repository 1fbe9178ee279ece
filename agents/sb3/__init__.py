"""All that exists for the sake of Stable-Baselines3: its classes, policies and callbacks."""

"""Memory cores: modules that carry a state from step to step."""

"""Taking one step at a time: in rollouts, in `predict` and in `Agent`."""

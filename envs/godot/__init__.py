"""Training in Godot games, over the protocol of the Godot RL Agents plugin."""

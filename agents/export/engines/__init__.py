"""The tensors that Unity and Godot look for, and the script that plays a policy in Godot."""

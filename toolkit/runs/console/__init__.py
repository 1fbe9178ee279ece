"""What a run prints, and the signals that stop it. `recall_rl.train` and the command share these."""

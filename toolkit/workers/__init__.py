"""One run as several processes. Worker 0 leads: it is the run of `recall_rl.runs`, and the others follow it."""

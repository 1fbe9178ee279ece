"""Why an agent is not learning: evidence from its run and from fresh play, and the findings that follow."""

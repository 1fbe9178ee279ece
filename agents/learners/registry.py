"""Every learner, by the name that `make`, `train`, configs and the command know it by. Nothing is imported here.

A line names a class that follows `protocol.Learner`, or its front if that has a public name, in the defining module.
"""

LEARNERS = {
    "ppo": "recall_rl.agents.sb3.ppo:RecurrentPPO",
    "sac": "recall_rl.agents.sb3.sac:RecurrentSAC",
    "predictive": "recall_rl.agents.sb3.predictive:PredictiveSAC",
}

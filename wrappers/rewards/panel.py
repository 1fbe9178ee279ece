from recall_rl.wrappers.rewards.training import *  # noqa: F403

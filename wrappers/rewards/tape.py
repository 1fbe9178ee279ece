from recall_rl.wrappers.rewards.steps import *  # noqa: F403

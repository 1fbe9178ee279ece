"""Demonstrations and providers that the tests of rewards and imitation share."""

import numpy as np
import torch

import recall_rl
from recall_rl import GAIL, RND, Curiosity, EpisodicNovelty, RewardProvider


class Spy(RewardProvider):
    """Pays `value` for every step, or what `value` makes of the batch, and keeps all that it is shown."""

    def __init__(self, value=1.0, **options):
        super().__init__(**options)
        self.value, self.scored, self.trained = value, [], []

    def evaluate(self, batch):
        self.scored.append(batch)
        return self.value(batch) if callable(self.value) else np.full(batch["mask"].shape, self.value)

    def update(self, batch):
        self.trained.append(batch)
        return {"calls": len(self.trained)}


def random_demos(env, episodes=6):
    env.action_space.seed(0)
    return recall_rl.record(env, lambda obs: env.action_space.sample(), episodes, seed=0)


def every_provider(demos):
    return [
        Curiosity(0.1, hidden_size=8),
        RND(0.2, 0.9, hidden_size=8),
        EpisodicNovelty(hidden_size=8),
        GAIL(demos, hidden_size=8, memory_size=4, use_vail=True),
        GAIL(demos, name="Watcher", hidden_size=8, use_actions=False),
    ]


def tensors(modules):
    """A copy of every tensor in the modules' states, by path."""

    def walk(path, value):
        if isinstance(value, dict):
            for key, part in value.items():
                yield from walk(f"{path}/{key}", part)
        elif isinstance(value, torch.Tensor):
            yield path, value.clone()

    return dict(pair for name, module in modules.items() for pair in walk(name, module.state_dict()))


def differences(first, second):
    assert first.keys() == second.keys()
    return [key for key in first if not torch.equal(first[key], second[key])]


def batch_of(obs, actions, terminated=False):
    """One row for each list of observations."""
    actions = np.array(actions)
    mask = np.ones(actions.shape[:2], np.bool_)
    ends = (np.arange(mask.shape[1]) == mask.shape[1] - 1) & mask & terminated
    flags = {"terminated": ends, "truncated": ~mask, "done": ends, "mask": mask}
    return {"obs": np.array(obs), "actions": actions, "rewards": np.zeros(mask.shape, np.float32), **flags}


def logged(model):
    """A dict that fills with whatever the model logs from now on."""
    from stable_baselines3.common.logger import KVWriter, Logger

    class Writer(KVWriter):
        def write(self, key_values, key_excluded, step=0):
            values.update(key_values)

    values = {}
    model.set_logger(Logger(None, [Writer()]))
    return values

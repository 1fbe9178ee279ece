"""What is stored by each release and checked by every later one. Only public names are used, so any release runs it."""

import json
from functools import partial

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import recall_rl

BOX, CHOICE = spaces.Box(-2, 2, (2,)), spaces.Discrete(3)
OBSERVATIONS = {
    "vector": spaces.Box(-5, 5, (3,)),
    "category": spaces.Discrete(4),
    "image": spaces.Box(0, 255, (8, 8, 1), np.uint8),
    "dict": spaces.Dict(cue=spaces.Box(-5, 5, (2,)), room=spaces.Discrete(3), action_mask=spaces.MultiBinary(3)),
}


class Noise(gym.Env):
    """Random observations, rewards that depend on the action, and episodes that end both ways. It can be resumed."""

    def __init__(self, observed="vector", action_space=CHOICE):
        self.observed, self.observation_space, self.action_space = observed, OBSERVATIONS[observed], action_space
        self.steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._observe(), {}

    def step(self, action):
        self.steps += 1
        reward = float(np.sin(spaces.flatten(self.action_space, action)[0] + self.steps))
        return self._observe(), reward, bool(self.np_random.random() < 0.1), self.steps >= 7, {}

    def state_dict(self):
        return {"steps": self.steps, "rng": self.np_random.bit_generator.state}

    def load_state_dict(self, state):
        self.steps, self.np_random.bit_generator.state = state["steps"], state["rng"]

    def _observe(self):
        rng = self.np_random
        values = (1 + rng.uniform(-3, 3, 3)).astype(np.float32)
        return {
            "vector": values,
            "category": int(rng.integers(4)),
            "image": rng.integers(0, 256, (8, 8, 1), np.uint8),
            "dict": {"cue": values[:2], "room": int(rng.integers(3)), "action_mask": np.int8(rng.permutation(3) > 0)},
        }[self.observed]


def by_make(algo, policy_kwargs=None, **settings):
    """The release's defaults, but for the sizes."""
    sizes = {"n_steps": 16} if algo == "ppo" else {"learning_starts": 16, "buffer_size": 200, "train_freq": 4}
    options = {"net_arch": [4]} | (policy_kwargs or {})
    common = {"seed": 0, "memory_size": 4, "memory_horizon": 4, "batch_size": 16, "policy_kwargs": options}
    return partial(recall_rl.make, algo=algo, **common | sizes | settings)


def like_contrib(env):
    options = {"policy_kwargs": {"lstm_hidden_size": 4, "net_arch": [4]}, "n_steps": 16, "batch_size": 16}
    return recall_rl.RecurrentPPO("MlpLstmPolicy", VecNormalize(env), n_epochs=2, seed=0, **options)


HYBRID = spaces.Tuple([CHOICE, BOX])
SMALL_CNN = {"features_extractor_kwargs": {"cnn_output_dim": 4}}
# By name: how the model is built, and its env.
MODELS = {
    "ppo_discrete": (by_make("ppo"), Noise),
    "ppo_continuous": (by_make("ppo"), partial(Noise, action_space=BOX)),
    "ppo_masks": (by_make("ppo", {"previous_action": True}, core="gru"), partial(Noise, "dict")),
    "ppo_image": (by_make("ppo", SMALL_CNN | {"shared_lstm": True}, core="lstm"), partial(Noise, "image")),
    "ppo_attention": (by_make("ppo", core="attention"), partial(Noise, "category", HYBRID)),
    "ppo_no_memory": (by_make("ppo", core="none", use_sde=True), partial(Noise, action_space=BOX)),
    "ppo_contrib_policy": (like_contrib, partial(Noise, action_space=BOX)),
    "sac_discrete": (by_make("sac"), Noise),
    "sac_continuous": (by_make("sac"), partial(Noise, action_space=BOX)),
    "sac_masks": (by_make("sac", core="lstm"), partial(Noise, "dict")),
}
# Saved while `learn` was running, by the name of the model that was used.
DURING_LEARN = {"by_callback": "ppo_discrete", "in_a_step": "ppo_continuous", "sac_in_a_step": "sac_continuous"}
POLICIES = "ppo_masks", "ppo_contrib_policy", "sac_continuous"
# The flags of `recall train` for each run folder.
_SMALL = ["memory_size=4", "memory_horizon=4", "policy_kwargs.net_arch=[4]", "batch_size=16", "eval_episodes=2"]
RUNS = {
    "run_ppo": ["CartPole-v1", *(f"--set={one}" for one in (*_SMALL, "n_envs=2", "n_steps=16"))],
    "run_sac": ["Pendulum-v1", *(f"--set={one}" for one in (*_SMALL, "algo=sac", "learning_starts=32"))],
}
STEPS = 64


def envs_of(name):
    return make_vec_env(MODELS[DURING_LEARN.get(name, name)][1], 2)


def observations_of(name):
    env = MODELS[DURING_LEARN.get(name, name)][1]()
    return env.action_space, [env.reset(seed=seed)[0] for seed in range(12)]


def actions_of(agent, name):
    """Over fixed observations, as one flat list."""
    space, observations = observations_of(name)
    return [value for obs in observations for value in spaces.flatten(space, agent.act(obs)).tolist()]


def predictions_of(policy, name):
    state, found = None, []
    for obs in observations_of(name)[1]:
        action, state = policy.predict(obs, state, deterministic=True)
        found += [*np.ravel(action).tolist(), *np.concatenate([np.ravel(part) for part in state]).tolist()]
    return found


def weights_of(model):
    """As one flat array, in the order of their names."""
    return np.concatenate(
        [tensor.double().flatten().numpy() for _, tensor in sorted(model.policy.state_dict().items())]
    )


def weight_mask(model):
    """Which of those an optimiser trains."""
    trained, tensors = dict(model.policy.named_parameters(remove_duplicate=False)), model.policy.state_dict()
    return np.concatenate([np.full(tensors[name].numel(), name in trained) for name in sorted(tensors)])


def read_expected(folder):
    return json.loads((folder / "expected.json").read_text())

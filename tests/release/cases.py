"""What is stored by each release and checked by every later one. Only public names are used, so any release runs it."""

import json
from functools import partial

import gymnasium as gym
import numpy as np
import sb3_contrib
import stable_baselines3
import torch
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
    "frame": spaces.Box(0, 255, (36, 40, 3), np.uint8),
    "grid": spaces.Box(0, 5, (5, 5, 2), np.uint8),
    "unsorted": spaces.Dict([("z", spaces.Box(-5, 5, (1,))), ("a", spaces.Box(-5, 5, (2,)))]),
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
        if self.observed in ("frame", "grid"):
            space = self.observation_space
            return rng.integers(0, int(space.high.max()) + 1, space.shape, np.uint8)
        values = (1 + rng.uniform(-3, 3, 3)).astype(np.float32)
        return {
            "vector": values,
            "unsorted": {"z": values[:1], "a": values[1:]},
            "category": int(rng.integers(4)),
            "image": rng.integers(0, 256, (8, 8, 1), np.uint8),
            "dict": {"cue": values[:2], "room": int(rng.integers(3)), "action_mask": np.int8(rng.permutation(3) > 0)},
        }[self.observed]


class Pair:
    """A parallel PettingZoo game of two members, each in a `Noise` of its own, with a shared reward and a state."""

    metadata, possible_agents = {"name": "pair"}, ("left", "right")

    def __init__(self):
        self.agents, self.envs = [], {name: Noise() for name in self.possible_agents}

    def observation_space(self, agent):
        return OBSERVATIONS["vector"]

    def action_space(self, agent):
        return CHOICE

    def state(self):
        return np.float32([self.envs["left"].steps / 7, 1])

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        seeds = [None, None] if seed is None else [seed, seed + 1000]
        obs = {name: self.envs[name].reset(seed=own)[0] for name, own in zip(self.agents, seeds, strict=True)}
        return obs, {name: {} for name in obs}

    def step(self, actions):
        steps = {name: self.envs[name].step(action) for name, action in actions.items()}
        reward, is_over = sum(step[1] for step in steps.values()), self.envs["left"].steps >= 7
        self.agents = [] if is_over else self.agents
        for_all = [dict.fromkeys(steps, value) for value in (reward, False, is_over)]
        return {name: step[0] for name, step in steps.items()}, *for_all, {name: {} for name in steps}

    def close(self):
        pass


class Endless(Noise):
    """Episodes of 200 steps, like a control task's."""

    def step(self, action):
        return *super().step(action)[:2], False, self.steps >= 200, {}


class Windy(Noise):
    wind = 0.0

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward + self.wind * action, *rest


def episodes(observed="vector", action_space=CHOICE):
    """A buffer of a few episodes, the same each time."""
    env, buffer = Noise(observed, action_space), recall_rl.EpisodeBuffer(sequence_length=4, batch_size=3)
    for seed in range(5):
        obs, steps = [env.reset(seed=seed)[0]], []
        while not (steps and any(steps[-1][2:])):
            action = np.int64((seed + len(steps)) % 3) if action_space is CHOICE else np.float32([0.5, len(steps) / 7])
            following, *outcome, _ = env.step(action)
            obs.append(following)
            steps.append((action, *outcome))
        rows = {key: np.array([one[key] for one in obs]) for key in obs[0]} if observed == "dict" else np.array(obs)
        buffer.add_episode(rows, *map(np.array, zip(*steps, strict=True)))
    return buffer


def providers(action_space=CHOICE):
    return [
        recall_rl.Curiosity(0.1, hidden_size=4),
        recall_rl.RND(0.2, hidden_size=4),
        recall_rl.EpisodicNovelty(0.3, hidden_size=4),
        recall_rl.GAIL(episodes(action_space=action_space), 0.4, hidden_size=4, memory_size=4),
    ]


def by_make(algo, policy_kwargs=None, **settings):
    """The release's defaults, but for the sizes."""
    sizes = {"n_steps": 16} if algo == "ppo" else {"learning_starts": 16, "buffer_size": 200, "train_freq": 4}
    options = {"net_arch": [4]} | (policy_kwargs or {})
    common = {"seed": 0, "memory_size": 4, "memory_horizon": 4, "batch_size": 16, "policy_kwargs": options}
    return partial(recall_rl.make, algo=algo, **common | sizes | settings)


def like_contrib(env):
    options = {"policy_kwargs": {"lstm_hidden_size": 4, "net_arch": [4]}, "n_steps": 16, "batch_size": 16}
    return recall_rl.RecurrentPPO("MlpLstmPolicy", VecNormalize(env), n_epochs=2, seed=0, **options)


def with_providers(algo, env):
    own = {"cloning": recall_rl.Cloning(episodes())} if algo == "ppo" else {}
    return by_make(algo, reward_providers=providers(), **own)(env)


def stock(algorithm, policy, env, **settings):
    env = VecNormalize(recall_rl.RewardWrapper(env, providers(env.action_space), extrinsic_strength=0.5))
    return algorithm(policy, env, seed=0, batch_size=16, **settings)


HYBRID = spaces.Tuple([CHOICE, BOX])
SMALL_CNN = {"features_extractor_kwargs": {"cnn_output_dim": 4}}
SMALL_MLP, SMALL_LSTM = {"net_arch": [4]}, {"net_arch": [4], "lstm_hidden_size": 4}
SMALL_MEMORY = {"net_arch": [4], "core": "gru", "memory_size": 4}
IN_EPISODES = {"replay_buffer_class": recall_rl.EpisodeReplayBuffer}
UNSORTED_ACTIONS = spaces.Dict([("z", CHOICE), ("a", spaces.Discrete(2))])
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
    "ppo_dual": (by_make("ppo", memory_size=32), Noise),
    "ppo_dict": (by_make("ppo", memory_size=32), partial(Noise, "unsorted", UNSORTED_ACTIONS)),
    "ppo_frames": (by_make("ppo", SMALL_CNN), partial(Noise, "frame")),
    "ppo_grid": (by_make("ppo", SMALL_CNN), partial(Noise, "grid")),
    "ppo_team": (by_make("ppo"), Noise),
    "ppo_curriculum": (by_make("ppo"), Windy),
    "ppo_providers": (partial(with_providers, "ppo"), Noise),
    "sac_dual": (by_make("sac", memory_size=32), Noise),
    "sac_control": (by_make("sac", memory_size=None, memory_horizon=None), partial(Endless, action_space=BOX)),
    "sac_providers": (partial(with_providers, "sac"), Noise),
}
# SB3's own classes in a RewardWrapper, saved by `recall_rl.save`.
STOCK = {
    "stock_ppo": (
        partial(stock, sb3_contrib.RecurrentPPO, "MlpLstmPolicy", n_steps=64, n_epochs=1, policy_kwargs=SMALL_LSTM),
        Noise,
    ),
    "stock_sac": (
        partial(stock, stable_baselines3.SAC, "MlpPolicy", buffer_size=400, train_freq=16, policy_kwargs=SMALL_MLP),
        partial(Noise, action_space=BOX),
    ),
}
# SB3's own classes with a part of Recall, saved by their own `save`. Their pickles name Recall's modules.
PLUGGED_IN = {
    "plugged_policy": (
        lambda env: sb3_contrib.RecurrentPPO(
            recall_rl.MemoryPolicy, env, n_steps=16, batch_size=16, seed=0, policy_kwargs=SMALL_MEMORY
        ),
        Noise,
    ),
    "plugged_buffer": (
        lambda env: stable_baselines3.SAC(
            "MlpPolicy", env, buffer_size=200, learning_starts=48, seed=0, **IN_EPISODES, policy_kwargs=SMALL_MLP
        ),
        partial(Noise, action_space=BOX),
    ),
}
EXPORTS = "ppo_masks", "ppo_dual", "ppo_dict", "ppo_frames", "sac_control"
LESSONS = {"wind": {"lessons": [{"value": 0.0, "progress": 0.2}, {"value": 1.0, "reward": 1e6}, {"value": 2.0}]}}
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
    if name == "ppo_team":
        return recall_rl.Team(Pair, n_envs=1)
    venv = make_vec_env((MODELS | STOCK | PLUGGED_IN)[DURING_LEARN.get(name, name)][1], 2)
    return recall_rl.Curriculum(venv, LESSONS) if name == "ppo_curriculum" else venv


def observations_of(name):
    env = (MODELS | STOCK | PLUGGED_IN)[DURING_LEARN.get(name, name)][1]()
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


def sizes_of(model):
    """The sum of the magnitudes of all numbers in each module, which shows whether it came back whole."""

    def total(state):
        if isinstance(state, dict | list | tuple):
            return sum(map(total, state.values() if isinstance(state, dict) else state))
        return float(np.abs(np.asarray(state, float)).sum()) if isinstance(state, torch.Tensor | np.ndarray) else 0.0

    return {name: total(module.state_dict()) for name, module in recall_rl.get_modules(model).items()}


def read_expected(folder):
    return json.loads((folder / "expected.json").read_text())

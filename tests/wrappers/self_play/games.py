"""Small games whose every detail a test can set and see."""

from copy import deepcopy
from functools import cache

import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

from recall_rl import RecurrentPPO, RecurrentSAC


def ppo(env, seed=0, **settings):
    defaults = {"n_steps": 16, "batch_size": 32, "n_epochs": 1, "learning_rate": 1e-2}
    policy = {"memory_size": 8, "net_arch": [8]}
    return RecurrentPPO("MemoryPolicy", env, policy_kwargs=policy, seed=seed, **defaults | settings)


def sac(env, seed=0, **settings):
    defaults = {"learning_starts": 16, "batch_size": 16, "buffer_size": 2_000, "train_freq": 4, "learning_rate": 1e-2}
    policy = {"memory_size": 8, "net_arch": [8]}
    return RecurrentSAC("MemoryPolicy", env, policy_kwargs=policy, seed=seed, **defaults | settings)


both_algorithms = pytest.mark.parametrize("build", [ppo, sac])


def weights(model):
    return np.concatenate([tensor.numpy().ravel() for tensor in model.policy.state_dict().values()])


def idle(env, steps):
    """The outcomes of `steps` steps on which the learner takes its first allowed action."""
    return [env.step(env.action_masks().argmax(axis=1)) for _ in range(steps)]


def attached(env, build=ppo):
    model = build(env)
    model.learn(0)
    return model


@cache
def view_space(size, has_mask):
    box = spaces.Box(0, 9, (size,))
    return spaces.Dict(view=box, action_mask=spaces.MultiBinary(4)) if has_mask else box


class Scripted:
    """Observations are noise, and a forbidden move raises. `history` has each game's (agent, observation, action).

    :param pay: The rewards, by agent, after each step. The game is as long as this list.
    :param masks: Where they are offered: "observation", "info" or None.
    :param exits: The step after which an agent is out early, by agent.
    :param sizes: The width of an agent's observation, by agent.
    """

    metadata = {"name": "scripted"}  # noqa: RUF012

    def __init__(self, pay=({},) * 4, agents=("a", "b"), masks=None, truncates=False, exits=None, sizes=None, **given):
        self.pay, self.possible_agents, self.masks, self.truncates = pay, list(agents), masks, truncates
        self.exits, self.sizes = exits or {}, sizes or {}
        self.actions, self.observations = given.get("actions", spaces.Discrete(4)), deepcopy(given.get("observations"))
        self.rng, self.history, self.is_closed = np.random.default_rng(), [], False

    def observation_space(self, agent):
        if self.observations is not None:
            return self.observations
        return view_space(self.sizes.get(agent, 2), self.masks == "observation")

    def action_space(self, agent):
        return self.actions

    def close(self):
        self.is_closed = True

    def _begin(self, seed):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.agents, self.steps, self.views, self.allowed, self.infos = self.possible_agents[:], 0, {}, {}, {}
        self.history.append([])
        self._deal()

    def _deal(self):
        for agent in self.agents:
            view = self.rng.uniform(0, 9, self.sizes.get(agent, 2)).astype(np.float32)
            self.allowed[agent] = mask = (self.rng.permutation(4) < 2).astype(np.int8)
            self.views[agent] = {"view": view, "action_mask": mask} if self.masks == "observation" else view
            self.infos[agent] = {"action_mask": mask} if self.masks == "info" else {}
            if self.observations is not None:
                self.views[agent] = self.observations.sample()

    def _move(self, actions):
        for agent, action in actions.items():
            assert self.actions.contains(action), action
            assert not self.masks or self.allowed[agent][action], "a forbidden move was made"
            self.history[-1].append((agent, self.views[agent], action))
        self.rewards = {agent: self.pay[self.steps].get(agent, 0) for agent in self.agents}
        self.steps += 1
        is_over = self.steps == len(self.pay)
        self.truncations = dict.fromkeys(self.agents, is_over and self.truncates)
        self.terminations = {
            agent: (is_over and not self.truncates) or self.steps == self.exits.get(agent) for agent in self.agents
        }
        self._deal()


class Together(Scripted, ParallelEnv):
    def reset(self, seed=None, options=None):
        self._begin(seed)
        return dict(self.views), dict(self.infos)

    def step(self, actions):
        assert set(actions) == set(self.agents)
        self._move(actions)
        views, infos = ({agent: table[agent] for agent in self.agents} for table in (self.views, self.infos))
        self.agents = [agent for agent in self.agents if not (self.terminations[agent] or self.truncations[agent])]
        return views, self.rewards, self.terminations, self.truncations, infos


class InTurn(Scripted, AECEnv):
    def reset(self, seed=None, options=None):
        self._begin(seed)
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, 0)
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)
        self.agent_selection, self._skip_agent_selection = self.agents[0], None

    def observe(self, agent):
        return self.views[agent]

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            return self._was_dead_step(action)
        self._cumulative_rewards[agent] = 0
        self._move({agent: action})
        self._accumulate_rewards()
        after = self.agents.index(agent) + 1
        order = self.agents[after:] + self.agents[:after]
        self.agent_selection = next((other for other in order if not self.terminations[other]), order[0])
        self._deads_step_first()


both_kinds = pytest.mark.parametrize("kind", [Together, InTurn])


def resumable(kind):
    class Resumable(kind):
        def state_dict(self):
            fixed = ("rng", "history", "actions", "pay")
            state = {name: value for name, value in vars(self).items() if name not in fixed}
            return deepcopy(state) | {"rng": self.rng.bit_generator.state}

        def load_state_dict(self, state):
            self.rng.bit_generator.state = state["rng"]
            vars(self).update({name: deepcopy(value) for name, value in state.items() if name != "rng"})

    return Resumable

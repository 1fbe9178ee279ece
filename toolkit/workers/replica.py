"""What passes between worker 0's model and its copies, beside what the algorithm sums."""

import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv

from recall_rl.agents.checkpoints.archive import read_tree
from recall_rl.agents.checkpoints.manifest import open_zip
from recall_rl.agents.sb3.checkpoints import attributes, carried
from recall_rl.agents.sb3.checkpoints.modules import env_modules, own_modules, state_of
from recall_rl.agents.sb3.checkpoints.resume import run_state
from recall_rl.base.arrays import named
from recall_rl.base.peers import Peers
from recall_rl.workers.group import Group
from recall_rl.wrappers.curriculum.wrapper import Curriculum
from recall_rl.wrappers.rewards.wrapper import find_wrapper
from recall_rl.wrappers.vector.vectorize import layers_of

ENTRY = "workers"  # in a checkpoint: the `own_state` of workers 1 and up


class Replica(NamedTuple):
    """All that makes the same model on another env, so that no other worker needs the run's files."""

    algorithm: Any
    settings: dict[str, Any]
    n_envs: int
    modules: dict[str, Any]
    counters: dict[str, Any]
    statistics: dict[str, Any] | None
    env_modules: dict[str, Any]  # such as a league, for a worker that has none stored
    states: list[dict[str, Any]]  # from the checkpoint that is being resumed

    @classmethod
    def of(cls, model: Any, states: list[dict[str, Any]]) -> "Replica":
        settings, wrapper = attributes.settings_of(model), find_wrapper(model.env)
        from_env = () if wrapper is None else wrapper.providers  # the other env brings its own
        settings["reward_providers"] = [one for one in model.reward_providers if one not in from_env]
        counters = attributes.counters_of(model) | {"ep_info_buffer": None, "ep_success_buffer": None}
        shared = module_states(model), counters, carried.current_statistics(model), _env_module_states(model)
        return cls(type(model), settings | {"device": str(model.device)}, model.n_envs, *shared, states)

    def build(self, venv: VecEnv, rank: int, seed: int) -> Any:
        if venv.num_envs != self.n_envs:
            raise ValueError(
                f"It has {venv.num_envs} env(s), and worker 0 has {self.n_envs}. They need the same number"
            )
        venv = carried.wrapped(self.algorithm, venv, self.statistics)
        model = self.algorithm(env=venv, **self.settings | {"seed": seed})
        load_modules(model, self.modules)
        vars(model).update(self.counters)
        state = self.states[rank - 1] if rank <= len(self.states) else {"env_modules": self.env_modules, "run": None}
        waiting = carried.Carried(self.statistics, state["env_modules"] or {}, state["run"], is_seed_due=True)
        vars(model)[carried.ATTRIBUTE] = waiting
        carried.hand_over(waiting, model.env)
        return model


def seed_of(seed: int, rank: int) -> int:
    """Not seed + rank, which is the seed of one of worker 0's envs."""
    return int(np.random.SeedSequence([seed, rank]).generate_state(1)[0]) % 2**31


def module_states(model: Any) -> dict[str, Any]:
    return {name: state_of(module) for name, module in own_modules(model).items()}


def load_modules(model: Any, states: dict[str, Any]) -> None:
    modules = own_modules(model)
    for name, state in states.items():
        modules[name].load_state_dict(state)


def own_state(model: Any) -> dict[str, Any]:
    """What only this worker has: its envs, their memories and its random generators."""
    return {"run": run_state(model), "env_modules": _env_module_states(model)}


def _env_module_states(model: Any) -> dict[str, Any]:
    shared = set(map(id, own_modules(model).values()))
    return {name: state_of(one) for name, one in env_modules(model.env).items() if id(one) not in shared}


def stored_states(checkpoint: Path) -> list[dict[str, Any]]:
    with open_zip(checkpoint, None) as source:
        return read_tree(source, f"{ENTRY}.json") if f"{ENTRY}.json" in source.entries else []


def share_lessons(model: Any, group: Group) -> None:
    """Worker 0's episodes decide when a curriculum moves on."""
    for layer in layers_of(model.env):
        if isinstance(layer, Curriculum):
            (course,) = layer.get_modules().values()
            state = group.share(course.state_dict())
            if group.rank:
                course.load_state_dict(state)
                layer.attach(None)


def fingerprints(model: Any) -> tuple[int, int]:
    """Of the policy's weights and of its buffers."""
    return _checksum(model.policy.parameters()), _checksum(model.policy.buffers())


def _checksum(tensors: Iterable[torch.Tensor]) -> int:
    checksum = 0
    for tensor in tensors:
        checksum = zlib.crc32(tensor.numpy(force=True).tobytes(), checksum)
    return checksum


class SharedNormalizer:
    """VecNormalize learns at every step. Between rollouts, each worker's takes in what the others have seen."""

    def __init__(self, model: Any, peers: Peers) -> None:
        layer, self._peers = model.get_vec_normalize_env(), peers
        observed = named(layer.obs_rms).values() if layer is not None and layer.norm_obs else ()
        self._moments: list[RunningMeanStd] = [] if layer is None else [layer.ret_rms, *observed]
        self._before = [moments.copy() for moments in self._moments]

    def pool(self) -> None:
        for moments, before in zip(self._moments, self._before, strict=True):
            shift = moments.mean - before.mean
            # Of the new values alone: how many, their sum and their squares' sum, all about the earlier mean.
            squares = moments.count * (moments.var + shift**2) - before.count * before.var
            new = np.stack([np.full_like(shift, moments.count - before.count), moments.count * shift, squares])
            counts, total, squares = self._peers.sum(new)
            if counts.any():
                moments.count = count = before.count + float(counts.flat[0])
                moments.mean = before.mean + total / count
                moments.var = np.maximum((before.count * before.var + squares) / count - (total / count) ** 2, 0)
        self._before = [moments.copy() for moments in self._moments]

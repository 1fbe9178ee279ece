"""Copy worker 0's model, and keep the copies the same in all that the learner does not sum."""

import inspect
import io
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv

from recall_rl.agents.checkpoints.manifest import read_manifest
from recall_rl.agents.checkpoints.states import restore, state_of
from recall_rl.agents.sb3.checkpoints.modules import own_modules
from recall_rl.agents.sb3.checkpoints.opening import load
from recall_rl.agents.sb3.edits import current_values, take_values
from recall_rl.agents.sb3.front import Front
from recall_rl.base.arrays import named
from recall_rl.base.peers import Peers
from recall_rl.config.trees import flattened
from recall_rl.runs.files.progress import RECENT_EPISODES
from recall_rl.workers.group import Group
from recall_rl.wrappers.curriculum.wrapper import Curriculum
from recall_rl.wrappers.vectorize import layers_of


def saved(model: Front) -> torch.Tensor:
    """A checkpoint's bytes, so that no other worker needs the run's files."""
    model.save(file := io.BytesIO())
    return torch.frombuffer(file.getbuffer(), dtype=torch.uint8)


def loaded(checkpoint: torch.Tensor, venv: VecEnv, objects: dict[str, Any], **overrides: Any) -> Front:
    """As any checkpoint, it runs no code. Functions come from `objects`, which are this worker's own."""
    file = io.BytesIO(checkpoint.numpy().data)
    if (count := (read_manifest(file) or {})["n_envs"]) != venv.num_envs:
        raise ValueError(f"It has {venv.num_envs} env(s), and worker 0 has {count}. They need the same number")
    functions = {key.rpartition(".")[2]: one for key, one in flattened(objects).items() if inspect.isfunction(one)}
    model = load(file, venv, custom_objects=functions, **overrides)
    model.ep_info_buffer = None  # those episodes are worker 0's
    return model


def seed_of(seed: int, rank: int) -> int:
    """Not seed + rank, which is the seed of one of worker 0's envs."""
    return int(np.random.SeedSequence([seed, rank]).generate_state(1)[0]) % 2**31


class Replica:
    """Each worker has one, and all of them call its methods together."""

    def __init__(self, model: Front, group: Group) -> None:
        self._model, self._group, self._normalizer = model, group, SharedNormalizer(model, group)
        model.peers, group.on_update = group, self._share_edits

    def align(self) -> None:
        """Between rollouts. Copies drift on different kinds of CPU, or where a network keeps statistics of its own."""
        policy = self._model.policy
        self._normalizer.pool()
        for layer in layers_of(self._model.env):
            if isinstance(layer, Curriculum):  # worker 0's episodes decide when it moves on
                self._share(layer.get_modules())
                if self._group.rank:
                    layer.attach(None)
        if not self._is_alike([*policy.parameters(), *policy.buffers()]):
            self._share(own_modules(self._model))

    def collect_episodes(self) -> None:
        """Into worker 0's log, whose own episodes fill the rest of its window."""
        for window in self._model.ep_info_buffer, self._model.ep_success_buffer:
            assert window is not None
            latest = list(window)[-RECENT_EPISODES // self._group.count :]
            own = [{name: one[name] for name in "rl"} if isinstance(one, dict) else float(one) for one in latest]
            window.extend(one for theirs in self._group.collect(own)[1:] for one in theirs)
            if self._group.rank:
                window.clear()

    def _share_edits(self) -> None:
        """Callbacks run on worker 0 alone. What they have changed reaches the others before the update."""
        values = self._group.share(None if self._group.rank else current_values(self._model))
        if self._group.rank:
            take_values(self._model, values)
        if not self._is_alike(self._model.policy.parameters()):
            self._share({"Policy": self._model.policy})

    def _share(self, modules: Mapping[str, Any]) -> None:
        states = self._group.share(None if self._group.rank else {name: state_of(modules[name]) for name in modules})
        for name in states if self._group.rank else ():
            restore(name, modules[name], states[name])

    def _is_alike(self, tensors: Iterable[torch.Tensor]) -> bool:
        checksum = zlib.crc32(b"".join(tensor.numpy(force=True).tobytes() for tensor in tensors))
        return int(self._group.sum(np.array(checksum))) == self._group.count * checksum


class SharedNormalizer:
    """VecNormalize learns at every step. Between rollouts, each worker's takes in what the others have seen."""

    def __init__(self, model: Front, peers: Peers) -> None:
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

"""Choose how a policy is run, and keep that choice for as long as its modules stay as they are."""

import threading
from itertools import chain
from operator import is_

import torch
from torch import nn

from recall_rl.agents.acting.kernel_runner import KernelRunner
from recall_rl.agents.acting.torch_runner import TorchRunner
from recall_rl.agents.kernels.obstacles import GLOBAL_HOOKS, HOOKS, Obstacle
from recall_rl.agents.networks.network import Network, PPONetwork, SACNetwork

_CACHE = "_runner_cache"
_NOT_SETTINGS = "training", "in_features", "out_features", "inplace", "steps_since_cloning"
Runner = KernelRunner | TorchRunner


class Fingerprint:
    """Notices, within microseconds, a module, tensor or setting that is added, replaced, moved or given a hook."""

    def __init__(self, root: nn.Module) -> None:
        modules = list(root.modules())
        self._tables = [t for part in modules for t in (part._modules, part._parameters, part._buffers) if t]
        self._sized = [*GLOBAL_HOOKS, *(vars(part)[name] for part in modules for name in HOOKS), *map(vars, modules)]
        self._tensors = [*root.parameters(), *root.buffers()]
        names = [(vars(part), name) for part in modules for name in vars(part)]
        settings = [(owner, name) for owner, name in names if name[0] != "_" and name not in _NOT_SETTINGS]
        self._owners, self._names = [pair[0] for pair in settings], [pair[1] for pair in settings]
        self._members, self._numbers = self._read()

    def matches(self) -> bool:
        members, numbers = self._read()
        return numbers == self._numbers and all(map(is_, members, self._members))

    def _read(self) -> tuple[list[object], list[int]]:
        members = [*chain(*map(dict.values, self._tables)), *map(dict.get, self._owners, self._names)]  # type: ignore[arg-type]
        return members, [len(members), sum(map(len, self._sized)), *map(torch.Tensor.data_ptr, self._tensors)]


class _Cache(threading.local):
    """Per thread, as kernels reuse their working memory. A copy of the policy starts with an empty one."""

    fingerprint: Fingerprint | None = None
    runner: Runner

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Cache, ()


def runner_of(policy: nn.Module) -> Runner:
    """The fastest implementation of the `Policy` protocol that gives the results of this policy's network."""
    cache = policy.__dict__.get(_CACHE) or policy.__dict__.setdefault(_CACHE, _Cache())
    if cache.fingerprint is None or not cache.fingerprint.matches():
        cache.runner, cache.fingerprint = _make_runner(policy), Fingerprint(policy)
    return cache.runner


def network_of(policy: nn.Module) -> Network:
    return runner_of(policy).network


def choose_anew(policy: nn.Module, use_kernels: bool) -> None:
    """Have the next call look at everything again, and not only at what a fingerprint can see."""
    vars(policy).update({"use_kernels": use_kernels, _CACHE: _Cache()})


def _make_runner(policy: nn.Module) -> Runner:
    network = SACNetwork(policy) if hasattr(policy, "critic_target") else PPONetwork(policy)
    try:
        if not policy.__dict__.get("use_kernels", True):
            raise Obstacle("use_kernels is False")
        return KernelRunner(network)
    except Obstacle as obstacle:
        return TorchRunner(network, str(obstacle))

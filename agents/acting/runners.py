"""Choose how a policy is run, and keep that choice for as long as its modules stay as they are."""

import threading
from itertools import chain
from operator import is_
from typing import Any

import torch
from torch import nn

from recall_rl.agents.acting.kernel_runner import KernelRunner
from recall_rl.agents.acting.torch_runner import ForeignRunner, TorchRunner
from recall_rl.agents.policies.network import Network
from recall_rl.agents.policies.towers import Towers


class Fingerprint:
    """Notices, within microseconds, a module or parameter that is replaced, moved or given a hook."""

    def __init__(self, module: nn.Module) -> None:
        modules = list(module.modules())
        self._tables: list[Any] = [table for part in modules for table in (part._modules, part._parameters) if table]
        self._hooks = [
            t for part in modules for t in (part._forward_hooks, part._forward_pre_hooks, part._backward_hooks)
        ]
        self._parameters = list(module.parameters())
        self._members, self._numbers = self._read()

    def matches(self) -> bool:
        members, numbers = self._read()
        return numbers == self._numbers and all(map(is_, members, self._members))

    def _read(self) -> tuple[list[Any], list[int]]:
        members = list(chain.from_iterable(map(dict.values, self._tables)))
        return members, [len(members), sum(map(len, self._hooks)), *map(torch.Tensor.data_ptr, self._parameters)]


class _Cache(threading.local):
    """Per thread, as kernels reuse their working memory. A copy of the policy starts with an empty one."""

    fingerprint: Fingerprint | None = None
    use_kernels = True
    runner: Any

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Cache, ()


def network_of(policy: Any) -> Any:
    runner = runner_of(policy)
    return runner.towers.network if isinstance(runner, KernelRunner) else runner.network


def runner_of(policy: Any) -> Any:
    """The fastest implementation of the `Policy` protocol that gives this policy's results."""
    return _current(policy).runner


def uses_kernels(policy: Any) -> bool:
    return policy.__dict__.get("use_kernels", True)


def _make_runner(policy: Any) -> Any:
    if hasattr(type(policy), "_make_runner"):  # SAC's policies
        return policy._make_runner(uses_kernels(policy))
    network = Network(policy)
    towers = Towers.of(network) if uses_kernels(policy) else None
    if towers is not None:
        return KernelRunner(towers)
    return ForeignRunner(network) if network.is_foreign else TorchRunner(network)


def _current(policy: Any) -> _Cache:
    cache = policy.__dict__.get("_runner_cache")
    if cache is None:
        cache = policy._runner_cache = _Cache()
    if cache.fingerprint is None or cache.use_kernels != uses_kernels(policy) or not cache.fingerprint.matches():
        cache.runner = _make_runner(policy)
        cache.use_kernels, cache.fingerprint = uses_kernels(policy), Fingerprint(policy)
    return cache

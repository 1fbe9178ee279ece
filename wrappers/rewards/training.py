"""Several providers, set up, consulted, trained and logged together."""

import contextlib
import math
import warnings
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import itemgetter

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.utils import set_random_seed

from recall_rl.base.arguments import check_integer
from recall_rl.base.arrays import map_arrays, named, unnamed
from recall_rl.base.peers import Peers
from recall_rl.base.protocols import Logger, Stateful
from recall_rl.base.spaces.observations import ObservationSpec
from recall_rl.episodes.columns import combine
from recall_rl.episodes.sequences import Sequences
from recall_rl.wrappers.rewards.demonstrations import LONGEST_HISTORY
from recall_rl.wrappers.rewards.networks import as_numpy, shapes_of, turned
from recall_rl.wrappers.rewards.provider import Batch, RewardProvider, traits_of

ByStep = np.ndarray | list[np.ndarray]  # [steps, envs]

# Fresh steps are learned from this many times, in minibatches of about this many.
PASSES, MINIBATCH_STEPS = 4, 256
EPISODES_AVERAGED = 100
# Observations of more values than the first come with a context of only the second.
LARGE_OBSERVATION, SHORT_CONTEXT = 64, 32


def check_providers(providers: Iterable[RewardProvider] | None) -> list[RewardProvider]:
    if providers is not None and (isinstance(providers, str | dict) or not isinstance(providers, Iterable)):
        raise TypeError(f"Reward providers come in a list, such as [Curiosity()], not {providers!r:.80}")
    listed, names = list(providers or ()), set()
    for provider in listed:
        if not isinstance(provider, RewardProvider):
            raise TypeError(f"Expected an instance of RewardProvider, such as Curiosity(), not {provider!r:.80}")
        if not hasattr(provider, "strength") or not hasattr(provider, "name"):
            raise TypeError(f"{type(provider).__name__}.__init__ must call super().__init__()")
        if provider.name in names:
            raise ValueError(f"Two reward providers have the name {provider.name!r}. Give one another with name=.")
        names.add(provider.name)
    return listed


def is_set_up(provider: RewardProvider) -> bool:
    return "device" in vars(provider) and "action_space" in vars(provider)


def set_up(
    provider: RewardProvider, observation_space: spaces.Space, action_space: spaces.Space, device: torch.device | str
) -> None:
    """Unless it has been, so that what it has learned is kept."""
    if not is_set_up(provider):
        provider.setup(observation_space, action_space, torch.device(device))
        defaults = {"observation_space": observation_space, "action_space": action_space, "device": device}
        for name, value in defaults.items():  # a subclass need not call the base's `setup`
            vars(provider).setdefault(name, value)
        has_optimizer = any(isinstance(one, torch.optim.Optimizer) for one in vars(provider).values())
        if has_optimizer and not modules_of([provider]):
            warnings.warn(
                f"{provider.name} has an optimiser, but its get_modules() is empty, so no checkpoint will hold what it "
                "learns. Return its networks and optimisers there.",
                stacklevel=2,
            )
    for own, given in (provider.observation_space, observation_space), (provider.action_space, action_space):
        if shapes_of(own) != shapes_of(given):
            raise ValueError(f"{provider.name} was set up for {own} and cannot serve {given}. Build a new provider.")


def modules_of(providers: Iterable[RewardProvider], taken: Iterable[str] = ()) -> dict[str, Stateful]:
    modules: dict[str, Stateful] = {}
    for provider in providers:
        if not isinstance(own := provider.get_modules(), Mapping):
            raise TypeError(f"{provider.name}.get_modules must return a dict by name, not {own!r:.80}")
        for name, module in own.items():
            if not (hasattr(module, "state_dict") and hasattr(module, "load_state_dict")):
                raise TypeError(
                    f"{provider.name}'s module {name!r} needs state_dict() and load_state_dict() to be saved"
                )
            if name in modules or name in taken:
                raise ValueError(f"{provider.name} names a module {name!r}, as another does. Put self.name in the key.")
            modules[name] = module
    return modules


def context_of(provider: RewardProvider) -> int:
    """How many earlier steps of its episode a step is scored with, where no `state` stands in for them."""
    if provider.context_steps is not None:
        return check_integer("context_steps", provider.context_steps, 0)
    if _is_built_in(provider) and not traits_of(provider).state_size:
        return 0
    size = sum(math.prod(sensor.shape) for sensor in ObservationSpec(provider.observation_space).sensors.values())
    return SHORT_CONTEXT if size > LARGE_OBSERVATION else LONGEST_HISTORY


def score(provider: RewardProvider, batch: Batch, state: np.ndarray | None = None) -> np.ndarray:
    """The provider's checked rewards [B, L], zero on the padding. Advances `state` [B, its size] in place."""
    mask = batch["mask"]
    if not mask.size:
        return np.zeros(mask.shape, np.float32)
    given = _batch_for(provider, batch) | ({"state": state} if traits_of(provider).state_size else {})
    rewards = as_numpy(provider.evaluate(given))
    if rewards.shape != mask.shape or rewards.dtype.kind not in "fiub":
        raise ValueError(
            f"{provider.name}.evaluate must return numbers of shape {mask.shape}, one for each step, "
            f"not {rewards.dtype} of shape {rewards.shape}"
        )
    return checked_rewards(provider, np.where(mask, rewards, 0).astype(np.float32))


def checked_rewards(provider: RewardProvider, rewards: np.ndarray) -> np.ndarray:
    if np.count_nonzero(np.isfinite(rewards)) < rewards.size:
        raise ValueError(f"{provider.name} gave a NaN or infinite reward. It has not reached the model.")
    return rewards


def _batch_for(provider: RewardProvider, batch: Batch) -> Sequences:
    """A user's code gets a copy, as other providers read the batch after it."""
    if _is_built_in(provider):
        return dict(batch)
    shapes = {key: sensor.shape for key, sensor in ObservationSpec(provider.observation_space).sensors.items()}
    obs = {key: turned(part, shapes.get(key, ())) for key, part in named(batch["obs"]).items()}
    return {field: map_arrays(np.ndarray.copy, arrays) for field, arrays in {**batch, "obs": unnamed(obs)}.items()}


class Report:
    """What is logged of the providers: each one's return per episode, and the statistics of its updates."""

    def __init__(self) -> None:
        self._returns: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=EPISODES_AVERAGED))
        self._statistics: dict[str, list[float]] = defaultdict(list)

    def add_rewards(self, name: str, rewards: ByStep, starts: ByStep, dones: ByStep, totals: np.ndarray) -> None:
        """`totals` [envs] carries the running episodes' on, in place."""
        for step in range(len(rewards)):
            totals[starts[step]] = 0
            totals += rewards[step]
            if np.count_nonzero(dones[step]):
                self.add_returns(name, totals[dones[step]])

    def add_returns(self, name: str, returns: np.ndarray) -> None:
        self._returns[name].extend(returns.tolist())

    @torch.enable_grad()
    def update(self, provider: RewardProvider, batch: Batch) -> None:
        statistics = provider.update(_batch_for(provider, batch))
        if not (statistics is None or isinstance(statistics, Mapping)):
            raise TypeError(f"{provider.name}.update must return a dict of numbers to log, not {statistics!r:.80}")
        for key, value in (statistics or {}).items():
            if (number := as_numpy(value)).size != 1 or number.dtype.kind not in "fiub":
                raise TypeError(f"{provider.name}.update must return one number for {key!r}, not {value!r:.80}")
            self._statistics[f"{provider.name}/{key}"].append(float(number.item()))

    def write(self, logger: Logger) -> None:
        for name, returns in self._returns.items():
            logger.record(f"rollout/ep_{name}_mean", sum(returns) / len(returns))
        for key, values in self._statistics.items():
            logger.record(key, sum(values) / len(values))
        self._statistics.clear()


def train(provider: RewardProvider, batch: Sequences, state: np.ndarray, report: Report) -> None:
    """Several shuffled passes over fresh rows, which begin from `state`."""
    if not learns(provider) or not len(state):
        return
    batch = batch | {"state": state} if traits_of(provider).state_size else batch
    rows = len(batch["mask"])
    parts = min(rows, max(1, round(np.count_nonzero(batch["mask"]) / MINIBATCH_STEPS)))
    for _ in range(PASSES):
        for chosen in np.array_split(np.random.permutation(rows), parts):
            report.update(provider, {field: map_arrays(itemgetter(chosen), rows) for field, rows in batch.items()})


def train_together(provider: RewardProvider, batch: Sequences, state: np.ndarray, report: Report, peers: Peers) -> None:
    """`train`, so that the provider ends the same on every worker.

    A built-in one learns from this worker's rows, and its copies are then averaged. What a user's keeps may not be
    fit for averaging, so every copy of it learns from all the rows, with the same random numbers.
    """
    if peers.count == 1 or not learns(provider):
        train(provider, batch, state, report)
    elif _is_built_in(provider):
        train(provider, batch, state, report)
        peers.average(tensor for module in provider.get_modules().values() for tensor in module.state_dict().values())
    else:
        batches, states, seeds = zip(*peers.gather((batch, state, np.random.randint(2**31))), strict=True)
        with _seeded(seeds[0]):
            train(provider, joined(batches), np.concatenate(states), report)


def learns(provider: RewardProvider) -> bool:
    return type(provider).update is not RewardProvider.update or "update" in vars(provider)


def _is_built_in(provider: RewardProvider) -> bool:
    return type(provider).__module__.startswith(f"{__package__}.")


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Afterwards each worker draws its own numbers again."""
    own = np.random.randint(2**31)
    set_random_seed(seed)
    try:
        yield
    finally:
        set_random_seed(own)


def joined(batches: Sequence[Sequences]) -> Sequences:
    """The rows of all, padded to one length."""

    def join(arrays: list[np.ndarray]) -> np.ndarray:
        starts = np.cumsum([0, *map(len, arrays)])
        rows = np.zeros((starts[-1], max(one.shape[1] for one in arrays), *arrays[0].shape[2:]), arrays[0].dtype)
        for start, array in zip(starts, arrays, strict=False):
            rows[start : start + len(array), : array.shape[1]] = array
        return rows

    return {field: combine(join, [batch[field] for batch in batches]) for field in batches[0]}

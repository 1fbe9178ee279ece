"""Acting with SAC's actor."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from recall_rl.agents.acting.kernel_runner import Sampler
from recall_rl.agents.cores.timelines import core_tower
from recall_rl.agents.kernels.autograd import as_array
from recall_rl.agents.kernels.tower import Tower
from recall_rl.agents.policies.towers import as_tensor, flattener
from recall_rl.agents.sac.network import LOG_STD_RANGE, SoftNetwork
from recall_rl.base.arrays import Arrays, map_arrays
from recall_rl.base.spaces.actions import ActionSpec

_NO_VALUES = np.zeros(0, np.float32)


class SoftRunner:
    """The `Policy` protocol, on kernels where there are kernels for everything after the features extractor."""

    def __init__(self, network: SoftNetwork, use_kernels: bool) -> None:
        self.network, self.layout, self.device = network, network.layout, network.policy.device
        self.observations, self.actions, self.state_size = network.observations, network.actions, network.layout.size
        actor, spec = network.actor, network.actions
        self._towers: list[Any] = []
        if use_kernels and not actor.use_sde:
            heads = [actor.latent_pi, actor.mu, *([actor.log_std] if spec.continuous else [])]
            towers = [*map(core_tower, network.cores), *(Tower.of([head]) for head in heads)]
            self._towers = [] if None in towers else towers
        self._flatten = flattener(actor.features_extractor, self.observations, network.policy.normalize_images)
        self._sample = Sampler(ActionSpec(spaces.MultiDiscrete(list(spec.branches)))) if spec.branches else None

    def act(
        self, obs: Arrays, state: np.ndarray, masks: np.ndarray | None, deterministic: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        actions, after = (self._on_kernels if self._towers else self._in_torch)(obs, state, masks, deterministic)
        if np.count_nonzero(np.isnan(actions)):
            raise FloatingPointError("The policy's output is NaN: so are its weights, state or input")
        self.remember(after, actions)
        return actions, after

    def remember(self, state: np.ndarray, actions: np.ndarray) -> None:
        """Make `actions` the previous ones, in place."""
        if self.layout.action_size:
            state[:, self.layout.core_size :] = self.actions.encode(actions)

    def _on_kernels(self, obs: Arrays, state: np.ndarray, masks: Any, deterministic: bool) -> tuple[Any, np.ndarray]:
        if self._flatten:
            seen = self._flatten(obs)
        else:
            with torch.no_grad():
                seen = as_array(self.network.features(map_arrays(as_tensor, obs)))
        after, count = np.empty_like(state), self.actions.continuous
        body, mu, *log_std = self._towers[len(self.network.cores) :]
        if self.network.cores:
            inputs = np.concatenate([seen, state[:, self.layout.core_size :]], axis=1)
            seen = np.concatenate([self._towers[0].step(inputs, state, after), seen], axis=1)
        latent = body.step(seen, state, after)
        outputs = mu.step(latent, state, after)
        values = outputs[:, :count]
        if count and not deterministic:
            spread = np.exp(log_std[0].step(latent, state, after).clip(*LOG_STD_RANGE))
            values = values + spread * torch.randn(values.shape).numpy()
        if self._sample is None:
            return np.tanh(values), after
        choices, _ = self._sample(np.ascontiguousarray(outputs[:, count:]), _NO_VALUES, masks, deterministic)
        return np.concatenate([np.tanh(values), choices], axis=1), after

    @torch.no_grad()
    def _in_torch(self, obs: Arrays, state: np.ndarray, masks: Any, deterministic: bool) -> tuple[Any, np.ndarray]:
        network, size = self.network, self.layout.core_size
        features, memory, after = network.features(map_arrays(self._tensor, obs)), None, np.empty_like(state)
        for core in network.cores:
            before = self._tensor(state)
            no_starts = torch.zeros(1, len(state), dtype=torch.bool, device=self.device)
            (memory,), last = core(torch.cat([features, before[:, size:]], dim=1)[None], before[:, :size], no_starts)
            after[:, :size] = last.cpu().numpy()
        masks = None if masks is None else self._tensor(masks)
        values, log_probs, _ = network.choose(network.latent(features, memory), masks, deterministic)
        choices = [one.argmax(dim=1) if deterministic else torch.multinomial(one.exp(), 1) for one in log_probs]
        return torch.column_stack([values, *choices]).float().cpu().numpy(), after

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return as_tensor(array, self.device)

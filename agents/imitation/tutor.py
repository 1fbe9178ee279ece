"""Gradient steps that move an actor towards demonstrated actions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from recall_rl.agents.acting.runners import network_of
from recall_rl.agents.checkpoints.carried import normalizer_of
from recall_rl.agents.imitation.losses import Lesson, cloning_loss
from recall_rl.agents.kernels.adam import ClippedStep
from recall_rl.agents.networks.encoder import Encoder
from recall_rl.agents.networks.network import Network
from recall_rl.base.arguments import check_finite, check_integer
from recall_rl.base.arrays import map_arrays, named
from recall_rl.base.normalizer import Normalizer
from recall_rl.base.pieces import Pieces
from recall_rl.base.spaces.observations import ObservationSpec
from recall_rl.episodes.demos.fit import Demos
from recall_rl.wrappers.rewards.demonstrations import LONGEST_HISTORY, Demonstrations

DEFAULT_WINDOW = 64
MAX_GRAD_NORM = 1.0
PRETRAINING_PASSES, FEWEST_PRETRAINING_STEPS, PRETRAINING_REPORTS = 20, 500, 5


class Tutor:
    """Has an Adam of its own, so that cloning leaves the algorithm's moments alone."""

    def __init__(self, model: Any, demos: Demos) -> None:
        self.demos = Demonstrations(demos, model.observation_space, model.action_space)
        self.optimizer = torch.optim.Adam(getattr(model.policy, "actor", model.policy).parameters())
        remembers = network_of(model.policy).layout.size > 0
        self._history = LONGEST_HISTORY if remembers else 0
        self._windows = self.demos.windows((model.sequence_length or DEFAULT_WINDOW) if remembers else 1)

    def teach(self, model: Any, rates: Sequence[float], batch_size: int) -> float:
        """One step at each learning rate. Returns the mean loss."""
        network, step = network_of(model.policy), ClippedStep(self.optimizer, model.use_kernels)
        total, was_training = 0.0, model.policy.training
        if not was_training:
            model.policy.set_training_mode(True)
        try:
            for rate in rates:
                self.optimizer.param_groups[0]["lr"] = rate
                self.optimizer.zero_grad()
                loss = cloning_loss(network, self._lesson(model, network, batch_size), model.use_kernels)
                loss.backward()
                model.peers.sum_gradients(step.parameters, 1 / model.peers.count)
                step(MAX_GRAD_NORM)
                total += loss.item()
        finally:
            self.optimizer.zero_grad()
            if not was_training:
                model.policy.set_training_mode(False)
        return total / max(1, len(rates))

    def _lesson(self, model: Any, network: Network, batch_size: int) -> Lesson:
        """Windows drawn so that every step is as likely, each after the earlier part of its episode."""
        count = len(self._windows[0])
        picks = np.random.randint(count, size=-(-batch_size * count // self.demos.steps))
        episodes, starts, sizes = (column[picks] for column in self._windows)
        history = np.minimum(starts, self._history)
        batch, pieces = self.demos.read(episodes, starts - history, history + sizes), Pieces(history + sizes)
        owners = pieces.order[pieces.owners]

        def packed(arrays: Any) -> Any:
            return map_arrays(lambda array: array[owners, pieces.steps], arrays)

        obs, normalize = packed(batch["obs"]), normalizer_of(model)
        masks = packed(batch["action_masks"]) if model.use_masking and "action_masks" in batch else None
        return Lesson(
            pieces,
            obs if normalize is None else normalize(obs),
            network.actions.from_env(packed(batch["actions"])),
            None if masks is None or masks.all() else masks,
            np.flatnonzero(pieces.steps >= history[owners]),
        )


def pretrain(model: Any, demos: Demos, gradient_steps: int | None, batch_size: int, learning_rate: float) -> None:
    batch_size = check_integer("batch_size", batch_size, 1)
    learning_rate = check_finite("learning_rate", learning_rate, 0)
    if getattr(model, "framework", "torch") != "torch":
        raise ValueError('pretrain needs framework="torch"')
    check_normalizer(normalizer_of(model), model.observation_space)
    tutor = Tutor(model, demos)
    if gradient_steps is None:
        gradient_steps = max(FEWEST_PRETRAINING_STEPS, PRETRAINING_PASSES * tutor.demos.steps // batch_size)
    rates = np.linspace(learning_rate, 0, check_integer("gradient_steps", gradient_steps, 1), endpoint=False)
    _start_statistics(model, tutor.demos)
    done = 0
    for part in np.array_split(rates, min(PRETRAINING_REPORTS, len(rates))):
        loss, done = tutor.teach(model, part.tolist(), batch_size), done + len(part)
        if model.verbose >= 1:
            print(f"Cloned {tutor.demos.steps} steps in {done} of {gradient_steps} updates, with a loss of {loss:.3g}")


def check_normalizer(normalizer: Normalizer | None, observation_space: spaces.Space) -> None:
    """Demonstrations are raw, so it must be able to turn them into what the policy sees."""
    shapes = {key: sensor.shape for key, sensor in ObservationSpec(observation_space).sensors.items()}
    if normalizer is not None and any(shapes.get(key) != mean.shape for key, mean in normalizer.means.items()):
        raise ValueError(
            "A wrapper outside VecNormalize, such as VecFrameStack, changes the observations, so raw demonstrations "
            "cannot be matched with what the policy sees. Put that wrapper inside VecNormalize."
        )


def _start_statistics(model: Any, demos: Demonstrations) -> None:
    """Normalisers that have seen nothing learn the demonstrations' scale, or the first rollout would undo the work."""
    scaler, episodes = model.get_vec_normalize_env(), demos.buffer.episodes
    if scaler is not None and scaler.norm_obs and scaler.training:
        for key, moments in named(scaler.obs_rms).items():
            for episode in episodes.values() if moments.count < 1 else ():
                moments.update(named(episode.obs)[key])
    normalize = normalizer_of(model) or (lambda obs: obs)
    for module in model.policy.modules():
        if isinstance(module, Encoder) and module.is_fresh():
            for episode in episodes.values():
                module.observe(normalize(episode.obs))

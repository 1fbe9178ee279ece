"""Act in the envs, and store what happens as it was before any normalisation."""

from typing import TYPE_CHECKING, Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecNormalize

from recall_rl.agents.acting.runners import runner_of
from recall_rl.agents.algorithm import reads_locals
from recall_rl.agents.policies.encoder import Encoder
from recall_rl.base.arrays import map_arrays, named
from recall_rl.episodes.sequences import generator
from recall_rl.wrappers.originals import originals, unnormalized

if TYPE_CHECKING:
    from recall_rl.agents.sac.algorithm import RecurrentSAC


def take_step(model: "RecurrentSAC", callback: BaseCallback, context: dict[str, Any]) -> tuple[np.ndarray, bool]:
    """One step of every env. Returns `dones`, and False if a callback stopped the run."""
    feed, normalizer, runner = model._follow_env(), model._vec_normalize_env, runner_of(model.policy)
    spec, masks = runner.actions, model._last_masks
    last_obs: Any = model._last_obs
    starts = model._last_episode_starts
    if masks is not None:
        vars(model.policy)["requires_masks"] = True
    # The policy runs during the warm-up too, so that its memory is ready when that ends in mid-episode.
    actions, state = runner.act(last_obs, model._fresh_state(), masks, False)
    if model.num_timesteps < model.learning_starts and not (model.use_sde and model.use_sde_at_warmup):
        actions = spec.random(model.n_envs, masks, generator(None))
    if model.action_noise is not None:
        actions = np.clip(actions + model.action_noise(), -1, 1).astype(np.float32)
    runner.remember(state, actions)
    env_actions = spec.to_env(actions)
    # A copy, as an env may overwrite the arrays that it gave.
    obs = map_arrays(np.array, unnormalized(normalizer, last_obs, model._last_original_obs))

    try:
        with originals(normalizer) as seen:
            new_obs, rewards, dones, infos = feed.step(env_actions, model.num_timesteps + model.n_envs)
        new_masks = feed.masks(new_obs, dones, infos)
        if normalizer is not None:
            _check_rewards_pass_through(normalizer, rewards)
    except BaseException:
        model._last_obs = None  # the envs are in an unknown state, so the next `learn` resets them
        raise
    model.num_timesteps += model.n_envs
    try:
        if reads_locals(callback):
            names = {"actions": env_actions, "buffer_actions": actions, "action_masks": masks, "new_obs": new_obs}
            callback.update_locals(context | names | {"rewards": rewards, "dones": dones, "infos": infos})
        model._is_mid_step = True
        carry_on = callback.on_step()
    finally:  # also when a callback stops the run, or the model and its buffer would be a step behind the envs
        model._last_obs, model._last_episode_starts, model._is_mid_step = new_obs, dones, False
        model._last_state, model._last_masks = state, new_masks
        if normalizer is not None:
            model._last_original_obs, rewards = normalizer.get_original_obs(), normalizer.get_original_reward()
        next_obs = map_arrays(np.array, unnormalized(normalizer, new_obs, model._last_original_obs))
        finals = iter(seen[1:])
        for row in np.flatnonzero(dones):
            if (final := infos[row].get("terminal_observation")) is not None:
                for key, value in named(unnormalized(normalizer, final, next(finals, None))).items():
                    named(next_obs)[key][row] = value
        # An ended episode's last mask is unknown: the env has been reset since.
        next_masks = None if new_masks is None else new_masks | dones[:, None]
        model.replay_buffer.add(
            obs, next_obs, actions, rewards, dones, infos, action_masks=masks, next_action_masks=next_masks
        )
    model._update_info_buffer(infos, dones)
    if model._signals is not None:
        model._signals.watch(obs, starts, actions, (next_obs, rewards, dones, infos), model.logger)
    feed.warn_if_out_of_bounds(new_obs)
    for extractor in {model.actor.features_extractor, model.critic.features_extractor}:
        if isinstance(extractor, Encoder):
            extractor.observe(new_obs)
    if model.env is not feed.venv:  # a callback has set another
        model._last_obs = None
    return dones, bool(carry_on)


def _check_rewards_pass_through(normalizer: VecNormalize, rewards: np.ndarray) -> None:
    if not np.allclose(rewards, normalizer.normalize_reward(normalizer.old_reward), rtol=1e-4):
        raise ValueError(
            "A wrapper outside VecNormalize changes the reward. SAC stores the reward that VecNormalize was given, "
            "so the change would be lost: put that wrapper inside VecNormalize."
        )

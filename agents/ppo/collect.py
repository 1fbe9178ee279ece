"""Fill a rollout by acting in the envs."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback

from recall_rl.agents.algorithm import is_idle, reads_locals
from recall_rl.agents.policies.towers import as_tensor
from recall_rl.agents.ppo.rollout import Rollout
from recall_rl.base.arrays import map_arrays, named
from recall_rl.base.protocols import ActorCritic, Decision

if TYPE_CHECKING:
    from recall_rl.agents.ppo.algorithm import RecurrentPPO


def collect(model: "RecurrentPPO", callback: BaseCallback, rollout: Rollout, n_steps: int) -> bool:
    """False if a callback stopped it."""
    feed, has_callback, shows_locals = model._follow_env(), not is_idle(callback), reads_locals(callback)
    runner, signals = model._runner(), model._signals
    for step in range(n_steps):
        if model.use_sde and model.sde_sample_freq > 0 and step % model.sde_sample_freq == 0:
            model.policy.reset_noise(model.n_envs)
        obs: Any = model._last_obs
        starts: Any = model._last_episode_starts
        state, masks = model._fresh_state(), model._last_masks
        if masks is not None:
            vars(model.policy)["requires_masks"] = True
        decision = runner.explore(obs, state, masks)
        rollout.record(obs, starts, state, masks, decision)  # now, as an env may overwrite the arrays that it gave
        env_actions = runner.actions.to_env(decision.actions)

        try:
            if signals is None:
                new_obs, rewards, dones, infos = feed.step(env_actions, model.num_timesteps + model.n_envs)
            else:
                new_obs, rewards, dones, infos = signals.step(model, runner, state, env_actions)
            new_masks = feed.masks(new_obs, dones, infos)
        except BaseException:
            model._last_obs = None  # the envs are in an unknown state, so the next `learn` resets them
            raise
        model.num_timesteps += model.n_envs
        try:
            if shows_locals:
                results = {"new_obs": new_obs, "rewards": rewards, "dones": dones, "infos": infos}
                context = {"callback": callback, "n_steps": step, "n_rollout_steps": n_steps, "action_masks": masks}
                callback.update_locals(_locals(model, runner, decision, env_actions) | results | context)
            if has_callback:
                model._is_mid_step = True
                carry_on = callback.on_step()
                runner = model._runner()
        finally:  # also when a callback stops the run, or the model would be a step behind its envs
            model._last_obs, model._last_episode_starts, model._is_mid_step = new_obs, dones, False
            model._last_state, model._last_masks = decision.state, new_masks
        model._update_info_buffer(infos, dones)
        if has_callback and not carry_on:
            return False

        if np.count_nonzero(dones):
            _value_truncated_episodes(runner, rollout, signals, decision.state, dones, infos)
        rollout.advance(rewards)
        if model.env is not feed.venv:  # a callback has set another, which counts as the end of every episode
            model._last_obs = None
            feed = model._follow_env()
    return True


def _value_truncated_episodes(
    runner: ActorCritic, rollout: Rollout, signals: Any, state: np.ndarray, dones: np.ndarray, infos: list[Any]
) -> None:
    rows = [
        row
        for row in np.flatnonzero(dones).tolist()
        if infos[row].get("TimeLimit.truncated") and infos[row].get("terminal_observation") is not None
    ]
    if rows:
        finals = runner.observations.zeros(len(rows))
        for key, array in named(finals).items():
            for index, row in enumerate(rows):
                array[index] = runner.observations.flatten(infos[row]["terminal_observation"])[key]
        rollout.final_values[rollout.pos, rows] = runner.values(finals, state[rows])
        if signals is not None:
            signals.note_time_limits(runner, rows, finals, state[rows])


def _locals(model: "RecurrentPPO", runner: Any, decision: Decision, env_actions: np.ndarray) -> dict[str, Any]:
    """The names that sb3-contrib's loop shows to callbacks, in its types and shapes."""
    device, spec = model.device, runner.actions
    actions = decision.actions.reshape(-1, *spec.shape) if spec.continuous else env_actions
    return {
        "self": model,
        "env": model.env,
        "rollout_buffer": model.rollout_buffer,
        "obs_tensor": map_arrays(lambda array: as_tensor(array, device), model._last_obs),
        "episode_starts": torch.as_tensor(np.asarray(model._last_episode_starts, np.float32), device=device),
        "actions": actions,
        "clipped_actions": env_actions,
        "values": torch.as_tensor(decision.values[:, None], device=device),
        "log_probs": torch.as_tensor(decision.log_probs, device=device),
        "lstm_states": runner.layout.to_states(decision.state, device),
    }

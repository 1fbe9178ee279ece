"""Scripts that extend sb3-contrib's RecurrentPPO give the same run on Recall's."""

import io

import numpy as np
import pytest
import sb3_contrib
import torch
from gymnasium import spaces
from sb3_contrib.common.recurrent.buffers import RecurrentRolloutBuffer
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import obs_as_tensor

import recall_rl
from tests.tasks import Anything

SETTINGS = {"n_steps": 16, "batch_size": 12, "n_epochs": 2, "seed": 0, "policy_kwargs": {"lstm_hidden_size": 8}}


class OwnCollection:
    def collect_rollouts(self, env, callback, rollout_buffer, n_rollout_steps):
        rollout_buffer.reset()
        while not rollout_buffer.full:
            obs, starts = obs_as_tensor(self._last_obs, self.device), torch.tensor(self._last_episode_starts).float()
            with torch.no_grad():
                actions, values, log_probs, states = self.policy(obs, self._last_lstm_states, starts)
            after, rewards, dones, infos = env.step(actions.numpy())
            self.num_timesteps += env.num_envs
            self._update_info_buffer(infos, dones)
            step = self._last_obs, actions.numpy()[:, None], rewards + 1, self._last_episode_starts, values, log_probs
            rollout_buffer.add(*step, lstm_states=self._last_lstm_states)
            self._last_obs, self._last_episode_starts, self._last_lstm_states = after, dones, states
        rollout_buffer.compute_returns_and_advantage(last_values=values, dones=dones)
        return True


class StockCollection:
    collect_rollouts = sb3_contrib.RecurrentPPO.collect_rollouts


class HalvedBuffer(RecurrentRolloutBuffer):
    def add(self, obs, action, reward, *others, **states):
        super().add(obs, action, reward / 2, *others, **states)


class OwnBuffer:
    def _setup_model(self):
        super()._setup_model()
        old = self.rollout_buffer
        self.rollout_buffer = HalvedBuffer(
            self.n_steps, old.observation_space, old.action_space, old.hidden_state_shape, old.device, n_envs=old.n_envs
        )


class ReplacedStates:
    def collect_rollouts(self, *arguments, **options):
        states = self._last_lstm_states
        self._last_lstm_states = RNNStates(tuple(part + 1 for part in states.pi), states.vf)
        return super().collect_rollouts(*arguments, **options)


class EditedStates:
    def train(self):
        self._last_lstm_states.pi[1].fill_(2)
        super().train()


class EditedRewards:
    def train(self):
        buffer = self.rollout_buffer
        buffer.rewards += buffer.hidden_states_pi[:, 0].sum(axis=-1) * (1 - buffer.episode_starts)
        buffer.compute_returns_and_advantage(torch.zeros(self.n_envs), self._last_episode_starts)
        super().train()


class OwnResets:
    def collect_rollouts(self, env, *arguments, **options):
        self._last_obs, self._last_episode_starts = env.reset(), np.ones(env.num_envs, bool)
        return super().collect_rollouts(env, *arguments, **options)


def trained(base, mixin=None, space=None, callback=None):
    algorithm = base if mixin is None else type("Own", (mixin, base), {})
    env = make_vec_env(lambda: Anything(space), 2)
    model = algorithm("MlpLstmPolicy" if space is None else "MultiInputLstmPolicy", env, device="cpu", **SETTINGS)
    before = model.policy.parameters_to_vector()
    return model.learn(96, callback).policy.parameters_to_vector() - before


def assert_alike(**script):
    expected = trained(sb3_contrib.RecurrentPPO, **script)
    size = np.linalg.norm(expected)
    assert np.linalg.norm(trained(recall_rl.RecurrentPPO, **script) - expected) < 2e-3 * size
    return np.linalg.norm(trained(recall_rl.RecurrentPPO, space=script.get("space")) - expected) / size


@pytest.mark.parametrize("mixin", [OwnCollection, OwnBuffer, ReplacedStates, EditedStates, EditedRewards, OwnResets])
def test_a_subclass_trains_as_in_sb3_contrib(mixin):
    assert assert_alike(mixin=mixin) > 0.02, "the subclass changes nothing"


@pytest.mark.parametrize("mixin", [OwnCollection, StockCollection])
def test_own_collection_of_dicts(mixin):
    assert_alike(mixin=mixin, space=spaces.Dict(a=spaces.Discrete(3), b=spaces.Box(-1, 1, (2,))))


def test_a_callback_edits_the_memory():
    def forget(found, _):
        found["lstm_states"].pi[1].fill_(1)
        return True

    assert assert_alike(callback=ConvertCallback(forget)) > 0.02


def test_load_takes_sb3s_attributes_as_keywords():
    recall_rl.RecurrentPPO("MlpLstmPolicy", make_vec_env(Anything, 3), **SETTINGS).learn(1).save(file := io.BytesIO())

    def load(**keywords):
        return recall_rl.RecurrentPPO.load(io.BytesIO(file.getvalue()), **keywords)

    model = load(n_envs=1, num_timesteps=5)
    model.set_env(Anything())
    assert (model.n_envs, model.learn(1, reset_num_timesteps=False).num_timesteps) == (1, 21)
    with pytest.warns(UserWarning, match="n_envs=1 is ignored"):
        assert load(env=make_vec_env(Anything, 2), n_envs=1).n_envs == 2
    with pytest.raises(TypeError, match="n_envs"):
        load(n_env=1)

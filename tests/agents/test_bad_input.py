"""Under both algorithms, what SB3 lets through in silence is stopped and named."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from tests.tasks import Anything, quick_model

both = pytest.mark.parametrize("algo", ["ppo", "sac"])


class Faulty(gym.Wrapper):
    """Replaces parts of the result of one step."""

    def __init__(self, env, at=3, **changes):
        super().__init__(env)
        self.at, self.changes, self.count = at, changes, 0

    def step(self, action):
        result = dict(zip(["obs", "reward", "terminated", "truncated", "info"], self.env.step(action), strict=True))
        self.count += 1
        return tuple((result | self.changes if self.count == self.at else result).values())


@both
@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize(
    "fault",
    [
        {"obs": np.float32([0, np.nan, 0]), "terminated": False},
        {"obs": np.float32([0, 0, -np.inf]), "terminated": False},
        {"obs": np.float32([np.nan, 0, 0]), "truncated": True},
        {"reward": np.nan},
        {"reward": np.inf},
        {"reward": None},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_and_infinity_stop_before_the_model(algo, fault, normalized):
    env = DummyVecEnv([Anything, lambda: Faulty(Anything(), **fault), Anything])
    model = quick_model(algo, VecNormalize(env) if normalized else env)
    before = model.policy.parameters_to_vector()
    with pytest.raises(ValueError, match=r"Env 1 returned a NaN.* at step 9\b"):
        model.learn(48)
    np.testing.assert_array_equal(model.policy.parameters_to_vector(), before)
    after = model.learn(48, reset_num_timesteps=False).policy.parameters_to_vector()
    assert np.isfinite(after).all()
    assert (after != before).any()


@both
def test_a_huge_reward_leaves_the_weights_finite(algo):
    model = quick_model(algo, Faulty(Anything(), reward=1e30), batch_size=16)
    with pytest.raises(FloatingPointError, match="too large"):
        model.learn(200)
    assert np.isfinite(model.policy.parameters_to_vector()).all()


@pytest.mark.parametrize(
    ("space", "fault", "message"),
    [
        (None, {"obs": np.zeros(4)}, r"shape \(4,\), but its space has the shape \(3,\)"),
        (None, {"obs": np.zeros(1)}, r"shape \(1,\)"),
        (None, {"obs": 0.5}, r"shape \(\)"),
        (None, {"obs": None}, "does not hold numbers"),
        (None, {"reward": np.zeros(2)}, "one number as its reward"),
        (None, {"reward": None}, "one number as its reward"),
        (spaces.Box(0, 255, (3,), np.uint8), {"obs": np.array([0.7, 300, -1])}, "uint8 cannot hold"),
        (spaces.Discrete(3, start=5), {"obs": 1}, r"outside Discrete\(3, start=5\)"),
        (spaces.Dict(a=spaces.Discrete(2), b=spaces.Discrete(2)), {"obs": {"a": 0}}, r"lacks \['b'\]"),
    ],
)
def test_results_that_do_not_fit_are_named(space, fault, message):
    with pytest.raises((ValueError, TypeError), match=message):
        quick_model("ppo", Faulty(Anything(space), **fault)).learn(16)


@both
def test_an_observation_out_of_bounds_warns_once(algo):
    env = gym.wrappers.TransformObservation(Anything(), lambda obs: obs + 2, None)
    with pytest.warns(UserWarning, match="outside its space") as caught:
        quick_model(algo, env).learn(48)
    assert len(caught) == 1


class Counter(Anything):
    """Writes the step number into the one array that it ever returns."""

    def __init__(self):
        super().__init__(spaces.Box(0, 9, (1,)), limit=3, end_chance=0)
        self.array = np.zeros(1, np.float32)

    def reset(self, **options):
        super().reset(**options)
        self.array[:] = 0
        return self.array, {}

    def step(self, action):
        results = super().step(action)
        self.array[:] = self.steps
        return self.array, *results[1:]


def test_an_env_may_reuse_its_array():
    finals = []
    model = quick_model("ppo", Counter())
    model.learn(16, lambda found, _: finals.append(found["infos"][0].get("terminal_observation")) or True)
    assert [final.item() for final in finals if final is not None] == [3] * 5
    assert model.rollout_buffer.observations.flatten().tolist() == [0, 1, 2] * 5 + [0]


class StopAtThree(BaseCallback):
    def _on_step(self):
        return self.num_timesteps != 3


@both
def test_a_stopped_run_is_level_with_its_env(algo):
    model = quick_model(algo, Counter()).learn(16, StopAtThree())
    assert (model._last_obs.item(), model._last_episode_starts.item()) == (0, True)
    assert len(model.ep_info_buffer) == 1


@both
def test_overshooting_the_total_never_gives_a_negative_rate(algo):
    model = quick_model(algo, Anything(), learning_rate=lambda remaining: 1e-3 * remaining).learn(18)
    assert model.logger.name_to_value["train/learning_rate"] == 0


@both
def test_an_env_that_cannot_be_seeded_still_trains(algo):
    class Unseedable(DummyVecEnv):
        def seed(self, seed=None):
            raise NotImplementedError

    with pytest.warns(UserWarning, match="cannot be seeded"):
        model = quick_model(algo, Unseedable([Anything]))
    assert model.learn(32)._n_updates > 0


@both
def test_the_same_seed_gives_the_same_run(algo):
    first, again, other = (
        quick_model(algo, make_vec_env(Anything, 2), seed=seed).learn(64).policy.parameters_to_vector()
        for seed in (0, 0, 1)
    )
    np.testing.assert_array_equal(first, again)
    assert (first != other).any()


@pytest.mark.parametrize("use_kernels", [True, False])
@pytest.mark.parametrize(
    "settings", [{"batch_size": 15}, {"batch_size": 1}, {"n_steps": 1}, {"batch_size": 999}], ids=str
)
def test_a_minibatch_of_one_trains(settings, use_kernels):
    model = quick_model("ppo", Anything(), use_kernels=use_kernels, **settings).learn(16)
    assert np.isfinite(model.policy.parameters_to_vector()).all()


@pytest.mark.parametrize(
    ("algo", "settings", "message"),
    [
        *((algo, {"batch_size": size}, "batch_size must be") for algo in ("ppo", "sac") for size in (0, -1, 2.5)),
        *((algo, {"gamma": 2}, "gamma must be") for algo in ("ppo", "sac")),
        *((algo, {"learning_rate": "3e-4"}, "learning_rate must be") for algo in ("ppo", "sac")),
        *((algo, {"sequence_length": 9}, "cannot hold a window") for algo in ("ppo", "sac")),
        *((algo, {"policy": "MemoryPolcy"}, "Did you mean 'MemoryPolicy'") for algo in ("ppo", "sac")),
        *((algo, {"policy_kwargs": {"memory_sise": 4}}, "Did you mean 'memory_size'") for algo in ("ppo", "sac")),
        *((algo, {"use_sde": True}, "only be used with continuous") for algo in ("ppo", "sac")),
        ("ppo", {"n_steps": 0}, "n_steps must be"),
        ("ppo", {"n_epochs": 0}, "n_epochs must be"),
        ("ppo", {"clip_range_vf": 0}, "clip_range_vf must be"),
        ("ppo", {"policy_kwargs": {"lstm_hidden_size": 4}}, "Its width is memory_size"),
        ("sac", {"ent_coef": "automatic"}, "ent_coef must be"),
        ("sac", {"target_entropy": -1}, "target_entropy must be"),
        ("sac", {"optimize_memory_usage": True}, "drop optimize_memory_usage"),
        ("sac", {"policy_kwargs": {"shared_lstm": True}}, "is for RecurrentPPO"),
    ],
    ids=str,
)
def test_bad_settings_are_named(algo, settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        quick_model(algo, Anything(), **settings)


@both
@pytest.mark.parametrize("event", ["_on_rollout_start", "_on_step", "_on_rollout_end"])
def test_a_callback_may_change_the_env(algo, event):
    second = Anything()

    def switch(callback):
        if callback.model.num_timesteps == 16:
            callback.model.set_env(second)
        return True

    curriculum = type("Curriculum", (BaseCallback,), {"_on_step": lambda _: True, event: switch})
    quick_model(algo, Anything()).learn(48, curriculum())
    assert len(second.actions) == 32


def test_an_error_in_a_step_names_the_env_and_nothing_else():
    env = gym.wrappers.TransformAction(Anything(), lambda _: {}["missing"], None)
    with pytest.raises(KeyError) as caught:
        quick_model("ppo", env, seed=np.int64(3)).learn(16)
    assert caught.value.__notes__ == ["Raised by a step of env 0."]

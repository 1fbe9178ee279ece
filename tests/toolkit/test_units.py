"""`make` learns a task whatever its units. Each control is the same model with the scalers off."""

import gymnasium as gym
import numpy as np
import pytest

import recall_rl
from recall_rl.builder import plan

STEPS = {"ppo": 24_000, "sac": 1_200}
PLAIN = {
    "ppo": {"policy_kwargs": {"adapt_units": False}},
    "sac": {"policy_kwargs": {"adapt_units": False, "normalize_observations": False}, "normalize_reward": False},
}


class Bit(gym.Env):
    """Say the bit that is shown, ten times. `glitch` is added to the next observation alone."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float64)

    def __init__(self, offset=0.0, gap=1.0, pay=1.0, glitch=0.0, actions=None):
        self.action_space = actions or gym.spaces.Discrete(2)
        self.change(offset=offset, gap=gap, pay=pay, glitch=glitch)

    def change(self, **units):
        vars(self).update(units)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._show(), {}

    def step(self, action):
        reward, self.steps = self.pay * float(np.all(action == self.bit)), self.steps + 1
        return self._show(), reward, self.steps == 10, False, {}

    def _show(self):
        self.bit, glitch, self.glitch = int(self.np_random.integers(2)), self.glitch, 0
        return np.float64([self.offset + self.gap * self.bit + glitch])


def share_right(algo, first, later, **settings):
    """Chance is 0.5. The units change to `later` a quarter of the way through."""
    model = recall_rl.make(Bit, algo, env_kwargs=first, seed=0, memory_size=16, **settings)
    due = [later]

    def change(*_):
        if due and model.num_timesteps >= STEPS[algo] / 4:
            model.env.env_method("change", indices=[0] if "glitch" in later else None, **due.pop())
        return True

    model.learn(STEPS[algo], change)
    return recall_rl.evaluate(model, Bit(**first | later | {"pay": 0.1, "glitch": 0}), 30, warn=False)[0]


@pytest.mark.filterwarnings("ignore:No reward has been larger")
@pytest.mark.parametrize(
    ("algo", "first", "later"),
    [
        ("ppo", {}, {"glitch": 1e6}),
        ("ppo", {}, {"offset": 1e3}),
        ("ppo", {}, {"gap": 1e-4}),
        ("ppo", {"offset": 1.7e9, "gap": 30}, {}),
        ("sac", {"offset": 100, "pay": 1e3}, {}),
        ("sac", {"pay": 1e-5}, {}),
        ("sac", {"pay": 1e3}, {"pay": 1}),
    ],
)
def test_units_do_not_matter(algo, first, later):
    assert share_right(algo, first, later) > 0.85 > share_right(algo, first, later, **PLAIN[algo])


@pytest.mark.parametrize("adapt_units", [False, True])
def test_a_new_run_from_old_weights_follows_new_units(adapt_units, tmp_path):
    options = {"seed": 0, "memory_size": 16}
    recall_rl.make(Bit, policy_kwargs={"adapt_units": adapt_units}, **options).learn(8_000).save(tmp_path / "old.zip")
    model = recall_rl.make(Bit, env_kwargs={"offset": 1e3}, init_path=tmp_path / "old.zip", **options)
    assert recall_rl.evaluate(model.learn(STEPS["ppo"]), Bit(offset=1e3, pay=0.1), 30, warn=False)[0] > 0.85


@pytest.mark.parametrize("algo", STEPS)
def test_weights_that_were_learned_without_the_scalers_keep_their_meaning(algo, tmp_path):
    task = {"offset": 5, "gap": 1e-4 if algo == "ppo" else 1, "actions": gym.spaces.Box(2, 8, (2,))}
    options = {"env_kwargs": task, "n_envs": 2, "seed": 0, "memory_size": 16, "n_steps": 16}
    old = recall_rl.make(Bit, algo, **options, **PLAIN[algo]).learn(32)
    old.save(tmp_path / "old.zip")
    new = recall_rl.make(Bit, algo, init_path=tmp_path / "old.zip", **options)
    assert new.policy.adapt_units
    obs = np.float32([[5], [5.0001], [5.0004]])
    np.testing.assert_allclose(*(model.predict(obs, deterministic=True)[0] for model in (new, old)), atol=1e-5)


def test_sac_loaded_without_its_buffer_takes_the_scale_of_the_new_rewards(tmp_path):
    recall_rl.make(Bit, "sac", env_kwargs={"pay": 1e3}, seed=0).learn(50).save(tmp_path / "model.zip")
    model = recall_rl.load(tmp_path / "model.zip", Bit(pay=1e-3))
    assert model.get_modules()["Module:RewardScale"](np.float32([1e3])) == pytest.approx(1)
    assert model.learn(50).get_modules()["Module:RewardScale"](np.float32([1e-3])) == pytest.approx(1)


def test_sac_gives_way_to_the_users_own_rate_and_entropy_coefficient():
    names = "normalize_reward", "core_learning_rate"
    assert all(name in plan(Bit, "sac", ent_coef="auto_0.5").settings for name in names)
    assert not any(name in plan(Bit, "sac", ent_coef=0.2, learning_rate=1e-6).settings for name in names)

"""Action masks under both algorithms. The env raises if a forbidden action is ever taken."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

import recall_rl
from recall_rl.wrappers.vector.masks import MaskReader
from tests.tasks import Anything, Gates, quick_model

both = pytest.mark.parametrize("algo", ["ppo", "sac"])


@both
@pytest.mark.parametrize("use_kernels", [True, False])
@pytest.mark.parametrize(
    ("source", "space"),
    [
        ("method", spaces.Discrete(4, start=2)),
        ("info", spaces.MultiDiscrete([3, 5])),
        ("observation", spaces.MultiDiscrete([4, 4])),
        ("method", spaces.MultiBinary(3)),
    ],
)
def test_no_forbidden_action_is_taken(algo, source, space, use_kernels):
    model = quick_model(algo, make_vec_env(lambda: Gates(source, space), 3), use_kernels=use_kernels)
    callback = recall_rl.EvalCallback(Gates(source, space), eval_freq=10, deterministic=False, verbose=0)
    model.learn(96, callback).learn(48, reset_num_timesteps=False)
    assert np.isfinite(model.policy.parameters_to_vector()).all()
    assert 0 <= callback.last_mean_reward <= 1
    for player in model, model.agent():
        assert 0 <= recall_rl.evaluate(player, make_vec_env(lambda: Gates(source, space), 2), 20, False)[0] <= 1


@pytest.mark.parametrize("source", ["method", "info"])
def test_through_subprocesses(source):
    env = make_vec_env(lambda: Gates(source), 2, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"})
    try:
        assert quick_model("ppo", VecNormalize(env)).learn(64).rollout_buffer.action_masks.mean() == 0.5
    finally:
        env.close()


def test_masks_and_memory_are_learnt_together():
    scores = {}
    for core in "gru", "none":
        model = recall_rl.make(Gates, seed=0, core=core, n_envs=8, n_steps=32, learning_rate=3e-3)
        scores[core] = recall_rl.evaluate(model.learn(8000), Gates(), 200)[0]
    assert scores["gru"] > 0.95
    assert scores["none"] < 0.75


@both
@pytest.mark.filterwarnings("ignore:predict")
def test_a_model_that_saw_masks_insists_on_them(algo):
    model, env = quick_model(algo, Gates()), Gates()
    obs, _ = env.reset(seed=0)
    model.predict(obs)
    model.learn(32)
    for act in model.predict, model.agent().act, lambda _: evaluate_policy(model, env, warn=False):
        with pytest.raises(ValueError, match="needs action_masks"):
            act(obs)
    del env.action_masks
    with pytest.raises(ValueError, match="needs action_masks"):
        recall_rl.evaluate(model, env)
    for allowed in range(4):
        assert model.predict(obs, episode_start=True, action_masks=np.arange(4) == allowed)[0] == allowed


def test_masks_that_forbid_nothing_are_not_needed():
    model = quick_model("ppo", gym.make("Memory1D-v0")).learn(32)
    assert model.predict(np.ones(1))[0] in (0, 1)


@pytest.mark.parametrize(
    ("masks", "message"),
    [([[1, 1, 0], [0, 0]], "forbids every action of branch 1"), ([1, 1], "of 5 values"), ([1, 2, 1, 1, 1], "1 and 0")],
)
def test_bad_masks_are_named(masks, message):
    model = quick_model("ppo", Gates(action_space=spaces.MultiDiscrete([3, 2])))
    with pytest.raises(ValueError, match=message):
        model.agent().act(np.ones(1), action_masks=masks)


@both
def test_an_env_that_forbids_everything_stops_training(algo):
    env = Gates()
    env.action_masks = lambda: np.full(4, env.steps < 2) & env.masks[0]
    with pytest.raises(ValueError, match="env 0 forbids every action"):
        quick_model(algo, env).learn(32)


def test_a_normalised_mask_is_refused():
    env = VecNormalize(make_vec_env(lambda: Gates("observation")), norm_obs_keys=["cue"])
    quick_model("ppo", env).learn(16)
    env.norm_obs_keys.append("action_mask")
    with pytest.raises(ValueError, match="out of norm_obs_keys"):
        MaskReader(env)


@both
@pytest.mark.parametrize("key", ["action_mask", "action_masks"])
def test_an_observation_may_hold_a_mask_for_each_branch(algo, key):
    def env():
        space = spaces.Dict({key: spaces.Tuple([spaces.MultiBinary(3), spaces.MultiBinary(2)])})
        gates = Gates("none", spaces.MultiDiscrete([3, 2]))
        return gym.wrappers.TransformObservation(gates, lambda _: {key: tuple(map(np.int8, gates.masks))}, space)

    assert recall_rl.evaluate(quick_model(algo, env()).learn(48), env(), deterministic=False)[0] >= 0


def test_a_mask_may_be_an_attribute():
    class Attribute(Gates):
        action_masks = property(lambda self: self.masks)

    assert quick_model("ppo", Attribute("none")).learn(32).policy.requires_masks


def test_masks_by_action_are_taken_and_masks_by_branch_are_not_scrambled():
    agent = quick_model("ppo", Anything(action_space=spaces.Dict(a=spaces.Discrete(3), b=spaces.Discrete(2)))).agent()
    masks = {"b": np.eye(2)[[1, 0]], "a": np.eye(3)[[0, 2]]}
    assert agent.act(np.zeros((2, 3)), masks) == [{"a": 0, "b": 1}, {"a": 2, "b": 0}]
    with pytest.raises(ValueError, match="one row of 5 values for each of the 2 envs"):
        agent.act(np.zeros((2, 3)), [masks["a"], masks["b"]])


@both
def test_masking_can_be_switched_off(algo):
    env = Anything()
    env.action_masks = lambda: [True, False, False]
    model = quick_model(algo, env, use_masking=False).learn(32)
    assert len(set(env.actions)) > 1
    evaluate_policy(model, env, warn=False)

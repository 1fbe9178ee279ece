import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import recall_rl
from benchmarks.imitation import Walker
from recall_rl import Cloning
from recall_rl.agents.imitation import handover
from recall_rl.base.spaces.actions import ActionSpec
from tests.agents.signals.test_signals import OwnForward
from tests.tasks import ACTION_SPACES, Anything, Gates, quick_model
from tests.wrappers.rewards.samples import differences, logged, random_demos, tensors

both = pytest.mark.parametrize("algo", ["ppo", "sac"])
MEMORY = {"memory_size": 16, "net_arch": [16], "memory_horizon": 8}


def walker(discrete=True):
    env = gym.make("Memory1D-v0", discrete=discrete)
    return env, recall_rl.record(env, Walker(discrete), 20, seed=0)


def sampled_score(model, env):
    return recall_rl.evaluate(model, env, 60, deterministic=False, warn=False)[0]


@both
@pytest.mark.parametrize(("discrete", "core"), [(True, "lstm"), (False, "gru"), (True, "none")])
def test_pretraining_teaches_a_memory_task_with_no_env_steps(algo, discrete, core):
    env, demos = walker(discrete)
    # Windows shorter than the cue's age: only the steps before each can tell the goal.
    model = quick_model(algo, env, policy_kwargs=MEMORY | {"core": core}, sequence_length=1)
    assert sampled_score(model, env) < 0.6
    model.set_env(Anything(env.observation_space, env.action_space))
    assert model.pretrain(demos, gradient_steps=120, batch_size=32, learning_rate=0.03) is model
    assert model.num_timesteps == 0
    assert not model.env.get_attr("actions")[0]
    assert (sampled_score(model, env) > 0.9) == (core != "none")


@both
@pytest.mark.parametrize("strength", [1, 0])
def test_cloning_teaches_beside_the_algorithm(algo, strength):
    env, demos = walker()
    options = {"cloning": Cloning(demos, strength), "extrinsic_strength": 0, "learning_rate": 0.02, "batch_size": 16}
    options |= {"n_epochs": 4} if algo == "ppo" else {"ent_coef": 0.001}
    assert (sampled_score(quick_model(algo, env, policy_kwargs=MEMORY, **options).learn(400), env) > 0.8) == strength


@both
def test_cloning_fades_and_then_stops(algo):
    env, demos = walker()
    model = quick_model(algo, env, cloning=Cloning(demos, 0.5, steps=64), learning_rate=0.01)
    log = logged(model)
    model.learn(32).dump_logs()
    assert log["cloning/learning_rate"] == pytest.approx(0.01 * 0.5 * 0.5)
    model.learn(32, reset_num_timesteps=False)
    optimizer = {"": model.get_modules()["Optimizer:Cloning"]}
    before = tensors(optimizer)
    model.learn(32, reset_num_timesteps=False)
    assert before
    assert not differences(before, tensors(optimizer))


@both
@pytest.mark.parametrize("name", ["box", "discrete from 5", "multidiscrete", "multibinary", "hybrid tuple"])
def test_every_kind_of_action_is_cloned_in_the_env_s_units(algo, name):
    env, spec = Anything(action_space=ACTION_SPACES[name]), ActionSpec(ACTION_SPACES[name])
    wanted = np.float32([[*(spec.centre + spec.radius / 2), *(np.array(spec.branches) - 1)]])
    demos = recall_rl.record(env, lambda obs: spec.to_env(wanted)[0], 10, seed=0)
    model = quick_model(algo, env, policy_kwargs={"previous_action": True})
    model.pretrain(demos, gradient_steps=100, batch_size=16, learning_rate=0.05)
    action = model.agent().act(demos.episodes[0].obs[0])
    np.testing.assert_allclose(spec.from_env([action]), wanted, atol=0.25)


@pytest.mark.parametrize(
    ("algo", "policy", "options", "settings"),
    [
        ("ppo", OwnForward, {"lstm_hidden_size": 8}, {}),
        ("ppo", "MlpLstmPolicy", {"lstm_hidden_size": 8, "squash_output": True}, {"use_sde": True}),
        ("ppo", "MemoryPolicy", {"normalize_observations": True}, {"use_kernels": False}),
        ("sac", "MlpPolicy", {}, {"use_sde": True}),
    ],
)
def test_raw_demonstrations_teach_any_policy_under_vec_normalize(algo, policy, options, settings):
    def make_env():
        return Anything(spaces.Box(100, 102, (1,)), spaces.Box(-2, 2, (1,)))

    demos = recall_rl.record(make_env(), lambda obs: obs - 101, 30, seed=0)
    model = quick_model(algo, VecNormalize(make_vec_env(make_env)), policy, options, **settings)
    model.pretrain(demos, gradient_steps=120, batch_size=32, learning_rate=0.03)
    np.testing.assert_allclose(model.agent().act(np.float32([[100.3], [101.7]])), [[-0.7], [0.7]], atol=0.3)
    model.learn(16)


@both
def test_masks_leave_nothing_to_learn_where_there_was_no_choice(algo):
    env = Gates(action_space=spaces.Discrete(2))
    model = quick_model(algo, env)
    before = tensors({"": model.policy})
    model.pretrain(recall_rl.record(env, model, 4), gradient_steps=3)
    assert not differences(before, tensors({"": model.policy}))


@both
def test_bad_arguments_are_named(algo):
    env, demos = walker()
    with pytest.raises(ValueError, match=r"shape \(3,\).*shape \(1,\)"):
        quick_model(algo, env, cloning=Cloning(random_demos(Anything())))
    with pytest.raises(ValueError, match="gradient_steps"):
        quick_model(algo, env).pretrain(demos, gradient_steps=0)
    for name in "strength", "steps":
        with pytest.raises(ValueError, match=name):
            Cloning(demos, **{name: -1})


@both
def test_a_model_that_ignores_masks_learns_to_avoid_what_they_forbade(algo):
    env, demos = Anything(), recall_rl.EpisodeBuffer()
    demos.add_episode(np.zeros((2, 3)), [2], [0], [True], [False], action_masks=[[False, False, True]])
    model = quick_model(algo, env, use_masking=False).pretrain(demos, gradient_steps=40, learning_rate=0.1)
    assert (model.predict(np.zeros((30, 3)))[0] == 2).all()


def test_other_demonstrations_cannot_be_swapped_in_unnoticed():
    env, demos = walker()
    model = quick_model("ppo", env, cloning=Cloning(demos))
    model.cloning = Cloning(random_demos(env))
    with pytest.raises(ValueError, match="cannot change"):
        model.learn(1)


@pytest.mark.parametrize("use", ["cloning", "pretrain", "GAIL"])
def test_frames_stacked_outside_vec_normalize_are_refused(use):
    venv = VecFrameStack(VecNormalize(make_vec_env(Anything)), 2)
    demos = random_demos(venv)
    options = {"cloning": {"cloning": Cloning(demos)}, "GAIL": {"reward_providers": [recall_rl.GAIL(demos)]}}
    model = quick_model("ppo", venv, **options.get(use, {}))
    with pytest.raises(ValueError, match="inside VecNormalize"):
        model.pretrain(demos) if use == "pretrain" else model.learn(1)


def balance(obs):
    return int(obs @ [0.1, 0.5, 10, 2] > 0)


def test_a_clone_is_not_paid_for_novelty():
    demos = recall_rl.record("CartPole-v1", balance, 1, seed=0)
    clone, fresh = (recall_rl.make("CartPole-v1", seed=0) for _ in range(2))
    clone.pretrain(demos, gradient_steps=1)
    shares = [model.learn(1).learner.parts()["Module:Search"].share(1.0) for model in (clone, fresh)]
    assert shares[0] == 0 < shares[1]


@pytest.mark.long
@pytest.mark.parametrize(
    ("algo", "marks"), [("ppo", [2e3, 6e3, 2e4, 4e4, 6e4, 8e4, 1e5]), ("sac", [300, 600, 900, 1200])]
)
def test_learning_keeps_what_was_pretrained(algo, marks, tmp_path):
    demos = recall_rl.record("CartPole-v1", balance, 4, seed=0)
    model = recall_rl.make("CartPole-v1", algo, seed=0).pretrain(demos, gradient_steps=250, batch_size=128)
    model.save(tmp_path / "clone")
    model, control = (recall_rl.make("CartPole-v1", algo, seed=0, init_path=tmp_path / "clone") for _ in range(2))
    del vars(control.policy)[handover.NOTE]

    def lowest_score(one):
        """The control may learn the task anew by the end."""
        stages = (one.learn(mark - one.num_timesteps, reset_num_timesteps=False) for mark in marks)
        return min(recall_rl.evaluate(stage, make_vec_env("CartPole-v1", 8, seed=0), 8)[0] for stage in stages)

    assert lowest_score(model) > 475 > lowest_score(control)


@both
def test_the_actor_waits_for_the_critic_and_then_learns_at_its_full_rate(algo, monkeypatch):
    monkeypatch.setattr(f"recall_rl.agents.learners.{algo}.learner.HANDOVER", (4, 4))
    env, demos = walker()
    model = quick_model(algo, env, learning_rate=0.01).pretrain(demos, gradient_steps=1)
    halves = (model.policy.action_net, model.policy.value_net) if algo == "ppo" else (model.actor, model.critic)
    actor, critic = (tensors({"": half}) for half in halves)
    model.learn(24)
    assert not differences(actor, tensors({"": halves[0]}))
    assert differences(critic, tensors({"": halves[1]}))
    model.learn(96)
    assert differences(actor, tensors({"": halves[0]}))
    assert getattr(model.policy, "actor", model.policy).optimizer.param_groups[0]["lr"] == 0.01

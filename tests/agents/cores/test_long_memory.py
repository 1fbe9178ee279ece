"""The defaults learn long memories. benchmarks/long_memory.py has the full tables."""

import pytest
from stable_baselines3.common.env_util import make_vec_env

import recall_rl
from recall_rl.builder import plan


def cue_score(length, budget, algo="ppo", **settings):
    """The first score above 0.95 at one of six checks, or else the last. Untrained networks can be right by luck."""
    task = {"env_kwargs": {"length": length}}
    unaided = {"policy_kwargs": {"previous_action": False}}  # repeating the last action would need no memory
    model = recall_rl.make("MemoryCue-v0", algo, seed=0, **task, **unaided | settings)
    for _ in range(6):
        model.learn(budget // 6, reset_num_timesteps=False)
        env = make_vec_env("MemoryCue-v0", 50, seed=1000, **task)
        score, sampled = (recall_rl.evaluate(model, env, 50, deterministic)[0] for deterministic in (True, False))
        score = score if sampled > 0.8 else min(score, sampled)
        if score > 0.95:
            break
    return score


def test_the_defaults_hold_a_cue_for_200_steps_and_no_memory_does_not():
    assert cue_score(200, 144_000) > 0.95
    assert cue_score(200, 144_000, core="none") < 0.5


def test_ppo_learns_with_attention():
    assert cue_score(10, 18_000, core="attention") > 0.95


@pytest.mark.parametrize("core", ["linear", "attention", "none"])
def test_sac_needs_its_core_for_a_short_cue(core):
    settings = {"learning_starts": 100, "batch_size": 64, "core_learning_rate": 3e-3, "tau": 0.05, "memory_size": 16}
    policy = {"previous_action": False, "net_arch": [32]}
    score = cue_score(4, 1200, "sac", core=core, policy_kwargs=policy, **settings)
    assert score < 0.5 if core == "none" else score > 0.95


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ("dual", 384)),
        ({"memory_horizon": 20}, ("dual", 384)),
        ({"memory_horizon": 5000}, ("dual", 384)),
        ({"core": "linear"}, ("linear", 256)),
        ({"core": "gru"}, ("gru", 64)),
        ({"policy_kwargs": {"core": "gru"}, "memory_size": 100}, ("gru", 100)),
        ({"framework": "tensorflow"}, ("lstm", 64)),
    ],
)
def test_only_the_cores_with_a_linear_part_get_a_great_width(settings, expected):
    found = plan("CartPole-v1", **settings).settings["policy_kwargs"]
    assert (found["core"], found["memory_size"]) == expected

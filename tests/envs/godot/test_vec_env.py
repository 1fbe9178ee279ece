import logging
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gymnasium import spaces
from sb3_contrib import MaskablePPO
from stable_baselines3.common.vec_env import VecMonitor, VecNormalize

from recall_rl import GodotVecEnv
from recall_rl.envs.godot.link import GodotLink
from tests.envs.godot.stand_in import command
from tests.envs.godot.watch import free_port

PROBE = {"task": "probe", "length": 2}


def idle(env):
    return {name: np.zeros((env.num_envs, *space.shape), space.dtype) for name, space in env.action_space.items()}


def test_spaces_follow_the_game(start):
    env = start(PROBE | {"agents": 3}, n_parallel=2)
    assert env.num_envs == 6
    assert list(env.action_space.items()) == [
        ("turn", spaces.Discrete(3)),
        ("push", spaces.Box(-1, 1, (2,))),
        ("jump", spaces.Discrete(2)),
    ]
    assert list(env.observation_space.items()) == [
        ("obs", spaces.Box(-np.inf, np.inf, (3,))),
        ("camera_2d", spaces.Box(0, 255, (3, 36, 40), np.uint8)),
        ("phase", spaces.Discrete(3)),
    ]
    obs = env.reset()
    assert all(env.observation_space.contains({key: part[row] for key, part in obs.items()}) for row in range(6))
    assert obs["obs"][:, 0].tolist() == [0, 1, 2, 0, 1, 2]
    assert obs["camera_2d"][5, :, 7, 31].tolist() == [7, 31, 2]


def test_each_agent_gets_its_own_action(start):
    env = start(PROBE, n_parallel=2)
    env.reset()
    push = np.array([[0.5, -0.25], [3, -3], [0, 1], [-1, 0]], np.float32)
    _, rewards, dones, infos = env.step({"jump": np.array([1, 0, 0, 1]), "turn": np.array([2, 1, 0, 0]), "push": push})
    assert [info["action"] for info in infos] == [
        {"turn": 2, "push": [0.5, -0.25], "jump": 1},
        {"turn": 1, "push": [1, -1], "jump": 0},
        {"turn": 0, "push": [0, 1], "jump": 0},
        {"turn": 0, "push": [-1, 0], "jump": 1},
    ]
    assert rewards.tolist() == [0.25, 1.25, 0.25, 1.25]
    assert (rewards.dtype, dones.dtype) == (np.float32, np.bool_)


@pytest.mark.parametrize(
    ("name", "space", "actions"),
    [("turn", spaces.Discrete(3), [2, 1]), ("push", spaces.Box(-1, 1, (2,)), [[0.5, 0], [-1, 1]])],
)
def test_a_lone_action_is_a_plain_space(start, name, space, actions):
    env = start(PROBE | {"only": name})
    assert env.action_space == space
    env.reset()
    assert [info["action"][name] for info in env.step(np.array(actions))[3]] == actions


@pytest.mark.parametrize(
    ("plugin", "final_phase", "truncated"),
    [("old", 0, [False, False]), ("stock", 0, [False, False]), ("terminal", 2, [False, True])],
)
def test_episode_ends(start, plugin, final_phase, truncated):
    env = start(PROBE | {"plugin": plugin})
    env.reset()
    _, _, dones, infos = env.step(idle(env))
    assert not dones.any()
    assert not any("terminal_observation" in info or info["TimeLimit.truncated"] for info in infos)
    obs, _, dones, infos = env.step(idle(env))
    assert dones.all()
    assert obs["phase"].tolist() == [0, 0]
    assert [info["TimeLimit.truncated"] for info in infos] == truncated
    for agent, info in enumerate(infos):
        final = info["terminal_observation"]
        assert env.observation_space.contains(final)
        assert (final["obs"][0], final["phase"]) == (agent, final_phase)
        assert not np.shares_memory(final["obs"], obs["obs"])
        assert env.reset_infos[agent].get("frames") == info.get("frames")
        assert "terminal_observation" not in env.reset_infos[agent]


def test_settings_reach_the_game(start):
    port = free_port()
    env = start(PROBE, seed=7, speedup=2.5, action_repeat=3, port=port)
    env.reset()
    first, second = (env.step(idle(env))[3][0] for _ in range(2))
    assert second["frames"] - first["frames"] == 3
    expected = {"env_seed": "7", "speedup": "2.5", "port": str(port), "headless": "", "disable-render-loop": ""}
    assert expected.items() <= env.reset_infos[0]["options"].items()

    env = start(PROBE, show_window=True)
    env.reset()
    assert not {"headless", "disable-render-loop", "speedup", "action_repeat"} & env.reset_infos[0]["options"].keys()


def test_seeds_repeat_and_differ_between_games(start):
    env = start(PROBE, n_parallel=2, seed=5)
    first = env.reset()["obs"][:, 2]
    assert len(set(first)) == 4
    assert not np.array_equal(env.reset()["obs"][:, 2], first)
    assert env.seed(5) == [5, 5, 6, 6]
    assert np.array_equal(env.reset()["obs"][:, 2], first)
    env.seed(6)
    assert np.array_equal(env.reset()["obs"][:2, 2], first[2:])


def test_games_restart_only_for_a_new_seed(start, tmp_path):
    env = start(seed=5)
    env.seed(5)
    env.reset()
    env.reset()
    assert len(list(tmp_path.iterdir())) == 1


def test_attributes_and_methods(start):
    env = start(PROBE, n_parallel=2)
    env.reset()
    assert env.get_attr("policy_name", [1, 2]) == ["team_1", "team_0"]
    assert env.get_attr("render_mode", np.int64(3)) == [None]
    assert env.env_is_wrapped(object) == [False] * 4
    assert env.has_attr("action_masks")
    assert not env.has_attr("state_dict")
    assert env.env_method("action_masks", indices=[3, 2]) == [[True, False, True], [True, True, True]]
    with pytest.raises(AttributeError, match="no method 'fly'"):
        env.env_method("fly")
    with pytest.raises(AttributeError, match="Cannot set 'speed'"):
        env.set_attr("speed", 1)
    with pytest.raises(ValueError, match="cannot pass arguments"):
        env.env_method("reset", 1)
    with pytest.raises(ValueError, match="whole games"):
        env.env_method("reset", indices=0)
    with pytest.raises(ValueError, match="no reset options"):
        env.set_options({"level": 2})
    with pytest.raises(IndexError):
        env.get_attr("policy_name", 4)
    assert env.step(idle(env))[0]["phase"].tolist() == [1] * 4


def test_results_are_not_guessed_when_some_agents_do_not_train(start):
    env = start(PROBE | {"spectators": 1})
    assert env.num_envs == 2
    assert not env.has_attr("action_masks")
    with pytest.raises(AttributeError, match="not in training"):
        env.env_method("action_masks")


def test_a_pending_step_survives_a_call_and_yields_to_a_reset(start):
    env = start(PROBE | {"length": 9})
    with pytest.raises(RuntimeError, match="reset"):
        env.step(idle(env))
    env.reset()
    with pytest.raises(RuntimeError, match="step_async"):
        env.step_wait()
    env.step_async(idle(env))
    assert env.env_method("action_masks")[0] == [True, True, False]
    assert env.step_wait()[0]["phase"].tolist() == [1, 1]
    env.step_async(idle(env))
    assert env.reset()["phase"].tolist() == [0, 0]


def test_a_bad_action_reaches_no_game(start):
    env = start(PROBE, n_parallel=2)
    env.reset()
    with pytest.raises(ValueError, match="'turn' must be a whole number from 0 to 2, not 3"):
        env.step(idle(env) | {"turn": [0, 0, 0, 3]})
    assert env.step(idle(env))[0]["phase"].tolist() == [1] * 4


def test_the_cue_task_pays_for_memory_alone(start):
    env = start({"agents": 100}, seed=0, action_repeat=1)

    def mean_return(remember):
        obs = cue = env.reset()["obs"]
        total = 0
        for _ in range(4):
            seen = cue if remember else obs
            actions = {"turn": seen[:, :3].argmax(1), "push": seen[:, 3:4] / 2, "jump": seen[:, 4] > 0}
            parts, rewards, dones, _ = env.step(actions)
            obs, total = parts["obs"], total + rewards
        assert dones.all()
        return total.mean()

    assert mean_return(remember=True) == 1
    assert mean_return(remember=False) == pytest.approx(4 / 9, abs=0.1)


def test_a_stock_algorithm_trains_with_images_masks_and_wrappers(start):
    games = start(PROBE | {"only": "turn", "plugin": "terminal"}, n_parallel=2)
    env = VecNormalize(VecMonitor(games), norm_obs_keys=["obs"])
    model = MaskablePPO("MultiInputPolicy", env, n_steps=8, batch_size=32, n_epochs=1, seed=3).learn(32)
    assert sorted({episode["r"] for episode in model.ep_info_buffer}) == [0.75, 2.75]
    assert [info["options"]["env_seed"] for info in games.reset_infos] == ["3", "3", "4", "4"]
    assert not model.rollout_buffer.action_masks.all()


def test_the_editor_connects_to_us(monkeypatch, capsys):
    assert GodotLink.editor_port == 11008
    port = free_port()
    monkeypatch.setattr(GodotLink, "editor_port", port)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(GodotVecEnv, connect_timeout=60)
        prompt = ""
        while "\n" not in prompt and not waiting.done():
            time.sleep(0.01)
            prompt += capsys.readouterr().err
        assert f"127.0.0.1:{port}. Press Play" in prompt
        with subprocess.Popen(command(port=port), stdout=subprocess.PIPE) as editor:
            try:
                env = waiting.result()
                assert env.seed(1) == [None, None]
                assert env.reset()["obs"].shape == (2, 6)
                env.close()
                assert editor.communicate(timeout=60)[0].strip() == b"asked to quit"
            finally:
                editor.kill()


def test_a_talkative_game_is_logged_and_never_blocks(start, caplog):
    env = start({"fault": "chatty"})
    env.reset()
    env.step(idle(env))
    with caplog.at_level(logging.DEBUG, "recall_rl.godot"):
        env.close()
    assert "asked to quit" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"n_parallel": 0}, "n_parallel"),
        ({"speedup": 0}, "speedup"),
        ({"speedup": np.inf}, "speedup"),
        ({"action_repeat": 1.5}, "action_repeat"),
        ({"seed": -1}, "seed"),
        ({"timeout": 0}, "timeout"),
        ({"show_window": "no"}, "show_window"),
        ({"port": 65535, "n_parallel": 2}, "too high"),
        ({"env_path": []}, "env_path"),
        ({"env_path": None, "n_parallel": 2}, "editor runs one game"),
        ({"env_path": None, "speedup": 8}, "Sync node"),
        ({"env_path": None, "seed": 0}, "--env_seed"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        GodotVecEnv(**{"env_path": command(), "port": free_port()} | arguments)


def test_importing_recall_leaves_torch_unloaded():
    code = "import sys, recall_rl; assert 'GodotVecEnv' in recall_rl.__all__; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)

"""Envs in other processes. Each worker takes seconds to start, so a test asks much of those it has."""

import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import recall_rl
from recall_rl.base.workers import WorkerError
from tests.tasks import Gates

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
SMALL = {"seed": 3, "n_steps": 8, "batch_size": 8, "memory_size": 8, "memory_horizon": 4}


def weights(model):
    return model.policy.parameters_to_vector()


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False


def test_workers_change_nothing_in_a_run_or_its_resume(tmp_path):
    def build():
        return gym.make("Memory1D-v0", max_episode_steps=7)

    whole = recall_rl.make(build, n_envs=3, **SMALL).learn(96)
    model = recall_rl.make(build, n_envs=3, env_workers=2, **SMALL).learn(48)
    venv, pids = model.env, [worker.pid for worker in model.env.workers]
    model.save(tmp_path / "half.zip")
    np.testing.assert_equal(weights(model.learn(48, reset_num_timesteps=False)), weights(whole))
    assert [episode["r"] for episode in model.ep_info_buffer] == [episode["r"] for episode in whole.ep_info_buffer]
    for env in venv, whole.env:
        resumed = recall_rl.load(tmp_path / "half.zip", env).learn(48, reset_num_timesteps=False)
        np.testing.assert_equal(weights(resumed), weights(whole))

    venv.set_attr("level", 5, indices=[2])
    assert venv.get_attr("level", 2) == [5]
    assert not venv.has_attr("level")
    with pytest.raises(AttributeError, match="Env worker 0"):
        venv.get_attr("level")
    assert venv.env_method("__str__", indices=[2, 0]) == whole.env.env_method("__str__", indices=[2, 0])
    assert venv.env_is_wrapped(gym.wrappers.TimeLimit) == [True] * 3
    venv.close()
    assert not any(map(is_running, pids))
    with pytest.raises(RuntimeError, match="closed"):
        venv.reset()


def test_a_worker_that_raises_or_dies_is_named_and_all_stop(tmp_path):
    class Fragile(Gates):
        fault = None

        def step(self, action):
            if self.fault == "raise":
                raise KeyError("no such door")
            if self.fault == "die":
                os.kill(os.getpid(), signal.SIGKILL)
            return super().step(action)

    model = recall_rl.make(Fragile, n_envs=4, env_workers=2, **SMALL)
    for fault, message in ("raise", "raised KeyError: 'no such door' .*env 3"), ("die", "died of signal 9"):
        model.learn(32, reset_num_timesteps=False)  # with masks, which the env insists on
        pids = [worker.pid for worker in model.env.workers]
        model.env.env_method("set_wrapper_attr", "fault", fault, indices=3)
        with pytest.raises(WorkerError, match=rf"Env worker 1 \(process {pids[1]}, envs 2 to 3\) {message}"):
            model.learn(32, reset_num_timesteps=False)
        model.save(tmp_path / "after.zip")
        assert not model.env.workers
        assert not any(map(is_running, pids))
        np.testing.assert_equal(weights(recall_rl.load(tmp_path / "after.zip")), weights(model))


SCRIPT = """
import os, signal, time
import gymnasium as gym
from recall_rl.wrappers.vector.pool import WorkerVecEnv

class Stuck(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        return 0, {}

    def step(self, action):
        if action:
            print("stuck", os.getpid())
            time.sleep(60)
        return 1, 0.0, False, False, {}

signal.signal(signal.SIGINT, signal.default_int_handler)
gym.register("Stuck-v0", "__main__:Stuck", disable_env_checker=True)
venv = WorkerVecEnv(lambda: gym.make("Stuck-v0"), 1, 1)
venv.reset()
try:
    print("idle", flush=True)
    time.sleep(60)
except KeyboardInterrupt:
    print(venv.step([0])[0], flush=True)
venv.step([1])
"""


def test_a_script_needs_no_guard_and_its_worker_outlives_ctrl_c_but_not_the_script(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    # A shell starts background jobs with Ctrl-C ignored, which the script undoes.
    with subprocess.Popen([sys.executable, "script.py"], cwd=tmp_path, **pipes) as script:
        try:
            assert script.stdout.readline() == "idle\n"
            os.killpg(script.pid, signal.SIGINT)
            assert script.stdout.readline() == "[1]\n"
            worker = int(script.stdout.readline().removeprefix("stuck"))
        finally:
            script.kill()
    deadline = time.monotonic() + 20
    while is_running(worker) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not is_running(worker)


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (Gates(), {"env_workers": 2}, "pass an id, or a function"),
        (Gates, {"env_workers": 3, "n_envs": 2}, "needs at least that many envs"),
        (Gates, {"env_workers": -1}, "env_workers must be an integer"),
        (lambda lock=threading.Lock(): Gates(), {"env_workers": 1}, "cannot be sent to a worker.*lock"),  # noqa: B008
    ],
)
def test_what_cannot_work_is_named(env, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        recall_rl.make(env, **options, **SMALL)

import contextlib

import pytest

import recall_rl
from tests.envs.unity.stand_in import command


@pytest.fixture
def start(tmp_path):
    """`start(scenes, game_options, **arguments)` gives a UnityVecEnv over the stand-in, closed after the test."""
    with contextlib.ExitStack() as stack:

        def start(scenes, options=(), **arguments):
            env = recall_rl.UnityVecEnv(command(scenes, pids=tmp_path, **dict(options)), **arguments)
            stack.callback(env.close)
            return env

        yield start

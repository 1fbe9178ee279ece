import contextlib

import pytest

from recall_rl import GodotVecEnv
from tests.envs.godot.stand_in import command


@pytest.fixture
def start(tmp_path):
    """`start(game_options, **arguments)` gives a GodotVecEnv over the stand-in, and closes it after the test."""
    with contextlib.ExitStack() as stack:

        def start(options=(), **arguments):
            env = GodotVecEnv(command(pids=tmp_path, **dict(options)), **arguments)
            stack.callback(env.close)
            return env

        yield start

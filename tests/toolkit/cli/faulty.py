"""Memory1D with a fault that a file sets off, so that the run's config is the same with and without it.

At its 100th step a training env looks for the file that RECALL_TEST_FAULT names, and does what the first line says,
using up that line.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym

from recall_rl.envs.line import Memory1D


class Faulty(Memory1D):
    steps_taken, is_training = 0, True

    def reset(self, *, seed=None, options=None):
        if seed is not None:  # a run scores with seeds above a million, for more steps on a busy machine
            self.is_training = seed < 1_000_000
        return super().reset(seed=seed, options=options)

    def step(self, action):
        self.steps_taken += self.is_training
        trigger = Path(os.environ.get("RECALL_TEST_FAULT", ""))
        if self.steps_taken == 100 and trigger.is_file() and trigger.read_text():
            fault, *rest = trigger.read_text().split()
            trigger.write_text("\n".join(rest))
            misbehave(fault, trigger)
        return super().step(action)


def misbehave(fault, trigger):
    if fault == "raise":
        raise EOFError("the simulator hung up")
    if fault == "exit":
        raise SystemExit("the game has quit")
    if fault == "die":
        os._exit(9)
    if fault in ("hang", "hang-deaf"):  # with a game process, as a frozen engine would
        game = subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(600)"])
        trigger.with_suffix(".game").write_text(str(game.pid))
        os.kill(os.getpid(), signal.SIGTERM)
        while True:
            with contextlib.suppress(*[KeyboardInterrupt] * (fault == "hang-deaf")):
                time.sleep(600)
    if fault == "wait":  # until the test has done something to this process
        marker, deadline = trigger.with_suffix(".waiting"), time.monotonic() + 300
        marker.touch()
        while marker.exists() and time.monotonic() < deadline:
            time.sleep(0.02)
    for _ in range({"interrupt": 1, "interrupt-twice": 2}.get(fault, 0)):
        signal.raise_signal(signal.SIGINT)
        time.sleep(0.3)
    time.sleep(0.3)  # a run looks for signals ten times a second


gym.register("Faulty-v0", Faulty, max_episode_steps=500)

"""A task in which one worker meets with a mishap, once. Each test names the mishap in RECALL_TEST_MISHAP."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym

from recall_rl.envs.cue import MemoryCue

MISHAP_STEP = 40  # of an env: in the third rollout


class Mishap(MemoryCue):
    def __init__(self):
        super().__init__()
        self.steps, self.pause = 0, 0

    def step(self, action):
        self.steps += 1
        time.sleep(self.pause)
        if self.steps == MISHAP_STEP and "RECALL_TEST_MISHAP" in os.environ:
            victim, mishap = os.environ["RECALL_TEST_MISHAP"].split()
            is_baseline = is_leader() and not Path("run/tensorboard").is_dir()  # played before the training
            if not is_baseline and victim == ("leader" if is_leader() else "follower") and not Path("victim").exists():
                self._suffer(mishap)
        return super().step(action)

    def _suffer(self, mishap):
        Path("victim").write_text(str(os.getpid()))
        if mishap == "raise":
            raise ValueError("the wheel came off")
        if mishap == "SIGKILL" and not is_leader() and "RANK" not in os.environ:  # it leaves a game behind
            Path("game").write_text(str(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid))
        self.pause = 0.02  # so that the run does not end before it has noticed
        os.kill(os.getpid(), getattr(signal, mishap))


def is_leader():
    return int(os.environ.get("RANK", "recall_rl.workers.follower" in " ".join(sys.orig_argv))) == 0


gym.register("Mishap-v0", Mishap)

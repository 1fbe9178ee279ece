"""A stand-in for a Godot game, run as its own process: `python stand_in.py --port=N [options]`.

`Sync` behaves frame by frame as the Godot RL Agents plugin's Sync node does (protocol 0.7), without the waits.
It needs only the standard library, so it starts at once. Beside the plugin's own options it takes:

    --task=cue|probe   --agents=N   --length=N (steps in an episode)
    --only=NAME        keep one action
    --plugin=old       one space for all agents, and no info
    --plugin=terminal  final observations and time limits in the info
    --spectators=N     AIControllers that are not in training
    --fault=NAME       misbehave (see `main` and `Sync.misbehave`); --fault_seed=N limits it to one game
    --pids=FOLDER      leave a file named after each process; --child starts a second one
"""

import json
import os
import random
import signal
import socket
import struct
import subprocess
import sys
import time

# Even a stand-in that hangs on purpose ends by itself.
HANG_SECONDS = 120


def command(**options):
    """An `env_path` for GodotVecEnv."""
    return [sys.executable, "-IS", __file__, *(f"--{name}={value}" for name, value in options.items())]


class Controller:
    """An AIController and the player that it steers. Its episodes are counted in actions."""

    def __init__(self, number, options):
        self.number, self.options = number, options
        self.length = int(options.get("length", 4))
        self.reward, self.done, self.needs_reset = 0.0, False, False
        self.action = self.fresh_action = None
        self.frames = 0
        self.ending = {}
        self.reset()

    def reset(self):
        self.steps, self.needs_reset = 0, False

    def get_action_space(self):
        # Not in alphabetical order, so that sorting shows.
        parts = {
            "turn": {"size": 3, "action_type": "discrete"},
            "push": {"size": self.push_size, "action_type": "continuous"},
            "jump": {"size": 2, "action_type": "discrete"},
        }
        return {name: part for name, part in parts.items() if self.options.get("only", name) == name}

    def set_action(self, action):
        self.action = self.fresh_action = action

    def physics_frame(self):
        self.frames += 1
        action, self.fresh_action = self.fresh_action, None
        if self.needs_reset:
            self.reset()
        elif action is not None:
            self.steps += 1
            self.reward += self.score(action)
            if self.steps == self.length:
                self.done = True
                if self.options.get("plugin") == "terminal":
                    self.ending = {"terminal_observation": self.get_obs(), "TimeLimit.truncated": self.number % 2 == 1}
                self.reset()

    def get_info(self):
        ending, self.ending = self.ending, {}
        return ending

    def get_method_list(self):
        return [{"name": name, "args": []} for name in dir(type(self)) if not name.startswith("_")]


class Cue(Controller):
    """The first observation shows a turn, a push and a jump, and the last action must repeat them.

    Each part is worth a third. A perfect return is 1, and the best mean without memory is 4/9.
    """

    push_size = 1

    def reset(self):
        super().reset()
        self.turn, self.push, self.jump = random.randrange(3), random.choice([-0.5, 0.5]), random.randrange(2)

    def get_obs_space(self):
        return {"obs": {"size": [6], "space": "box"}}

    def get_obs(self):
        cue = [*(float(self.turn == choice) for choice in range(3)), 2 * self.push, 2.0 * self.jump - 1]
        return {"obs": [*(cue if self.steps == 0 else [0.0] * 5), float(self.steps == self.length - 1)]}

    def score(self, action):
        if self.steps < self.length:
            return 0.0
        scores = [
            max(0.0, 1 - abs(value[0] - self.push)) if name == "push" else float(value == getattr(self, name))
            for name, value in action.items()
        ]
        return sum(scores) / len(scores)


class Probe(Controller):
    """Shows what it was told, and has an observation of every kind."""

    push_size = 2

    def get_obs_space(self):
        return {
            "obs": {"size": [3], "space": "box"},
            "camera_2d": {"size": [3, 36, 40], "space": "box"},
            "phase": {"size": self.length + 1, "space": "discrete"},
        }

    def get_obs(self):
        # As in a Godot Image: row by row, each pixel's channels together. Red is the row and green the column.
        pixels = bytes(value for y in range(36) for x in range(40) for value in (y, x, self.number))
        return {"obs": [self.number, self.steps, random.random()], "camera_2d": pixels.hex(), "phase": self.steps}

    def get_info(self):
        seen = {"action": self.action, "frames": self.frames, "options": self.options, "pid": os.getpid()}
        return seen | super().get_info()

    def score(self, action):
        return self.number + self.steps / 4

    def action_masks(self):
        return [True, self.number % 2 == 0, self.steps % 2 == 0]


class Sync:
    def __init__(self, options, fault):
        self.options, self.fault = options, fault
        task = {"cue": Cue, "probe": Probe}[options.get("task", "cue")]
        n_agents = int(options.get("agents", 2)) + (fault == "extra_agent")
        self.everyone = [task(number, options) for number in range(n_agents + int(options.get("spectators", 0)))]
        self.agents = self.everyone[:n_agents]
        self.is_old = options.get("plugin") == "old"
        self.owes_reset = self.owes_step = False
        self.socket = socket.create_connection(("127.0.0.1", int(options["port"])))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.incoming = self.socket.makefile("rb")

    def run(self):
        if self.fault == "mute":
            hang()
        self.introduce()
        random.seed(int(self.options.get("env_seed", 1)))
        while True:
            self.decide()
            for _ in range(int(self.options.get("action_repeat", 8))):
                for agent in self.everyone:
                    agent.physics_frame()

    def introduce(self):
        assert self.receive() == {"type": "handshake", "major_version": "0", "minor_version": "7"}
        assert self.receive()["type"] == "env_info"
        observations = [agent.get_obs_space() for agent in self.agents]
        actions = [agent.get_action_space() for agent in self.agents]
        if self.is_old:
            fields = {"observation_space": observations[0], "action_space": actions[0]}
        else:
            names = [f"team_{agent.number % 2}" for agent in self.agents]
            fields = {"observation_space": observations, "action_space": actions, "agent_policy_names": names}
        self.send(type="env_info", n_agents=len(self.agents), **fields)

    def decide(self):
        if self.owes_reset:
            # Like the plugin, play on for one more period before reading the next message.
            self.owes_reset = False
            self.send(type="reset", **self.observe())
            return
        if self.owes_step:
            self.owes_step = False
            self.misbehave()
            rewards, dones = [agent.reward for agent in self.agents], [agent.done for agent in self.agents]
            self.send(type="step", reward=rewards, done=dones, **self.observe())
            for agent in self.agents:
                agent.reward, agent.done = 0.0, False
        while (message := self.receive())["type"] == "call":
            self.send(type="call", returns=[getattr(agent, message["method"])() for agent in self.everyone])
        if message["type"] == "close":
            if self.fault == "ignore_close":
                hang()
            print("asked to quit")
            sys.exit()
        elif message["type"] == "reset":
            self.owes_reset = True
            for agent in self.everyone:
                agent.needs_reset = True
        else:
            assert message["type"] == "action"
            self.owes_step = True
            for agent, action in zip(self.agents, message["action"], strict=True):
                agent.set_action(action)

    def observe(self):
        fields = {"obs": [agent.get_obs() for agent in self.agents]}
        return fields if self.is_old else fields | {"info": [agent.get_info() for agent in self.agents]}

    def send(self, **message):
        self.send_bytes(json.dumps(message, separators=(",", ":")).encode())

    def send_bytes(self, body):
        self.socket.sendall(struct.pack("<I", len(body)) + body)

    def receive(self):
        header = self.incoming.read(4)
        if not header:
            sys.exit()
        # Godot reads every JSON number as a float.
        return json.loads(self.incoming.read(struct.unpack("<I", header)[0]), parse_int=float)

    def misbehave(self):
        """In place of a step's reply."""
        match self.fault:
            case "crash":
                sys.exit("SCRIPT ERROR: the player fell out of the world")
            case "killed":
                os.kill(os.getpid(), signal.SIGTERM)
            case "cut_short":
                self.socket.sendall(struct.pack("<I", 100) + b'{"type"')
                sys.exit()
            case "stall":
                pass
            case "trickle":
                self.socket.sendall(struct.pack("<I", 10**6))
                for _ in range(HANG_SECONDS * 50):
                    self.socket.sendall(b" ")
                    time.sleep(0.02)
            case "oversized":
                self.socket.sendall(struct.pack("<I", 2**32 - 1))
            case "not_json":
                self.send_bytes(b"<html>")
            case "wrong_type":
                self.send(type="reset", **self.observe())
            case "short_obs":
                self.send(type="step", obs=[{"obs": [0]}] * len(self.agents))
            case "chatty":
                print("a line of the game's own\n" * 20_000)
                return
            case _:
                return
        hang()


def hang():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(HANG_SECONDS)
    sys.exit()


def main():
    options = dict(argument.lstrip("-").partition("=")[::2] for argument in sys.argv[1:])
    pids = [os.getpid()]
    if "child" in options:
        pids.append(subprocess.Popen([sys.executable, "-IS", "-c", f"import time; time.sleep({HANG_SECONDS})"]).pid)
    for pid in pids if "pids" in options else []:
        open(os.path.join(options["pids"], str(pid)), "w").close()
    seed = options.get("env_seed")
    fault = options.get("fault") if options.get("fault_seed", seed) == seed else None
    if fault == "no_start":
        sys.exit("ERROR: could not load the project data")
    if fault == "never_connect":
        hang()
    Sync(options, fault).run()


if __name__ == "__main__":
    main()

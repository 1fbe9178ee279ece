"""A stand-in for Unity builds: `python -m tests.envs.unity.stand_in SCENE --mlagents-port N`.

Each scene starts its dice anew at a reset, so that two trainers can be shown the same episodes.
"""

import argparse
import json
import os
import random
import sys
import time
from pathlib import Path

import numpy as np

from tests.envs.unity.engine import Academy, Agent, Group, Trainer

ROOT = Path(__file__).parents[3]


class Diced(Agent):
    def __init__(self, academy, number):
        super().__init__(academy)
        self.number = number
        academy.on_reset.append(self.seed)
        self.seed()

    def seed(self):
        self.rng = random.Random(f"{self.academy.seed} {self.number}")

    def take(self, action):
        """A reset falls between a decision and its action. Unity then acts with zeros, which these scenes ignore."""
        self.wants_action &= self.age > 0
        super().take(action)


class Walker(Diced):
    """Sees a symbol, walks down a hallway, and at its end must turn to the side that shows that symbol."""

    behaviour, branches, period, max_step = "Hallway", (3,), 2, 60

    def begin(self):
        self.length, self.position = round(self.academy.parameter("length", 4)), 0
        self.symbol, self.left = self.rng.randrange(2), self.rng.randrange(2)

    def observe(self):
        rays = np.zeros((3, 2))  # behind, left and right; each shows a symbol or nothing
        rays[0, self.symbol] = self.position == 0
        rays[1, self.left] = rays[2, 1 - self.left] = self.position == self.length
        return {"RayPerceptionSensor": rays.ravel(), "VectorSensor_size1": [self.position / self.length]}

    def forbidden(self):
        is_at_end = self.position == self.length
        return [is_at_end, not is_at_end, not is_at_end]

    def act(self, values, choices):
        if self.position < self.length:
            self.position += 1
        elif choices[0]:
            is_right = (choices[0] == 1) == (self.left == self.symbol)
            self.reward += 1 if is_right else -1
            self.academy.record("Goal/Correct", is_right)
            self.academy.record("Goal/Count", 1, summing=2)
            self.end_episode()


class Gazer(Diced):
    """Every kind of sensor and action. Its reward and its next observation tell which action arrived."""

    behaviour, continuous, branches, max_step = "Gazer", 2, (3, 2), 11

    def __init__(self, academy, number):
        super().__init__(academy, number)
        self.period, self.offset = number + 1, number // 2

    def begin(self):
        self.turns, self.last, self.picture = 0, 0.0, np.random.default_rng(self.rng.randrange(1000))
        self.limit, self.pixels = self.rng.randrange(2, 7), self.picture.integers(0, 256, (8, 8, 9), np.uint8)

    def observe(self):
        cameras = {"Camera": self.pixels[:3], "Grey": self.pixels[3:4], "Stacked": self.pixels[4:]}
        vector = [self.number, self.turns, self.last, self.academy.parameter("gravity", 1)]
        return cameras | {"aVector": vector, "Buffer": self.pixels[0, :2, :3] / 2, "Grid": self.pixels[:2] / 4}

    def forbidden(self):
        return [self.turns % 3 == choice for choice in range(3)] + [False, False]

    def act(self, values, choices):
        self.turns, self.last = self.turns + 1, values[0] + 2 * values[1] + 4 * choices[0] + 16 * choices[1]
        self.reward, self.pixels = self.reward + self.last, self.picture.integers(0, 256, (8, 8, 9), np.uint8)
        if self.turns == self.limit:
            self.end_episode()


MAPS = {"Camera": ((3, 20, 20), "u1"), "Floats": ((12, 4, 3), "f4"), "Grid": ((7, 5, 5), "u1")}


class Mapper(Diced):
    behaviour, branches, max_step = "Mapper", (3,), 5

    def observe(self):
        return {name: np.full(shape, 255 * (self.age % 2), kind) for name, (shape, kind) in MAPS.items()}


class Member(Diced):
    behaviour, branches = "Dungeon", (2,)

    def begin(self):
        self.turns = 0

    def observe(self):
        return {"VectorSensor_size2": [self.number, self.turns]}

    def act(self, values, choices):
        self.turns, self.choice = self.turns + 1, choices[0]


class Dungeon:
    """At its second turn, the first of three may give its life. Then the group earns 1 at the fifth."""

    def __init__(self, academy, area):
        self.group, self.members = Group(academy), [Member(academy, 3 * area + index) for index in range(3)]
        academy.on_reset.append(self.reset)
        academy.on_step.append(self.step)
        self.reset()

    def reset(self):
        for member in self.members:
            member.enable(self.group)
            member.begin()

    def step(self):
        hero, *_, last = self.members
        if hero.is_enabled and hero.turns == 2 and hero.choice == 1:
            hero.reward -= 0.25
            hero.disable()
        if last.turns == 5:
            self.group.pay(0 if hero.is_enabled else 1)
            self.group.end(interrupted=hero.is_enabled)
            self.reset()


class Player(Member):
    behaviour, branches = "Duel", (3,)


class Duel:
    """After two turns, the higher last choice wins."""

    def __init__(self, academy, area):
        self.players = [Player(academy, team) for team in range(2)]
        for team, player in enumerate(self.players):
            player.team = team
            player.enable()
        academy.on_step.append(self.step)

    def step(self):
        if self.players[0].turns == 2:
            for player, rival in self.players, self.players[::-1]:
                player.reward += np.sign(player.choice - rival.choice)
            for player in self.players:
                player.end_episode()


def build(academy, scenes, count):
    for scene in scenes.split("+"):
        for number in range(count):
            if kind := {"hallway": Walker, "gazer": Gazer, "mapper": Mapper}.get(scene):
                kind(academy, number).enable()
            else:
                {"dungeon": Dungeon, "duel": Duel}[scene](academy, number)


def command(scenes, **options):
    """What starts the game from any folder."""
    start = f"import sys; sys.path.insert(0, {str(ROOT)!r}); from tests.envs.unity.stand_in import main; main()"
    return [sys.executable, "-c", start, scenes, *(f"--{name}={value}" for name, value in options.items())]


def main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("scenes")
    for name, default in {"mlagents-port": 5004, "count": 3, "crash": 0, "hang": 0, "stop": 0, "waits": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--version", default="1.5.0")
    parser.add_argument("--pids", type=Path, help="It leaves a file here, named by its id, with what it was told.")
    options, others = parser.parse_known_args()
    if options.pids:
        (note := options.pids / str(os.getpid())).touch()
    academy = Academy(trainer := Trainer(options.mlagents_port, options.version))
    try:
        trainer.connect(academy, bool(options.waits))
        build(academy, options.scenes, options.count)
        academy.reset()
        academy.post("00000000-0000-0000-0000-000000000001", b"a channel of the game's own")
        while True:
            academy.step()
            if 0 < options.crash <= trainer.exchanges:
                print("NullReferenceException", flush=True)
                os._exit(3)
            if 0 < options.hang <= trainer.exchanges:
                time.sleep(600)
            if 0 < options.stop <= trainer.exchanges:
                return trainer.say_goodbye()
    finally:
        if options.pids:
            note.write_text(json.dumps(academy.settings | {"seed": academy.seed, "arguments": others}))


if __name__ == "__main__":
    main()

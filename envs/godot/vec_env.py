"""Running Godot games as one SB3 VecEnv."""

import contextlib
import math
import secrets
import sys
import weakref
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvStepReturn

from recall_rl.base.arguments import check_flag, check_integer, check_number
from recall_rl.envs.godot.actions import actions_per_agent
from recall_rl.envs.godot.game import LOOPBACK, Game, GodotError, import_project
from recall_rl.envs.godot.layout import Layout, read_layout
from recall_rl.envs.godot.replies import Observations, read_reset, read_step
from recall_rl.envs.output import GameLog
from recall_rl.envs.process import GamePath, close_games, find_command

# Where the plugin connects when nobody gives it a port.
EDITOR_PORT = 11008


class GodotVecEnv(VecEnv):
    """Every agent in training, in every game, is one env: game 0's agents come first.

    If a game fails, all of them are stopped and a RuntimeError names the cause.

    :param env_path: An exported game, or a list of a program and its arguments. None waits for Play in the editor.
    :param n_parallel: How many copies of the game to run.
    :param seed: Game i seeds Godot's global generator with `seed + i`. None picks one at random.
    :param speedup: Game seconds for each real second. None is as fast as the game can go, or with a window the Sync
        node's setting.
    :param action_repeat: Physics frames for each step. None keeps the Sync node's setting.
    :param show_window: Render the games, which camera sensors need.
    :param port: Game i connects to `port + i`. None means free ports, or 11008 for the editor.
    :param timeout: Seconds to wait for a step, a reset or a call.
    :param connect_timeout: Seconds to wait for a game to connect, and again for it to describe its agents.
    """

    def __init__(
        self,
        env_path: GamePath | None = None,
        n_parallel: int = 1,
        *,
        seed: int | None = None,
        speedup: float | None = None,
        action_repeat: int | None = None,
        show_window: bool = False,
        port: int | None = None,
        timeout: float = 60,
        connect_timeout: float = 120,
    ) -> None:
        self._n_games = check_integer("n_parallel", n_parallel, 1)
        self._timeout = check_number("timeout", timeout, 0, above=True)
        self._connect_timeout = check_number("connect_timeout", connect_timeout, 0, above=True)
        self._port = None if port is None else check_integer("port", port, 1)
        if self._port is not None and self._port + self._n_games - 1 > 65535:
            raise ValueError(f"Ports end at 65535, so port={port} is too high for {n_parallel} game(s)")
        flags = _flags(speedup, action_repeat, check_flag("show_window", show_window))
        if env_path is None:
            _check_editor_arguments(n_parallel, seed=seed, speedup=speedup, action_repeat=action_repeat)
        self._command = None if env_path is None else find_command(env_path) + flags
        if self._command is not None:
            import_project(self._command)
            if speedup is None and not show_window and "--fixed-fps" not in self._command:
                # The engine then never waits for the clock, and its physics step stays as it is.
                self._command += ["--fixed-fps", "60"]

        self.game_log = GameLog("godot")
        self._games: list[Game] = []
        # Also runs when the env is collected or Python exits.
        self._close = weakref.finalize(self, close_games, self._games)
        self._next_seed: int | None = None
        self._unused_seed: int | None = None  # games that have not played yet need no restart for this seed
        self._layout = layout = self._start(_chosen_seed(seed))
        super().__init__(self._n_games * layout.n_agents, layout.observations, layout.action_space)

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        """The plugin takes a seed only on its command line, so the next `reset` restarts the games.

        Returns the seed of each env's game, or None for the editor, which cannot be seeded from here.
        """
        if self._command is None:
            return [None] * self.num_envs
        self._next_seed = _chosen_seed(seed)
        return [self._next_seed + env // self._layout.n_agents for env in range(self.num_envs)]

    def set_options(self, options: list[dict] | dict | None = None) -> None:
        if any(options if isinstance(options, list) else [options]):
            raise ValueError("The Godot plugin takes no reset options. Give the game arguments in env_path instead.")

    def reset(self) -> Observations:
        with self._running():
            if self._next_seed is not None and self._next_seed != self._unused_seed:
                close_games(self._games)
                self._start(self._next_seed, self._layout)
            self._next_seed = self._unused_seed = None
            for game in self._games:
                game.request("reset")
            replies = [game.reply(partial(read_reset, self._layout)) for game in self._games]
        self._is_reset = True
        self.reset_infos = [info for _, infos in replies for info in infos]
        return _join([obs for obs, _ in replies])

    def step_async(self, actions: Any) -> None:
        with self._running():
            if not self._is_reset:
                raise RuntimeError("Call reset() before step()")
            rows = actions_per_agent(self._layout.actions, actions, self.num_envs)
            n_agents = self._layout.n_agents
            for number, game in enumerate(self._games):
                game.request("action", action=rows[number * n_agents : (number + 1) * n_agents])

    def step_wait(self) -> VecEnvStepReturn:
        with self._running():
            steps = [game.reply(partial(read_step, self._layout)) for game in self._games]
        dones = np.concatenate([step.dones for step in steps])
        infos = [info for step in steps for info in step.infos]
        for env in np.flatnonzero(dones):
            # The game resets by itself, so the info that came with the new observation is also the reset's.
            ending = ("terminal_observation", "TimeLimit.truncated")
            self.reset_infos[env] = {key: value for key, value in infos[env].items() if key not in ending}
        return _join([step.obs for step in steps]), np.concatenate([step.rewards for step in steps]), dones, infos

    def close(self) -> None:
        self._close()
        self.game_log.report()

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        """An env has its spaces, `policy_name`, `render_mode`, `spec`, and the methods of its AIController."""
        envs = self._envs(indices)
        shared = {
            "observation_space": self.observation_space,
            "action_space": self.action_space,
            "render_mode": None,
            "spec": None,
        }
        if attr_name in shared:
            return [shared[attr_name] for _ in envs]
        if attr_name == "policy_name":
            return [self._layout.policy_names[env % self._layout.n_agents] for env in envs]
        self._check_method(attr_name)
        return [partial(self._call_one, attr_name, env) for env in envs]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        raise AttributeError(f"Cannot set {attr_name!r}: the Godot plugin has no message that sets a value in the game")

    def env_method(self, method_name: str, *method_args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list:
        """Call a method of the agents' AIControllers. The plugin passes no arguments, and calls a whole game."""
        self._check_method(method_name)
        if method_args or kwargs:
            raise ValueError(f"The Godot plugin cannot pass arguments to {method_name}()")
        envs, n_agents = self._envs(indices), self._layout.n_agents
        numbers = sorted({env // n_agents for env in envs})
        if len(set(envs)) != len(numbers) * n_agents:
            raise ValueError(
                f"The Godot plugin calls {method_name}() on all {n_agents} agents of a game at once, "
                f"so indices must cover whole games, not {envs}"
            )
        with self._running():
            returns = {number: self._games[number].call(method_name) for number in numbers}
            for number, values in returns.items():
                if len(values) != n_agents:
                    name = self._games[number].name
                    raise GodotError(f"{name} sent {len(values)} results of {method_name}() for {n_agents} agents.")
        return [returns[env // n_agents][env % n_agents] for env in envs]

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return [False for _ in self._envs(indices)]

    def _start(self, seed: int, expected: Layout | None = None) -> Layout:
        self._is_reset = False
        self._unused_seed = seed
        self._controllers: list[set[str]] | None = None  # the method names of each AIController, once asked for
        try:
            # All are launched before any is awaited, since each takes seconds to load.
            for number in range(self._n_games):
                self._launch(number, seed + number)
            layouts = [game.connect(self._connect_timeout, read_layout) for game in self._games]
            expected = expected or layouts[0]
            for game, layout in zip(self._games, layouts, strict=True):
                if layout != expected:
                    raise GodotError(
                        f"{game.name} has other agents than the first game that started: {layout}, not {expected}."
                    )
        except BaseException:
            self.close()
            raise
        return expected

    def _launch(self, number: int, seed: int) -> None:
        if self._command is None:
            game = Game("The game in the Godot editor", self._port or EDITOR_PORT, self._timeout)
            self._games.append(game)
            print(f"Waiting on {LOOPBACK}:{game.port}. Press Play in the Godot editor.", file=sys.stderr, flush=True)
            return
        name = f"Godot game {number} ({Path(self._command[0]).name})"
        game = Game(name, self._port + number if self._port else 0, self._timeout)
        self._games.append(game)
        game.launch([*self._command, f"--env_seed={seed}"], self.game_log)

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        if not self._games:
            raise RuntimeError("This GodotVecEnv is closed, and its games have stopped. Make a new one.")
        try:
            yield
        except GodotError:
            self.close()
            raise

    def _envs(self, indices: VecEnvIndices) -> list[int]:
        chosen = [int(indices)] if isinstance(indices, np.integer) else self._get_indices(indices)
        return [range(self.num_envs)[env] for env in chosen]

    def _check_method(self, name: str) -> None:
        """Calling a method that is not there would halt the game in the debugger, so ask Godot for its list."""
        if self._controllers is None:
            if not self._games:
                raise AttributeError(f"Cannot look for {name!r}: this GodotVecEnv is closed")
            with self._running():
                self._controllers = [_method_names(methods) for methods in self._games[0].call("get_method_list")]
        if len(self._controllers) != self._layout.n_agents:
            raise AttributeError(
                f"Cannot reach {name!r}: the game has AIControllers that are not in training, "
                "and the plugin does not say whose result is whose"
            )
        if not all(name in names for names in self._controllers):
            raise AttributeError(f"The game's AIControllers have no method {name!r}")

    def _call_one(self, name: str, env: int) -> Any:
        return self.env_method(name, indices=env)[0]


def _flags(speedup: float | None, action_repeat: int | None, show_window: bool) -> list[str]:
    flags = [] if show_window else ["--headless", "--disable-render-loop"]
    if speedup is not None:
        # The plugin runs int(60 * speedup) physics frames a second, and that must be at least one.
        if math.isinf(check_number("speedup", speedup, 0.02)):
            raise ValueError("speedup must be finite")
        flags.append(f"--speedup={float(speedup):g}")
    if action_repeat is not None:
        flags.append(f"--action_repeat={check_integer('action_repeat', action_repeat, 1)}")
    return flags


def _check_editor_arguments(n_parallel: int, **settings: object) -> None:
    if n_parallel > 1:
        raise ValueError("The editor runs one game. For n_parallel above 1, give an exported game as env_path.")
    for name, value in settings.items():
        if value is not None:
            where = "add --env_seed=N to the project's Main Run Args" if name == "seed" else "set it on the Sync node"
            raise ValueError(f"{name} reaches only a game that is started from env_path. In the editor, {where}.")


def _chosen_seed(seed: int | None) -> int:
    return secrets.randbits(31) if seed is None else check_integer("seed", seed, 0)


def _method_names(methods: Any) -> set[str]:
    entries = methods if isinstance(methods, list) else []
    return {str(entry.get("name")) for entry in entries if isinstance(entry, dict)}


def _join(parts: list[Observations]) -> Observations:
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}

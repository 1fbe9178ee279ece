"""Running Godot games as one SB3 VecEnv."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvStepReturn

from recall_rl.base.arguments import check_finite, check_flag, check_integer, check_number
from recall_rl.envs.godot.actions import Actions, actions_per_agent
from recall_rl.envs.godot.layout import Layout, read_layout
from recall_rl.envs.godot.link import GodotLink
from recall_rl.envs.godot.replies import Observations, read_reset, read_step
from recall_rl.envs.link import GameError, Launcher, chosen_seed
from recall_rl.envs.output import GameLog
from recall_rl.envs.process import GamePath, GameProcess

IMPORT_TIMEOUT = 1800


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
        self._launcher = launcher = Launcher(GodotLink, env_path, n_parallel, port, timeout)
        self._games, self.game_log = launcher.links, launcher.log
        self._connect_timeout = check_number("connect_timeout", connect_timeout, 0, above=True)
        self._flags = _flags(launcher.command, speedup, action_repeat, check_flag("show_window", show_window))
        if env_path is None:
            _check_editor_arguments(seed=seed, speedup=speedup, action_repeat=action_repeat)
        _import_project(launcher.command)
        self._next_seed: int | None = None
        self._unused_seed: int | None  # games that have not played yet need no restart for it
        self._layout = layout = self._start(chosen_seed(seed))
        super().__init__(launcher.count * layout.n_agents, layout.observations, layout.action_space)

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        """The plugin takes a seed only on its command line, so the next `reset` restarts the games.

        Returns the seed of each env's game, or None for the editor, which cannot be seeded from here.
        """
        if not self._launcher.command:
            return [None] * self.num_envs
        self._next_seed = chosen_seed(seed)
        return [self._next_seed + env // self._layout.n_agents for env in range(self.num_envs)]

    def set_options(self, options: list[dict] | dict | None = None) -> None:
        if any(options if isinstance(options, list) else [options]):
            raise ValueError("The Godot plugin takes no reset options. Give the game arguments in env_path instead.")

    def reset(self) -> Observations:
        with self._launcher.running():
            if self._next_seed is not None and self._next_seed != self._unused_seed:
                self._start(self._next_seed, self._layout)
            self._next_seed = self._unused_seed = None
            for game in self._games:
                game.request("reset")
            replies = [game.reply(partial(read_reset, self._layout)) for game in self._games]
        self._is_reset = True
        self.reset_infos = [info for _, infos in replies for info in infos]
        return _join([obs for obs, _ in replies])

    def step_async(self, actions: Actions) -> None:
        with self._launcher.running():
            if not self._is_reset:
                raise RuntimeError("Call reset() before step()")
            rows = actions_per_agent(self._layout.actions, actions, self.num_envs)
            n_agents = self._layout.n_agents
            for number, game in enumerate(self._games):
                game.request("action", action=rows[number * n_agents : (number + 1) * n_agents])

    def step_wait(self) -> VecEnvStepReturn:
        with self._launcher.running():
            steps = [game.reply(partial(read_step, self._layout)) for game in self._games]
        dones = np.concatenate([step.dones for step in steps])
        infos = [info for step in steps for info in step.infos]
        for env in np.flatnonzero(dones):
            # The game resets by itself, so the info that came with the new observation is also the reset's.
            ending = ("terminal_observation", "TimeLimit.truncated")
            self.reset_infos[env] = {key: value for key, value in infos[env].items() if key not in ending}
        return _join([step.obs for step in steps]), np.concatenate([step.rewards for step in steps]), dones, infos

    def close(self) -> None:
        self._launcher.close()

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list:
        """An env has its spaces, `policy_name`, `render_mode`, `spec`, and the methods of its AIController."""
        envs = self._envs(indices)
        if attr_name in ("observation_space", "action_space", "render_mode", "spec"):
            return [vars(self).get(attr_name) for _ in envs]
        if attr_name == "policy_name":
            return [self._layout.policy_names[env % self._layout.n_agents] for env in envs]
        self._check_method(attr_name)
        return [lambda env=env: self.env_method(attr_name, indices=env)[0] for env in envs]

    def set_attr(self, attr_name: str, value: object, indices: VecEnvIndices = None) -> None:
        raise AttributeError(f"Cannot set {attr_name!r}: the Godot plugin has no message that sets a value in the game")

    def env_method(self, method_name: str, *args: object, indices: VecEnvIndices = None, **kwargs: object) -> list:
        """Call a method of the agents' AIControllers. The plugin passes no arguments, and calls a whole game."""
        self._check_method(method_name)
        if args or kwargs:
            raise ValueError(f"The Godot plugin cannot pass arguments to {method_name}()")
        envs, n_agents = self._envs(indices), self._layout.n_agents
        numbers = sorted({env // n_agents for env in envs})
        if len(set(envs)) != len(numbers) * n_agents:
            raise ValueError(
                f"The Godot plugin calls {method_name}() on all {n_agents} agents of a game at once, "
                f"so indices must cover whole games, not {envs}"
            )
        with self._launcher.running():
            returns = {number: self._games[number].call(method_name) for number in numbers}
            for number, values in returns.items():
                if len(values) != n_agents:
                    self._games[number].fail(f"sent {len(values)} results of {method_name}() for {n_agents} agents")
        return [returns[env // n_agents][env % n_agents] for env in envs]

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return [False for _ in self._envs(indices)]

    def _start(self, seed: int, expected: Layout | None = None) -> Layout:
        self._is_reset = False
        self._unused_seed = seed
        self._controllers: list[set[str]] | None = None  # the method names of each AIController, once asked for
        with self._launcher.running(is_starting=True):
            self._launcher.start(lambda number, port: [*self._flags, f"--env_seed={seed + number}", f"--port={port}"])
            for game in self._games:
                layout = game.connect(self._connect_timeout, read_layout)
                if layout != (expected := expected or layout):
                    game.fail(f"has other agents than the first game that started: {layout}, not {expected}")
        return layout

    def _envs(self, indices: VecEnvIndices) -> list[int]:
        chosen = [int(indices)] if isinstance(indices, np.integer) else self._get_indices(indices)
        return [range(self.num_envs)[env] for env in chosen]

    def _check_method(self, name: str) -> None:
        """Calling a method that is not there would halt the game in the debugger, so ask Godot for its list."""
        if self._controllers is None:
            if not self._games:
                raise AttributeError(f"Cannot look for {name!r}: this GodotVecEnv is closed")
            with self._launcher.running():
                self._controllers = [_method_names(methods) for methods in self._games[0].call("get_method_list")]
        if len(self._controllers) != self._layout.n_agents:
            raise AttributeError(
                f"Cannot reach {name!r}: the game has AIControllers that are not in training, "
                "and the plugin does not say whose result is whose"
            )
        if not all(name in names for names in self._controllers):
            raise AttributeError(f"The game's AIControllers have no method {name!r}")


def _flags(command: list[str], speedup: float | None, action_repeat: int | None, show_window: bool) -> list[str]:
    flags = [] if show_window else ["--headless", "--disable-render-loop"]
    if speedup is not None:
        # The plugin runs int(60 * speedup) physics frames a second, and that must be at least one.
        flags.append(f"--speedup={check_finite('speedup', speedup, 0.02):g}")
    elif not show_window and "--fixed-fps" not in command:
        flags += ["--fixed-fps", "60"]  # the engine then never waits for the clock, and its physics step stays as it is
    if action_repeat is not None:
        flags.append(f"--action_repeat={check_integer('action_repeat', action_repeat, 1)}")
    return flags


def _check_editor_arguments(**settings: object) -> None:
    for name, value in settings.items():
        if value is not None:
            where = "add --env_seed=N to the project's Main Run Args" if name == "seed" else "set it on the Sync node"
            raise ValueError(f"{name} reaches only a game that is started from env_path. In the editor, {where}.")


def _import_project(command: list[str]) -> None:
    """A project that the editor has never opened has no list of its classes, so none of its scripts would load."""
    if "--path" not in command[:-1]:
        return
    end = command.index("--path") + 2
    project = Path(command[end - 1])
    if (project / "project.godot").is_file() and not any(project.glob("*godot/global_script_class_cache.cfg")):
        process = GameProcess([*command[:end], "--headless", "--import"], GameLog("godot", warns=False))
        try:
            ending = process.ending(IMPORT_TIMEOUT)
        finally:
            process.stop(0)
        if ending is None:
            raise GameError(f"Godot did not import {project} within {IMPORT_TIMEOUT} s. Open it in the editor once.")


def _method_names(methods: object) -> set[str]:
    entries = methods if isinstance(methods, list) else []
    return {str(entry.get("name")) for entry in entries if isinstance(entry, dict)}


def _join(parts: list[Observations]) -> Observations:
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}

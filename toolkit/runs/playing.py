"""Play episodes within a budget of time and steps, and score them."""

import contextlib
import math
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from recall_rl.agents.acting.agent import Agent
from recall_rl.agents.acting.episodes import EpisodeLoop, EpisodeResult, PlayedStep, Player, TimeStep
from recall_rl.agents.acting.players import RandomPlayer
from recall_rl.agents.sb3.playing import fitted, frozen, player_in, seeded
from recall_rl.base.spaces.actions import ActionSpec
from recall_rl.config.layers import Config
from recall_rl.config.wrappers import Wrapper
from recall_rl.presets.settings import hint_in
from recall_rl.runs.envs.building import Cut, open_envs
from recall_rl.runs.envs.stored import env_config_for
from recall_rl.runs.files.folder import RunFolder
from recall_rl.runs.files.progress import MEAN_LENGTH, MEAN_RETURN
from recall_rl.runs.measures import mean_numbers
from recall_rl.wrappers.curriculum.lessons import last_lessons
from recall_rl.wrappers.curriculum.wrapper import COURSE, Curriculum
from recall_rl.wrappers.vectorize import layers_of

# An agent that never reaches the end of an episode would otherwise play for ever.
SHORTEST_CUT, USUAL_EPISODES_IN_A_CUT = 10_000, 10
KEPT_ACTIONS = 3_000


class Budget(NamedTuple):
    """Play goes in rounds of one episode for each env, so that an early end does not favour short episodes."""

    episodes: int
    seconds: float = math.inf  # after these, or
    steps: float = math.inf  # these steps of all envs, the rounds that are whole suffice
    patience: float = math.inf  # the most seconds that one round may take
    longest: float = math.inf  # the most steps of each env that one round may take
    fewest: int = 0  # episodes, before `steps` counts
    warms_up: bool = False  # with a round that counts only if no other ends: a game's first episodes can be untypical


@dataclass
class Played:
    n_envs: int
    episodes: list[EpisodeResult] = field(default_factory=list)
    is_complete: bool = True  # whether it has all the episodes of its budget
    is_rushed: bool = False  # whether the clock has cut some of them
    steps: int = 0
    env_seconds: float = 0.0
    player_seconds: float = 0.0
    player_cpu_seconds: float = 0.0  # fewer, on a machine that is busy with other work
    actions: list[np.ndarray] = field(default_factory=list)  # the first ones, as `ActionSpec` holds them
    rewards: tuple[float, float] = (math.inf, -math.inf)  # the lowest and the highest of any step

    @property
    def returns(self) -> np.ndarray:
        return np.array([episode.total for episode in self.episodes], np.float64)

    @property
    def lengths(self) -> list[int]:
        return [episode.length for episode in self.episodes]

    @property
    def cut_short(self) -> int:
        return sum(episode.is_cut for episode in self.episodes)

    @property
    def is_endless(self) -> bool:
        return self.cut_short == len(self.episodes)

    @property
    def reward_per_step(self) -> float:
        return float(self.returns.sum()) / sum(self.lengths)

    @property
    def typical_return(self) -> float | None:
        """The mean. None if any episode was cut off, since those that end are the short ones, or was an env's first."""
        is_typical = not self.cut_short and all(episode.place[1] for episode in self.episodes)
        return float(self.returns.mean()) if is_typical else None

    def score(self, deterministic: bool = True, forget_every: int | None = None) -> dict[str, Any]:
        """As `recall eval --json` prints it."""
        returns, lengths, infos = self.returns, self.lengths, [episode.info for episode in self.episodes]
        score = {
            "episodes": len(returns),
            "deterministic": deterministic,
            "forget_every": forget_every,
            **{f"{name}_return": float(getattr(returns, name)()) for name in ("mean", "std", "min", "max")},
            "mean_length": sum(lengths) / len(lengths),
            "reward_per_step": self.reward_per_step,
            "cut_short": self.cut_short,
        }
        if results := Counter(info["game_result"] for info in infos if "game_result" in info):
            score |= {"wins": results["win"], "draws": results["draw"], "losses": results["loss"]}
        numbers = mean_numbers(infos)
        return score | ({"info": numbers} if numbers else {}) | {"returns": returns.tolist(), "lengths": lengths}


def play(
    player: Player | Agent | BaseAlgorithm,
    venv: VecEnv,
    budget: Budget,
    seed: int | None,
    watch: Callable[[int], None] | None = None,
    on_step: Callable[[PlayedStep], None] | None = None,
    deterministic: bool | None = None,
) -> Played:
    """With raw observations, the task's own rewards, and any curriculum at its last lessons.

    :param seed: With None, the envs are not seeded.
    :param watch: Called before each action, with the number of episodes so far.
    :param deterministic: For an agent or a model, which by default plays its own way.
    """
    played, skipped, acted_at = Played(venv.num_envs), int(budget.warms_up), 0.0

    def timed(now: TimeStep) -> Any:
        nonlocal acted_at
        if watch is not None:
            watch(max(0, len(loop.results) - skipped * venv.num_envs))
        asked_at, cpu_time = time.monotonic(), time.thread_time()
        actions = act(now)
        acted_at = time.monotonic()
        played.player_seconds += acted_at - asked_at
        played.player_cpu_seconds += time.thread_time() - cpu_time
        return actions

    loop = EpisodeLoop(timed, venv, budget.episodes + skipped * venv.num_envs)
    rounds, began, round_began, round_steps, spec = 0, 0.0, 0.0, 0, ActionSpec(venv.action_space)
    with seeded(venv, seed), _playing(player, venv, deterministic) as act:
        for step in loop:
            now = time.monotonic()
            if not played.steps:  # only now, as the first action may wait for the compiler
                began = round_began = acted_at
            played.steps, round_steps = played.steps + venv.num_envs, round_steps + 1
            played.env_seconds += now - acted_at
            if len(rewards := np.asarray(step.outcome[1])[step.counted].tolist()):
                played.rewards = min(played.rewards[0], *rewards), max(played.rewards[1], *rewards)
            if len(played.actions) < KEPT_ACTIONS:
                played.actions.extend(spec.from_env(step.actions)[step.counted])
            if on_step is not None:
                on_step(step)
            if loop.counts.min() > rounds:
                rounds, round_began, round_steps = rounds + 1, now, 0
            has_steps = played.steps >= budget.steps and (rounds - skipped) * venv.num_envs >= budget.fewest
            is_late = now - round_began > budget.patience
            if (
                is_late
                or round_steps >= budget.longest
                or (rounds > skipped and (has_steps or now - began > budget.seconds))
            ):
                played.is_complete = not (loop.counts < loop.shares).any()
                played.is_rushed = is_late and not rounds and not played.is_complete
                break
    played.episodes = _whole_rounds(loop, skipped, None if played.is_complete else rounds)
    return played


def play_each_seeded(
    player: Player | Agent | BaseAlgorithm, venv: VecEnv, budget: Budget, seed: int, watch: Callable[[int], None]
) -> Played:
    """In one env, with a seed for each episode. So two players meet the same ones, whatever chance they use up."""
    whole, single, deadline = Played(1), budget._replace(episodes=1, warms_up=False), time.monotonic() + budget.seconds
    for index in range(budget.episodes):
        one = play(player, venv, single, seed + index, lambda _: watch(len(whole.episodes)))
        whole.episodes += [episode._replace(place=(-1, index + 1)) for episode in one.episodes]
        whole.actions += one.actions[: KEPT_ACTIONS - len(whole.actions)]
        whole.rewards = min(whole.rewards[0], one.rewards[0]), max(whole.rewards[1], one.rewards[1])
        for name in "steps", "env_seconds", "player_seconds", "player_cpu_seconds":
            vars(whole)[name] += vars(one)[name]
        whole.is_complete, whole.is_rushed = one.is_complete and index + 1 == budget.episodes, one.is_rushed
        if one.is_rushed or time.monotonic() > deadline:
            break
    return whole


@contextlib.contextmanager
def envs_for(
    agent: Agent | BaseAlgorithm | None, config: Config, n_envs: int, cut: Cut | None, **options: Any
) -> Iterator[VecEnv]:
    """To play in, with each env parameter at its last lesson. The `options` are `given` and `wrap` of `open_envs`."""
    with contextlib.ExitStack() as cleanup:
        venv = open_envs(config, n_envs, cleanup, cut=cut, **options)
        if config.get("env_parameters") and not any(isinstance(layer, Curriculum) for layer in layers_of(venv)):
            venv = Curriculum(venv, last_lessons(config["env_parameters"]))
        venv = venv if agent is None else fitted_to(agent, venv, config["env"])
        if isinstance(agent, Agent):  # so that any player of it sees its observations normalised once
            cleanup.enter_context(player_in(venv, agent))
        yield venv


def fitted_to(agent: Agent | BaseAlgorithm, venv: VecEnv, name: str) -> VecEnv:
    """Observations are checked as they come, but nothing else would notice the wrong kind of action."""
    venv = fitted(venv, agent)
    own, theirs = ActionSpec(agent.action_space), ActionSpec(venv.action_space)
    if (own.continuous, own.branches) != (theirs.continuous, theirs.branches):
        raise ValueError(f"The agent acts in {own.space}, but {name} takes {venv.action_space}")
    return venv


def cut_for(usual_length: float) -> int:
    """Where to cut the episodes of an env that has no time limit of its own."""
    return max(SHORTEST_CUT, int(USUAL_EPISODES_IN_A_CUT * usual_length))


def cut_of(model: Path, max_steps: int | None = None) -> Cut:
    """The user's limit, or one from the most that the model's run says of how long an episode lasts."""
    lengths = [0.0]
    if run := RunFolder.around(model):
        with contextlib.suppress(ValueError):  # a log or summary that cannot be read does not stop the play
            lengths.append(hint_in(run.read_config()) or 0)
            if (score := run.read_summary()["score"]) and not score.get("cut_short"):
                lengths.append(score.get("mean_length", 0))
            lengths += [row.get(MEAN_LENGTH, 0) for row in run.read_rows()]
    return Cut(max_steps or cut_for(max(lengths)), max_steps is not None)


def random_score(run: RunFolder, env: str, wrappers: Sequence[Wrapper] | None) -> float | None:
    """The level of a random policy on that run's learning curve."""
    with envs_for(None, env_config_for(run.model, env, {}, wrappers=wrappers), 1, cut_of(run.model)) as venv:
        played = play(RandomPlayer(venv.action_space, 0), venv, Budget(100, seconds=5, patience=15, warms_up=True), 0)
    if not any(MEAN_RETURN in row for row in run.read_rows()):
        return played.reward_per_step
    if played.typical_return is None:
        warnings.warn("Too few of a random policy's episodes ended to give it a score.", stacklevel=1)
    return played.typical_return


def _whole_rounds(loop: EpisodeLoop, skipped: int, rounds: int | None) -> list[EpisodeResult]:
    """The episodes after the `skipped` rounds. If no round after those is whole, the first as far as it got."""
    if rounds is None or rounds > skipped:
        return [episode for episode in loop.results if skipped <= episode.place[1] < (rounds or sys.maxsize)]
    running = [loop.unfinished(env) for env in np.flatnonzero(loop.counts == 0).tolist()]
    return [episode for episode in [*loop.results, *running] if episode.place[1] == 0 and episode.length]


@contextlib.contextmanager
def _playing(player: Player | Agent | BaseAlgorithm, venv: VecEnv, deterministic: bool | None) -> Iterator[Player]:
    """The last lessons are the task itself. A course that is loaded with too high a lesson takes its last."""
    with contextlib.ExitStack() as undo:
        for course in (layer.get_modules()[COURSE] for layer in layers_of(venv) if isinstance(layer, Curriculum)):
            undo.callback(course.load_state_dict, state := course.state_dict())
            course.load_state_dict(state | {"lessons": dict.fromkeys(state["lessons"], sys.maxsize)})
        if isinstance(player, Agent | BaseAlgorithm):
            yield undo.enter_context(player_in(venv, player, deterministic, prefers_model=True))
        else:
            undo.enter_context(frozen(venv))
            yield player

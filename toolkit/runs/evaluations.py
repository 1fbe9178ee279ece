"""The episodes that a run plays beside its training: at random first, then now and again, and for its final score."""

import contextlib
import math
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from stable_baselines3.common.vec_env import VecEnv

from recall_rl.agents.checkpoints.errors import CheckpointError
from recall_rl.agents.checkpoints.generators import generators_kept
from recall_rl.agents.checkpoints.manifest import read_manifest
from recall_rl.agents.checkpoints.modules import env_modules
from recall_rl.agents.checkpoints.saving import save_model
from recall_rl.config.layers import Config
from recall_rl.config.trees import merged
from recall_rl.envs.godot.vec_env import GodotVecEnv
from recall_rl.runs.envs.building import Cut, is_ready, open_envs
from recall_rl.runs.envs.names import is_engine
from recall_rl.runs.files.folder import RunFolder
from recall_rl.runs.files.progress import EVAL_LENGTH, EVAL_RETURN
from recall_rl.runs.order import Order
from recall_rl.runs.playing import AgentPlayer, Budget, Played, RandomPlayer, play
from recall_rl.runs.reports import Reporter, number, recent_returns
from recall_rl.runs.scoring import check_fit, cut_for, score_of

MOST_EPISODES, FEWEST_EPISODES, PERIODIC_EPISODES = 100, 10, 20
MOST_ENVS = 16
# Scoring may take as long as the training did, and at least this long; one round of episodes, at least this long.
SCORING_SECONDS, ROUND_SECONDS = 5.0, 15.0
RANDOM_SECONDS, RANDOM_ROUND_SECONDS = 2.0, 5.0
FEWEST_RANDOM_EPISODES = 32  # if there is time
_SEED_OFFSET = 1_000_003  # far from the seeds of the training envs


class Stopped(Exception):
    """Leaves `learn` between two rollouts, or a play, when the run is asked to stop."""


class Examiner:
    """It plays in envs of its own where it can build them, so that training goes as it would without it."""

    def __init__(
        self, model: Any, folder: RunFolder, config: Config, order: Order, should_stop: Callable[[], bool]
    ) -> None:
        self._model, self._folder, self._config, self._order = model, folder, config, order
        self._should_stop, self._seed = should_stop, (config["seed"] + _SEED_OFFSET) % 2**31
        self._can_build = not is_ready(order.env) and (order.env is not None or not is_engine(config["env"]))
        self._began = self._examined_at = time.monotonic()
        self._eval_envs: VecEnv | None = None
        self.random: Played | None = None
        self.final: Played | None = None

    def open(self, cleanup: contextlib.ExitStack) -> None:
        """The envs for `eval_every`. Now, so that a mistake in their arguments shows before the training."""
        config, given = self._config, self._order.eval_env
        if "eval_every" not in config:
            if "eval_env_kwargs" in config or given is not None:
                raise ValueError("An env for evaluation is used only with eval_every, the steps between evaluations")
            return
        if given is None and is_ready(self._order.env):
            raise ValueError(
                "eval_every needs a second env. Pass eval_env=, or a class or function in place of the env."
            )
        kwargs = config.get("eval_env_kwargs", {})
        own = merged(config, {"env_kwargs": kwargs}) if given is None else config | {"env_kwargs": kwargs}
        if isinstance(given, str):
            own, given = own | {"env": given}, None
        elif given is None:
            given = self._order.env
        n_envs = self._count_envs(config.get("eval_episodes") or PERIODIC_EPISODES)
        with generators_kept():
            self._eval_envs = open_envs(own, n_envs, given=given)
            if not is_ready(given):
                cleanup.callback(self._eval_envs.close)
            check_fit(self._model.agent(), self._eval_envs, "the env for evaluation")

    def play_at_random(self) -> str | None:
        """A line on how that went, if it could be done."""
        episodes = min(MOST_EPISODES, self._config.get("eval_episodes", MOST_EPISODES))
        if not episodes or not (self._can_build or (self._model.num_timesteps == 0 and not self._is_in_league())):
            return None
        cut = self._cut()
        budget = Budget(
            episodes,
            RANDOM_SECONDS,
            self._config["steps"] / 10,
            RANDOM_ROUND_SECONDS,
            cut.steps + 1,
            FEWEST_RANDOM_EPISODES,
        )
        with tolerated("A random policy has no score"), self._envs(episodes, cut) as venv:
            player = RandomPlayer(venv.action_space, self._seed)
            self.random = play(player, venv, budget, self._seed if self._can_build else None, watch=self._look)
        self._began = self._examined_at = time.monotonic()
        if self.random is None:
            return None
        played, level = self.random, number(self.random.level)
        if played.is_endless:
            return f"A random policy earns {level} a step. No episode ended in {max(played.lengths):,} steps."
        cut_off = f", of which {played.cut_short} were cut off" if played.cut_short else ""
        doubt = " That is too few to go by." * (len(played.endings) < FEWEST_EPISODES)
        return f"A random policy scores {level}, the mean of {len(played.endings)} episodes{cut_off}.{doubt}"

    def evaluate(self) -> tuple[dict[str, float], str]:
        """Columns for the log, and a line. The best model so far is kept."""
        assert self._eval_envs is not None
        model, episodes = self._model, self._config.get("eval_episodes") or PERIODIC_EPISODES
        budget = self._budget(episodes, time.monotonic() - self._examined_at)._replace(longest=self._cut().steps)
        with generators_kept():
            score = score_of(
                play(AgentPlayer(model.agent()), self._eval_envs, budget, self._seed + 1, watch=self._look)
            )
        self._examined_at = time.monotonic()
        is_endless = score["cut_short"] == score["episodes"] and not model.ep_info_buffer
        measure = "reward_per_step" if is_endless else "mean_return"
        line = f"Evaluation at step {model.num_timesteps:,}: {measure.replace('_', ' ')} {number(score[measure])}"
        line += f" over {score['episodes']} episodes" + f", {score['cut_short']} cut off" * bool(score["cut_short"])
        if score[measure] > self._best_so_far(measure):
            save_model(model, self._folder.best_model, note={measure: score[measure]})
            line += ", the best so far"
        row = {EVAL_RETURN: score["mean_return"], EVAL_LENGTH: score["mean_length"]}
        row |= {f"eval/{name}": score[name] for name in ("reward_per_step", "cut_short")}
        return row | {f"eval/info/{name}": value for name, value in score.get("info", {}).items()}, line

    def final_score(self, reporter: Reporter) -> dict[str, Any] | None:
        """On fresh episodes, which by default take about as many steps and seconds as the training at most."""
        model, episodes = self._model, self._config.get("eval_episodes")
        if episodes is None and not (isinstance(model.env.unwrapped, GodotVecEnv) or is_engine(self._config["env"])):
            lengths = [episode["l"] for episode in model.ep_info_buffer]
            affordable = model.num_timesteps * len(lengths) // max(1, sum(lengths))
            episodes = int(min(MOST_EPISODES, max(FEWEST_EPISODES, affordable)))
        if episodes and (self._can_build or not self._is_in_league()):
            cut, budget = self._cut(), self._budget(episodes, time.monotonic() - self._began)
            # With no episode's end to go by, one env gets furthest in the time that there is.
            is_known = bool(model.ep_info_buffer)

            def watch(count: int) -> None:
                self._look(count)
                reporter.show_play(count, budget.episodes)

            failure = "The model is saved, but playing fresh episodes failed"
            with tolerated(failure), self._envs(episodes if is_known else 1, cut if is_known else None) as venv:
                self.final = play(AgentPlayer(model.agent()), venv, budget, self._seed, watch=watch)
        if self.final is not None and self.final.endings:
            return score_of(self.final) | ({} if self.final.is_complete else {"out_of_time": True})
        if (returns := recent_returns(model)) is None:
            return None
        numbers = {"mean_return": returns.mean, "min_return": returns.low, "max_return": returns.high}
        return {"episodes": returns.episodes, "from_training": True, **numbers}

    def _budget(self, episodes: int, training_seconds: float) -> Budget:
        if (seconds := self._config.get("eval_seconds")) is not None:
            return Budget(episodes, seconds, patience=seconds)
        seconds = math.inf if self._config.get("eval_episodes") else max(SCORING_SECONDS, training_seconds)
        return Budget(episodes, seconds, patience=max(ROUND_SECONDS, training_seconds))

    def _cut(self) -> Cut:
        lengths = [episode["l"] for episode in self._model.ep_info_buffer or ()]
        return Cut(cut_for(max([*lengths, self._config.get("memory_horizon") or 0])))

    def _count_envs(self, episodes: int) -> int:
        return min(self._model.n_envs, episodes, MOST_ENVS)

    @contextlib.contextmanager
    def _envs(self, episodes: int, cut: Cut | None) -> Iterator[VecEnv]:
        model = self._model
        with generators_kept():
            if self._can_build:
                venv = open_envs(self._config, self._count_envs(episodes), cut, self._order.env)
                with contextlib.closing(venv):
                    yield venv
                return
            try:
                yield model.env
            finally:
                model.collector.abandon()
                with contextlib.suppress(NotImplementedError):
                    model.env.seed(self._config["seed"])

    def _is_in_league(self) -> bool:
        """Games in the training env count towards the ratings, and are not against random moves."""
        return "Module:SelfPlay" in env_modules(self._model.env)

    def _best_so_far(self, measure: str) -> float:
        try:
            return float(((read_manifest(self._folder.best_model) or {}).get("note") or {}).get(measure, -math.inf))
        except (FileNotFoundError, CheckpointError):
            return -math.inf

    def _look(self, episodes: int) -> None:
        if self._should_stop():
            raise Stopped


@contextlib.contextmanager
def tolerated(outcome: str) -> Iterator[None]:
    try:
        yield
    except Stopped:
        raise
    except Exception as error:
        warnings.warn(f"{outcome}: {error!r}", stacklevel=1)

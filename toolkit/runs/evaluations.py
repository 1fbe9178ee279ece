"""The episodes that a run plays beside its training: at random first, then now and again, and for its final score."""

import contextlib
import math
import time
import warnings
from collections.abc import Callable, Iterator
from statistics import fmean
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from recall_rl.agents.acting.agent import Agent
from recall_rl.agents.acting.players import FunctionPlayer, RandomPlayer
from recall_rl.agents.acting.snapshot import PLAYS_SAMPLED, plays_sampled
from recall_rl.agents.checkpoints.generators import generators_kept
from recall_rl.agents.sb3.checkpoints.modules import env_modules
from recall_rl.agents.sb3.playing import borrowed, seeded, trains_in
from recall_rl.config.trees import merged
from recall_rl.envs.godot.vec_env import GodotVecEnv
from recall_rl.presets.settings import hint_in
from recall_rl.runs import samples
from recall_rl.runs.console.output import number
from recall_rl.runs.demos import save_to_share
from recall_rl.runs.env_names import is_engine
from recall_rl.runs.envs.building import Cut
from recall_rl.runs.envs.given import is_ready, named_env
from recall_rl.runs.files.describing import noted_score
from recall_rl.runs.files.progress import EVAL_LENGTH, EVAL_RETURN
from recall_rl.runs.measures import recent_returns
from recall_rl.runs.playing import USUAL_EPISODES_IN_A_CUT, Budget, Played, cut_for, envs_for, play, play_each_seeded
from recall_rl.runs.request import Run
from recall_rl.runs.results.baseline import compare, keep_returns, kept_returns
from recall_rl.runs.watchdog import Stopped

MOST_EPISODES, FEWEST_EPISODES, PERIODIC_EPISODES = 100, 10, 20
MOST_ENVS = 16
# Scoring may take as long as the training did, and at least this long; one round of episodes, at least this long.
SCORING_SECONDS, ROUND_SECONDS = 5.0, 15.0
TRIAL_SHARE = 0.25  # of the scoring's time, for each way of playing
RANDOM_SECONDS, RANDOM_ROUND_SECONDS = 2.0, 5.0
FEWEST_RANDOM_EPISODES = 32  # if there is time
SLOW_STEP_SECONDS = 5e-4  # above this, only a lone env ends whole episodes in the time that random play has
_SEED_OFFSET = 1_000_003  # far from the seeds of the training envs


class Evaluator:
    """It plays in envs of its own where it can build them, so that training goes as it would without it."""

    def __init__(self, run: Run, cleanup: contextlib.ExitStack) -> None:
        self._run, self._model, self._config, given = run, run.model, run.config, run.request.env
        self._seed = (run.config["seed"] + _SEED_OFFSET) % 2**31
        self._can_build = not is_ready(given) and (given is not None or not is_engine(run.config["env"]))
        # Games in the training env count towards the ratings, and are not against random moves.
        self._can_borrow = "Module:SelfPlay" not in env_modules(run.model.env)
        self._began = self._evaluated_at = time.monotonic()
        self._eval_envs, self._is_warm = self._open(cleanup), False  # now, so that a mistake shows before the training
        self.random: Played | None = None
        self.final: Played | None = None
        self._trial: dict[str, float] = {}  # the mean return of each way of playing
        if run.request.baseline is not None:
            self._check_rule()

    def play_at_random(self) -> str | None:
        """A line on how that went, if it could be done."""
        episodes, cut = min(MOST_EPISODES, self._config.get("eval_episodes", MOST_EPISODES)), self._cut()
        if not episodes or not (self._can_build or (self._can_borrow and self._model.num_timesteps == 0)):
            return None
        limits = RANDOM_SECONDS, self._config["steps"] / 10, RANDOM_ROUND_SECONDS, cut.steps + 1
        budget = Budget(episodes, *limits, FEWEST_RANDOM_EPISODES, warms_up=True)
        seed = self._seed if self._can_build else None
        with tolerated("A random policy has no score"), contextlib.ExitStack() as opened:
            venv = opened.enter_context(self._envs(1, cut))
            if self._can_build:
                trial = play(RandomPlayer(venv.action_space, 0), venv, Budget(10, patience=0.1, longest=10), seed)
                if trial.env_seconds < SLOW_STEP_SECONDS * trial.steps:
                    opened.close()
                    venv = opened.enter_context(self._envs(episodes, cut))
            self.random = play(RandomPlayer(venv.action_space, self._seed), venv, budget, seed, watch=self._look)
        self._began = self._evaluated_at = time.monotonic()
        if (played := self.random) is None:
            return None
        count, pace = len(played.episodes), f"A random policy earns {number(played.reward_per_step)} a step."
        if played.is_endless:
            return f"{pace} No episode ended in {max(played.lengths):,} steps."
        if (mean := played.typical_return) is None:
            return f"{pace} Too few of its episodes ended to give it a score." if played.cut_short else None
        doubt = " That is too few to go by." * (count < FEWEST_EPISODES)
        return f"A random policy scores {number(mean)}, the mean of {count} episodes.{doubt}"

    def baseline(self) -> float | None:
        """A random policy's level on the learning curve, if it is well known."""
        if (played := self.random) is None or not self._model.ep_info_buffer:
            return played.reward_per_step if played and played.is_endless else None
        return played.typical_return if len(played.episodes) >= FEWEST_EPISODES else None

    def evaluate(self) -> tuple[dict[str, float], str]:
        """Columns for the log, and a line. The best model so far is kept."""
        assert self._eval_envs is not None
        model, best = self._model, self._run.folder.best_model
        budget = self._budget(self._config.get("eval_episodes") or PERIODIC_EPISODES, self._evaluated_at)
        budget, self._is_warm = budget._replace(longest=self._cut().steps, warms_up=not self._is_warm), True
        score = play(self._player(), self._eval_envs, budget, self._seed + 1, self._look).score()
        self._evaluated_at = time.monotonic()
        is_endless = score["cut_short"] == score["episodes"] and not model.ep_info_buffer
        measure = "reward_per_step" if is_endless else "mean_return"
        line = f"Evaluation at step {model.num_timesteps:,}: {measure.replace('_', ' ')} {number(score[measure])}"
        line += f" over {score['episodes']} episodes" + f", {score['cut_short']} cut off" * bool(score["cut_short"])
        if score[measure] > noted_score(best, measure):
            save_to_share(model, best, {measure: score[measure]})
            line += ", the best so far"
        row = {EVAL_RETURN: score["mean_return"], EVAL_LENGTH: score["mean_length"]}
        row |= {f"eval/{name}": score[name] for name in ("reward_per_step", "cut_short")}
        return row | {f"eval/info/{name}": value for name, value in score.get("info", {}).items()}, line

    def final_score(self) -> dict[str, Any] | None:
        """On fresh episodes, after a trial. By default, all take at most about the training's steps and seconds."""
        model, episodes = self._model, self._config.get("eval_episodes")
        is_game = isinstance(model.env.unwrapped, GodotVecEnv) or is_engine(self._config["env"])
        if episodes is None and (not is_game or self._run.request.baseline is not None):
            lengths = [episode["l"] for episode in model.ep_info_buffer]
            affordable = model.num_timesteps * len(lengths) // max(1, 2 * sum(lengths))  # the trial plays as many
            episodes = int(min(MOST_EPISODES, max(FEWEST_EPISODES, affordable)))
        if episodes and (self._can_build or self._can_borrow):
            with tolerated("The model is saved, but playing fresh episodes failed"):
                self._play_final(episodes, is_game)
        if self.final is not None and self.final.episodes:
            score = self.final.score(not plays_sampled(model.policy)) | ({"trial": self._trial} if self._trial else {})
            score |= {} if self.final.is_complete else {"out_of_time": True}
            if self.random is not None and self.random.typical_return is not None:
                score["random_returns"] = self.random.returns.tolist()
            with tolerated("The baseline has no score"):
                score |= self._compared(self.final)
            return score
        if not (returns := recent_returns(model)):
            return None
        numbers = {"mean_return": fmean(returns), "min_return": min(returns), "max_return": max(returns)}
        return {"episodes": len(returns), "from_training": True, **numbers}

    def _play_final(self, episodes: int, is_game: bool) -> None:
        def watch(count: int) -> None:
            self._look(count)
            self._run.reporter.show_play(count, episodes)

        budget, began = self._budget(episodes, self._began), time.monotonic()
        # A game would restart for a seed.
        self._choose_way(budget, None if is_game else (self._seed + _SEED_OFFSET) % 2**31, lambda _: watch(0))
        # With no episode's end to go by, one env gets furthest in the time that there is.
        is_known, left = bool(self._model.ep_info_buffer), budget.seconds - (time.monotonic() - began)
        budget = budget._replace(seconds=max(left, budget.seconds / 2), warms_up=is_known)
        has_rule = self._run.request.baseline is not None or self._run.folder.baseline.is_file()
        count, cut = episodes if is_known and not has_rule else 1, self._cut() if is_known else None
        with self._envs(count, cut, is_fresh=True) as venv:
            self.final = (self._paired(venv) if has_rule else play)(self._player(), venv, budget, self._seed, watch)

    def _choose_way(self, final: Budget, seed: int | None, watch: Callable[[int], None]) -> None:
        """Note on the policy if its sampled actions surely beat its likeliest. Too few episodes decide nothing."""
        model, episodes, tried = self._model, min(final.episodes, MOST_EPISODES) // 2, []
        if episodes < samples.FEWEST_EPISODES:
            return
        if lengths := [episode["l"] for episode in model.ep_info_buffer]:  # the likeliest actions may get stuck
            cut, longest = Cut(USUAL_EPISODES_IN_A_CUT * max(lengths)), self._cut().steps
        else:  # stretches stand in for episodes
            cut = Cut(longest := max(10, model.num_timesteps // (4 * episodes)), is_forced=True)
        budget = Budget(episodes, TRIAL_SHARE * final.seconds, math.inf, TRIAL_SHARE * final.patience, longest + 1)
        for deterministic in False, True:
            with self._envs(episodes, cut, is_fresh=True) as venv:  # anew, as first episodes can be untypical
                played = play(self._player(), venv, budget, seed, watch, deterministic=deterministic)
            if (sample := samples.sample_of(played, is_endless=False)) is None:
                return
            tried.append(sample)
        sampled, likeliest = tried
        self._trial = {"sampled": sampled.mean, "deterministic": likeliest.mean}
        vars(model.policy)[PLAYS_SAMPLED] = sampled.surely_beats(likeliest)

    def _paired(self, venv: VecEnv) -> Callable[..., Played]:
        """A game would restart for each seed."""
        return play_each_seeded if venv.num_envs == 1 and not is_engine(self._config["env"]) else play

    def _compared(self, final: Played) -> dict[str, Any]:
        """A run that is resumed without its rule still has the rule's returns."""
        if self._run.request.baseline is not None:
            budget = Budget(len(final.episodes), longest=max(self._cut().steps, *final.lengths), warms_up=True)
            keep_returns(self._run.folder, self._run.request.baseline, self._play_rule(budget).returns)
        kept = kept_returns(self._run.folder)
        return {"baseline": compare(final.returns, *kept)} if kept else {}

    def _check_rule(self) -> None:
        if self._config.get("eval_episodes") == 0 or not (self._can_build or self._can_borrow):
            raise ValueError("A baseline plays the final episodes, which this run cannot play or has turned off")
        if self._can_build or not self._model.num_timesteps:  # now, so that a mistake in it costs no training
            self._play_rule(Budget(1, longest=3))

    def _play_rule(self, budget: Budget) -> Played:
        """It sees observations as the env gives them, which may be nested."""
        assert self._run.request.baseline is not None
        with self._envs(1, self._cut(), is_fresh=True, is_raw=True) as venv:
            own = venv.get_attr("observation_space", 0) if isinstance(venv.unwrapped, DummyVecEnv) else []
            space = own[0] if own and isinstance(own[0], spaces.Dict | spaces.Tuple) else venv.observation_space
            player = FunctionPlayer(self._run.request.baseline, space, venv)
            return self._paired(venv)(player, venv, budget, self._seed, self._look)

    def _open(self, cleanup: contextlib.ExitStack) -> VecEnv | None:
        """The envs for `eval_every`."""
        config, given, request = self._config, self._run.request.eval_env, self._run.request
        if "eval_every" not in config:
            if "eval_env_kwargs" in config or given is not None:
                raise ValueError("An env for evaluation is used only with eval_every, the steps between evaluations")
            return None
        second = "eval_every needs a second env. Pass eval_env=, or a class or function in place of the env."
        changes = config.get("eval_env_kwargs", {})
        if given is None and is_ready(request.env):
            raise ValueError(second)
        if given is None:
            given, config = request.env, merged(config, {"env_kwargs": changes})
        else:
            given, named = named_env(given, changes)
            config = config | named | ({"env_parameters": {}} if is_ready(given) else {})  # that is as the user set it
        count = self._count_envs(config.get("eval_episodes") or PERIODIC_EPISODES)
        with generators_kept():
            venv = cleanup.enter_context(envs_for(self._model, config, count, None, given=given))
        if trains_in(self._model, venv):
            raise ValueError(f"Evaluating in the training env would splice its episodes: {second}")
        return venv

    @contextlib.contextmanager
    def _envs(self, episodes: int, cut: Cut | None, is_fresh: bool = False, is_raw: bool = False) -> Iterator[VecEnv]:
        """With `is_fresh`, no copies that take no seed, as an EnvPool's: they repeat the training's episodes."""
        model = self._model
        with generators_kept():
            if self._can_build:
                count, given = self._count_envs(episodes), self._run.request.env
                copies = envs_for(None if is_raw else model, self._config, count, cut, given=given)
                with copies as venv, seeded(venv, self._seed) as is_seeded:
                    if is_seeded or not (is_fresh and self._can_borrow):
                        yield venv
                        return
            with borrowed(model, model.env):
                yield model.env
            with seeded(model.env, self._config["seed"]):  # for its next reset
                pass

    def _player(self) -> Agent | BaseAlgorithm:
        """An agent is quicker. A stock model has none, nor has one with wrappers outside its normaliser."""
        with generators_kept(), contextlib.suppress(AttributeError, ValueError):
            return self._model.agent()
        return self._model

    def _budget(self, episodes: int, training_began: float) -> Budget:
        if (seconds := self._config.get("eval_seconds")) is not None:
            return Budget(episodes, seconds, patience=seconds)
        training_seconds = time.monotonic() - training_began
        seconds = math.inf if self._config.get("eval_episodes") else max(SCORING_SECONDS, training_seconds)
        return Budget(episodes, seconds, patience=max(ROUND_SECONDS, training_seconds))

    def _cut(self) -> Cut:
        lengths = [episode["l"] for episode in self._model.ep_info_buffer or ()]
        return Cut(cut_for(max([*lengths, hint_in(self._config) or 0])))

    def _count_envs(self, episodes: int) -> int:
        return min(self._model.n_envs, episodes, MOST_ENVS)

    def _look(self, episodes: int) -> None:
        if self._run.watchdog.should_stop():
            raise Stopped


@contextlib.contextmanager
def tolerated(outcome: str) -> Iterator[None]:
    try:
        yield
    except Stopped:
        raise
    except Exception as error:
        warnings.warn(f"{outcome}: {error!r}", stacklevel=1)

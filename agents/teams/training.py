"""Train a model for each of two teams, one at a time."""

from collections.abc import Mapping, Sequence
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ConvertCallback
from stable_baselines3.common.type_aliases import MaybeCallback

from recall_rl.agents.sb3.front import Front
from recall_rl.base.arguments import check_steps, unknown_name
from recall_rl.wrappers.games.self_play.league import League
from recall_rl.wrappers.games.self_play.vec_env import rival_leagues

SAVES_PER_TURN = 5


def train_teams(
    models: Sequence[Front] | Mapping[str, Front],
    total_timesteps: int,
    team_change: int | None = None,
    *,
    callbacks: Sequence[MaybeCallback] | Mapping[str, MaybeCallback] | None = None,
) -> None:
    """Each model learns in turn against snapshots of the other. Another call goes on where the last one stopped.

    :param models: Two, each with a `SelfPlay` env for its own `team`. The first takes the first turn.
    :param total_timesteps: How many more steps each model learns for.
    :param team_change: The steps in one turn, rounded up to whole rollouts. By default, five times `save_steps`.
    :param callbacks: A pair or a dict by team, of what `learn` takes. One that stops its model stops both.
    """
    total_timesteps = check_steps("total_timesteps", total_timesteps, 0)
    if team_change is not None:
        team_change = check_steps("team_change", team_change, 1)
    pair = list(models.values()) if isinstance(models, Mapping) else models
    if not isinstance(pair, Sequence) or len(pair) != 2 or not all(isinstance(one, Front) for one in pair):
        raise ValueError(f"train_teams takes two of Recall's models, one for each team, not {models!r:.200}")
    envs: list[Any] = [model.env and model.env.unwrapped for model in pair]
    leagues = rival_leagues(envs)
    names = [str(league.team) for league in leagues]
    if isinstance(models, Mapping) and list(map(str, models)) == names[::-1]:
        raise ValueError(f"The model under {names[1]!r} has an env for team {names[0]!r}")
    watchers = _check_callbacks({} if callbacks is None else callbacks, names)
    for model, env, rival in zip(pair, envs, reversed(leagues), strict=True):
        env.attach(model, rival)

    # Two checkpoints may be from different moments, and the later one knows whose turn it is.
    latest = max((league.progress for league in leagues), key=lambda progress: progress.turn)
    turn, side = latest.turn, names.index(latest.learning_team) if latest.learning_team in names else 0
    ends = [model.num_timesteps + total_timesteps for model in pair]
    _announce(leagues, turn, names[side])
    while any(left := [max(0, end - model.num_timesteps) for model, end in zip(pair, ends, strict=True)]):
        league = leagues[side]
        length = team_change or SAVES_PER_TURN * league.settings.save_steps
        steps = min(left[side], length - league.progress.steps_in_turn)
        if steps > 0 and not _learn(pair[side], steps, ends[side], watchers[side], names[side]):
            return
        if league.progress.steps_in_turn >= length or left[1 - side]:
            turn, side = turn + 1, 1 - side
            _announce(leagues, turn, names[side])


def _announce(leagues: list[League], turn: int, team: str) -> None:
    for league in leagues:
        progress = league.progress
        if (progress.turn, progress.learning_team) != (turn, team):
            progress.turn, progress.learning_team, progress.steps_in_turn = turn, team, 0
            league.swap()


class _Watch(CallbackList):
    """Remembers whether the user's callbacks asked to stop, which `learn` does not tell."""

    has_stopped = False

    def _on_step(self) -> bool:
        self.has_stopped = not super()._on_step()
        return not self.has_stopped


def _learn(model: Front, steps: int, end: int, callback: MaybeCallback, name: str) -> bool:
    """False if a callback stopped it."""
    watch = None
    if callback is not None:
        given = callback if isinstance(callback, list) else [callback]
        watch = _Watch([one if isinstance(one, BaseCallback) else ConvertCallback(one) for one in given])
    model.schedule_end = end  # schedules span the whole run, not one turn
    try:
        model.learn(steps, watch, tb_log_name=name, reset_num_timesteps=model.num_timesteps == 0)
    finally:
        del model.schedule_end
    return watch is None or not watch.has_stopped


def _check_callbacks(callbacks: object, names: list[str]) -> Sequence[MaybeCallback]:
    if isinstance(callbacks, Mapping):
        by_name = {str(team): callback for team, callback in callbacks.items()}
        for team in by_name.keys() - names:
            raise ValueError(f"In callbacks: {unknown_name('team', team, names)}")
        return [by_name.get(name) for name in names]
    if not isinstance(callbacks, Sequence) or len(callbacks) != 2:
        raise ValueError(f"callbacks must be a pair, one or None for each model, or a dict, not {callbacks!r:.80}")
    return callbacks

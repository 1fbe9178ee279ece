"""`recall eval`, `record` and `diagnose`. Each checks its options first, as loading torch takes seconds."""

import contextlib
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

import recall_rl
from recall_rl.cli.files import check_free
from recall_rl.cli.options import EnvArgs, Force, Json, Wrappers, argument, flag, option, with_shared_options
from recall_rl.config.layers import Config, assignments
from recall_rl.diagnosis.report import check_page_name
from recall_rl.runs.console.output import notice, number, say, say_json, score_line
from recall_rl.runs.console.progress import Reporter
from recall_rl.runs.console.signals import stoppable
from recall_rl.runs.env_names import is_engine, kind_of
from recall_rl.runs.envs.stored import env_config_for
from recall_rl.runs.files.folder import find_model

_CUT = "Cut a Gymnasium env's episodes off here; by default only if they seem endless."
_FORGET = "Clear the memory every N steps, to see what it is worth."


@dataclass(kw_only=True)
class EnvOptions:
    env: Annotated[str | None, option("As for train; by default the env of the model's run.", "ENV", "--env")] = None
    env_args: EnvArgs = None
    wrappers: Wrappers = None
    seed: Annotated[int, Option(min=0, max=2**31, metavar="N", help="For the env and for sampled actions.")] = 0

    def config_for(self, model: Path, is_watched: bool = False) -> Config:
        kwargs = assignments(self.env_args or (), "--env-arg")
        return env_config_for(model, self.env, kwargs, is_watched, self.wrappers) | {"seed": self.seed}


@dataclass
class PlayOptions(EnvOptions):
    model: Annotated[Path, argument("A run folder, a checkpoint or an ONNX file.", "MODEL")]
    sample: Annotated[bool, flag("--sample", "Sample the actions, whichever way the model has stored.")] = False
    deterministic: Annotated[bool, flag("--deterministic", "Take the likeliest actions, likewise.")] = False
    max_steps: Annotated[int | None, option(_CUT, "N", least=1)] = None

    def __post_init__(self) -> None:
        if self.sample and self.deterministic:
            raise ValueError("--sample and --deterministic are opposites, so give only one of them")

    def agent_in(self, model: Path) -> "recall_rl.Agent":
        agent = recall_rl.Agent.load(model)
        agent.deterministic = self.deterministic or (agent.deterministic and not self.sample)
        return agent

    def say_if_cut(self, config: Config, count: int, episodes: int, steps: int) -> None:
        if self.max_steps is not None and kind_of(config["env"]) != "gymnasium":
            notice("--max-steps has no effect: only a Gymnasium env's episodes can be cut off.")
        elif count:
            notice(f"{count} of {episodes} episodes were cut off at {steps:,} steps. --max-steps moves that limit.")


@with_shared_options
def evaluate(
    given: PlayOptions,
    episodes: Annotated[int | None, option("100, or 5 with a window or GIF.", "N", least=1)] = None,
    forget_every: Annotated[int | None, option(_FORGET, "N", least=1)] = None,
    as_json: Json = False,
    window: Annotated[bool, flag("--window", "Watch the episodes.")] = False,
    gif: Annotated[Path | None, option("Save the episodes as an animation.", "FILE")] = None,
) -> None:
    config, total = given.config_for(path := find_model(given.model), window), episodes or (5 if window or gif else 100)
    from recall_rl.agents.acting.players import AgentPlayer
    from recall_rl.runs import playing, viewing

    viewer, reporter = viewing.Viewer(config, window, gif), Reporter(is_heard=True)

    def watch(count: int) -> None:
        viewer.watch()
        reporter.show_play(count, total)

    # What an env prints must not get into the JSON.
    with stoppable(), contextlib.closing(viewer), contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
        agent, cut = given.agent_in(path), playing.cut_of(path, given.max_steps)
        with playing.envs_for(agent, viewer.config, 1, cut, wrap=viewer.wrap) as viewer.venv:
            player = AgentPlayer(agent, forget_every=forget_every)
            budget = playing.Budget(total, warms_up=is_engine(config["env"]))
            played = playing.play(player, viewer.venv, budget, given.seed, watch)
        score, frames = played.score(agent.deterministic, forget_every), viewer.save()
    given.say_if_cut(config, score["cut_short"], total, max(score["lengths"]))
    if as_json:
        return say_json({"model": str(path), "env": config["env"], "seed": given.seed} | score)
    if gif is not None:
        say(f"Animation: {gif} ({frames:,} frames)")
    return say(score_line(score))


@with_shared_options
def record(
    given: PlayOptions,
    out: Annotated[Path, option("The folder for the episodes.", "DIR")],
    episodes: Annotated[int, option("How many episodes to play.", "N", least=1)] = 100,
    force: Force = False,
) -> None:
    config = given.config_for(path := find_model(given.model))
    check_free(out, force)
    from recall_rl.agents.sb3.playing import player_in, seeded
    from recall_rl.runs.playing import cut_of, envs_for, fitted_to

    place = out.absolute()  # an env may change the working folder
    agent, cut = given.agent_in(path), cut_of(path, given.max_steps)
    with stoppable(), envs_for(None, config, 1, cut) as venv, seeded(venv, given.seed):
        fitted_to(agent, venv, config["env"])  # only as a check, since demonstrations are in the env's own layout
        with player_in(venv, agent):  # for the env's normalisers
            buffer = recall_rl.record(venv, agent, episodes)
    buffer.save(place)
    played = buffer.episodes.values()
    mean, steps = sum(float(one.rewards.sum()) for one in played) / len(played), sum(one.length for one in played)
    say(f"Recorded {len(played):,} episodes ({steps:,} steps, mean return {number(mean)}) in {out}")
    count = sum(one.length == cut.steps and bool(one.truncated[-1]) for one in played)
    given.say_if_cut(config, count, episodes, cut.steps)
    if kind_of(config["env"]) == "pettingzoo" and not config.get("team"):
        notice("Every other agent moved at random.")


@with_shared_options
def diagnose(
    given: EnvOptions,
    run: Annotated[Path, argument("A run folder, or a checkpoint.", "RUN")],
    seconds: Annotated[float, option("About the most time to spend playing.", "N", least=1)] = 40,
    as_json: Json = False,
    html: Annotated[str | None, option("Write a page with the curves; by default into the run.", "[FILE.html]")] = None,
) -> None:
    page = Path(html) if html else (run if run.is_dir() else run.parent) / "diagnosis.html"
    check_page_name(place := page.absolute())  # an env may change the working folder
    given.config_for(find_model(run))
    kwargs = assignments(given.env_args or (), "--env-arg")
    with stoppable(), contextlib.redirect_stdout(sys.stderr):  # what an env prints must not get into the report
        diagnosis = recall_rl.diagnose(
            run, given.env, env_kwargs=kwargs, wrappers=given.wrappers, seed=given.seed, seconds=seconds
        )
    say_json(diagnosis.to_dict()) if as_json else say(*diagnosis.lines())
    if html is not None:
        diagnosis.write_html(place)
        (notice if as_json else say)(f"Page: {page}")

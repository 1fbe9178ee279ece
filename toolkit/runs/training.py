"""Train in a run folder."""

import contextlib
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from stable_baselines3.common.logger import Logger

from recall_rl.config.layers import Config
from recall_rl.runs.curves import draw_run
from recall_rl.runs.env_names import EDITOR, kind_of
from recall_rl.runs.folder import RunFolder, locked, write_text
from recall_rl.runs.logs import RunLog
from recall_rl.runs.models import build_model
from recall_rl.runs.reports import Reporter, recent_returns
from recall_rl.runs.resuming import load_model, resumed_config
from recall_rl.runs.scoring import score_agent
from recall_rl.runs.supervisor import Stopped, Supervisor

MOST_SCORED_EPISODES, FEWEST_SCORED_EPISODES = 100, 10
_SCORE_SEED_OFFSET = 1_000_003  # far from the seeds of the training envs


def train(
    folder: RunFolder,
    requested: Config,
    reporter: Reporter,
    stopper: Callable[[], contextlib.AbstractContextManager[Callable[[], bool]]],
    *,
    resume: bool = False,
    force: bool = False,
    moved: dict[str, str] | None = None,
) -> dict[str, Any]:
    """Returns the run's summary, whose status is "finished" or "stopped".

    :param stopper: Entered for as long as there is work to lose. It gives a function that says whether to stop.
    :param moved: Where the files that the config names are on this machine.
    """
    with locked(folder.path), contextlib.ExitStack() as cleanup:
        folder.check_for(resume, force)
        config = resumed_config(folder, requested) if resume else requested
        cleanup.enter_context(_threads(config.get("threads")))
        if config["env"] == EDITOR:
            reporter.say("Waiting for the game: press Play in the Godot editor.")
        if resume and folder.models():
            model = load_model(folder, config, cleanup)
        else:
            model, config = build_model(config, cleanup, moved or {})
        if resume and folder.summary.exists():
            earlier = folder.read_summary()
            requested = earlier["requested"] | {key: requested[key] for key in requested.keys() & {"steps"}}
            is_whole = earlier["status"] == "finished" and folder.model.exists() and folder.progress.exists()
            if is_whole and model.num_timesteps >= config["steps"]:
                reporter.say(f"{folder.path} has {model.num_timesteps:,} steps already. Raise --steps to go on.")
                return earlier
            if config["steps"] < model.num_timesteps < (budget := folder.read_config()["steps"]):
                warnings.warn(f"The run is past step {config['steps']:,}, so its total stays {budget:,}.", stacklevel=1)
                config, requested = config | {"steps": budget}, requested | {"steps": budget}
        elif not resume:
            if folder.files() and (exports := sorted(path.name for path in folder.path.glob("model*.onnx"))):
                warnings.warn(f"{', '.join(exports)} in {folder.path} came from the run being replaced.", stacklevel=1)
            folder.clear()  # only now that the new run is known to start
        if str(config.get("device", "")).startswith("cuda") and model.device.type != "cuda":
            warnings.warn("Torch finds no GPU, so this run uses the CPU.", stacklevel=1)
        folder.write_config(config)
        folder.write_summary("running", model.num_timesteps, requested)
        reporter.say(_heading(folder, config, model))

        with stopper() as should_stop:
            is_finished = _learn(model, folder, config, requested, reporter, should_stop)
            # Until it has its score, a run counts as stopped, so that a resume completes it.
            folder.write_summary("stopped", model.num_timesteps, requested)
            draw_run(folder, config)
            is_finished = is_finished and not should_stop()
        if is_finished:
            folder.write_summary("finished", model.num_timesteps, requested, _final_score(model, config))
        return folder.read_summary()


def _learn(
    model: Any,
    folder: RunFolder,
    config: Config,
    requested: Config,
    reporter: Reporter,
    should_stop: Callable[[], bool],
) -> bool:
    """Leaves a checkpoint and model.zip, however it ends. False if it was stopped."""
    supervisor, start = Supervisor(folder, config, reporter, should_stop), model.num_timesteps
    with contextlib.closing(RunLog(folder, start)) as log:
        model.set_logger(Logger(None, [log]))
        reporter.begin(start, config["steps"])
        try:
            model.learn(max(0, config["steps"] - start), supervisor, log_interval=None, reset_num_timesteps=False)
            is_finished = not supervisor.is_cut_short
        except Stopped:
            is_finished = False
        except KeyboardInterrupt:
            if not supervisor.has_begun:
                raise
            model._last_obs, is_finished = None, False  # it may be anywhere in a step, so a resume starts new episodes
        except (Exception, SystemExit) as error:
            model._last_obs = None
            error.add_note(_rescue(folder, supervisor, config, requested, model.num_timesteps))
            raise
        finally:
            reporter.end()
        folder.publish(supervisor.save_now())
    return is_finished


def _rescue(folder: RunFolder, supervisor: Supervisor, config: Config, requested: Config, steps: int) -> str:
    """Keep what can be kept after a crash, and say what that was."""
    report = traceback.format_exc()
    try:
        if supervisor.has_begun:
            folder.publish(supervisor.save_now())
        outcome = "--resume continues the run"
    except Exception as error:
        outcome = f"No last checkpoint could be saved ({error}); --resume continues from the one before"
    with contextlib.suppress(OSError, ValueError):
        write_text(folder.crash, report)
        outcome += f", and {folder.crash} has the traceback"
        # "crashed" says that model.zip is the newest, which needs this attempt to have written it.
        if outcome.startswith("--resume") and (supervisor.has_begun or not folder.saved_checkpoints()):
            folder.write_summary("crashed", steps, requested)
        draw_run(folder, config)
    return f"{outcome}."


def _final_score(model: Any, config: Config) -> dict[str, Any] | None:
    """On fresh episodes, which by default take about as many steps as the training at most."""
    episodes = config.get("eval_episodes")
    if episodes is None and kind_of(config["env"]) != "godot":
        lengths = [episode["l"] for episode in model.ep_info_buffer]
        affordable = model.num_timesteps * len(lengths) // max(1, sum(lengths))
        episodes = int(min(MOST_SCORED_EPISODES, max(FEWEST_SCORED_EPISODES, affordable)))
    if episodes:
        seed = (config["seed"] + _SCORE_SEED_OFFSET) % 2**31
        games = model.env if kind_of(config["env"]) == "godot" else None
        try:
            return score_agent(model.agent(), config, episodes, seed, n_envs=min(model.n_envs, episodes), venv=games)
        except Exception as error:
            warnings.warn(f"The model is saved, but playing fresh episodes failed: {error!r}", stacklevel=1)
    if (returns := recent_returns(model)) is None:
        return None
    numbers = {"mean_return": returns.mean, "min_return": returns.low, "max_return": returns.high}
    return {"episodes": returns.episodes, "from_training": True, **numbers}


def _heading(folder: RunFolder, config: Config, model: Any) -> str:
    network = f"core {config['core']}" if "core" in config else config["policy"]
    settings = f"{config['algo'].upper()}, {network}, {model.n_envs} env(s), seed {config['seed']}"
    start = f"from step {model.num_timesteps:,} to" if model.num_timesteps else "for"
    return f"Training on {config['env']} ({settings}) {start} {config['steps']:,} steps in {folder.path}"


@contextlib.contextmanager
def _threads(count: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)

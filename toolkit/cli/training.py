"""`recall train` and `pretrain`, and the options that `sweep` shares with them."""

import contextlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from recall_rl.agents.learners.registry import LEARNERS
from recall_rl.base.arguments import unknown_name
from recall_rl.cli.files import check_free
from recall_rl.cli.options import Behavior, EnvArgs, Force, Texts, Wrappers, argument, flag, option, with_shared_options
from recall_rl.config.layers import Config, assignments, checked, read_config, read_value
from recall_rl.config.schema import Providers
from recall_rl.config.trees import merged, nested
from recall_rl.config.wrappers import chosen_wrappers
from recall_rl.foreground import train_in_foreground
from recall_rl.presets.older import algo_of
from recall_rl.runs import env_names
from recall_rl.runs.console.output import notice, say
from recall_rl.runs.console.progress import Reporter
from recall_rl.runs.console.signals import StopSignals, stoppable
from recall_rl.runs.files.folder import RunFolder, find_model
from recall_rl.runs.request import RunRequest, requested_config
from recall_rl.workers import torchrun

_ENVS = (
    "A Gymnasium id, module:Id or module:Class; a PettingZoo id or module; a Godot or Unity game, "
    "godot-editor or unity-editor. Optional if a config names one."
)
_ALGOS = f"{', '.join(LEARNERS)}, or a class as module:Class, such as stable_baselines3:PPO. By default ppo."


@dataclass
class RunOptions:
    env: Annotated[str | None, argument(_ENVS, "ENV")] = None
    algo: Annotated[str | None, option(_ALGOS, "NAME")] = None
    core: Annotated[str | None, option("The memory: dual, linear, gru, lstm, rnn, attention or none.", "NAME")] = None
    config: Annotated[Path | None, option("A Recall config or an ML-Agents trainer file.", "FILE", "--config")] = None
    behavior: Behavior = None
    steps: Annotated[str | None, option("The total to reach, as 500000 or 5e5; by default the learner's.", "N")] = None
    init_from: Annotated[str | None, option("Start from the weights of a checkpoint or run folder.", "PATH")] = None
    checkpoint_every: Annotated[str | None, option("Steps between checkpoints; by default a tenth of all.", "N")] = None
    env_args: EnvArgs = None
    wrappers: Wrappers = None
    settings: Annotated[Texts, option("Any setting of a config. Repeatable.", "KEY=VALUE", "--set")] = None
    curiosity: Annotated[float | None, option("Reward steps whose outcome is hard to predict.", "STRENGTH")] = None
    rnd: Annotated[float | None, option("Reward observations that are rare in the run.", "STRENGTH")] = None
    novelty: Annotated[float | None, option("Reward observations that are new in the episode.", "STRENGTH")] = None
    demos: Annotated[str | None, option("Logs to start from, or for --gail and --cloning.", "PATH")] = None
    gail: Annotated[float | None, option("Reward steps that resemble the demonstrations.", "STRENGTH")] = None
    cloning: Annotated[float | None, option("Also learn the demonstrations' actions.", "STRENGTH")] = None
    env_workers: Annotated[int | None, option("Step the envs in this many processes.", "N")] = None
    eval_every: Annotated[str | None, option("Steps between evaluations, which keep best_model.zip.", "N")] = None
    eval_env_args: Annotated[Texts, option("As --env-arg, for evaluations.", "KEY=VALUE", "--eval-env-arg")] = None

    def layers(self, command: str, algo: str | None = None, **own: object) -> list[Config]:
        """The file's, the flags' with the command's `own`, and those of `--set`. `algo` serves if none names one."""
        if algo is None and self.init_from and self.config is None:
            algo = algo_of(find_model(Path(self.init_from).expanduser()))
        flags, overrides = self._flags(own), assignments(self.settings or (), "--set")
        typed = flags | overrides
        file: Config = {}
        if self.config is not None:
            file, notices = read_config(self.config, self.behavior, typed.get("algo", algo))
            for text in notices:
                notice(text)
            if "env" in file and not typed.get("env"):
                env_names.check_named_by_file(file, self.config, f"recall {command}")
            if not typed.get("algo"):
                env_names.algo_named_by_file(file, self.config)
            if "wrappers" in file and "wrappers" not in overrides:
                flags["wrappers"] = chosen_wrappers(file["wrappers"], flags.get("wrappers"), self.config)
        elif self.behavior is not None:
            if env_names.kind_of(self.env or "") != "unity":
                raise ValueError("--behavior picks from an ML-Agents file, so it needs --config")
            flags["unity"] = {"behavior": self.behavior}
        return [{"algo": algo} if algo else {}, file, flags, overrides]

    def _flags(self, own: Config) -> Config:
        given = vars(self)
        flags = own | {name: given[name] for name in ("env", "algo", "core", "init_from", "demos", "env_workers")}
        for name in "steps", "checkpoint_every", "eval_every":
            flags[name] = given[name] and read_value(given[name], f"--{name.replace('_', '-')}")
        flags["env_kwargs"] = assignments(self.env_args or (), "--env-arg") or None
        flags["eval_env_kwargs"] = assignments(self.eval_env_args or (), "--eval-env-arg") or None
        for name in *Providers.model_fields, "cloning":
            if given[name] is not None:
                block = name if name == "cloning" else f"reward_providers.{name}"
                flags = merged(flags, nested(f"{block}.strength", given[name]))
        flags |= checked({"wrappers": self.wrappers or None})
        return {name: value for name, value in flags.items() if value is not None}


@with_shared_options
def train(
    given: RunOptions,
    seed: Annotated[int | None, option("By default a random one, which the run's config records.", "N")] = None,
    out: Annotated[Path | None, option("The run's folder; by default runs/ENV.", "DIR")] = None,
    resume: Annotated[bool, flag("--resume", "Continue the run at --out.")] = False,
    force: Force = False,
    workers: Annotated[int | None, option("Train PPO in this many processes, each with its own envs.", "N")] = None,
    cut_stragglers: Annotated[bool, flag("--cut-stragglers", "Do not wait for a slow worker's rollout.")] = False,
    baseline: Annotated[str | None, option("A rule to beat: obs to action.", "MODULE:FUNCTION")] = None,
    env_option: Annotated[str | None, option("The same as the argument ENV.", "ENV", "--env")] = None,
) -> int:
    if given.env and env_option:
        raise ValueError("Name the env once: with --env or without")
    given.env = given.env or env_option
    folder = RunFolder(out.expanduser()) if out else RunFolder.named_after(given.env) if given.env else None
    stored = folder.read_config() if folder and resume and folder.config.is_file() else {}
    algo = env_names.algo_named_by_file(stored, folder.config) if folder and not given.algo else None
    layers = given.layers("train", algo, seed=seed, workers=workers, cut_stragglers=cut_stragglers or None)
    requested = requested_config(*layers)
    folder, is_follower = (
        folder or RunFolder.named_after(require_env(requested, "train")),
        torchrun.is_follower(requested),
    )
    if not torchrun.is_launched(requested):  # where it may be a restart, or another worker's folder
        folder.check_for(resume, force, requested.get("init_from"))  # before torch has loaded
    if not resume:
        require_env(requested, "train")
    elif "env" not in requested and not is_follower:
        how = "--env" if env_names.is_unnamed(require_env(stored, "train")) else "recall train"
        env_names.check_named_by_file(stored, folder.config, how)

    signals, request = StopSignals(), RunRequest(requested, resume, force, baseline=_rule_named(baseline))
    try:
        summary = train_in_foreground(folder, request, Reporter(is_heard=True), signals, signals.exit).summary
    except KeyboardInterrupt:
        return signals.exit_status
    if summary["status"] != "finished" and not is_follower:
        how = "--resume in place of --force" if force else "--resume"
        say(f"Stopped at step {summary['steps']:,}. To continue, run the same command with {how}.")
    return 0 if summary["status"] == "finished" else signals.exit_status


def _rule_named(name: str | None) -> Callable[..., object] | None:
    if name is None:
        return None
    if not re.fullmatch(r"[\w.]+:\w+", name):
        raise ValueError(f"--baseline takes module:function, such as my_rules:order_the_same, not {name!r}")
    from recall_rl.runs.envs.factories import import_named

    members, function = vars(import_named(name)), name.partition(":")[2]
    if not callable(rule := members.get(function)):
        raise ValueError(unknown_name("function", function, [key for key in members if callable(members[key])]))
    return rule() if isinstance(rule, type) else rule


@with_shared_options
def pretrain(
    given: RunOptions,
    out: Annotated[Path, option("The model's file.", "FILE")] = Path("pretrained.zip"),
    seed: Annotated[int | None, option("By default a random one.", "N")] = None,
    force: Force = False,
) -> None:
    config = requested_config(*given.layers("pretrain", seed=seed, pretrain=True))
    require_env(config, "pretrain")
    check_free(out := out if out.suffix else out.with_suffix(".zip"), force)
    from recall_rl.runs.demos import save_to_share
    from recall_rl.runs.models import build_model

    with stoppable(), contextlib.ExitStack() as cleanup:
        place, config = out.absolute(), {"cloning": False} | config  # an env may change the working folder
        save_to_share(build_model(config, RunRequest(config), Reporter(is_heard=True), cleanup)[0], place, {})
    say(f"Model: {out}. Score it with recall eval, or train on from it with --init-from.")


def require_env(config: Config, command: str) -> str:
    if "env" not in config:
        raise ValueError(f"Name an env, as in: recall {command} Memory1D-v0")
    env_names.check_is_env(config["env"])
    return config["env"]

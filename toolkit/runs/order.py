"""What a run is asked to do."""

from dataclasses import dataclass, field
from typing import Any

from recall_rl.config.layers import Config
from recall_rl.runs.other_workers import Crew


@dataclass
class Order:
    requested: Config  # what the user set, before the preset fills in the rest
    resume: bool = False
    force: bool = False
    moved: dict[str, str] = field(default_factory=dict)  # where the files that it names are on this machine
    # Only Python can give the rest.
    env: Any = None  # a class, a function or a ready env, in place of the one that the config names
    eval_env: Any = None
    objects: dict[str, Any] = field(default_factory=dict)  # arguments of `make` that a config cannot hold
    callback: Any = None
    keeps_envs: bool = False  # whether the model's envs stay open once it has finished
    # `recall_rl.workers` adds these.
    crew: Crew = field(default_factory=Crew)
    launchers: list[str] = field(default_factory=list)  # the torchruns whose restarts are to resume it

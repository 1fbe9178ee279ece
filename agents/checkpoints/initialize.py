"""`init_path`: start a new run from another run's weights."""

import warnings
from typing import Any

import torch
from stable_baselines3.common.vec_env import unwrap_vec_normalize

from recall_rl.agents.checkpoints.archive import decoder_of, read_tree
from recall_rl.agents.checkpoints.attributes import set_policy_notes
from recall_rl.agents.checkpoints.carried import wrapped
from recall_rl.agents.checkpoints.errors import Refusal
from recall_rl.agents.checkpoints.manifest import MODEL_FORMAT, Location, Source, open_zip
from recall_rl.agents.checkpoints.modules import POLICY, misfits, own_modules, restore
from recall_rl.agents.checkpoints.normalization import put_statistics


def initialize(model: Any, path: Location | None) -> None:
    """Optimisers, counters and reward statistics stay new. The policy must fit; other modules are taken if they do."""
    if path is None:
        return
    with open_zip(path) as source, source.blamed():
        manifest = source.manifest or {}
        entries = manifest.get("modules", {POLICY: "policy.pth"})
        for name, module in own_modules(model).items():
            if not isinstance(module, torch.nn.Module) or next(module.parameters(), None) is None:
                continue
            state = read_tree(source, entries[name]) if name in entries else None
            problems = "the file has no such module" if state is None else misfits(module, state)
            if not problems:
                restore(name, module, state)
            elif name == POLICY:
                raise Refusal(f"as init_path, its policy does not fit this model's: {problems}")
            else:
                warnings.warn(
                    f"{name!r} starts fresh, as init_path={source.name} does not fit: {problems}", stacklevel=3
                )
        if manifest.get("format") == MODEL_FORMAT:
            _take_state(model, source)


def _take_state(model: Any, source: Source) -> None:
    state = source.json("state.json")
    notes, statistics = decoder_of(source, "state").decode([state["policy"], state["vec_normalize"]])
    set_policy_notes(model.policy, notes)
    if statistics is None or not statistics["observations"]:
        return
    with source.blamed("as init_path, it does not fit this env"):  # the weights mean nothing without these
        statistics["settings"] |= {"training": True, "norm_reward": False}
        model.env = wrapped(type(model), model.env, statistics)
        model._vec_normalize_env = unwrap_vec_normalize(model.env)
        put_statistics(model._vec_normalize_env, statistics, with_returns=False)

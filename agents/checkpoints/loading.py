"""Build a model from a checkpoint."""

import re
import warnings
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from sb3_contrib import ARS
from stable_baselines3.common.utils import check_for_correct_spaces, get_device
from stable_baselines3.common.vec_env import VecEnv

from recall_rl.agents.acting.agent import Agent
from recall_rl.agents.acting.snapshot import snapshot
from recall_rl.agents.checkpoints import attributes
from recall_rl.agents.checkpoints.archive import read_tensors, read_tree
from recall_rl.agents.checkpoints.carried import ATTRIBUTE, Carried, hand_over, normalizer_of, wrapped
from recall_rl.agents.checkpoints.classes import OWN, package_of
from recall_rl.agents.checkpoints.contents import Contents, Request, apply_keywords, read_contents
from recall_rl.agents.checkpoints.errors import Refusal
from recall_rl.agents.checkpoints.generators import generators_kept
from recall_rl.agents.checkpoints.manifest import Location, Source, open_zip
from recall_rl.agents.checkpoints.modules import POLICY, Variable, own_modules, restore, sb3_parts
from recall_rl.agents.checkpoints.providers import is_stock, set_up_providers, with_providers
from recall_rl.agents.checkpoints.replay import set_buffer_state
from recall_rl.agents.checkpoints.saving import REPLAY, VARIABLES
from recall_rl.agents.checkpoints.stock import add_hooks
from recall_rl.base.arguments import check_flag

_ENTROPY = re.compile("ent_coef|EntropyCoefficient")


def load_model(path: Location, env: Any, request: Request, max_bytes: int | None = None) -> Any:
    if not isinstance(request.custom_objects, Mapping):
        raise TypeError(f"custom_objects must be a dict, not {request.custom_objects!r:.80}")
    request = replace(request, device=get_device(request.device), trusted=check_flag("trusted", request.trusted))
    with open_zip(path, max_bytes) as source, generators_kept():
        with source.blamed():
            if request.shows_system and "system_info.txt" in source.entries:
                print(f"{source.name} was saved with:", source.read("system_info.txt").decode(), sep="\n")
            contents = read_contents(source, request)
        apply_keywords(contents, request)
        saved = (source.manifest or {}).get("settings", {})
        repeated = {name for name, new in request.overrides.items() if _is_same(new, saved.get(name))}
        venv = None if env is None else _fitted(env, contents)
        with source.blamed("its settings do not make a model"):
            model = _build(contents, venv, request)
        with source.blamed():
            attributes.set_policy_notes(model.policy, contents.policy_notes)
            run = None if "seed" in request.overrides else contents.run
            carried = vars(model)[ATTRIBUTE] = Carried(contents.statistics, {}, run, is_seed_due=True)
            if request.only_acts:
                restore(POLICY, model.policy, read_tree(source, contents.sb3_modules["policy"]))
                return model
            _restore_modules(source, contents, model, {*request.overrides, *request.custom_objects} - repeated)
            _restore_replay(source, contents, model)
            carried.modules = {name: read_tree(source, entry) for name, entry in contents.env_modules.items()}
        with source.blamed("it does not fit this env"):
            hand_over(carried, venv)
        if model.use_sde:
            model.policy.reset_noise()
    if is_stock(type(model)):
        add_hooks(model)
    return model


def load_agent(path: Location, **options: Any) -> Agent:
    max_bytes = options.pop("max_bytes")
    model = load_model(path, None, Request(device="cpu", only_acts=True, **options), max_bytes)
    return model.agent() if hasattr(model, "agent") else snapshot(model.policy, normalizer_of(model))


def _is_same(new: Any, saved: Any) -> bool:
    return isinstance(new, str | int | float) and isinstance(saved, str | int | float) and new == saved


def _fitted(env: Any, contents: Contents) -> VecEnv:
    if is_stock(contents.algorithm):
        env = with_providers(env, contents.settings)
    venv = wrapped(contents.algorithm, env, contents.statistics)
    check_for_correct_spaces(venv, **contents.spaces)
    return venv


def _build(contents: Contents, venv: VecEnv | None, request: Request) -> Any:
    """As SB3 does it, which is what subclasses are written for: a bare model, its attributes, `_setup_model`."""
    algorithm, settings = contents.algorithm, dict(contents.settings)
    given = [name for name in (*request.overrides, *request.custom_objects) if name in settings]
    # New values go through Recall's constructors, which may put them into another form.
    arguments = {name: settings.pop(name) for name in {"policy", *(given if package_of(algorithm) == OWN else ())}}
    model = algorithm(env=venv, device=request.device, _init_setup_model=False, **arguments)
    reserved = {*model._excluded_save_params(), *attributes.DERIVED}
    vars(model).update({name: value for name, value in contents.attributes.items() if name not in reserved})
    for name, value in settings.items():
        setattr(model, attributes.attribute_of(name), value)
    n_envs = 1 if request.only_acts else request.overrides.get("n_envs", model.n_envs if venv else contents.n_envs)
    if venv is None:
        vars(model).update(contents.spaces, n_envs=n_envs)
    elif n_envs != venv.num_envs:
        warnings.warn(f"n_envs={n_envs} is ignored, since the env has {venv.num_envs}", stacklevel=4)
    if request.only_acts and hasattr(model, "buffer_size"):
        vars(model).update(buffer_size=1, replay_buffer_class=None, replay_buffer_kwargs={})
    noise = model.action_noise
    if getattr(noise, "n_envs", model.n_envs) != model.n_envs:
        model.action_noise = noise.base_noise  # `learn` makes one for each env
    # Seeding would send the env back to its first episodes. Recall's models leave it to `learn` by themselves.
    seed, vars(model)[ATTRIBUTE] = model.seed, Carried(is_seed_due=True)
    model.seed = None if is_stock(algorithm) else seed
    model._setup_model()
    model.seed = seed
    if is_stock(algorithm):
        set_up_providers(model)
    vars(model).update({name: value for name, value in contents.counters.items() if attributes.is_counter(name)})
    return model


def _restore_modules(source: Source, contents: Contents, model: Any, changed: set[str]) -> None:
    """A module that the file lacks is one that an override or a later release has added, and it starts fresh."""
    restored = set()
    modules, (parts, variables) = own_modules(model), sb3_parts(model)
    if "ent_coef" in changed:  # SAC holds it as a tensor, which would undo the new setting
        modules = {name: module for name, module in modules.items() if not _ENTROPY.search(name)}
        parts, variables = {path: module for path, module in parts.items() if not _ENTROPY.search(path)}, {}
    for name, module in modules.items():
        if name in contents.modules:
            state = read_tree(source, contents.modules[name])
            if isinstance(module, torch.optim.Optimizer):
                _restore_optimizer(name, module, state, keeps_options="policy_kwargs" in changed)
            else:
                restore(name, module, state)
            restored.add(id(module))
    for path, module in parts.items():
        if id(module) not in restored:
            restore(path, module, read_tree(source, contents.sb3_modules.get(path, f"{path}.pth")))
    if variables:
        saved = read_tensors(source, VARIABLES)
        for path in variables.keys() & saved.keys():
            restore(path, Variable(variables[path]), {"value": saved[path]})
    if isinstance(model, ARS):  # it trains a flat copy of the weights
        vars(model)["weights"] = torch.nn.utils.parameters_to_vector(model.policy.parameters()).detach()


def _restore_optimizer(name: str, optimizer: torch.optim.Optimizer, state: Any, keeps_options: bool) -> None:
    """A user may have replaced the optimiser by one that the settings do not build. That must not cost the weights."""
    fresh = deepcopy(optimizer.state_dict())
    groups = state.get("param_groups") if isinstance(state, Mapping) else None
    if isinstance(groups, list) and all(isinstance(group, Mapping) and "params" in group for group in groups):
        layouts = [
            [(len(group["params"]), "betas" in group) for group in side] for side in (groups, fresh["param_groups"])
        ]
        if layouts[0] != layouts[1]:
            warnings.warn(f"The saved {name!r} is not what the settings build, so it starts fresh", stacklevel=5)
            return
        if keeps_options:  # such as a new weight decay in `optimizer_kwargs`
            state = {**state, "param_groups": fresh["param_groups"]}
    restore(name, optimizer, state)


def _restore_replay(source: Source, contents: Contents, model: Any) -> None:
    if not contents.has_replay:
        return
    if model.n_envs != contents.n_envs:
        warnings.warn(
            f"The replay buffer in {source.name} holds the steps of {contents.n_envs} env(s), not {model.n_envs}, "
            "so this model starts with an empty one",
            stacklevel=4,
        )
        return
    state = read_tree(source, f"{REPLAY}.json")
    try:
        set_buffer_state(model.replay_buffer, state)
    except ValueError as error:
        raise Refusal(f"its replay buffer does not fit this model: {error}") from None

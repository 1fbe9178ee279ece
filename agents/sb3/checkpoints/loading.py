"""Build a model from a checkpoint."""

import re
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import gymnasium as gym
import torch
from sb3_contrib import ARS
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import get_device
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from recall_rl.agents.checkpoints.archive import read_tree
from recall_rl.agents.checkpoints.classes import OWN, package_of
from recall_rl.agents.checkpoints.errors import Refusal
from recall_rl.agents.checkpoints.generators import generators_kept, set_global_generators
from recall_rl.agents.checkpoints.manifest import Location, Source, open_zip
from recall_rl.agents.checkpoints.states import Variable, has_state, restore
from recall_rl.agents.sb3.checkpoints import attributes, providers
from recall_rl.agents.sb3.checkpoints.additions import restore_additions
from recall_rl.agents.sb3.checkpoints.carried import ATTRIBUTE, Carried, fitted, hand_over, made
from recall_rl.agents.sb3.checkpoints.contents import Contents, Request, apply_keywords, read_contents
from recall_rl.agents.sb3.checkpoints.gym_statistics import OBSERVED
from recall_rl.agents.sb3.checkpoints.modules import POLICY, env_modules, own_modules, sb3_parts
from recall_rl.agents.sb3.checkpoints.old_releases import read_state
from recall_rl.agents.sb3.checkpoints.parameters import initialize  # noqa: F401
from recall_rl.agents.sb3.checkpoints.providers import ENTRY, PROVIDER_SETTINGS, PROVIDERS, is_stock
from recall_rl.agents.sb3.checkpoints.replay import REPLAY, set_buffer_state
from recall_rl.agents.sb3.checkpoints.stock import add_hooks, with_providers
from recall_rl.base.arguments import check_flag, check_integer
from recall_rl.wrappers.rewards.training import check_providers, modules_of, set_up
from recall_rl.wrappers.rewards.wrapper import find_wrapper

_TEAM = "Module:Team"
_ENTROPY = re.compile("ent_coef|EntropyCoefficient")


def load_model(path: Location, env: GymEnv | str | None, request: Request, max_bytes: int | None = None) -> Any:
    if not isinstance(request.custom_objects, Mapping):
        raise TypeError(f"custom_objects must be a dict, not {request.custom_objects!r:.80}")
    wrapper = {} if (found := find_wrapper(env)) is None else providers.wrapper_settings(found)  # type: ignore[arg-type]
    trusted = check_flag("trusted", request.trusted)
    request = replace(request, device=get_device(request.device), trusted=trusted, wrapper=wrapper)
    with open_zip(path, max_bytes) as source, generators_kept():
        with source.blamed():
            if request.shows_system and "system_info.txt" in source.entries:
                print(f"{source.name} was saved with:", source.read("system_info.txt").decode(), sep="\n")
            contents = _checked(read_contents(source, request))
        apply_keywords(contents, request)
        venv = None if env is None else _fitted(env, contents)
        with source.blamed("its settings do not make a model"):
            model = _build(contents, venv, request)
        with source.blamed():
            vars(model.policy).update(attributes.policy_notes(contents.policy_notes))
            run = None if "seed" in request.overrides else contents.run
            carried = vars(model)[ATTRIBUTE] = Carried(contents.statistics, contents.env_modules, run, is_seed_due=True)
            _restore_objects(source, model, contents.objects)
            restore_additions(source, model, custom_objects=request.custom_objects, trusted=trusted)
            if request.only_acts:
                restore(POLICY, model.policy, contents.modules[POLICY])
                return model
            _restore_modules(source, model, contents.modules, request)
            if source.manifest is not None:
                _restore_replay(source, model, source.manifest)
                if "revision" not in source.manifest and (venv is None or _TEAM in env_modules(venv)):
                    carried.modules.setdefault(_TEAM, {"pays_mean": True})  # the only rule that 0.1.0 had
        with source.blamed("it does not fit this env"):
            hand_over(carried, venv)
        if model.use_sde:
            model.policy.reset_noise()
    if is_stock(type(model)):
        add_hooks(model)
    return model


def _checked(contents: Contents) -> Contents:
    """A fault shows now, and not in `learn`."""
    check_integer("n_envs", contents.shape["n_envs"], 1)
    for name in contents.attributes | contents.objects:
        if name in ("num_timesteps", "_n_updates", "_episode_num"):
            check_integer(name, contents.attributes[name], 0)
        if not attributes.is_counter(name) and attributes.is_behaviour(contents.algorithm, name):
            raise Refusal(f"its entry {name!r} would replace a part of {contents.algorithm.__name__}")
    if contents.run is not None:
        set_global_generators(contents.run["generators"])  # `load_model` puts the present ones back
    return contents


def _fitted(env: GymEnv | str, contents: Contents) -> VecEnv:
    env = made(env, contents.shape["observation_space"])
    env = with_providers(env, contents.settings) if is_stock(contents.algorithm) else env
    spaces = [contents.shape[name] for name in attributes.SPACES]
    providers.match_order(env, *spaces)
    try:
        return fitted(contents.algorithm, env, contents.statistics, *spaces)
    except ValueError as error:
        if OBSERVED in contents.env_modules:  # which changes the space's bounds
            error.add_note("The model was trained under Gymnasium's NormalizeObservation. Wrap this env in it too.")
        raise


def _build(contents: Contents, venv: VecEnv | None, request: Request) -> Any:
    """As SB3 does it, which is what subclasses are written for: a bare model, its attributes, `_setup_model`."""
    algorithm, settings = contents.algorithm, dict(contents.settings)
    of_wrapper = {name: settings[name] for name in PROVIDER_SETTINGS if is_stock(algorithm) and name in settings}
    # New values go through Recall's constructors, which may put them into another form.
    given = {*request.overrides, *request.custom_objects} & {*settings} if package_of(algorithm) == OWN else ()
    arguments = {name: settings.pop(name) for name in {"policy", *given} & {*settings}}
    try:
        model: Any = algorithm(env=venv, device=request.device, _init_setup_model=False, **arguments)  # type: ignore[call-arg]
    except AttributeError:
        if is_stock(algorithm) or package_of(algorithm) == OWN:
            raise
        return _build_whole(contents, venv, request)
    # What the constructor has built takes its state in place, so that an optimiser stays tied to its module.
    built = [name for name in contents.objects if has_state(getattr(model, name, None))]
    reserved = {*model._excluded_save_params(), *attributes.DERIVED, *built}
    vars(model).update({name: value for name, value in contents.attributes.items() if name not in reserved})
    for name, value in settings.items():
        setattr(model, attributes.attribute_of(name), value)
    if venv is None:
        vars(model).update(contents.shape, **{"n_envs": 1} if request.only_acts else {})
    elif request.overrides.get("n_envs", venv.num_envs) != venv.num_envs:
        warnings.warn(f"n_envs={contents.shape['n_envs']} is ignored, since the env has {venv.num_envs}", stacklevel=4)
    if request.only_acts and hasattr(model, "buffer_size"):
        vars(model).update(buffer_size=1, replay_buffer_class=None, replay_buffer_kwargs={})
    if getattr(model.action_noise, "n_envs", model.n_envs) != model.n_envs:
        model.action_noise = model.action_noise.base_noise  # `learn` makes one for each env
    # Seeding would send the env back to its first episodes. Recall's models leave it to `learn` by themselves.
    seed, vars(model)[ATTRIBUTE] = model.seed, Carried(is_seed_due=True)
    model.seed = None if is_stock(algorithm) else seed
    model._setup_model()
    model.seed = seed
    if listed := check_providers(of_wrapper.get(PROVIDERS)):
        vars(model)[ENTRY] = providers.SavedProviders(model, of_wrapper | {PROVIDERS: listed})
        for provider in listed if venv is None else ():  # there is no wrapper to do it
            set_up(provider, model.observation_space, model.action_space, "cpu")
    vars(model).update({name: value for name, value in contents.attributes.items() if attributes.is_counter(name)})
    return model


def _build_whole(contents: Contents, venv: VecEnv | None, request: Request) -> Any:
    """For a subclass whose constructor goes on to use the policy, as to add a layer. A bare model has none."""
    spaces = {name: contents.shape[name] for name in attributes.SPACES}
    env = venv or DummyVecEnv([type("Spaces", (gym.Env,), spaces)] * contents.shape["n_envs"])
    settings: dict[str, Any] = contents.settings | {"seed": None}
    model: Any = contents.algorithm(env=env, device=request.device, **settings)
    reserved = {*model._excluded_save_params(), *(name for name, one in vars(model).items() if has_state(one))}
    vars(model).update({name: value for name, value in contents.attributes.items() if name not in reserved})
    model.env, model.seed = model.env if venv else None, contents.settings.get("seed")
    return model


def _restore_modules(source: Source, model: BaseAlgorithm, states: dict[str, Any], request: Request) -> None:
    """A module that the file lacks is one that an override or a later release has added, and it starts fresh."""
    manifest = source.manifest or {"settings": {}}
    modules, (parts, variables) = own_modules(model), sb3_parts(model)
    given, restored = {**request.custom_objects, **request.overrides}, set()
    # SAC holds the coefficient as a tensor, which would undo a new setting.
    if "ent_coef" in given and repr(given["ent_coef"]) != repr(manifest["settings"].get("ent_coef")):
        modules, parts = ({name: one[name] for name in one if not _ENTROPY.search(name)} for one in (modules, parts))
        variables = {}
    if users := [one for one in request.wrapper.get(PROVIDERS, ()) if one in given.get(PROVIDERS, [one])]:
        providers.fill(model, users, states)
        modules = {name: module for name, module in modules.items() if name not in modules_of(users)}
    for name in [name for name in modules if name in states]:
        module, state = modules[name], states[name]
        if isinstance(module, torch.optim.Optimizer):
            kind = manifest.get("optimizers", {}).get(name, type(module).__name__)  # the first release noted none
            _restore_optimizer(name, module, kind, state, keeps_options="policy_kwargs" in given)
        else:
            restore(name, module, state)
        restored.add(id(module))
    for path, module in parts.items():
        if id(module) not in restored:
            restore(path, module, read_state(source, manifest.get("sb3_modules", {}).get(path, f"{path}.pth")))
    saved = read_state(source, "pytorch_variables.pth") if variables else {}
    for path in variables.keys() & saved.keys():
        restore(path, Variable(variables[path]), {"value": saved[path]})
    if isinstance(model, ARS):  # it trains a flat copy of the weights
        vars(model)["weights"] = torch.nn.utils.parameters_to_vector(model.policy.parameters()).detach()


def _restore_optimizer(name: str, optimizer: torch.optim.Optimizer, kind: str, state: Any, keeps_options: bool) -> None:
    """A user may have replaced the optimiser by one that the settings do not build. That must not cost the weights."""
    saved, fresh = (one.get("param_groups", ()) for one in (state, optimizer.state_dict()))
    layouts = [[(len(one["params"]), "betas" in one, "amsgrad" in one) for one in groups] for groups in (saved, fresh)]
    if kind != type(optimizer).__name__ or layouts[0] != layouts[1]:
        warnings.warn(f"The saved {name!r} is not what the settings build, so it starts fresh", stacklevel=5)
    else:  # the options may be new, such as a weight decay in `optimizer_kwargs`
        restore(name, optimizer, state, keeps_options)


def _restore_objects(source: Source, model: BaseAlgorithm, objects: dict[str, Any]) -> None:
    for name, state in objects.items():
        try:
            if getattr(model, name, None) is None:
                raise Refusal(f"it needs code. Pass custom_objects={{{name!r}: ...}} or, if you trust it, trusted=True")
            if state is not None:
                restore(name, getattr(model, name), state)
        except Refusal as refusal:
            warnings.warn(f"The attribute {name!r} does not come back from {source.name}: {refusal}", stacklevel=4)


def _restore_replay(source: Source, model: Any, manifest: dict[str, Any]) -> None:
    if manifest[REPLAY] and model.n_envs != manifest["n_envs"]:
        held = f"The replay buffer in {source.name} holds the steps of {manifest['n_envs']} env(s), not {model.n_envs}"
        warnings.warn(f"{held}, so this model starts with an empty one", stacklevel=4)
    elif manifest[REPLAY]:
        with source.blamed("its replay buffer does not fit this model"):
            set_buffer_state(model.replay_buffer, read_tree(source, f"{REPLAY}.json"))

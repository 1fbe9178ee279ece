"""Build a model from a checkpoint."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import torch
from sb3_contrib import ARS
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import get_device
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from recall_rl.agents.checkpoints.archive import read_tree
from recall_rl.agents.checkpoints.classes import OWN, package_of
from recall_rl.agents.checkpoints.generators import generators_kept
from recall_rl.agents.checkpoints.manifest import Location, Source, open_zip
from recall_rl.agents.checkpoints.states import Variable, has_state, restore
from recall_rl.agents.sb3.checkpoints import additions, carried, modules, providers, replay, sb3_zips, stock
from recall_rl.agents.sb3.checkpoints.contents import Contents, Request, read_states
from recall_rl.agents.sb3.checkpoints.normalizers import OBSERVED
from recall_rl.agents.sb3.checkpoints.providers import PROVIDERS
from recall_rl.base.arguments import check_flag
from recall_rl.wrappers.rewards.training import check_providers, modules_of, set_up

_TEAM, _ENTROPY = "Module:Team", re.compile("ent_coef|EntropyCoefficient")


def load_model(path: Location, env: GymEnv | str | None, request: Request, max_bytes: int | None = None) -> Any:
    if not isinstance(custom := request.custom_objects, Mapping):
        raise TypeError(f"custom_objects must be a dict, not {custom!r:.80}")
    if policy := custom.get("policy_class", custom.get("policy")):  # one thing with two names
        request.custom_objects = {**custom, "policy": policy, "policy_class": policy}
    request.device, request.trusted = get_device(request.device), check_flag("trusted", request.trusted)
    request.wrapper = providers.wrapper_settings(env)
    with open_zip(path, max_bytes) as source, generators_kept():
        with source.blamed():
            if request.shows_system and "system_info.txt" in source.entries:
                print(f"{source.name} was saved with:", source.read("system_info.txt").decode(), sep="\n")
            contents = Contents(source, request)
            states, env_states, notes = read_states(source, [modules.POLICY, OBSERVED] if request.only_acts else None)
        contents.apply_keywords()
        venv, spaces = None, [contents.shape[name] for name in modules.SPACES]
        if env is not None:
            env = stock.with_providers(carried.made(env, spaces[0]), contents.settings) if contents.is_stock else env
            providers.match_order(env, *spaces)
            venv = carried.fitted(contents.algorithm, env, env_states, *spaces)
        with source.blamed("its settings do not make a model"):
            model = _build(contents, venv, request)
        with source.blamed():
            vars(model.policy).update(notes)
            additions.restore_additions(source, model, contents.objects, contents.options)
            _restore_modules(source, model, states, request)
            if source.manifest and "revision" not in source.manifest:  # 0.1.0 had only this rule
                env_states |= {_TEAM: {"pays_mean": True}} if not venv or _TEAM in modules.env_modules(venv) else {}
        with source.blamed("it does not fit this env"):
            run = None if "seed" in request.overrides else contents.run
            vars(model)[carried.ATTRIBUTE] = carried.Carried(carried.hand_over(env_states, venv), run, is_seed_due=True)
        if model.use_sde:
            model.policy.reset_noise()
    if contents.is_stock:
        stock.add_hooks(model)
    return model


def _build(contents: Contents, venv: VecEnv | None, request: Request) -> Any:
    """As SB3 does it, which is what subclasses are written for: a bare model, its attributes, `_setup_model`."""
    algorithm, settings, seed = contents.algorithm, contents.settings, contents.settings.get("seed")
    # New values go through Recall's constructors, which may put them into another form.
    given = {"policy", *({*request.overrides, *request.custom_objects} if package_of(algorithm) == OWN else ())}
    arguments, is_bare = {name: settings[name] for name in given & {*settings}}, True
    try:
        model: Any = algorithm(env=venv, device=request.device, _init_setup_model=False, **arguments)
    except AttributeError:  # a subclass's constructor goes on to use the policy, as to add a layer
        if contents.is_stock or package_of(algorithm) == OWN:
            raise
        spaces = {name: contents.shape[name] for name in modules.SPACES}
        env = venv or DummyVecEnv([type("Spaces", (gym.Env,), spaces)] * contents.shape["n_envs"])
        arguments, is_bare = settings | {"seed": None}, False
        model = algorithm(env=env, device=request.device, **arguments)
        model.env = venv and model.env
    # What the constructor has built takes its state in place, so that an optimiser stays tied to its module.
    built = [name for name in contents.objects if has_state(getattr(model, name, None))]
    reserved = {*model._excluded_save_params(), *modules.DERIVED, *built}
    vars(model).update({name: value for name, value in contents.attributes.items() if name not in reserved})
    for name in [name for name in settings if name not in arguments]:
        setattr(model, modules.attribute_of(name), settings[name])
    if "adaptive" not in given and settings.get("adaptive"):  # what is given stays as it is
        model.adaptive = [name for name in settings["adaptive"] if name not in given]
    if venv is None:
        vars(model).update(contents.shape, **{"n_envs": 1} if request.only_acts else {})
    elif request.overrides.get("n_envs", venv.num_envs) != venv.num_envs:
        warnings.warn(f"n_envs={contents.shape['n_envs']} is ignored, since the env has {venv.num_envs}", stacklevel=4)
    if request.only_acts and hasattr(model, "buffer_size"):
        vars(model).update(buffer_size=1, replay_buffer_class=None, replay_buffer_kwargs={})
    if getattr(model.action_noise, "n_envs", model.n_envs) != model.n_envs:
        model.action_noise = model.action_noise.base_noise  # `learn` makes one for each env
    if is_bare:  # seeding would send the env back to its first episodes
        model.seed = None if contents.is_stock else seed
        vars(model)[carried.ATTRIBUTE] = carried.Carried(is_seed_due=True)
        model._setup_model()
    model.seed = seed
    if contents.is_stock and (listed := check_providers(settings.get(PROVIDERS))):
        of_wrapper = {name: settings[name] for name in providers.SETTINGS if name in settings} | {PROVIDERS: listed}
        vars(model)[providers.ENTRY] = providers.SavedProviders(model, of_wrapper)
        for provider in listed if venv is None else ():  # there is no wrapper to do it
            set_up(provider, model.observation_space, model.action_space, "cpu")
    vars(model).update({name: value for name, value in contents.attributes.items() if modules.is_counter(name)})
    return model


def _restore_modules(source: Source, model: Any, states: dict[str, Any], request: Request) -> None:
    """A module that the file lacks is one that an override or a later release has added, and it starts fresh."""
    if request.only_acts:
        return restore(modules.POLICY, model.policy, states[modules.POLICY])
    manifest, given = source.manifest or {"settings": {}}, {**request.custom_objects, **request.overrides}
    own, (parts, variables) = modules.own_modules(model), modules.sb3_parts(model)
    # SAC holds the coefficient as a tensor, which would undo a new setting.
    if "ent_coef" in given and repr(given["ent_coef"]) != repr(manifest["settings"].get("ent_coef")):
        own, parts = ({name: one[name] for name in one if not _ENTROPY.search(name)} for one in (own, parts))
        variables = {}
    if users := [one for one in request.wrapper.get(PROVIDERS, ()) if one in given.get(PROVIDERS, [one])]:
        providers.fill(model, users, states)
    own = {name: own[name] for name in own if name in states and name not in modules_of(users)}
    for name, module in own.items():
        # A user may have replaced an optimiser by one that the settings do not build. That must not cost the weights.
        kind = manifest.get("optimizers", {}).get(name, type(module).__name__)  # the first release noted none
        is_optimizer = isinstance(module, torch.optim.Optimizer)
        if is_optimizer and (kind != type(module).__name__ or _layout(states[name]) != _layout(module.state_dict())):
            warnings.warn(f"The saved {name!r} is not what the settings build, so it starts fresh", stacklevel=4)
        else:  # an optimiser's options may be new, such as a weight decay in `optimizer_kwargs`
            restore(name, module, states[name], keeps_options="policy_kwargs" in given)
    for path in [path for path, part in parts.items() if not any(part is module for module in own.values())]:
        entry = manifest.get("sb3_modules", {}).get(path, f"{path}.pth")
        restore(path, parts[path], sb3_zips.read_state(source, entry))
    saved = sb3_zips.read_state(source, "pytorch_variables.pth") if variables else {}
    for path in variables.keys() & saved.keys():
        restore(path, Variable(variables[path]), {"value": saved[path]})
    if isinstance(model, ARS):  # it trains a flat copy of the weights
        vars(model)["weights"] = torch.nn.utils.parameters_to_vector(model.policy.parameters()).detach()
    if manifest.get(replay.REPLAY) and model.n_envs != manifest["n_envs"]:
        held = f"The replay buffer in {source.name} holds the steps of {manifest['n_envs']} env(s), not {model.n_envs}"
        warnings.warn(f"{held}, so this model starts with an empty one", stacklevel=4)
    elif manifest.get(replay.REPLAY):
        restore("replay buffer", replay.stateful(model.replay_buffer), read_tree(source, f"{replay.REPLAY}.json"))


def _layout(optimizer_state: dict[str, Any]) -> list[tuple[int, bool, bool]]:
    return [(len(one["params"]), "betas" in one, "amsgrad" in one) for one in optimizer_state.get("param_groups", ())]

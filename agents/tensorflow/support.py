"""What the TensorFlow side cannot do, refused by name. Layers are refused where they are translated."""

from typing import Any, NoReturn, cast

import torch
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, MlpExtractor

from recall_rl.agents.acting.runners import network_of
from recall_rl.agents.kernels.obstacles import is_altered
from recall_rl.agents.networks.encoder import Encoder
from recall_rl.agents.networks.network import PLAIN_DISTRIBUTIONS, PPONetwork, is_overridden
from recall_rl.agents.sb3.checkpoints.carried import channels_last

CORES = ("lstm", "gru", "rnn", "none")


def refuse(what: str) -> NoReturn:
    raise ValueError(f'Recall does not support {what} in TensorFlow. Train with framework="torch", and export to ONNX.')


def supported_network(model: BaseAlgorithm) -> PPONetwork:
    policy: Any = model.policy
    if not isinstance(model.policy, RecurrentActorCriticPolicy):
        refuse(type(model).__name__)
    network, core = cast(PPONetwork, network_of(policy)), getattr(policy, "core", "lstm")
    if policy.use_sde:
        refuse("gSDE (use_sde=True)")
    if network.actions.parts:
        refuse(f"hybrid actions ({network.actions.space})")
    if core not in CORES:
        refuse(f"the core {getattr(core, '__name__', core)!r} (only {', '.join(CORES)})")
    images = [*getattr(policy.pi_features_extractor, "images", ()), *channels_last(model)]
    for key, sensor in network.observations.sensors.items():
        if sensor.is_pixels or key in images:
            refuse(f"images (the {sensor.label} has the shape {sensor.shape})")
    for extractor in policy.pi_features_extractor, policy.vf_features_extractor:
        if type(extractor) not in (Encoder, FlattenExtractor, CombinedExtractor):
            refuse(f"the features extractor {type(extractor).__name__}")
    for name, module in policy.named_modules():
        if is_altered(module):
            refuse(f"torch hooks ({name or 'the policy'} has one)")
    if not network.cores:
        refuse(f"the memory {policy.lstm_actor}")
    if network.own_forward or type(policy.mlp_extractor) is not MlpExtractor:
        refuse(f"a policy with a forward pass of its own ({type(policy).__name__})")
    if type(policy.action_dist) not in PLAIN_DISTRIBUTIONS:
        refuse(f"the action distribution {type(policy.action_dist).__name__}")
    for name, tensor in policy.named_parameters():
        if tensor.dtype != torch.float32:
            refuse(f"weights of {tensor.dtype} ({name})")
    return network


def check_training(model: BaseAlgorithm) -> None:
    for name in "reward_providers", "cloning", "loss_terms":
        if getattr(model, name, None):
            refuse(name)
    if getattr(model.policy, "privileged_size", 0):
        refuse("privileged_size")
    if is_overridden(getattr(type(model), "loss", None)):
        refuse("a loss of your own")
    optimizer = model.policy.optimizer
    if type(optimizer) is not torch.optim.Adam:
        refuse(f"the optimiser {type(optimizer).__name__} (only Adam)")
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        refuse("torch hooks (the optimiser has one)")
    for group in optimizer.param_groups:
        for option in "weight_decay", "amsgrad", "maximize":
            if group.get(option):
                refuse(f"Adam's {option}")

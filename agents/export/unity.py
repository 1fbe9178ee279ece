"""`target="unity"`: the tensors that ML-Agents looks for in a model of its version 3."""

import warnings

import numpy as np
import torch
from gymnasium import spaces

from recall_rl.agents.export.actor import Actor
from recall_rl.agents.export.interface import Feed, Interface, Situation, Tensors
from recall_rl.agents.networks.distribution import encode_actions, likeliest_choices
from recall_rl.base.spaces.actions import MASK_KEY

MODEL_VERSION = 3
# When an episode ends, ML-Agents runs the model on a row of zeros, memory included, and keeps the memory that comes
# out. That row gets this in every column: an empty memory, after which an observation of zeros is a real one.
EMPTY = 1e-30
# What the ONNX importer of Sentis 1 takes. Later versions take more.
_OPERATOR_NAMES = """
    Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool BatchNormalization Bernoulli Cast CastLike
    Ceil Celu Clip Compress Concat Constant ConstantOfShape Conv ConvTranspose Cos Cosh CumSum DepthToSpace Div Dropout
    Einsum Elu Equal Erf Exp Expand Flatten Floor Gather GatherElements GatherND Gelu Gemm GlobalAveragePool
    GlobalMaxPool Greater GreaterOrEqual HardSigmoid HardSwish Hardmax Identity InstanceNormalization IsInf IsNaN LRN
    LSTM LayerNormalization LeakyRelu Less LessOrEqual Log LogSoftmax MatMul Max MaxPool Mean Min Mod Mul Multinomial
    Neg NonMaxSuppression NonZero Not OneHot Or PRelu Pad Pow RandomNormal RandomNormalLike RandomUniform
    RandomUniformLike Range Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin
    ReduceProd ReduceSum ReduceSumSquare Relu Reshape Resize RoiAlign Round Scatter ScatterElements ScatterND Selu Shape
    Shrink Sigmoid Sign Sin Sinh Size Slice Softmax Softplus Softsign SpaceToDepth Split Sqrt Squeeze Sub Sum Tan Tanh
    ThresholdedRelu Tile TopK Transpose Trilu Unsqueeze Upsample Where Xor
"""
OPERATORS = frozenset(_OPERATOR_NAMES.split())


class Unity(Interface):
    def __init__(self, actor: Actor) -> None:
        super().__init__(actor)
        self.refuse_offsets()
        spec = actor.actions
        # Unity has masks of its own, so an observation of them is no sensor there.
        keys = [key for key in actor.sensors if not (key == MASK_KEY and actor.sees_masks)]
        self.names = {key: f"obs_{index}" for index, key in enumerate(keys)}
        # One `recurrent_out` serves both kinds of inference. So a memory that holds the last action is kept twice:
        # once for the likeliest actions, and once for the sampled ones.
        self.tracks = 2 if actor.layout.action_size else 1
        self.constants = {"version_number": [MODEL_VERSION], "memory_size": [self.tracks * actor.layout.size]}
        if spec.continuous:
            self.constants["continuous_action_output_shape"] = [spec.continuous]
        if spec.branches:
            self.constants["discrete_action_output_shape"] = [spec.branches]
        if actor.layout.size and not any(isinstance(actor.sensors[key].space, spaces.Box) for key in keys):
            warnings.warn(
                "Unity marks an episode's end by observations that are all 0, so the agent may forget a first "
                "observation that is. Have the game send 1e-6 in place of one 0.",
                stacklevel=4,
            )

    def forward(self, inputs: Tensors) -> Tensors:
        actor, masks = self.actor, inputs.get("action_masks")
        obs = {key: self._sensed(key, inputs[name]) for key, name in self.names.items()}
        if masks is not None and actor.sees_masks:
            obs[MASK_KEY] = masks.reshape(-1, *actor.sensors[MASK_KEY].shape)
        state = inputs["recurrent_in"].flatten(1) if actor.layout.size else inputs["obs_0"].flatten(1)[:, :0]
        fresh = torch.where(_largest(state) <= EMPTY, torch.zeros(()), state) if actor.layout.size else state
        masks = None if masks is None else masks > 0
        memories = fresh.chunk(2, dim=1) if self.tracks == 2 else [fresh]
        likeliest = actor(obs, memories[0], masks)
        step, outputs = actor(obs, memories[1], masks) if self.tracks == 2 else likeliest, {}
        values = choices = None
        if step.mean is not None:
            values = step.mean + step.std * torch.randn_like(step.mean)
            outputs["continuous_actions"] = actor.scaled(values)
            outputs["deterministic_continuous_actions"] = actor.scaled(likeliest.mean)
        if step.logits is not None:
            gumbel = -(-torch.rand_like(step.logits).clamp(1e-20, 1 - 1e-7).log()).log()
            choices = likeliest_choices(actor.actions, step.logits + gumbel)
            outputs["discrete_actions"], outputs["deterministic_discrete_actions"] = choices, likeliest.choices
        if not actor.layout.size:
            return outputs
        after = likeliest.state
        if self.tracks == 2:
            values = values.tanh() if values is not None and actor.actions.squashed else values
            taken = encode_actions(
                actor.actions, after if values is None else values, after if choices is None else choices
            )
            after = torch.cat(
                [after, *[step.state[:, : actor.layout.core_size]] * bool(actor.layout.core_size), taken], dim=1
            )
        is_ending = sum(map(_largest, (inputs[name] for name in self.names.values())), _largest(state)) == 0
        return {"recurrent_out": torch.where(is_ending, torch.tensor(EMPTY), after)[:, None]} | outputs

    def feed(self, situation: Situation) -> Feed:
        feed = {}
        for key, name in self.names.items():
            rows = situation.obs[key] / (255 if self.is_camera(key) else 1)
            rows = np.moveaxis(rows, -1, 1) if self._has_channels_last(key) else rows
            feed[name] = rows if 2 <= rows.ndim <= 4 else rows.reshape(len(rows), -1)
        if self.actor.actions.branches:
            feed["action_masks"] = situation.masks
        if self.actor.layout.size:
            is_empty = ~situation.fresh_state.any(axis=1, keepdims=True)
            feed["recurrent_in"] = np.tile(np.where(is_empty, EMPTY, situation.state), self.tracks)[:, None]
        return {name: rows.astype(np.float32) for name, rows in feed.items()}

    def read(self, outputs: Feed) -> Feed:
        names = {"values": "deterministic_continuous_actions", "choices": "deterministic_discrete_actions"}
        found = {kind: outputs[name] for kind, name in names.items() if name in outputs}
        return found | (
            {"state": outputs["recurrent_out"][:, 0, : self.actor.layout.size]} if self.actor.layout.size else {}
        )

    def _sensed(self, key: str, rows: torch.Tensor) -> torch.Tensor:
        """Unity's sensors have one to three axes, with an image's channels first and its values from 0 to 1."""
        shape = self.actor.sensors[key].shape
        if self._has_channels_last(key):
            rows = rows.permute(0, 2, 3, 1)
        if self.is_camera(key):
            rows = (rows * 255).round()
        return rows if 1 <= len(shape) <= 3 else rows.reshape(-1, *shape)

    def _has_channels_last(self, key: str) -> bool:
        """In the model, which turns only images of bytes."""
        sensor = self.actor.sensors[key]
        return len(sensor.shape) == 3 and not sensor.channels_first


def _largest(rows: torch.Tensor) -> torch.Tensor:
    """The largest magnitude in each row, as [B, 1]."""
    return rows.flatten(1).abs().amax(1, keepdim=True)


def warn_of_unknown_operators(operators: set[str]) -> None:
    if unknown := sorted(operators - OPERATORS):
        warnings.warn(f"This model uses the ONNX operators {unknown}, which Unity may not import", stacklevel=4)

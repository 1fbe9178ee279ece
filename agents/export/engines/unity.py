"""`target="unity"`: the tensors that ML-Agents looks for in a model of its version 3."""

import warnings

import numpy as np
import torch
from gymnasium import spaces

from recall_rl.agents.export.actor import RawActor, Tensors
from recall_rl.agents.export.interface import Feed, Interface, Situation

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
    def __init__(self, actor: RawActor) -> None:
        super().__init__(actor)
        self.refuse_offsets()
        spec = actor.actions
        # Unity has masks of its own, so an observation of them is no sensor there.
        keys = [key for key, sensor in actor.sensors.items() if sensor.width and key not in actor.mask_keys]
        self.names = {key: f"obs_{index}" for index, key in enumerate(keys)}
        # One `recurrent_out` serves both kinds of inference. So a memory that holds the last action is kept twice:
        # once for the likeliest actions, and once for the sampled ones.
        self.memories = 2 if actor.previous_action_size else 1
        self.constants = {"version_number": [MODEL_VERSION], "memory_size": [self.memories * actor.state_size]}
        if spec.continuous:
            self.constants["continuous_action_output_shape"] = [spec.continuous]
        if spec.branches:
            self.constants["discrete_action_output_shape"] = [spec.branches]
        if actor.state_size and not any(isinstance(actor.sensors[key].space, spaces.Box) for key in keys):
            warnings.warn(
                "Unity marks an episode's end by observations that are all 0, so the agent may forget a first "
                "observation that is. Have the game send 1e-6 in place of one 0.",
                stacklevel=4,
            )

    def forward(self, inputs: Tensors) -> Tensors:
        actor, masks = self.actor, inputs.get("action_masks")
        obs = {key: self._sensed(key, inputs[name]) for key, name in self.names.items()}
        obs |= {} if masks is None else actor.masks_as_observations(masks)
        state = inputs["recurrent_in"].flatten(1) if actor.state_size else inputs["obs_0"].flatten(1)[:, :0]
        fresh = torch.where(_largest(state) <= EMPTY, torch.zeros(()), state) if actor.state_size else state
        memories = fresh.split(actor.state_size, dim=1) if self.memories > 1 else [fresh]
        steps = [actor(obs, memory, None if masks is None else masks > 0) for memory in memories]
        normal = torch.randn_like(steps[-1].mean)
        gumbel = -(-torch.rand_like(steps[-1].logits).clamp(1e-20, 1 - 1e-7).log()).log()
        likeliest, sampled, outputs = actor.act(steps[0]), actor.act(steps[-1], normal, gumbel), {}
        if actor.state_size:
            after = torch.cat([likeliest.state, sampled.state], dim=1) if self.memories > 1 else likeliest.state
            is_ending = sum(map(_largest, (inputs[name] for name in self.names.values())), _largest(state)) == 0
            outputs["recurrent_out"] = torch.where(is_ending, torch.tensor(EMPTY), after)[:, None]
        if actor.actions.continuous:
            outputs |= {"continuous_actions": sampled.values, "deterministic_continuous_actions": likeliest.values}
        if actor.actions.branches:
            outputs |= {"discrete_actions": sampled.choices, "deterministic_discrete_actions": likeliest.choices}
        return outputs

    def feed(self, situation: Situation) -> Feed:
        feed = {}
        for key, name in self.names.items():
            rows = situation.obs[key] / (255 if self.is_camera(key) else 1)
            rows = np.moveaxis(rows, -1, 1) if self._has_channels_last(key) else rows
            feed[name] = rows if 2 <= rows.ndim <= 4 else rows.reshape(len(rows), -1)
        if self.actor.actions.branches:
            feed["action_masks"] = situation.masks
        if self.actor.state_size:
            is_empty = ~situation.fresh_state.any(axis=1, keepdims=True)
            feed["recurrent_in"] = np.tile(np.where(is_empty, EMPTY, situation.state), self.memories)[:, None]
        return {name: rows.astype(np.float32) for name, rows in feed.items()}

    def read(self, outputs: Feed) -> Feed:
        names = {"values": "deterministic_continuous_actions", "choices": "deterministic_discrete_actions"}
        found = {kind: outputs[name] for kind, name in names.items() if name in outputs}
        size = self.actor.state_size
        return found | ({"state": outputs["recurrent_out"][:, 0, :size]} if size else {})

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

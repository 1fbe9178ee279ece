"""Small models with weights far from their initial ones, and a comparison of two agents."""

import numpy as np
import onnxruntime
import torch
from stable_baselines3.common.env_util import make_vec_env

import recall_rl
from tests.tasks import Anything


def build(env=None, algo="ppo", policy="MemoryPolicy", settings=None, **policy_kwargs):
    """Untrained recurrent weights are zero and untrained actions all alike, which would hide most faults."""
    if policy == "MemoryPolicy":
        policy_kwargs = {"core": "gru", "memory_size": 6} | policy_kwargs
    algorithm, sizes = ("RecurrentPPO", {"n_steps": 8, "batch_size": 8}) if algo == "ppo" else ("RecurrentSAC", {})
    model = getattr(recall_rl, algorithm)(
        policy,
        Anything() if env is None else env,
        policy_kwargs={"net_arch": [8]} | policy_kwargs,
        **{"seed": 0, "device": "cpu", "use_kernels": False} | sizes | (settings or {}),
    )
    with torch.no_grad():
        for tensor in model.policy.parameters():
            tensor += torch.randn_like(tensor) * (tensor[0].numel() ** -0.5 if tensor.ndim > 1 else 0.2)
    return model


def vec(n_envs=2, **spaces):
    return make_vec_env(lambda: Anything(**spaces), n_envs, seed=0)


def exported(model, folder, target="onnx"):
    model.export(folder / "policy.onnx", target=target)
    return folder / "policy.onnx"


class Session:
    """A file in ONNX Runtime, as any program would use it."""

    def __init__(self, path):
        self._session = onnxruntime.InferenceSession(path.read_bytes())
        self.inputs = {value.name: (value.type[7:-1], value.shape) for value in self._session.get_inputs()}
        self.outputs = {value.name: (value.type[7:-1], value.shape) for value in self._session.get_outputs()}

    def __call__(self, feed):
        return dict(zip(self.outputs, self._session.run(None, feed), strict=True))


def assert_close(found, wanted):
    """For actions of any space. Errors add up along an episode, so this is looser than the export's own check."""
    if isinstance(wanted, dict):
        assert list(found) == list(wanted)
        found, wanted = list(found.values()), list(wanted.values())
    if isinstance(wanted, list | tuple):
        for pair in zip(found, wanted, strict=True):
            assert_close(*pair)
    else:
        np.testing.assert_allclose(found, wanted, rtol=1e-3, atol=1e-4, strict=True)


def play_side_by_side(model, agent, env, steps=25):
    reference, (obs, _) = model.agent(), env.reset(seed=0)
    for _ in range(steps):
        masks = env.action_masks() if hasattr(env, "action_masks") else None
        action = agent.act(obs, masks)
        assert_close(action, reference.act(obs, masks))
        obs, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            obs, _ = env.reset()
            agent.reset()
            reference.reset()

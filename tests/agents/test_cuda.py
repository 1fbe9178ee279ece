"""On a GPU, whole sequences go through cuDNN, and results are those of the CPU."""

import numpy as np
import pytest
import torch
from stable_baselines3.common.env_util import make_vec_env

import recall_rl
from recall_rl.agents.cores.stack import CORES
from recall_rl.agents.networks.timelines import Packed
from recall_rl.base.pieces import Pieces
from tests.tasks import ACTION_SPACES, OBSERVATION_SPACES, Anything, Gates, quick_model

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("core", ["lstm", "gru", "rnn"])
def test_the_torch_path_makes_one_fused_call_for_a_minibatch(core, device):
    memory, calls = CORES[core](3, 4, 8).to(device), []
    memory.rnn.register_forward_hook(lambda _, inputs, __: calls.append(inputs[0].shape))
    inputs, state = torch.zeros(12, 3, device=device), torch.zeros(3, memory.state_size, device=device)
    Packed(Pieces(np.array([2, 7, 3])), use_kernels=False).run(memory, inputs, state)
    assert calls == [(7, 3, 3)]


@needs_gpu
@pytest.mark.parametrize("algo", ["ppo", "sac"])
@pytest.mark.parametrize("core", CORES)
def test_a_model_trained_on_a_gpu_acts_the_same_on_the_cpu(algo, core, tmp_path):
    env = Anything(OBSERVATION_SPACES["nested"], ACTION_SPACES["box"])
    options = {"core": core, "previous_action": True, "normalize_observations": True}
    model = quick_model(algo, env, policy_kwargs=options, device="cuda").learn(48)
    model.save(tmp_path / "model.zip")
    on_gpu, on_cpu = model.agent(), recall_rl.load(tmp_path / "model.zip", device="cpu").agent()
    for obs in (env.observation_space.sample() for _ in range(5)):
        np.testing.assert_allclose(on_gpu.act(obs), on_cpu.act(obs), rtol=1e-2, atol=1e-3)  # cuDNN may use TF32


@needs_gpu
@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_masks_hold_on_a_gpu(algo):
    assert quick_model(algo, make_vec_env(Gates, 2), device="cuda").learn(64).policy.requires_masks


@needs_gpu
@pytest.mark.parametrize("actions", ["box", "discrete"])
def test_the_predictive_learner_trains_on_a_gpu_and_acts_the_same_on_the_cpu(actions, tmp_path):
    env = Anything(OBSERVATION_SPACES["nested"], ACTION_SPACES[actions])
    model = recall_rl.make(env, "predictive", learning_starts=32, device="cuda").learn(64)
    model.save(tmp_path / "model.zip")
    on_gpu, on_cpu = model.agent(), recall_rl.load(tmp_path / "model.zip", device="cpu").agent()
    assert next(model.policy.parameters()).is_cuda
    for obs in (env.observation_space.sample() for _ in range(5)):
        np.testing.assert_allclose(on_gpu.act(obs), on_cpu.act(obs), rtol=1e-2, atol=1e-3)


def test_providers_keep_their_float64_statistics_off_apples_gpus():
    provider, env = recall_rl.RND(), Anything()
    provider.setup(env.observation_space, env.action_space, "mps")
    (module,) = provider.get_modules().values()
    assert {provider.device.type, *(buffer.device.type for buffer in module.buffers())} == {"cpu"}

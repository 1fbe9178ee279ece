"""Users' own modules, and everything that stops an export."""

import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import sb3_contrib
import torch
from gymnasium import spaces
from sb3_contrib.ppo_recurrent import MlpLstmPolicy
from stable_baselines3 import DQN
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from recall_rl import Agent, Core, make
from recall_rl.agents.export import cells
from recall_rl.agents.export.targets import export
from tests.agents.export.models import Session, build, exported, play_side_by_side
from tests.agents.export.sources import SUFFIXES, TARGETS, assert_plays_as_the_model
from tests.agents.learners.toy import Toy
from tests.tasks import ACTION_SPACES, Anything


class Cell(Core):
    """Written as users write: with len(), a loop over time and a branch on `starts`."""

    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.cell, self.state_size = nn.GRUCell(self.input_size, self.memory_size), self.memory_size

    def forward(self, inputs, state, starts):
        outputs = []
        for step in range(len(inputs)):
            if starts[step].any():
                state = state * ~starts[step, :, None]
            state = self.step(inputs[step], state.reshape(len(state), -1))
            outputs.append(state)
        return torch.stack(outputs), state

    def step(self, inputs, state):
        return self.cell(inputs, state + torch.zeros(len(state), 1))


class Wrapped(Core):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.lstm = nn.LSTM(self.input_size, self.memory_size, 2, batch_first=True, bias=False)
        self.state_size = 4 * self.memory_size

    def forward(self, inputs, state, starts):
        hidden = state.view(-1, 2, 2, self.memory_size).permute(1, 2, 0, 3).contiguous()
        outputs, last = self.lstm(inputs.transpose(0, 1), (hidden[0], hidden[1]))
        return outputs.transpose(0, 1), torch.stack(last).permute(2, 0, 1, 3).flatten(1)


class Reader(BaseFeaturesExtractor):
    """Reads the observation as a sequence."""

    def __init__(self, observation_space):
        super().__init__(observation_space, 4)
        self.rnn = nn.RNN(1, 4, nonlinearity="relu")
        self.rest = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.5), nn.LayerNorm(4), nn.GELU())

    def forward(self, observations):
        return self.rest(self.rnn(observations.T[..., None])[1][0])


class Branching(Cell):
    def step(self, inputs, state):
        return self.cell(inputs if inputs[0, 0] > 0 else -inputs, state)


class FixedBatch(Cell):
    def step(self, inputs, state):
        return self.cell(inputs, state + torch.ones(int(state.shape[0]), 1))


class Exotic(Cell):
    def step(self, inputs, state):
        return self.cell(inputs, torch.lgamma(state + 3))


@pytest.mark.parametrize("target", ["onnx", "unity", "godot"])
@pytest.mark.parametrize("options", [{"core": Cell}, {"core": Wrapped, "features_extractor_class": Reader}])
def test_users_cores_and_extractors(options, target, tmp_path):
    env = Anything(action_space=ACTION_SPACES["scalar box"])
    model = build(env, **options)
    path = exported(model, tmp_path, target)
    if target == "onnx":
        play_side_by_side(model, Agent.load(path), env)
    assert path.stat().st_size


@pytest.mark.parametrize(("core", "target"), [(None, "onnx"), (None, "unity"), (None, "godot"), ("attention", "onnx")])
def test_the_default_model_on_a_lone_image(core, target, tmp_path):
    env = Anything(spaces.Box(0, 255, (40, 40, 3), np.uint8))
    model = make(env, core=core, memory_size=8, memory_horizon=4, seed=0, use_kernels=False)
    path = exported(model, tmp_path, target)
    assert Session(path).inputs["obs_0" if target == "unity" else "obs"][1][0] == "batch"
    if target == "onnx":
        play_side_by_side(model, Agent.load(path), env, steps=6)


@pytest.mark.parametrize("target", ["onnx", "unity", "godot"])
def test_what_only_the_critic_reads_is_left_out(target, tmp_path):
    path = exported(build(privileged_size=7, normalize_observations=True), tmp_path, target)
    assert [shape[1] for name, (_, shape) in Session(path).inputs.items() if name.startswith("obs")] == [3]


def test_unflatten_in_an_extractor_leaves_the_batch_size_free(tmp_path):
    class Folded(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, 4)
            self.layers = nn.Sequential(nn.Unflatten(-1, (1, 3)), nn.Conv1d(1, 2, 2), nn.Flatten())

        def forward(self, observations):
            return self.layers(observations)

    model = build(core="linear", features_extractor_class=Folded)
    play_side_by_side(model, Agent.load(exported(model, tmp_path)), Anything(), steps=3)


@pytest.mark.parametrize("target", ["onnx", "unity", "godot", *TARGETS])
def test_a_new_learner_needs_only_its_actor(target, tmp_path):
    env = Anything(action_space=spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1, (2,))]))
    model = make(env, Toy, seed=0)
    if target in SUFFIXES:
        assert_plays_as_the_model(model, env, target, tmp_path)
    elif target == "onnx":
        play_side_by_side(model, Agent.load(exported(model, tmp_path)), env)
    else:  # the export has compared the file with the model
        assert {"recurrent_in", "recall_memory"} & Session(exported(model, tmp_path, target)).inputs.keys()


def test_of_the_stock_models_recurrent_ppo_exports(tmp_path):
    model = sb3_contrib.RecurrentPPO("MlpLstmPolicy", Anything(), policy_kwargs={"lstm_hidden_size": 4}, seed=0)
    model.save(tmp_path / "model.zip")
    (path,) = export(model, tmp_path / "model.onnx")
    play_side_by_side(SimpleNamespace(agent=lambda: Agent.load(tmp_path / "model.zip")), Agent.load(path), Anything())
    with pytest.raises(ValueError, match="A stock DQN"):
        export(DQN("MlpPolicy", Anything(), buffer_size=10), path)


def assert_refused(model, folder, error, message, target="onnx"):
    (folder / "policy.onnx").write_text("the last export")
    with pytest.raises(error, match=message):
        exported(model, folder, target)
    assert [path.read_text() for path in folder.iterdir()] == ["the last export"]
    assert len.__module__ == "builtins"


@pytest.mark.parametrize("target", ["onnx", "unity", "godot"])
def test_a_graph_that_differs_from_torch_is_not_written(target, tmp_path):
    assert_refused(build(core=Branching), tmp_path, RuntimeError, "does not match torch.*at step", target)


def test_a_graph_that_fits_one_batch_size_is_not_written(tmp_path):
    assert_refused(build(core=FixedBatch), tmp_path, RuntimeError, "does not match torch")


def test_an_error_of_one_part_in_a_thousand_is_noticed(tmp_path, monkeypatch):
    step = cells._step
    monkeypatch.setattr(cells, "_step", lambda *others: step(*others[:-1], [1.001 * one for one in others[-1]]))
    assert_refused(build(), tmp_path, RuntimeError, "does not match torch")


def test_an_operator_that_onnx_lacks_is_named(tmp_path):
    assert_refused(build(core=Exotic), tmp_path, RuntimeError, "cannot be turned into ONNX.*lgamma")


def test_tied_logits_do_not_stop_an_export(tmp_path):
    model = build(previous_action=True)
    head = model.policy.action_net
    head.weight.data[:], head.bias.data[:] = head.weight.data[0] + 1e-8 * torch.randn(3, 8), 0
    assert Agent.load(exported(model, tmp_path)).act([0, 0, 0]) in range(3)


def test_a_diverged_model_is_refused(tmp_path):
    model = build()
    model.policy.action_net.bias.data[0] = torch.nan
    assert_refused(model, tmp_path, ValueError, "NaN")


def test_a_policy_with_its_own_forward_pass_is_refused(tmp_path):
    class Mine(MlpLstmPolicy):
        def forward(self, *arguments):
            return super().forward(*arguments)

    assert_refused(build(policy=Mine, lstm_hidden_size=4), tmp_path, ValueError, "Mine has a forward pass of its own")


def test_an_unknown_target_is_refused(tmp_path):
    assert_refused(build(), tmp_path, ValueError, "Did you mean 'unity'", "Unity")


def test_a_checkpoint_is_not_overwritten(tmp_path):
    with pytest.raises(ValueError, match="checkpoint's name"):
        build().export(tmp_path / "run.zip")


@pytest.mark.parametrize("package", ["onnx", "onnxruntime", "onnxslim"])
def test_a_missing_package_gives_the_install_command(package, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    assert_refused(build(), tmp_path, ImportError, rf'needs {package}: pip install "recall-rl\[onnx\]"')


def test_tensorflow_is_left_to_its_own_module(monkeypatch):
    calls, model = [], build()
    module = SimpleNamespace(export=lambda *arguments: calls.append(arguments))
    monkeypatch.setitem(sys.modules, "recall_rl.agents.tensorflow.saved_model", module)
    model.export("folder", target="tensorflow")
    assert calls == [(model, Path("folder"))]

import numpy as np
import pytest
import sb3_contrib
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from sb3_contrib.ppo_recurrent import MlpLstmPolicy
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

import recall_rl
from recall_rl.agents.learners.ppo.batch import Objective
from tests.tasks import ACTION_SPACES, OBSERVATION_SPACES, Anything, Gates, Trace, quick_model


class Extractor(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 6)
        self.layer = torch.nn.Linear(3, 6)

    def forward(self, obs):
        return self.layer(obs).sin()


POLICIES = [
    {"core": "lstm", "n_lstm_layers": 2, "previous_action": True},
    {"core": "gru", "shared_lstm": True, "previous_action": True, "features_extractor_class": Extractor},
    {"core": "rnn", "enable_critic_lstm": False, "features_extractor_class": Extractor},
    {"core": "gru", "features_extractor_class": Extractor, "share_features_extractor": False},
    {"core": "none", "normalize_observations": True, "previous_action": True},
    {"core": Trace, "previous_action": True},
]


@pytest.mark.parametrize("sequence_length", [None, 4])
@pytest.mark.parametrize("options", POLICIES, ids=str)
def test_training_sees_what_acting_saw(options, sequence_length):
    """With the weights held still, unrolling from stored states must give the probabilities and values of acting."""
    env = make_vec_env(lambda: Anything(action_space=ACTION_SPACES["hybrid tuple"]), 3)
    model = quick_model(
        "ppo", env, policy_kwargs=options, sequence_length=sequence_length, learning_rate=0.0, batch_size=48
    )
    model.policy.action_net.weight.data *= 100
    logged = model.learn(96).logger.name_to_value
    assert logged["train/approx_kl"] < 1e-7
    assert logged["train/value_loss"] == pytest.approx(np.mean(model.rollout_buffer.advantages**2), rel=1e-4)


@pytest.mark.parametrize(
    ("make_env", "options"),
    [
        *((Anything, options) for options in POLICIES),
        (lambda: Anything(OBSERVATION_SPACES["nested"], ACTION_SPACES["hybrid tuple"]), {"previous_action": True}),
        (lambda: Anything(action_space=ACTION_SPACES["multibinary"]), {}),
        (lambda: Gates("info", spaces.MultiDiscrete([4, 5])), {}),
        (lambda: Gates("info", spaces.MultiBinary(2)), {}),
    ],
)
def test_kernels_give_the_gradients_of_plain_torch(make_env, options):
    settings = {"ent_coef": 0.1, "clip_range": 0.05, "clip_range_vf": 0.05, "max_grad_norm": 1e9, "learning_rate": 0.0}
    model = quick_model("ppo", make_env(), policy_kwargs=options, n_steps=48, **settings).learn(48)
    for tensor in model.policy.parameters():
        tensor.data += 0.1 * torch.randn_like(tensor)
    batch, results = next(model.rollout_buffer.minibatches(40, model.learner.objective())), []
    for use_kernels in True, False:
        model.use_kernels = use_kernels
        assert model.compute_path().name == ("kernels" if use_kernels and options.get("core") is not Trace else "torch")
        update = model.learner.make_update()
        update(batch)  # the second update must not add to the first's gradients
        figures = model.learner.descend(update, batch)
        results.append((figures, [tensor.grad.clone() for tensor in model.policy.parameters()]))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-5)


@given(st.integers(1, 20), st.integers(1, 3), st.none() | st.integers(1, 7), st.integers(7, 30))
def test_minibatches_hold_every_step_once_in_unbroken_pieces(n_steps, n_envs, sequence_length, batch_size):
    settings = {"n_steps": n_steps, "sequence_length": sequence_length, "batch_size": batch_size}
    rollout = quick_model("ppo", make_vec_env(Anything, n_envs), **settings).learn(1).rollout_buffer
    rollout.returns = np.arange(n_steps * n_envs).reshape(n_steps, n_envs)
    seen = []
    for batch in rollout.minibatches(batch_size, Objective(0, None, 0, 0, 0, None)):
        pieces, indices = batch.pieces, batch.returns.astype(int)
        seen += indices.tolist()
        assert len(indices) <= batch_size + (sequence_length or 0)
        assert pieces.longest <= (sequence_length or batch_size)
        assert (indices[pieces.count :] == indices[pieces.previous_rows()] + n_envs).all()
        starts = rollout.episode_starts.take(indices) > 0
        assert not starts[pieces.count :].any()
        assert (batch.state.any(axis=1) != starts[: pieces.count]).all()
    assert sorted(seen) == list(range(n_steps * n_envs))


def test_windows_begin_with_episodes_and_only_their_states_are_kept():
    env = Anything(limit=10, end_chance=0)
    rollout = quick_model("ppo", env, n_steps=200, sequence_length=16, batch_size=200).learn(1).rollout_buffer
    (batch,) = rollout.minibatches(200, Objective(0, None, 0, 0, 0, None))
    assert batch.pieces.sizes.tolist() == [20] * 10
    assert len(rollout.states) <= 1 + 13


def test_frozen_parameters_stay_put():
    model = quick_model("ppo", Anything())
    model.policy.memory_actor.requires_grad_(False)
    before = {name: tensor.clone() for name, tensor in model.policy.named_parameters()}
    for name, tensor in model.learn(32).policy.named_parameters():
        assert torch.equal(tensor, before[name]) == name.startswith("memory_actor")


class OwnForward(MlpLstmPolicy):
    @staticmethod
    def _process_sequence(features, *arguments):
        return MlpLstmPolicy._process_sequence(3 * features.flip(1), *arguments)


class OwnTrain(recall_rl.RecurrentPPO):
    train = sb3_contrib.RecurrentPPO.train


@pytest.mark.parametrize(("algorithm", "policy"), [(recall_rl.RecurrentPPO, OwnForward), (OwnTrain, MlpLstmPolicy)])
def test_users_subclasses_train_as_in_sb3_contrib(algorithm, policy):
    weights = []
    for kind in sb3_contrib.RecurrentPPO, algorithm:
        settings = {"n_steps": 16, "batch_size": 12, "n_epochs": 2, "policy_kwargs": {"lstm_hidden_size": 8}}
        model = kind(policy, make_vec_env(Anything, 2), seed=0, device="cpu", **settings).learn(64)
        weights.append((model.policy.parameters_to_vector(), model.predict(np.ones(3))[1]))
    torch.testing.assert_close(*weights, rtol=1e-3, atol=2e-5)


def test_masks_are_never_dropped_for_a_policy_with_its_own_forward_pass():
    with pytest.raises(ValueError, match="masks cannot be applied to OwnForward"):
        quick_model("ppo", Gates(), OwnForward).learn(16)

import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces

from recall_rl import GAIL, RND, Curiosity, EpisodeBuffer, EpisodicNovelty, RewardProvider
from recall_rl.base.spaces.observations import ObservationSpec
from recall_rl.wrappers.rewards import novelty
from recall_rl.wrappers.rewards.networks import Standardizer
from recall_rl.wrappers.rewards.provider import empty_states
from tests.tasks import ACTION_SPACES, OBSERVATION_SPACES, Anything
from tests.wrappers.rewards.samples import batch_of, differences, every_provider, random_demos, tensors

SPACES = [(space, None) for space in OBSERVATION_SPACES.values()] + [(None, space) for space in ACTION_SPACES.values()]
ROOMS, DOORS = spaces.Discrete(8), spaces.Discrete(2)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    np.random.seed(0)


def ready(provider, observation_space=ROOMS, action_space=DOORS):
    provider.setup(observation_space, action_space, "cpu")
    return provider


def demos_of(*episodes, terminated=True):
    buffer = EpisodeBuffer()
    for obs, actions in episodes:
        last = np.arange(len(actions)) == len(actions) - 1
        buffer.add_episode(obs, actions, np.zeros(len(actions)), last & terminated, last & (not terminated))
    return buffer


def trained(provider, batch, steps):
    for _ in range(steps):
        statistics = provider.update(batch)
    return statistics


@pytest.mark.parametrize(("observation_space", "action_space"), SPACES, ids=[*OBSERVATION_SPACES, *ACTION_SPACES])
def test_every_provider_takes_every_space(observation_space, action_space):
    env = Anything(observation_space, action_space)
    demos = random_demos(env, 3)
    batch = demos.sample_sequences(None, 3, rng=0)
    for provider in every_provider(demos):
        ready(provider, env.observation_space, env.action_space)
        assert np.isfinite(list(provider.update(batch).values())).all()
        rewards = provider.evaluate(batch)
        assert rewards.shape == batch["mask"].shape
        assert np.isfinite(rewards).all()
        assert rewards[batch["mask"]].any()
        assert not rewards[~batch["mask"]].any()


@pytest.mark.parametrize("index", range(5))
def test_scoring_changes_nothing_and_padding_counts_for_nothing(index):
    env = Anything()
    demos = random_demos(env)
    batch, provider = demos.sample_sequences(None, 6, rng=0), every_provider(demos)[index]
    ready(provider, env.observation_space, env.action_space).update(batch)
    twin, noisy = copy.deepcopy(provider), copy.deepcopy(batch)
    noisy["obs"][:, 1:][~batch["mask"]], noisy["actions"][~batch["mask"]] = 1e6, 2

    before, generator = tensors(provider.get_modules()), torch.get_rng_state()
    np.testing.assert_array_equal(provider.evaluate(batch), provider.evaluate(noisy))
    assert not differences(before, tensors(provider.get_modules()))
    assert torch.equal(generator, torch.get_rng_state())
    for one, data in (provider, batch), (twin, noisy):
        torch.manual_seed(1), np.random.seed(1), one.update(data)
    assert differences(before, tensors(provider.get_modules()))
    assert not differences(tensors(twin.get_modules()), tensors(provider.get_modules()))


@pytest.mark.parametrize("index", [2, 3])
def test_a_memory_carries_an_episode_from_one_stretch_to_the_next(index):
    env = Anything(limit=12, end_chance=0)
    demos = random_demos(env, 2)
    provider = ready(every_provider(demos)[index], env.observation_space, env.action_space)
    batch, state = demos.sample_sequences(None, 2, rng=0), empty_states(provider, 2)

    def cut(low, high):
        return {field: array[:, low : high + (field == "obs")] for field, array in batch.items()}

    parts = [provider.evaluate(cut(*ends) | {"state": state}) for ends in ((0, 1), (1, 5), (5, 32))]
    np.testing.assert_allclose(np.concatenate(parts, axis=1), provider.evaluate(batch), atol=1e-4)
    assert not np.allclose(provider.evaluate(cut(5, 32)), parts[2], atol=1e-3)


@pytest.mark.parametrize("kind", [Curiosity, RND])
def test_what_is_familiar_pays_less(kind):
    provider = ready(kind(learning_rate=3e-3, hidden_size=32))
    known, new = batch_of([[0, 1, 2, 3, 0]], [[0, 1, 0, 1]]), batch_of([[4, 5, 6, 7, 4]], [[0, 1, 0, 1]])
    trained(provider, known, 100)
    assert 0 <= 20 * provider.evaluate(known).max() < provider.evaluate(new).min()


@pytest.mark.parametrize(("offset", "glitch"), [(0, 1e9), (1e6, 0)])
def test_neither_an_offset_nor_one_outlier_hides_small_differences(offset, glitch):
    standardize = Standardizer(ObservationSpec(spaces.Box(-np.inf, np.inf, (1,), np.float64)))
    rows = offset + np.random.default_rng(0).normal(0, 0.2, (9, 256, 1))
    rows[4, 7] += glitch
    for batch in rows:
        standardize(batch, learn=True)
    low, high = standardize(offset + np.array([[0], [0.01]]))[:, 0]
    assert high - low == pytest.approx(0.05, rel=0.2)


def test_curiosity_waits_for_an_update_is_capped_and_learns_the_action():
    batch = batch_of([[0, 1], [0, 2]], [[0], [1]])
    provider = ready(Curiosity(strength=1000, learning_rate=3e-3))
    assert not provider.evaluate(batch).any()
    assert provider.update(batch)["inverse_loss"] > 0.3
    assert provider.evaluate(batch).max() == pytest.approx(1e-3)
    assert trained(provider, batch, 30)["inverse_loss"] < 0.01
    provider.strength = 0
    assert np.isfinite(provider.evaluate(batch)).all()


def test_episodic_novelty_is_the_elliptical_bonus():
    rooms = np.random.default_rng(0).integers(8, size=150)  # longer than a chunk
    provider = ready(EpisodicNovelty())
    features = provider._module.inverse.features(torch.eye(8)).detach().double().numpy() / provider.hidden_size**0.5
    seen = features[rooms]
    ridge = novelty.RIDGE * np.eye(provider.hidden_size)
    wanted = [seen[t] @ np.linalg.inv(ridge + seen[:t].T @ seen[:t]) @ seen[t] for t in range(1, len(rooms))]
    rewards = provider.evaluate(batch_of([rooms], [np.zeros(149, int)]))[0]
    np.testing.assert_allclose(rewards, 0.1 * np.log1p(wanted), rtol=1e-3)


@pytest.mark.parametrize("options", [{}, {"use_vail": True}, {"use_actions": False}, {"gradient_penalty_weight": 0}])
def test_gail_prefers_the_expert_and_pays_the_policy_nothing_on_average(options):
    demos = demos_of(([0, 1, 2, 3], [1, 1, 1]), ([2, 3], [1]))
    provider = ready(GAIL(demos, learning_rate=3e-3, hidden_size=32, **options))
    policy = batch_of([[0, 0, 1, 0, 1, 2, 1, 2, 3]], [[0, 1, 0, 1, 1, 0, 1, 1]], terminated=True)
    statistics = trained(provider, policy, 150)
    rewards, like_expert = provider.evaluate(policy), policy["actions"] == 1
    assert rewards[like_expert].min() > rewards[~like_expert].max()
    assert abs(rewards.mean()) < 0.1 * rewards.std()
    assert statistics["expert_estimate"] > 0.5 > statistics["policy_estimate"]
    assert ("beta" in statistics) == ("use_vail" in options)


@pytest.mark.parametrize("expert_ends_sooner", [True, False])
def test_gail_pays_for_an_ending_only_if_the_expert_ends_more_often(expert_ends_sooner):
    lengths = (3, 20) if expert_ends_sooner else (20, 3)
    provider = ready(GAIL(demos_of(([0] * (lengths[0] + 1), [0] * lengths[0])), learning_rate=3e-3, hidden_size=32))
    policy = batch_of([[0] * (lengths[1] + 1)], [[0] * lengths[1]], terminated=True)
    trained(provider, policy, 100)
    alive, ending = provider.evaluate(policy)[0, -2:]
    assert (ending > 0 > alive) if expert_ends_sooner else (ending < 0 < alive)


def test_only_a_discriminator_with_memory_knows_what_the_cue_was():
    right, wrong = ([[1, 0, 0], [2, 0, 0]], [[0, 0], [0, 1]]), ([[1, 0, 0], [2, 0, 0]], [[0, 1], [0, 0]])
    policy, gaps = batch_of(right[0] + wrong[0], right[1] + wrong[1], terminated=True), {}
    for size in None, 16:
        provider = ready(
            GAIL(demos_of(*zip(*right, strict=True)), learning_rate=3e-3, memory_size=size, hidden_size=32)
        )
        trained(provider, policy, 120)
        answers = provider.evaluate(policy)[:, -1]
        gaps[size] = answers[:2].min() - answers[2:].max()
    assert gaps[None] <= 1e-6
    assert gaps[16] > 1


def test_the_gradient_penalty_limits_the_slope():
    gaps = []
    for weight in 0, 10:
        provider = ready(GAIL(demos_of(([0, 0], [1])), learning_rate=3e-3, gradient_penalty_weight=weight))
        trained(provider, batch_of([[0, 0]] * 16, [[0]] * 16, terminated=True), 60)
        gaps.append(np.diff(provider.evaluate(batch_of([[0, 0]] * 2, [[0], [1]], terminated=True))[:, 0])[0])
    assert gaps[0] > 5
    assert 1 < gaps[1] < 2  # the two one-hot actions lie 1.41 apart


def test_demonstrations_that_do_not_fit_are_refused_with_both_shapes():
    with pytest.raises(ValueError, match=r"shape \(3,\).*shape \(5,\)"):
        ready(GAIL(random_demos(Anything())), spaces.Box(-1, 1, (5,)), spaces.Discrete(3))
    with pytest.raises(ValueError, match="empty"):
        ready(GAIL(EpisodeBuffer()))
    with pytest.raises(FileNotFoundError):
        GAIL("nowhere.demo")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("strength", np.inf),
        ("strength", "1"),
        ("gamma", 1.5),
        ("learning_rate", -1),
        ("name", ""),
        ("name", "rew"),
        ("hidden_size", 0),
    ],
)
def test_bad_arguments_are_named(name, value):
    with pytest.raises(ValueError, match=name):
        Curiosity(**{name: value})


def test_a_subclass_can_be_rebuilt_from_its_config_with_no_effort():
    class Doubled(RewardProvider):
        def __init__(self, bonus, *args, power=2, **options):
            super().__init__(*args, **options)
            self.bonus = 2 * bonus  # not the argument any more

    provider = Doubled(3, 0.5, name="Mine")
    provider.gamma = 0.7
    assert provider.get_config() == {"bonus": 3, "strength": 0.5, "power": 2, "name": "Mine", "gamma": 0.7}
    assert provider.get_modules() == {}
    assert list(ready(Curiosity()).get_modules()) == ["Module:Curiosity"]

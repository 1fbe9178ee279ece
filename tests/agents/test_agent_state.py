import json

import numpy as np
import pytest

import recall_rl

OBSERVATIONS = np.random.default_rng(0).uniform(-1, 1, (12, 3, 3)).astype(np.float32)


def agents(core):
    options = {"core": core, "memory_size": 8, "n_envs": 1, "policy_kwargs": {"previous_action": core != "none"}}
    model = recall_rl.make("Pendulum-v1", seed=0, **options)
    return model.agent(), model.agent(), model.agent()


@pytest.mark.parametrize("core", ["lstm", "linear", "attention", "none"])
def test_the_memory_goes_through_json_into_another_agent(core):
    first, second, blank = agents(core)
    for obs in OBSERVATIONS[:6]:
        first.act(obs)
    state = first.state_dict()
    expected = [first.act(obs) for obs in OBSERVATIONS[6:]]  # which must not change `state`
    second.load_state_dict(json.loads(json.dumps({name: array.tolist() for name, array in state.items()})))
    np.testing.assert_array_equal([second.act(obs) for obs in OBSERVATIONS[6:]], expected)
    assert np.array_equal([blank.act(obs) for obs in OBSERVATIONS[6:]], expected) == (core == "none")


def test_a_fresh_memory_resets_and_a_wrong_one_is_refused():
    first, second, _ = agents("gru")
    second.act(OBSERVATIONS[0])
    size = second.state_dict()["memory"].shape[1]
    for state in {}, None, {"memory": np.zeros((1, size + 1))}, {"memory": np.full((1, size), np.nan)}:
        with pytest.raises(ValueError, match="memory|state_dict"):
            second.load_state_dict(state)
    second.load_state_dict(first.state_dict())
    np.testing.assert_array_equal(second.act(OBSERVATIONS[1, 0]), first.act(OBSERVATIONS[1, 0]))

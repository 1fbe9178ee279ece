import numpy as np
import pytest

from benchmarks.self_play_games import line_scores, train_on_lines


def is_solved(agent):
    deterministic, sampled = line_scores(agent)
    return deterministic > 0.99 and sampled > 0.8


@pytest.mark.parametrize(("swap_steps", "opponent_solves"), [(2_000, True), (4_000, False)])
def test_the_opponent_solves_simple_1d_only_after_a_swap(swap_steps, opponent_solves):
    model = train_on_lines(swap_steps, seed=0)
    league = model.env._league
    assert not is_solved(league.pool.snapshots[0].agent)  # the untrained model
    assert is_solved(model.agent())
    assert is_solved(league.opponent().snapshot.agent) == opponent_solves
    # What each team earned, with sampled actions, in the last games that were played.
    learner, opponent = (np.mean(returns[-30:]) for returns in model.env.get_attr("history")[0].values())
    assert learner > 0.8
    assert (opponent > 0.8) == opponent_solves

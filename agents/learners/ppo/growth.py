"""Rollouts that start short and grow.

Early on the gradient is clear, and frequent updates learn soonest. What is left to learn later is fainter than the
noise of a short rollout, which the epochs would then fit.
"""

ROLLOUTS_PER_SIZE = 100


def growth_at(done: int, total: int, first_size: int, most: int) -> int:
    """How many times `first_size` the rollout is that begins after `done` of `total` steps.

    It doubles up to `most`, and a run ends no later than it would without growing.
    """
    doubled = 1 << int(1 + done // (ROLLOUTS_PER_SIZE * first_size)).bit_length() - 1
    return int(max(1, min(doubled, most, -(-(total - done) // first_size))))  # `learn` takes a total such as 1e6


def largest_growth(total: int, first_size: int, most: int) -> int:
    """How far a run of `total` steps gets."""
    doublings = (ROLLOUTS_PER_SIZE * first_size * (2**count - 1) for count in range(int(most).bit_length() + 1))
    return max(growth_at(done, total, first_size, most) for done in doublings)


def count_rollouts(total: int, first_size: int, most: int) -> int:
    done = count = 0
    while done < total and (growth := growth_at(done, total, first_size, most)) < most:
        done, count = done + growth * first_size, count + 1
    return count + max(0, -(-(total - done) // (most * first_size)))

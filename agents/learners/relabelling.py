"""Reward providers for a learner that rereads its whole replay now and then."""

import numpy as np

from recall_rl.agents.learners.guidance import GuidedSettings
from recall_rl.agents.learners.protocol import Context
from recall_rl.base.arrays import Rows, map_arrays
from recall_rl.base.spaces.actions import ActionSpec
from recall_rl.wrappers.rewards.provider import empty_states, traits_of
from recall_rl.wrappers.rewards.training import EPISODES_AVERAGED, MINIBATCH_STEPS, Report, context_of, learns, score

WINDOW, SCORED_AT_ONCE = 32, 4096  # steps


def relabelled(settings: GuidedSettings, context: Context, rows: dict[str, Rows], updates: int) -> np.ndarray:
    """Each row's whole reward, once every provider has taken `updates` gradient steps on the rows.

    They lie episode after episode. Each has a raw "obs", and the "actions" (squashed), raw "rewards", "terminated"
    and "truncated" of the step that led to it. One that is an episode's "first" had no such step.
    """
    spec, first, report = ActionSpec(context.action_space, squashed=True), rows["first"], Report()
    (heads,), episodes, index = first.nonzero(), first.cumsum() - 1, np.arange(len(first))
    origins, lasts = heads[episodes], np.append(heads[1:], len(first))[episodes] - 1
    steps = {name: rows[name] for name in ("rewards", "terminated", "truncated")}
    steps |= {"actions": spec.to_arrays(rows["actions"]), "done": rows["terminated"] | rows["truncated"]}
    total = (settings.extrinsic_strength * rows["rewards"] * ~first).astype(np.float32)

    def read(starts: np.ndarray, before: int, after: int) -> tuple[dict[str, Rows], np.ndarray]:
        """A provider's batch around these rows, and the row that each of its steps leads to."""
        low, high = np.maximum(starts - before, origins[starts]), np.minimum(starts + after, lasts[starts])
        seen = np.minimum(low[:, None] + np.arange((high - low).max() + 1), high[:, None])
        batch = {name: map_arrays(lambda column: column[seen[:, 1:]], arrays) for name, arrays in steps.items()}
        return batch | {"obs": map_arrays(lambda obs: obs[seen], rows["obs"]), "mask": np.diff(seen) > 0}, seen[:, 1:]

    for provider in settings.reward_providers or () if len(heads) < len(first) else ():
        before, bonus = context_of(provider), np.zeros_like(total)
        length = max(WINDOW, before)
        (starts,) = (((index - origins) % length == 0) & (index < lasts)).nonzero()
        count = -(-MINIBATCH_STEPS * len(starts) // (len(first) - len(heads)))
        for _ in range(updates * learns(provider)):
            report.update(provider, read(np.random.choice(starts, count), before, length)[0])
        for part in np.array_split(starts, min(len(starts), -(-len(starts) * length // SCORED_AT_ONCE))):
            batch, reached = read(part, before, length)
            is_own = batch["mask"] & (reached > part[:, None])
            scores = score(provider, batch, empty_states(provider, len(part)))
            bonus[reached[is_own]] = provider.strength * scores[is_own]
        report.add_returns(provider.name, np.add.reduceat(bonus, heads)[-EPISODES_AVERAGED:])
        total += (bonus - traits_of(provider).is_centred * bonus[~first].mean()) * ~first
    report.write(context.logger)
    return total

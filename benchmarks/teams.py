"""What teams and curricula learn with `make`'s defaults, each beside its control.

python -m benchmarks.teams controls --seeds 1 2 3
python -m benchmarks.teams spread --seeds 1 2 3 [--twin]
"""

import argparse
import time

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback

import recall_rl
from benchmarks.spread_twin import SpreadTwin, check_against
from benchmarks.team_games import TIGHTROPE_LESSONS, Passwords, Sacrifice, Tightrope, Weather, play_team

# Each game's steps, and what its control changes in `Team` and in `make`.
CONTROLS = {
    Passwords: (30_000, {}, {"core": "none"}),
    Weather: (40_000, {}, {"policy_kwargs": {"privileged_size": 0}}),
    Sacrifice: (10_000, {"credit_after_death": False}, {}),
}
TIGHTROPE_STEPS, SPREAD_STEPS = 20_000, 6_000_000


def controls(seeds, names):
    for game, (steps, team, settings) in CONTROLS.items():
        for label, own, others in [("default", {}, {}), ("control", team, settings)] * (game.__name__ in names):
            models = (recall_rl.make(recall_rl.Team(game, **own), seed=seed, **others).learn(steps) for seed in seeds)
            print(
                game.__name__, steps, label, [round(play_team(one.agent, game(), 200), 2) for one in models], flush=True
            )
    for label, parameters in [("curriculum", TIGHTROPE_LESSONS), ("control", None)] * ("Tightrope" in names):
        models = (recall_rl.make(Tightrope, seed=seed, env_parameters=parameters) for seed in seeds)
        scores = [float(recall_rl.evaluate(one.learn(TIGHTROPE_STEPS), Tightrope(), 100)[0]) for one in models]
        print("Tightrope", TIGHTROPE_STEPS, label, scores, flush=True)


class StopAt(BaseCallback):
    """Reports the training's mean return, and stops it once that is good enough."""

    _needs_locals = False

    def __init__(self, enough, limit):
        super().__init__()
        self.enough, self.limit, self.returns, self.due, self.goes_on = enough, limit, [], 0, True

    def _on_step(self):
        return self.goes_on

    def _on_rollout_end(self):
        self.returns += [episode["r"] for episode in self.model.ep_info_buffer]
        if self.model.num_timesteps >= self.due + 100_000:
            mean, self.returns, self.due = np.mean(self.returns), [], self.model.num_timesteps
            print(f"  {self.due:,} steps, {time.process_time():.0f} CPU seconds: {mean:.1f}", flush=True)
            self.goes_on = mean < self.enough and self.due < self.limit


def spread(seeds, is_twin, enough, limit):
    """The score is always that of mpe2's own game."""
    from mpe2.simple_spread_v4 import parallel_env

    if is_twin:
        check_against(parallel_env())
    for seed in seeds:
        model = recall_rl.make(recall_rl.Team(SpreadTwin if is_twin else parallel_env), seed=seed)
        model.learn(SPREAD_STEPS, StopAt(enough, limit))
        score = play_team(model.agent, parallel_env(), 500)
        print(f"simple_spread_v4, seed {seed}: {score:.2f} after {model.num_timesteps:,} steps", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["controls", "spread"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--games", nargs="+", default=[*(game.__name__ for game in CONTROLS), "Tightrope"])
    parser.add_argument("--twin", action="store_true", help="train on a faster copy of the rules, checked against mpe2")
    parser.add_argument("--enough", type=float, default=0, help="stop once the training's mean return is above this")
    parser.add_argument("--limit", type=int, default=SPREAD_STEPS, help="stop after these steps")
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.what == "controls":
        controls(options.seeds, options.games)
    else:
        spread(options.seeds, options.twin, options.enough, options.limit)


if __name__ == "__main__":
    main()

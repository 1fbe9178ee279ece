"""What `diagnose` says of healthy runs with the default settings: it should find nothing, and judge the memory rightly.

python benchmarks/diagnosis.py [--seed 0] [--tasks CartPole-v1 ...]
"""

import argparse
import time
from pathlib import Path

import recall_rl
from recall_rl.runs.console.output import number

# The task, its steps, further arguments, and how many steps back lies what it needs.
RUNS = [
    ("Memory1D-v0", 3_000, {}, "1 or 2"),
    ("Simple1D-v0", 1_500, {"env_kwargs": {"discrete": False}}, "0"),
    ("Blackjack-v1", 30_000, {}, "0"),
    ("FrozenLake-v1", 60_000, {}, "0"),
    ("MemoryCue-v0", 50_000, {"env_kwargs": {"length": 20, "distractors": 2}}, "19"),
    ("recall/Bandit-v0", 50_000, {}, "1 or more"),
    ("popgym-RepeatPreviousEasy-v0", 60_000, {}, "3"),
    ("popgym-RepeatFirstEasy-v0", 60_000, {}, "up to 50"),
    ("popgym-PositionOnlyCartPoleEasy-v0", 60_000, {}, "1"),
    ("CartPole-v1", 60_000, {}, "0"),
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tasks", nargs="+", default=[run[0] for run in RUNS])
    parser.add_argument("--seconds", type=float, default=40, help="raise it on a busy machine")
    parser.add_argument("--out", type=Path, default=Path("runs/diagnosis"), help="finished runs are not trained again")
    options = parser.parse_args()
    print("| Task | Steps | Random | Score | Findings | Wiped | Swapped | Steps back: true, found | CPU s |")
    print("|---" * 9 + "|")
    for task, steps, arguments, distance in (run for run in RUNS if run[0] in options.tasks):
        out = options.out / f"{task}-{options.seed}"
        if not (out / "model.zip").exists():
            recall_rl.train(task, steps=steps, out=out, seed=options.seed, eval_episodes=0, verbose=0, **arguments)
        began = time.process_time()
        found = recall_rl.diagnose(out, seconds=options.seconds)
        memory, scores = found.memory, found.scores
        cells = [task, f"{steps:,}", number(scores["random"]), number(max(scores["deterministic"], scores["sampled"]))]
        cells += [", ".join(finding.code for finding in found.findings) or "None"]
        cells += [number(memory.evidence[name]) if memory.evidence else "" for name in ("wiped", "swapped")]
        cells += [f"{distance}, {'unclear' if memory.uses_memory is None else memory.steps_back or 0}"]
        print(f"| {' | '.join(cells)} | {time.process_time() - began:.0f} |", flush=True)


if __name__ == "__main__":
    main()

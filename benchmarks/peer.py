"""Time `learn()` beside a recurrent PPO that lives in another environment: alternating, on one core.

python benchmarks/peer.py --peer "PYTHON run.py" [--workloads zoo wide] [--rounds 9]

The contract. The command is started once per workload of speed.py, with the workload's name as its last argument.
It compiles, then prints one line of JSON, such as {"compile_seconds": 20.5, "parameters": 42819}. For each line that
it then reads on stdin, it trains a fresh network and prints {"steps": 2048, "seconds": 0.5, "gradient_steps": 160}.
It exits when stdin closes. The counts are checked against ours. Each side's first training is a warm-up, not counted.

The peer that we time is github.com/luchris429/popjaxrl at 12e5d42, on JAX 0.10.2 (CPU), Flax 0.12.8, Optax 0.2.9,
Distrax 0.1.9 and gymnax 0.0.9. None of its code is here. A copy of its `algorithms/ppo_gru.py` was changed as follows:

- Two of Flax's `OptimizedLSTMCell`, actor and critic, read the observation of its `StatelessCartPoleEasy` directly.
  The heads are the workload's, with tanh. Hyperparameters and the unclipped value loss are SB3's defaults.
- A whole training, environment included, is one compiled program. Initialisation is a second one and is not timed,
  just as building our model is not.
- CPU affinity holds it to one core. XLA_FLAGS is "--xla_cpu_prefer_vector_width=512", for full-width AVX-512 loops.

What still differs: its environment is compiled, while ours is stepped in Python; its minibatches are whole rollouts
of some environments; it treats the time limit as a true ending; it keeps no training statistics but the mean return;
and its LSTMs have Flax's initialisation and one bias where torch's have two.
"""

import argparse
import json
import os
import shlex
import statistics
import subprocess
import sys

from speed import WORKLOADS, build, steps_per_second  # sets one thread before torch loads


def expected_counts(workload):
    """What the peer has to report if it does the same work as we do."""
    _, _, _, batch_size, n_epochs, _, _, steps = WORKLOADS[workload]
    weights = build("recall", workload, 0).policy.named_parameters()
    return {
        "parameters": sum(weight.numel() for name, weight in weights if "bias_hh" not in name),
        "steps": steps,
        "gradient_steps": steps // batch_size * n_epochs,
    }


def read_answer(peer, timing, counts, expected):
    line = peer.stdout.readline()
    if not line:
        sys.exit(f"The peer ended without answering: {shlex.join(peer.args)}")
    try:
        answer = {name: float(json.loads(line)[name]) for name in (timing, *counts)}
    except (ValueError, KeyError, TypeError):
        sys.exit(f"Expected a line of JSON with {', '.join((timing, *counts))}, but the peer printed {line!r}")
    for name in counts:
        if answer[name] != expected[name]:
            sys.exit(f"The peer's workload differs from ours: {name} is {answer[name]:,.0f}, not {expected[name]:,}")
    return answer[timing]


def compare(command, workload, n_rounds):
    """The peer's seconds to compile, and each round's steps per second: its own, ours, and ours in bfloat16."""
    expected, rounds = expected_counts(workload), []
    with subprocess.Popen([*command, workload], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:
        compile_seconds = read_answer(peer, "compile_seconds", ["parameters"], expected)
        for seed in range(1 + n_rounds):
            print(file=peer.stdin, flush=True)
            seconds = read_answer(peer, "seconds", ["steps", "gradient_steps"], expected)
            ours = (steps_per_second("recall", workload, seed, bfloat16=flag) for flag in (False, True))
            rounds.append((expected["steps"] / seconds, *ours))
    return compile_seconds, rounds[1:]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer", required=True, type=shlex.split, metavar="COMMAND")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["default", "zoo", "wide"])
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if hasattr(os, "sched_setaffinity"):  # Linux only. The peer inherits it, so both sides run on the same core.
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})

    print("| Workload | Peer, steps/s | Recall, steps/s | Ratio of medians | Range | In bfloat16 | Peer's compile, s |")
    print("|---" * 7 + "|", flush=True)
    for workload in options.workloads:
        compile_seconds, rounds = compare(options.peer, workload, options.rounds)
        theirs, ours, narrow = map(statistics.median, zip(*rounds, strict=True))
        ratios = [second / first for first, second, _ in rounds]
        print(
            f"| {workload} | {theirs:,.0f} | {ours:,.0f} | {ours / theirs:.2f}× "
            f"| {min(ratios):.2f}–{max(ratios):.2f} | {narrow / theirs:.2f}× | {compile_seconds:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()

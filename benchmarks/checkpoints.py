"""Time saving and loading beside sb3-contrib: alternating, one thread, in CPU time and without the disk sync.

python benchmarks/checkpoints.py [--rounds 15]
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

os.environ["OMP_NUM_THREADS"] = "1"

import sb3_contrib

import recall_rl

PEERS = {"sb3-contrib": sb3_contrib.RecurrentPPO, "recall": recall_rl.RecurrentPPO}
# LSTM widths. A file holds the weights and Adam's two moments.
SIZES = {"10 MB file": 312, "10 MB of weights": 550}


def seconds(function, *arguments):
    start = time.process_time()
    function(*arguments)
    return time.process_time() - start


def compare(label, width, folder, rounds):
    settings = {"n_steps": 8, "batch_size": 8, "n_epochs": 1, "seed": 0, "device": "cpu"}
    models = {
        peer: algorithm("MlpLstmPolicy", "Memory1D-v0", policy_kwargs={"lstm_hidden_size": width}, **settings).learn(8)
        for peer, algorithm in PEERS.items()
    }
    times = {(action, peer): [] for action in ("save", "load") for peer in PEERS}
    for _ in range(rounds):
        for peer, model in models.items():
            times["save", peer].append(seconds(model.save, folder / f"{peer}.zip"))
            times["load", peer].append(seconds(model.load, folder / f"{peer}.zip", None, "cpu"))
    size = (folder / "recall.zip").stat().st_size / 1e6
    for action in "save", "load":
        theirs, ours = (1e3 * statistics.median(times[action, peer]) for peer in PEERS)
        print(
            f"{label} ({size:.1f} MB) {action}: sb3-contrib {theirs:.1f} ms, Recall {ours:.1f} ms, {ours / theirs:.2f}×"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder, mock.patch("os.fsync"):
        for label, width in SIZES.items():
            compare(label, width, Path(folder), rounds)


if __name__ == "__main__":
    main()

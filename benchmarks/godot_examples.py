"""Train the Godot RL Agents example games with nothing set, and play each export inside its game with no Python.

git clone https://github.com/edbeeching/godot_rl_agents_examples
python benchmarks/godot_examples.py godot_rl_agents_examples [--games BallChase] [--algos ppo] [--seeds 0 1 2]

The games are copied, so the clone stays as it is. Each result is printed as a line of CSV when it is ready.
"""

import argparse
import itertools
import json
import os
import re
import shutil
import socket
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

import recall_rl

GAMES = {
    "SimpleMemoryTest": "TestExamples/SimpleMemoryTest",
    "CrossTheRoad": "CrossTheRoad/Completed",
    "BallChase": "BallChase",
}
STEPS = {"ppo": 100_000, "predictive": 10_000}
DECISIONS = 200  # for which each of a game's agents is scored
SCORER = """extends "res://recall_sync.gd"

var score := {"reward": 0.0, "episodes": 0, "decisions": 0}
var _decisions := 0


func _inference_process():
	for agent in agents_inference:
		if _decisions > 1:  # BallChase pays about 90 for its first step, whatever the action
			score.reward += agent.get_reward()
			score.episodes += int(agent.get_done())
			score.decisions += 1
		agent.zero_reward()
	_decisions += 1
	if _decisions == int(args["decisions"]) + 2:
		print("SCORE ", JSON.stringify(score))
		get_tree().quit()
	super()


func _ask_policy(agent, observation):
	if args["play"] != "random":
		return super(agent, observation)
	var action := {}
	var space: Dictionary = agent.get_action_space()
	for key in space:
		action[key] = randi() % int(space[key].size)
		if space[key].action_type == "continuous":
			action[key] = range(space[key].size).map(func(_index): return randf_range(-1, 1))
	return action
"""


def score_in_game(command, project, play):
    """In a copy of the main scene, whose Sync node has another script: the one step that a user takes."""
    (project / "scorer.gd").write_text(SCORER)
    main_scene = re.search(r'main_scene="res://(.*)"', (project / "project.godot").read_text("utf-8"))[1]
    stock = r'(uid="[^"]*" )?path="res://addons/godot_rl_agents/sync.gd"'
    scene = re.sub(stock, 'path="res://scorer.gd"', (project / main_scene).read_text("utf-8"))
    (project / "scored.tscn").write_text(re.sub(r' uid="[^"]*"', "", scene, count=1), "utf-8")
    flags = ["--headless", "--fixed-fps", "60", "--env_seed=1000", f"--decisions={DECISIONS}", f"--play={play}"]
    with socket.socket() as deaf:  # the game looks for a trainer first, and must not find some other run's
        deaf.bind(("127.0.0.1", 0))
        flags += [f"--port={deaf.getsockname()[1]}", "scored.tscn"]
        result = subprocess.run([*command, *flags], capture_output=True, text=True, timeout=1200, check=True)
    if "SCRIPT ERROR" in result.stderr:
        raise RuntimeError(result.stderr[:2000])
    score = json.loads(re.search(r"SCORE (.*)", result.stdout)[1])
    rate = 100 * score["reward"] / score["decisions"]
    return f"{score['episodes']},{score['reward'] / max(score['episodes'], 1):.2f},{rate:.1f}"


def train(command, algo, seed):
    """The model, and the CPU seconds that Python and the game took together."""
    began = sum(os.times()[:4])
    with closing(recall_rl.GodotVecEnv(command, seed=seed)) as env:
        model = recall_rl.make(env, algo, seed=seed).learn(STEPS[algo])
    return model, sum(os.times()[:4]) - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("examples", type=Path)
    parser.add_argument("--games", nargs="+", default=list(GAMES), choices=GAMES)
    parser.add_argument("--algos", nargs="+", default=list(STEPS), choices=STEPS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--godot", default="build/godot/godot")
    options = parser.parse_args()
    print("game,algo,seed,steps,cpu_seconds,episodes,return,reward_per_100_steps")
    for game in options.games:
        with tempfile.TemporaryDirectory() as work:
            project = shutil.copytree(options.examples / "examples" / GAMES[game], Path(work, game))
            command = [options.godot, "--path", str(project)]
            recall_rl.GodotVecEnv(command).close()  # this imports the project, which is then no part of a run's time
            for algo, seed in itertools.product(options.algos, options.seeds):
                model, seconds = train(command, algo, seed)
                model.export(project / "policy.gd", target="gdscript")
                score = score_in_game(command, project, "policy")
                print(f"{game},{algo},{seed},{model.num_timesteps},{seconds:.0f},{score}", flush=True)
            print(f"{game},random,,,,{score_in_game(command, project, 'random')}", flush=True)


if __name__ == "__main__":
    main()

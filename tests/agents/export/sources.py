"""Play a source file where its users would: in Python without Recall, compiled as C, and in Godot.

A player takes steps, each a dict of "obs", "masks", "starts" and optionally "seed", and returns a row of numbers for
each. From a step with a seed on, it plays as that step's "way" says: "sample" by default, "likeliest", or "act", which
leaves it to the file, as at the start.
"""

import json
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
from gymnasium import spaces

from tests.envs.godot.engine import GODOT, needs_godot, printed_by

CC = shutil.which("cc")
needs_cc = pytest.mark.skipif(not CC, reason="There is no C compiler named cc.")
TARGETS = ["python", pytest.param("c", marks=needs_cc), pytest.param("gdscript", marks=needs_godot)]
SUFFIXES = {"python": ".py", "c": ".h", "gdscript": ".gd"}

_PYTHON = """
import pickle, runpy, sys
for name in "recall_rl", "torch", "gymnasium", "onnxruntime":
    sys.modules[name] = None
Policy, actions = runpy.run_path(sys.argv[1])["Policy"], []
policy, told = Policy(), []
for step in pickle.load(sys.stdin.buffer):
    if "seed" in step:
        policy, told = Policy(step["seed"]), [[], [False], [True]][step["way"]]
    if step["starts"]:
        policy.reset()
    actions.append(policy.act(step["obs"], step["masks"], *told))
pickle.dump(actions, sys.stdout.buffer)
"""
_C = """
#include <stdio.h>
#include "policy.h"
int main(void) {
    static float obs[POLICY_OBSERVATION_SIZE], masks[POLICY_MASK_SIZE + 1], action[POLICY_ACTION_SIZE];
    int starts, seed, mask_count, asked, way = 0;
    policy_state s;
    policy_reset(&s);
    while (scanf("%d %d %d %d", &starts, &seed, &asked, &mask_count) == 4) {
        for (int i = 0; i < POLICY_OBSERVATION_SIZE; i++) if (scanf("%f", obs + i) != 1) return 1;
        for (int i = 0; i < mask_count; i++) if (scanf("%f", masks + i) != 1) return 1;
        if (seed >= 0) policy_seed(&s, seed), way = asked;
        if (starts) policy_reset(&s);
        (way == 2 ? policy_likeliest : way ? policy_sample : policy_act)(&s, obs, mask_count ? masks : NULL, action);
        for (int i = 0; i < POLICY_ACTION_SIZE; i++) printf("%.9g ", action[i]);
        puts("");
    }
    return 0;
}
"""
_GDSCRIPT = """extends SceneTree
func _init():
	var policy = load("res://policy.gd").new()
	var told := []
	for step in JSON.parse_string(FileAccess.get_file_as_string("res://steps.json")):
		if step.has("seed"):
			policy.rng.seed = step["seed"]
			told = [[], [false], [true]][int(step["way"])]
		if step["starts"]:
			policy.reset()
		print("ACTION ", JSON.stringify(policy.callv("act", [step["obs"], step["masks"]] + told)))
	quit()
"""


def flat(value, space=None):
    """A member of `space` as a list of numbers, in the space's order."""
    if isinstance(space, spaces.Dict):
        return [number for key, part in space.items() for number in flat(value[key], part)]
    if isinstance(space, spaces.Tuple):
        return [number for one, part in zip(value, space, strict=True) for number in flat(one, part)]
    return np.ravel(value).astype(float).tolist()


def play(path, env, steps):
    steps = [step | {"way": ["act", "sample", "likeliest"].index(step.get("way", "sample"))} for step in steps]
    if path.suffix == ".py":
        actions = pickle.loads(_run([sys.executable, "-I", "-W", "error", "-c", _PYTHON, path], pickle.dumps(steps)))
        assert all(env.action_space.contains(action) for action in actions)
        return np.array([flat(action, env.action_space) for action in actions])
    steps = [
        step | {"obs": flat(step["obs"], env.observation_space), "masks": flat(np.hstack(step["masks"] or [[]]))}
        for step in steps
    ]
    return np.array((_in_c if path.suffix == ".h" else _in_godot)(path.parent, steps), float)


def _in_c(folder, steps):
    (folder / "main.c").write_text(_C)
    strict = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]
    _run([CC, *strict, folder / "main.c", "-o", folder / "main", "-lm"])
    rows = (
        [int(one["starts"]), one.get("seed", -1), one["way"], len(one["masks"]), *one["obs"], *one["masks"]]
        for one in steps
    )
    printed = _run([folder / "main"], " ".join(str(number) for row in rows for number in row).encode())
    return [line.split() for line in printed.decode().splitlines()]


def _in_godot(folder, steps):
    (folder / "main.gd").write_text(_GDSCRIPT)
    (folder / "steps.json").write_text(json.dumps(steps))
    return printed_by([GODOT, "--path", str(folder), "--script", "main.gd"], "ACTION ")


def _run(command, given=b""):
    result = subprocess.run(command, input=given, capture_output=True, timeout=120, check=False)
    assert result.returncode == 0, result.stderr.decode()[:2000]
    return result.stdout


def assert_plays_as_the_model(model, env, target, folder, steps=20):
    model.export(path := folder / f"policy{SUFFIXES[target]}", target=target)
    agent, (obs, _), starts, recorded, wanted = model.agent(), env.reset(seed=0), True, [], []
    for _ in range(steps):
        masks = env.action_masks() if hasattr(env, "action_masks") else None
        recorded.append({"obs": obs, "masks": masks, "starts": starts})
        wanted.append(flat(action := agent.act(obs, masks), env.action_space))
        obs, _, terminated, truncated, _ = env.step(action)
        if starts := bool(terminated or truncated):
            obs, _ = env.reset()
            agent.reset()
    assert sum(step["starts"] for step in recorded) > 1
    np.testing.assert_allclose(play(path, env, recorded), wanted, rtol=1e-3, atol=1e-4)

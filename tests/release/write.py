"""Store the cases with the installed release: python -m tests.release.write VERSION

Run it once for each release, with that release's own Python. Its folder must never be written again.
A case that an earlier folder holds in the same form may be deleted from it.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

import recall_rl
from tests.release import cases
from tests.release.cases import STEPS


class SaveInStep(BaseCallback):
    def __init__(self, path):
        super().__init__()
        self.path = path

    def _on_step(self):
        if self.num_timesteps == 42:
            save(self.model, self.path)
        return True


def save(model, path):
    recall_rl.save(model, path, include=["replay_buffer"] if hasattr(model, "replay_buffer") else [])


def command(*words):
    program = "import sys; from recall_rl.cli import main; sys.exit(main())"
    subprocess.run([sys.executable, "-c", program, *map(str, words)], check=True)


def write_models(folder, scratch):
    for name, (build, _) in cases.MODELS.items():
        model = build(cases.envs_of(name)).learn(STEPS)
        save(model, folder / f"{name}.zip")
        if name in cases.POLICIES:
            model.policy.save(folder / f"{name}.policy")
        if name in cases.EXPORTS:
            model.export(folder / f"{name}.onnx")
    for name, (build, _) in cases.STOCK.items():
        save(build(cases.envs_of(name)).learn(384), folder / f"{name}.zip")  # long enough for the providers to learn
    cases.episodes("dict").save(folder / "episodes")
    for name, source in cases.DURING_LEARN.items():
        model = cases.MODELS[source][0](cases.envs_of(name))
        if name == "by_callback":
            model.learn(2 * STEPS, recall_rl.CheckpointCallback(20, scratch))
            shutil.copy(scratch / "rl_model_64_steps.zip", folder / f"{name}.zip")
        else:
            model.learn(STEPS, SaveInStep(folder / f"{name}.zip"))


def write_plugged_in(folder):
    expected = {}
    for name, (build, _) in cases.PLUGGED_IN.items():
        model = build(cases.envs_of(name)).learn(STEPS)
        model.save(folder / f"{name}.zip")
        expected[name] = cases.actions_of(recall_rl.Agent.load(folder / f"{name}.zip"), name)
        if hasattr(model, "replay_buffer"):
            model.save_replay_buffer(folder / f"{name}.pkl")
    return expected


def main(version):
    folder, expected, later = Path(__file__).with_name(version), {}, {}
    folder.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        write_models(folder, Path(scratch))
    for name in *cases.MODELS, *cases.DURING_LEARN, *cases.STOCK:
        model = recall_rl.load(folder / f"{name}.zip", cases.envs_of(name))
        expected[name] = cases.actions_of(recall_rl.Agent.load(folder / f"{name}.zip"), name)
        expected[f"{name}.sizes"] = cases.sizes_of(model)
        if name in cases.STOCK:
            continue
        if name in cases.POLICIES:
            expected[f"{name}.policy"] = cases.predictions_of(model.policy, name)
        later[name] = cases.weights_of(model.learn(STEPS, reset_num_timesteps=False))
    expected |= write_plugged_in(folder)
    for name, flags in cases.RUNS.items():
        command("train", *flags, "--steps", STEPS, "--seed", 0, "--out", folder / name)
        for path in (folder / name).rglob("*"):
            if path.is_file() and path.name not in ("config.yaml", "model.zip", "progress.csv", "run.json"):
                path.unlink()
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")
    np.savez_compressed(folder / "later_weights.npz", **{name: np.float32(one) for name, one in later.items()})


if __name__ == "__main__":
    main(sys.argv[1])

import os
import re
import shlex
import struct
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image
from tensorboardX.proto.event_pb2 import Event

import recall_rl
from recall_rl.cli import main
from recall_rl.runs.envs.factories import gym_factory
from recall_rl.runs.files.folder import RunFolder
from recall_rl.runs.files.progress import MEAN_RETURN, STEPS, read_progress
from tests.envs.godot import stand_in
from tests.toolkit.cli.commands import ROOT, TINY, error_of, is_same_run, started, succeed, weights_of


def test_the_demo_learns_and_reports(demo):
    run, printed = RunFolder(demo[0]), demo[1]
    assert float(re.search(r"Score: (\S+) mean return over 100 episodes", printed)[1]) > 0.99
    assert re.search(r"steps/s \| 0:\d\d:\d\d left \| return of the last 40 episodes: min \S+, mean \S+, max", printed)
    assert "\x1b" not in printed
    assert "\r" not in printed
    assert re.findall(r"Checkpoint: (.*)", printed) == [str(path) for path in reversed(run.saved_checkpoints())]
    assert recall_rl.load(run.model).num_timesteps >= run.read_config()["steps"]
    assert len(Image.open(run.curve).getcolors(2**16)) > 10

    data, logged = next(run.tensorboard.iterdir()).read_bytes(), {}
    while data:  # a length, its checksum, an event, its checksum
        (size,) = struct.unpack_from("<Q", data)
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        logged |= {(event.step, value.tag): value.simple_value for value in event.summary.value}
    rows = {row[STEPS]: row[MEAN_RETURN] for row in read_progress(run.progress) if MEAN_RETURN in row}
    assert len(rows) >= 10
    assert {step: value for (step, tag), value in logged.items() if tag == MEAN_RETURN} == pytest.approx(rows)


@pytest.mark.skipif(os.name == "nt", reason="needs a pseudo-terminal")
def test_a_terminal_gets_a_bar(monkeypatch):
    import pty
    import threading

    ours, theirs = pty.openpty()
    seen = []

    def read():
        while b"Score" not in b"".join(seen):
            seen.append(os.read(ours, 4096))

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    monkeypatch.setenv("TERM", "xterm")
    with open(theirs, "w", encoding="utf-8") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", terminal)
        assert main(["train", "Memory1D-v0", *TINY, "--steps", "640"]) == 0
        reader.join(60)
    os.close(ours)
    shown = b"".join(seen).decode()
    for part in "━━━", "100%", "640/640 steps", "left", "episodes: min", "Checkpoint: ":
        assert part in shown


def test_help_imports_nothing_heavy():
    with started("--help", variables={"PYTHONPROFILEIMPORTTIME": "1"}) as process:
        printed = process.communicate()[0]
    assert process.returncode == 0
    assert "sweep" in printed
    imported = set(re.findall(r"(?m)^import time:.*\| +(\S+)$", printed))
    assert "typer" in imported
    assert not imported & {"torch", "numba", "matplotlib", "stable_baselines3", "ray", "pydantic"}


def test_the_resolved_config_reproduces_the_run_whatever_the_preset_becomes(monkeypatch):
    # With no seed.
    words = "MemoryCue-v0", "--env-arg", "length=4", "--steps", "6e2", "--rnd", 0.1, "--set", "previous_reward=true"
    succeed("train", *words, "--set", "n_envs=2", "--set", "learning_rate={start: 1e-2, end: 0}", "--out", "first")
    read_preset = recall_rl.builder.read_preset
    changes = {
        "vf_coef": 9,
        "n_epochs": 1,
        "target_kl": 1e-9,
        "policy_kwargs": {"core": "linear", "previous_action": False, "activation_fn": "ELU", "slots": True},
    }
    monkeypatch.setattr(recall_rl.builder, "read_preset", lambda *arguments: read_preset(*arguments) | changes)
    succeed("train", "--config", "first/config.yaml", "--out", "second")
    assert is_same_run("first", "second")
    assert Path("first/config.yaml").read_text() == Path("second/config.yaml").read_text()
    succeed("train", "--config", "first/config.yaml", "--seed", 100_000, "--out", "third")
    assert not is_same_run("first", "third")


def test_settings_reach_the_model(demo):
    succeed("record", demo[0], "--episodes", 3, "--out", "demos")
    flags = "--curiosity", 0.1, "--rnd", 0.2, "--novelty", 0.3, "--gail", 0.4, "--cloning", 0.5, "--demos", "demos"
    settings = "--set", "policy_kwargs.activation_fn=relu", "--set", "reward_providers.gail.use_vail=true"
    succeed("train", "Memory1D-v0", *TINY, *flags, *settings, "--steps", 64, "--env-arg", "step_size=0.5")
    model = recall_rl.load("runs/Memory1D-v0/model.zip")
    strengths = {type(provider).__name__: provider.strength for provider in model.reward_providers}
    assert strengths == {"Curiosity": 0.1, "RND": 0.2, "EpisodicNovelty": 0.3, "GAIL": 0.4}
    assert (model.cloning.strength, model.reward_providers[-1].use_vail) == (0.5, True)
    assert (model.policy.core, model.policy.activation_fn, model.n_envs) == ("gru", torch.nn.ReLU, 2)
    assert min(episode["l"] for episode in model.ep_info_buffer) == 2


def test_an_ml_agents_file_keeps_its_meanings():
    result = succeed(
        "train", "Memory1D-v0", "--config", ROOT / "examples/configs/ml_agents.yaml", "--steps", 512, "--out", "a"
    )
    assert "notice: time_horizon has no effect" in result.err
    model = recall_rl.load("a/model.zip")
    assert (model.policy.memory_size, model.n_steps * model.n_envs, model.batch_size) == (32, 256, 64)
    rows = read_progress(Path("a/progress.csv"))
    assert [row["train/learning_rate"] for row in rows] == pytest.approx([1.5e-3, 1e-10])
    assert [row["train/ent_coef"] for row in rows] == pytest.approx([0.000505, 1e-5])
    assert [row["train/clip_range"] for row in rows] == pytest.approx([0.15, 0.1])

    Path("sac.yaml").write_text("default: {trainer: sac, train_interval: 10, batch_size: 8, hidden_units: 8}")
    succeed("train", "Memory1D-v0", "--config", "sac.yaml", "--set", "n_envs=4", "--steps", 200, "--out", "b")
    assert recall_rl.load("b/model.zip")._n_updates == 20


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/configs/*.yaml")), ids=lambda path: path.stem)
def test_example_configs_train(path):
    words = shlex.split(re.search(r"# recall (.*) --config", path.read_text())[1])
    assert "Score: " in succeed(*words, "--config", path, "--steps", 128, "--set", "eval_episodes=1").out


def test_init_from_takes_the_weights_and_starts_the_count_again(demo):
    frozen = "--set", "learning_rate=0", "--set", "center_values=false"
    succeed("train", "Memory1D-v0", "--init-from", demo[0], *frozen, "--steps", 1, "--out", "a")
    assert torch.equal(weights_of("a"), weights_of(demo[0]))
    assert RunFolder(Path("a")).read_summary()["steps"] < 1000


def test_a_pettingzoo_module_is_self_play():
    pytest.importorskip("pettingzoo")
    game, options = "pettingzoo.classic.tictactoe_v3", ("--set", "self_play.save_steps=64", "--out", "a")
    printed = succeed("train", game, *TINY, *options, "--steps", 128).out
    assert sum(map(int, re.search(r"(\d+) won, (\d+) drawn, (\d+) lost", printed).groups())) == 2
    succeed("train", "--resume", "--out", "a", "--steps", 192)
    assert "self_play/elo" in read_progress(Path("a/progress.csv"))[-1]
    assert "Against random moves" in succeed("eval", "a", "--episodes", 2).out


def test_a_game_keeps_its_teams_and_one_that_cannot_train_replaces_no_run():
    pytest.importorskip("pettingzoo")
    Path("three.py").write_text(
        "from tests.wrappers.self_play.games import Together\n"
        "def parallel_env(size=2): return Together(agents=('x', 'y', 'z'), sizes={'z': size})"
    )
    options = (
        *TINY,
        "--steps",
        64,
        "--out",
        "a",
        "--set",
        "self_play={teams: {a: [x, y], b: [z]}, team: a}",
        "--env-arg",
        "size=3",
    )
    assert "other team's model" in error_of("train", "three", *options)
    assert not Path("a/config.yaml").exists()
    options = *TINY, "--steps", 64, "--out", "a", "--set", "self_play={teams: {a: [x, y], b: [z]}}"
    succeed("train", "three", *options)
    assert "over 2 episodes" in succeed("eval", "a", "--env", "three", "--episodes", 2).out


def test_a_godot_game_trains_resumes_and_plays():
    game = shlex.join(stand_in.command(task="cue", agents=2))
    options = *TINY, "--set", "n_envs=null", "--env-arg", "n_parallel=2", "--set", "eval_episodes=null", "--out", "a"
    printed = succeed("train", game, *options, "--steps", 128).out
    assert "4 env(s)" in printed
    assert "training episodes" in printed
    assert "from step 128 to 256" in succeed("train", game, *options, "--steps", 256, "--resume").out
    assert "over 4 episodes" in succeed("eval", "a", "--env", game, "--episodes", 4).out
    assert "would start a program" in error_of("eval", "a")
    assert "--resume continues" in error_of("train", f"{game} --fault=crash", "--resume", "--steps", 999, "--out", "a")
    assert "from step" in succeed("train", game, "--resume", "--steps", 384, "--out", "a").out


@pytest.mark.parametrize(
    "name", ["planted:Memory1D-v0", "planted", "planted.game_v0", "./planted.x86_64", "python planted.py"]
)
def test_a_config_never_runs_code(name):
    Path("planted.py").write_text("open('ran', 'w').close()")
    Path("run").mkdir()
    Path("run/config.yaml").write_text(f"env: {name}")
    for words in (
        ("train", "--config", "run/config.yaml"),
        ("sweep", "--config", "run/config.yaml"),
        ("train", "--resume", "--out", "run"),
    ):
        assert "a config never runs code" in error_of(*words)
    succeed("config", "run/config.yaml")
    assert not Path("ran").exists()


@pytest.mark.parametrize("algo", ["ppo", "predictive"])
def test_a_run_s_config_gets_no_setting_that_came_after_it(algo):
    succeed("train", "Memory1D-v0", "--algo", algo, "--steps", 8, "--set", "eval_episodes=0", "--out", "old")
    config = Path("old/config.yaml").read_text()
    assert "bfloat16: true\n" in config
    Path("older.yaml").write_text(config.replace("bfloat16: true\n", ""))
    succeed("train", "--config", "older.yaml", "--out", "new")
    assert Path("new/config.yaml").read_text() == config.replace("bfloat16: true", "bfloat16: false")


def test_a_module_in_the_working_folder_is_found_when_it_is_typed(monkeypatch):
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    Path("own_tasks.py").write_text("import gymnasium; gymnasium.register('Own-v0', 'recall_rl.envs.line:Simple1D')")
    succeed("train", "own_tasks:Own-v0", *TINY, "--steps", 64, "--set", "eval_episodes=0")
    assert Path("runs/Own-v0/model.zip").is_file()


def test_a_file_in_the_working_folder_cannot_pose_as_a_known_package(monkeypatch):
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path and "site-packages" not in path])
    monkeypatch.delitem(sys.modules, "minigrid", raising=False)
    Path("minigrid.py").write_text("open('ran', 'w').close()")
    with pytest.raises(ModuleNotFoundError, match="minigrid"):
        gym_factory({"env": "minigrid:Memory1D-v0"})
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("trian", "train"),
        ("train", "Name an env"),
        ("train Memory1D-v0 --step 3", "--steps"),
        ("train Memory1d-v0", "Did you mean: `Memory1D`"),
        ("train no_such_module:A-v0", "Cannot import no_such_module"),
        ("train ./missing.x86_64", "no exported game"),
        ("train json.decoder", "not a PettingZoo game"),
        ("train Memory1D-v0 --steps many", "steps should be a valid integer"),
        ("train Memory1D-v0 --steps 0", "steps should be greater"),
        ("train Memory1D-v0 --seed -1", "seed should be greater"),
        ("train Memory1D-v0 --algo dqn", "Unknown algo"),
        ("train Memory1D-v0 --set gamma", "KEY=VALUE"),
        ("train Memory1D-v0 --set gama=1", "Did you mean 'gamma'"),
        ("train Memory1D-v0 --set batch_size=2 --set sequence_length=8", "cannot hold a window"),
        ("train Memory1D-v0 --set device=toaster", "toaster"),
        ("train Memory1D-v0 --env-arg discreet=false", "Did you mean 'discrete'"),
        ("train Memory1D-v0 --gail 1", "needs demonstrations"),
        ("train Memory1D-v0 --demos missing.demo", "no such file"),
        ("train Memory1D-v0 --init-from missing.zip", "no model or run folder at missing.zip"),
        ("train Memory1D-v0 --config missing.yaml", "no config file"),
        ("train Memory1D-v0 --behavior A", "needs --config"),
        ("train Memory1D-v0 --resume", "no run to resume"),
        ("train Memory1D-v0 --resume --force", "only one of them"),
        ("eval missing", "no model or run folder"),
        ("eval missing --episodes 0", "--episodes"),
        ("inspect missing", "no file or folder"),
        ("plot missing", "no run folder"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_no_files(command, message):
    assert message in error_of(*command.split())
    assert not [path for path in Path().rglob("*") if path.is_file()]

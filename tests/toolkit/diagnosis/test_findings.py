"""Each fault is planted in a small env and must be found. The same run without it is the control."""

import json
import re
import time
from html.parser import HTMLParser
from pathlib import Path

import pytest

import recall_rl
from recall_rl.diagnosis import examination
from recall_rl.diagnosis.checks import CHECKS
from recall_rl.runs import playing
from tests.toolkit.cli.commands import ROOT, error_of, succeed
from tests.toolkit.diagnosis.planted import Bait, Dice, Pedals, Sign, Trap, Weather

SETTINGS = {"steps": 4096, "seed": 0, "n_envs": 8, "n_steps": 16, "batch_size": 64, "n_epochs": 2, "gamma": 0.5}
SETTINGS |= {"core": "gru", "memory_size": 16, "memory_horizon": 8, "learning_rate": 5e-3, "ent_coef": 0.0}
SETTINGS |= {"adaptive_credit": False, "novelty_bonus": 0.0, "barrier_ratio": 0.0, "eval_episodes": 0, "verbose": 0}
SETTINGS |= {"policy_kwargs": {"net_arch": [16], "previous_action": False, "shared_lstm": False}}
RAW = {"policy_kwargs": SETTINGS["policy_kwargs"] | {"normalize_observations": False}}
SLOW = {"steps": 16_384, "gamma": 0.0, "learning_rate": 3e-4}
NAME = f"{Sign.__module__}:Sign"

FAULTS = [
    ("no_better_than_random", Sign, {"shows": "noise"}, {}),
    ("reward_never_varied", Sign, {"pay": 0.0}, {"steps": 512}),
    ("too_few_updates", Sign, {}, {"n_steps": 256, "batch_size": 2048, "learning_rate": 1e-4}),
    ("policy_collapsed", Bait, {"delay": 1}, {"ent_coef": -1.0}),
    ("score_fell", Sign, {}, {"steps": 8192, "learning_rate": lambda left: 5e-3 if left > 0.4 else 100.0}),
    ("sampled_deterministic_gap", Pedals, {}, {"core": "none"}),
    ("critic_explains_nothing", Weather, {}, {"vf_coef": 0.0, "gae_lambda": 1.0}),
    ("critic_explains_nothing", Dice, {}, {}),
    ("observations_constant", Sign, {"shows": "nothing"}, {"steps": 512}),
    ("observations_constant", Sign, {"shows": "half"}, {"steps": 512}),
    ("observations_unscaled", Sign, {"scale": 1e4}, RAW | {"steps": 512}),
    ("observations_unscaled", Sign, {"scale": 1e-5}, RAW | {"steps": 512}),
    ("observations_outside_space", Sign, {"scale": 3.0, "bound": 1.0}, {"steps": 512}),
    ("episodes_never_end", Sign, {"length": None}, {}),
    ("constant_action", Trap, {}, {}),
    ("success_never_rose", Trap, {}, {}),
    ("behind_baseline", Sign, {}, {"steps": 128, "eval_episodes": 20, "baseline": lambda obs: int(obs[0] > 0)}),
    ("held_out_gap", Sign, {}, {"eval_every": 4096, "eval_env_kwargs": {"shows": "noise"}}),
    ("still_improving", Sign, {"shows": "blurred", "length": 16}, SLOW),
    ("env_bound", Sign, {"seconds": 5.0, "length": 2}, {"steps": 128, "n_envs": 1, "batch_size": 16}),
]


@pytest.fixture(autouse=True)
def _short_play(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Sign, "waited", 0.0)
    monkeypatch.setattr(time, "monotonic", lambda clock=time.monotonic: clock() + Sign.waited)
    monkeypatch.setattr(examination, "EPISODES", 96)
    monkeypatch.setattr(playing, "cut_for", lambda length: 200)


def diagnosed(env, env_kwargs, settings):
    recall_rl.train(env, out="run", **SETTINGS | settings | {"env_kwargs": env_kwargs})
    return recall_rl.diagnose("run", env, seconds=600)


def codes(diagnosis):
    return [finding.code for finding in diagnosis.findings]


@pytest.mark.filterwarnings("ignore:.*outside")
@pytest.mark.parametrize(("code", "env", "env_kwargs", "settings"), FAULTS, ids=[fault[0] for fault in FAULTS])
def test_a_planted_fault_is_found(code, env, env_kwargs, settings):
    diagnosis = diagnosed(env, env_kwargs, settings)
    assert code in codes(diagnosis), diagnosis
    assert all(finding.evidence and finding.advice for finding in diagnosis.findings)
    json.dumps(diagnosis.to_dict(), allow_nan=False)


def test_every_check_has_a_planted_fault_and_a_row_in_the_manual():
    listed = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/how-to/diagnose.md").read_text(encoding="utf-8"), re.M)
    assert listed == [check.__name__ for check in CHECKS]
    assert set(listed) == {fault[0] for fault in FAULTS}


@pytest.mark.parametrize(("env", "env_kwargs"), [(Sign, {}), (Sign, {"scale": 1e4}), (Weather, {})])
def test_without_the_fault_nothing_is_found(env, env_kwargs):
    diagnosis = diagnosed(env, env_kwargs, {})
    assert codes(diagnosis) == [], diagnosis
    assert diagnosis.memory.uses_memory is False, diagnosis


@pytest.mark.parametrize("delay", [1, 4])
def test_it_says_how_far_back_the_memory_reaches(delay):
    settings = {"steps": 12_288, "core": "linear", "memory_size": 32, "memory_horizon": 16, "gamma": 0.0}
    memory = diagnosed(Sign, {"delay": delay, "length": 16}, settings).memory
    assert memory.uses_memory, memory
    assert delay / 2 <= memory.steps_back <= 2 * delay


def test_the_command_writes_json_and_a_page_in_which_text_stays_text():
    folder = "a&b'" if Path("a\\b").name == "b" else "<script>a&b"  # Windows allows no "<" in a name
    recall_rl.train(Sign, out=folder, **SETTINGS | {"steps": 512, "env_kwargs": {"pay": 0.0}})
    before = {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
    assert "--env" in error_of("diagnose", folder)
    report = json.loads(succeed("diagnose", folder, "--env", NAME, "--json", "--html").out)
    assert report["findings"][0]["code"] == "reward_never_varied"
    assert before == {path: path.read_bytes() for path in before}

    parser, tags, texts = HTMLParser(), {}, []
    parser.handle_starttag, parser.handle_data = lambda tag, pairs: tags.update({tag: dict(pairs)}), texts.append
    parser.feed(Path(folder, "diagnosis.html").read_text(encoding="utf-8"))
    assert folder in texts
    assert not tags.keys() & {"script", "link"}
    assert tags["img"]["src"].startswith("data:image/png")


def test_a_model_with_no_run_is_diagnosed_by_its_play():
    diagnosis = recall_rl.diagnose(recall_rl.make(Dice, "sac", seed=0), Dice)
    assert codes(diagnosis) == ["no_better_than_random"]
    assert "no log" in diagnosis.notes[0]
    with pytest.raises(ValueError, match="is not an env"):
        recall_rl.diagnose(recall_rl.make(Dice), 42)


def test_too_little_play_is_not_taken_for_health():
    model = recall_rl.make(Sign, core="gru", memory_horizon=8, n_envs=1)
    diagnosis = recall_rl.diagnose(model, Sign, env_kwargs={"seconds": 1.0}, seconds=40)
    assert diagnosis.to_dict()["is_conclusive"] is False
    assert str(diagnosis).splitlines()[-1].startswith("Inconclusive")

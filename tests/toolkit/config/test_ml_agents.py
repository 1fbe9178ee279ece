import itertools
import json
import re
from pathlib import Path

import pytest

from recall_rl.config import layers
from recall_rl.config.layers import checked, read_config
from recall_rl.config.ml_agents import schema as theirs
from recall_rl.config.ml_agents.layouts import is_trainer_file, modernized, split_file, trainer_of
from recall_rl.config.ml_agents.reading import Reader
from recall_rl.config.ml_agents.translation import translate
from recall_rl.config.trees import flattened, merged, nested
from recall_rl.config.yaml_text import parse_yaml, read_yaml

SAMPLES = Path(__file__).parents[4] / "shared/samples"
SAMPLE_FILES = sorted(SAMPLES.glob("configs/*.yaml"))

SIGNALS = """reward_signals: {extrinsic: {gamma: 0.9, strength: 2},
          gail: {strength: 0.1, encoding_size: 48, demo_path: Demos\\Maze.demo}}"""
CURRENT = f"""
default_settings:
  trainer_type: ppo
  hyperparameters: {{batch_size: 32, beta: 0.02}}
  max_steps: 5.0e5
behaviors:
  Maze:
    hyperparameters: {{buffer_size: 1000, learning_rate_schedule: constant}}
    network_settings: {{hidden_units: 24, memory: {{memory_size: 40, sequence_length: 16}}}}
    behavioral_cloning: {{demo_path: a.demo, steps: 1e3}}
    self_play: null
    {SIGNALS}
"""
FLAT_KEYS = f"""
    buffer_size: 1000
    learning_rate_schedule: constant
    hidden_units: 24
    use_recurrent: true
    memory_size: 40
    sequence_length: 16
    pretraining: {{demo_path: a.demo, steps: 1e3}}
    {SIGNALS}
"""
FLAT = (
    "default: {trainer: ppo, batch_size: 32, beta: 0.02, max_steps: 5.0e5, reward_signals: {curiosity: {}}}\n"
    f"Maze:{FLAT_KEYS}"
)
INTERIM = f"behaviors:\n  Maze:\n    trainer: ppo\n    batch_size: 32\n    beta: 0.02\n    max_steps: 5.0e5{FLAT_KEYS}"
PARAMETER = "behaviors: {A: }\nenvironment_parameters: {x: %s}"
LESSONS = """{curriculum: [
  {name: easy, value: 1, completion_criteria: {behavior: A, threshold: 0.8}},
  {value: {sampler_type: uniform, sampler_parameters: {max_value: 3}},
   completion_criteria: {behavior: A, measure: progress, threshold: 0.5, min_lesson_length: 9, require_reset: true}},
  {value: 4, completion_criteria: {behavior: B}}, {value: 5}]}"""


def translated(text, name=None):
    data = parse_yaml(text)
    assert is_trainer_file(data)
    config, notices = translate(data, name)
    return checked(config), " ".join(notices)


@pytest.mark.parametrize("text", [CURRENT, FLAT, INTERIM], ids=["current", "flat", "interim"])
def test_the_three_layouts_mean_the_same(text):
    gail = {"strength": 0.1, "gamma": 0.99, "learning_rate": 3e-4, "hidden_size": 48, "demos": "Demos/Maze.demo"}
    assert translated(text)[0] == {
        **{"algo": "ppo", "steps": 500_000, "checkpoint_every": 500_000, "keep_checkpoints": 5},
        **{"core": "lstm", "memory_size": 20, "sequence_length": 16, "rollout_size": 1000, "batch_size": 32},
        **{"n_epochs": 3, "learning_rate": 3e-4, "ent_coef": 0.02, "clip_range": 0.2, "clip_range_vf": 0.2},
        **{"gamma": 0.9, "gae_lambda": 0.95, "extrinsic_strength": 2, "normalize_reward": False},
        **{"normalize_advantage": True, "focus_entropy": False, "barrier_ratio": 0, "adaptive_credit": False},
        "policy_kwargs": {
            **{"net_arch": [24, 24], "normalize_observations": False, "previous_action": False},
            **{"shared_lstm": False, "enable_critic_lstm": True, "full_rate_width": 0},
        },
        "reward_providers": {"gail": gail | {"use_actions": False, "use_vail": False}},
        "cloning": {"demos": "a.demo", "strength": 1, "steps": 1000},
        "unity": {"behavior": "Maze", "self_play": False},
    }


@pytest.mark.parametrize(
    ("text", "wanted", "notice"),
    [
        ("behaviors: {A: }", {"core": "none", "ent_coef": {"start": 0.005, "end": 1e-5}}, ""),
        ("default: {trainer: ppo, memory_size: 256}", {"core": "none"}, "memory_size has no effect: use_recurrent"),
        ("default: {trainer: sac, train_interval: 6, num_update: 4}", {"steps_per_update": 1.5}, ""),
        ("default: {trainer: sac, init_entcoef: 0.05, beta: 1}", {"ent_coef": "auto_0.05"}, "beta has no effect"),
        ("default: {gamma: 0.5, use_curiosity: true}", {"gamma": 0.5, "reward_providers.curiosity.strength": 0.01}, ""),
        (
            "default: {self_play: {play_against_current_self_ratio: 0.25}}",
            {"self_play.play_against_latest_model_ratio": 0.25},
            "",
        ),
        ("behaviors: {A: {reward_signals: {rnd: {gamma: 0.8}}}}", {"extrinsic_strength": 0, "gamma": 0.8}, ""),
        ("behaviors: {A: {even_checkpoints: true, max_steps: 100}}", {"checkpoint_every": 20}, ""),
        ("default: {trainer: sac, reward_signals: {extrinsic: {}, rnd: {gamma: 0.5}}}", {}, "rnd.gamma has no effect"),
        ("behaviors: {A: {init_path: a.pt}}", {}, "init_path has no effect"),
        (
            "behaviors: {A: }\nenv_settings: {seed: 4, num_envs: 2, num_areas: 3, env_path: game}",
            {"seed": 4, "n_envs": 6},
            "env_path",
        ),
        ("behaviors: {A: {trainer_type: poca}}", {"algo": "ppo", "team": True}, "critic that sees the team"),
        (
            "behaviors: {A: {self_play: {team_change: 9}}}\nengine_settings: {time_scale: 5, width: 9, no_graphics: 1}",
            {"unity": {"behavior": "A", "team_change": 9, "time_scale": 5, "resolution": [9, 84], "no_graphics": True}},
            "",
        ),
        (PARAMETER % "2.5", {"env_parameters.x": 2.5}, ""),
        (
            PARAMETER % "{sampler_type: gaussian, sampler_parameters: {mean: 3, seed: 1}}",
            {"env_parameters.x.gaussian": [3, 1]},
            "seed has no effect",
        ),
        (
            PARAMETER % "{sampler_type: multirangeuniform, sampler_parameters: {intervals: [[1, 2], [5, 6]]}}",
            {"env_parameters.x.uniform": [[1, 2], [5, 6]]},
            "",
        ),
        (
            PARAMETER % LESSONS,
            {
                "env_parameters.x.lessons": [
                    {"name": "easy", "value": 1, "reward": 0.8, "episodes": 0, "smoothing": True},
                    {"value": {"uniform": [0, 3]}, "progress": 0.5, "episodes": 9, "reset": True},
                    {"value": 4},
                ]
            },
            "curriculum.2.completion_criteria has no effect: it waits for B",
        ),
    ],
)
def test_meanings(text, wanted, notice):
    config, notices = translated(text)
    assert {key: (flattened(config) | config)[key] for key in wanted} == wanted
    assert notice in notices
    assert "env" not in config


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        ("behaviors: {A: {trainer_type: offline_bc}}", None, "only clones"),
        (PARAMETER % "{curriculum: [{value: 1}, {value: 2}]}", None, "curriculum.0.completion_criteria is missing"),
        (PARAMETER % "{sampler_type: normal, sampler_parameters: {}}", None, "x.sampler_type: Unknown value"),
        (PARAMETER % "{sampler_type: uniform, sampler_parameters: {min_value: 2}}", None, "low end 2 lies above"),
        (PARAMETER % "{sampler_type: uniform, sampler_parameters: {mean: 2}}", None, "Unknown setting 'mean'"),
        ("behaviors: {A: , My B: }", None, "--behavior: A, My B"),
        ("behaviors: {Maze: }", "Mase", "Did you mean 'Maze'"),
        ("behaviours: {A: }", None, "Did you mean 'behaviors'"),
        ("behaviors: {A: {hyperparameters: {lambda: 1}}}", None, "Did you mean 'lambd'"),
        ("default: {trainer: ppo, hiden_units: 1}", None, "Did you mean 'hidden_units'"),
        ("behaviors: {A: {trainer_type: ppo, batch_size: 1}}", None, "Check the indentation"),
        ("behaviors: {A: {network_settings: {memory: {memory_size: 7}}}}", None, "cannot be 7"),
        ("behaviors: {A: {reward_signals: {gail: {}}}}", None, "gail.demo_path is missing"),
        ("behaviors: {A: 3}", None, "should be a block"),
    ],
)
def test_refusals(text, name, message):
    with pytest.raises(ValueError, match=message):
        translated(text, name)


def names_in(data):
    return list(data.get("behaviors", data))


def other_value(value):
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return value * 2 + 2 if isinstance(value, int) else value / 2 + 0.001
    return {"linear": "constant", "constant": "linear", "ppo": "sac", "sac": "ppo", "simple": "resnet"}.get(
        value, "x.demo"
    )


def check_nothing_is_ignored(data, name):
    """Changing any setting changes the translation, unless a notice names it."""
    result = config, notices = translate(data, name)
    place = f"behaviors.{name}" if "behaviors" in data else name
    for key, value in flattened(split_file(data, name, Reader())[2]).items():
        alone = (
            {"behaviors": {name: split_file(data, name, Reader())[2]}}
            if "behaviors" in data
            else {name: split_file(data, name, Reader())[2]}
        )
        try:
            is_ignored = translate(merged(alone, nested(f"{place}.{key}", other_value(value))), name)[0] == config
        except ValueError:
            is_ignored = False
        assert not is_ignored or any(key in notice.partition(" no effect")[0] for notice in notices), key
    return result


@pytest.mark.parametrize("text", [CURRENT, FLAT, INTERIM], ids=["current", "flat", "interim"])
def test_nothing_is_ignored(text):
    check_nothing_is_ignored(parse_yaml(text), "Maze")


@pytest.mark.parametrize("path", SAMPLE_FILES, ids=lambda path: path.stem)
def test_real_files(path):
    data = read_yaml(path)
    expected = json.loads((SAMPLES / "expected.json").read_text())["configs"][path.name]
    assert names_in(data) == expected["names"]
    for name in names_in(data):
        config, _ = check_nothing_is_ignored(data, name)
        checked(config)
        assert config.get("env_parameters", {}).keys() == data.get("environment_parameters", {}).keys()
    for name, resolved in expected.get("mlagents_1_1_0_resolved", {}).items():
        settings = modernized(split_file(data, name, Reader())[2], {})
        ours = theirs.Behavior.read(settings).model_dump()
        ours["hyperparameters"] = theirs.TRAINERS[trainer_of(settings)].read(ours["hyperparameters"]).model_dump()
        config, _ = read_config(path, name)
        for signal, part in config.get("reward_providers", {}).items():
            ours["reward_signals"][signal]["network_settings"]["hidden_units"] = part["hidden_size"]
        ours = flattened(ours)
        followers = "hyperparameters.beta_schedule", "hyperparameters.epsilon_schedule"
        ours |= dict.fromkeys(followers, ours["hyperparameters.learning_rate_schedule"])
        assert {key: ours[key] for key in flattened(resolved)} == flattened(resolved)


ODD_VALUES = [None, True, -1, 0, 0.5, 10**30, float("nan"), "", "x", [], [[1]], {}, {"x": 1}, {"start": []}]
OURS = """
{env: A-v0, env_kwargs: {a: 1}, version: 1, algo: ppo, core: gru, demos: a, learning_rate: {start: 1, end: 0},
 policy_kwargs: {net_arch: {pi: [1]}, memory_size: 1}, reward_providers: {gail: {demos: a}}, self_play: {team: 0},
 env_parameters: {a: {uniform: [0, 1]}, b: {lessons: [{value: 1}]}}, unity: {resolution: [1, 1]}}
"""


@pytest.mark.parametrize("text", [CURRENT, FLAT, OURS], ids=["current", "flat", "ours"])
def test_any_odd_value_anywhere_is_read_or_refused_in_a_line(text, monkeypatch):
    data, refusals = parse_yaml(text), []
    places = {key.rsplit(".", depth)[0] for key in flattened(data) for depth in range(5)}
    for place, value in itertools.product(sorted(places), ODD_VALUES):
        changed = merged(merged(data, nested(place, None)), nested(place, value))
        monkeypatch.setattr(layers, "read_yaml", lambda _, changed=changed: changed)
        try:
            read_config(Path("odd.yaml"))
        except ValueError as error:
            refusals.append(str(error))
    assert len(refusals) > 100
    assert all(line.startswith("odd.yaml: ") and "\n" not in line for line in refusals)


@pytest.mark.parametrize(
    ("settings", "wanted", "notice"),
    [
        ("network_settings: {use_recurrent: true}", {"core": "none"}, "use_recurrent has no effect: .* `memory` block"),
        ("network_settings: {vis_encoder_type: simple}", {}, "vis_encoder_type has no .* mean 'vis_encode_type'"),
        ("network_settings: {memory: {size: 2}}", {"memory_size": 64}, "network_settings.memory.size has no effect"),
        ("network_settings: {normalize: flase}", {"policy_kwargs.normalize_observations": True}, "counts as true"),
        ("reward_signals: {rnd: {network_settings: {width: 1}}}", {}, "rnd.network_settings.width has no effect"),
        ("behavioral_cloning: {demo_path: a, use_vail: true}", {"cloning.demos": "a"}, "use_vail has no effect"),
        ("self_play: {elo: 1, swap_steps: 0}", {"self_play.swap_steps": 1}, "self_play.elo has no effect"),
        ("max_steps: 1000.5, time_horizon: 0", {"steps": 1000}, "max_steps is 1000.5, which counts as 1000"),
        ("hyperparameters: {num_epoch: 2.5}", {"n_epochs": 2}, "hyperparameters.num_epoch is 2.5"),
    ],
)
def test_what_ml_agents_lets_pass_is_read_as_it_does_with_a_notice(settings, wanted, notice):
    config, notices = translated(f"behaviors: {{A: {{{settings}}}}}")
    assert {key: flattened(config)[key] for key in wanted} == wanted
    assert re.search(notice, notices)


def test_unknown_keys_outside_a_behaviour_and_in_the_flat_layout():
    assert "torch_settings.threads has no effect" in translated("behaviors: {A: }\ntorch_settings: {threads: 1}")[1]
    assert "summary_path has no effect" in translated("default: {trainer: ppo, summary_path: a}")[1]


def test_the_last_of_two_keys_counts(tmp_path):
    path = tmp_path / "trainer.yaml"
    path.write_text("behaviors:\n  A:\n    max_steps: 1\n    max_steps: 2\n")
    with pytest.warns(UserWarning, match="trainer.yaml: line 4 sets 'max_steps' a second time"):
        assert read_config(path)[0]["steps"] == 2


def test_default_settings_bring_the_extrinsic_signal():
    behavior = "behaviors: {A: {reward_signals: {rnd: {}}}}"
    assert translated(behavior)[0]["extrinsic_strength"] == 0
    assert translated(f"default_settings: {{max_steps: 5}}\n{behavior}")[0]["extrinsic_strength"] == 1

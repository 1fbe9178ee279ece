import inspect
from pathlib import Path

import pytest

import recall_rl
from recall_rl.agents.cores.stack import CORES
from recall_rl.agents.learners.registry import LEARNERS
from recall_rl.agents.sb3.fronts import front_of
from recall_rl.config import schema
from recall_rl.config.layers import assignments, checked, config_text, layered, read_config
from recall_rl.config.yaml_text import parse_yaml
from recall_rl.runs.models import PROVIDERS


def parameters_of(*classes):
    return {name for owner in classes for name in inspect.signature(owner).parameters if name[0] != "_"} - {"kwargs"}


@pytest.mark.parametrize("algo", LEARNERS)
def test_every_argument_of_the_algorithms_can_be_set(algo):
    left = parameters_of(front_of(algo)) - schema.PYTHON_ONLY.keys() - schema.block_of(algo).model_fields.keys()
    assert left <= {"loss_terms", "action_noise", "replay_buffer_class"}  # which take objects
    for name in left:
        with pytest.raises(ValueError, match=f"{name} cannot be set in a config: pass it .* in Python"):
            checked({"algo": algo, name: 1})


def test_a_new_learner_s_settings_are_read_and_checked(monkeypatch):
    monkeypatch.setitem(LEARNERS, "toy", "tests.agents.learners.toy:Toy")
    assert checked({"algo": "Toy", "width": "4", "seed": 1}) == {"algo": "toy", "width": 4, "seed": 1}
    for setting, message in [
        ({"width": 0}, "width should be greater than or equal to 1"),
        ({"widht": 1}, "Did you mean 'width'"),
        ({"learning_rate": {"start": 1, "end": 0}}, "should be a valid number"),  # it takes no schedule
        ({"policy_kwargs": {}}, "is a setting of algo: ppo and sac"),
    ]:
        with pytest.raises(ValueError, match=message):
            checked({"algo": "toy"} | setting)


@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_every_setting_of_the_first_release_is_read_as_it_was(algo):
    """Settings follow the learners' declarations, so renaming one there would break stored configs."""
    config = parse_yaml((Path(__file__).parent / "first_release.yaml").read_text())[algo]
    assert checked(config) == config


def test_every_argument_of_the_other_parts_can_be_set():
    for name, provider in PROVIDERS.items():
        block = schema.GAIL if name == "gail" else schema.Provider
        assert parameters_of(provider) == block.model_fields.keys()
    assert parameters_of(recall_rl.Cloning) == schema.Cloning.model_fields.keys()
    assert parameters_of(recall_rl.SelfPlay) - {"make_game", "n_envs"} == schema.SelfPlay.model_fields.keys()
    assert [checked({"core": core})["core"] for core in CORES] == list(CORES)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lerning_rate: 1", "Did you mean 'learning_rate'"),
        ("policy_kwargs: {net_ach: [1]}", "policy_kwargs: Unknown setting 'net_ach'. Did you mean 'net_arch'"),
        ("reward_providers: {curiosty: }", "Did you mean 'curiosity'"),
        ("net_arch: [1]", "Did you mean 'policy_kwargs.net_arch'"),
        ("tau: 0.1", "tau is a setting of algo: sac"),
        ("core: lsmt", "Did you mean 'lstm'"),
        ("algo: poca", "Unknown algo"),
        ("steps: 1.5", "steps should be a valid integer"),
        ("steps: yes", "steps should be a number, not true"),
        ("steps: 1,000", "steps should be a valid integer, not '1,000'"),
        ("gamma: .nan", "gamma should be"),
        ("learning_rate: fast", "learning_rate should be a valid number"),
        ("learning_rate: {start: 1}", "learning_rate.end is missing"),
        ("learning_rate: yes", "learning_rate should be a number, not true"),
        ("policy_kwargs: {net_arch: [8, 0]}", "policy_kwargs.net_arch.1 should be greater"),
        ("policy_kwargs: {net_arch: {p: [8]}}", "policy_kwargs.net_arch.p should be 'pi', 'vf' or 'qf'"),
        ("policy_kwargs: {features_extractor_class: os.system}", "Unknown setting"),
        ("algo: sac\nrollout_size: 8", "rollout_size is a setting of algo: ppo only"),
        ("algo: stable_baselines3:PPO\ntensorboard_log: x", "cannot be set in a config"),
        ("policy_kwargs: 3", "policy_kwargs should be a block"),
        ("policy_kwargs: {activation_fn: os.system}", "Unknown value 'os.system'"),
        ("tensorboard_log: x", "cannot be set in a config"),
        ("n_steps: 8\nrollout_size: 8", "set only one"),
        ("core: gru\npolicy_kwargs: {core: rnn}", "but policy_kwargs.core"),
        ("version: 2\nnew_key: 1", "Upgrade Recall"),
    ],
)
def test_mistakes_are_named(text, message):
    with pytest.raises(ValueError, match=message):
        checked(parse_yaml(text))


def test_later_layers_win_key_by_key():
    file = parse_yaml(
        """
        rollout_size: 64
        gamma: 0.5
        target_kl: 0.1
        policy_kwargs: {core: rnn, net_arch: [4], shared_lstm: true}
        reward_providers: {curiosity: , rnd: {strength: 2}}
        cloning: {demos: a\\b}
        """
    )
    words = "n-steps=1e2", "gamma=null", "target_kl=None", "policy_kwargs.net_arch=[8, 8]", "reward_providers.rnd=false"
    config = layered(checked(file), {"core": "GRU"}, assignments(words, "--set"))
    assert config == {
        "n_steps": 100,
        "target_kl": None,
        "core": "gru",
        "policy_kwargs": {"net_arch": [8, 8], "shared_lstm": True},
        "reward_providers": {"curiosity": {}, "rnd": False},
        "cloning": {"demos": "a/b"},
    }
    assert checked(parse_yaml(config_text(config))) == config
    assert layered(config, {"demos": "c"}) == config | {"demos": "c", "cloning": {}}


def test_a_path_is_looked_for_in_the_working_folder_and_then_beside_the_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "configs/run.yaml"
    (tmp_path / "configs/expert").mkdir(parents=True)
    path.write_text("demos: expert")
    assert read_config(path)[0] == {"demos": (tmp_path / "configs/expert").as_posix()}
    (tmp_path / "expert").mkdir()
    assert read_config(path)[0] == {"demos": "expert"}


def test_a_stock_algorithm_takes_its_own_arguments():
    config = {"algo": "stable_baselines3:DQN", "exploration_fraction": 0.5, "replay_buffer_class": None, "steps": 9}
    assert layered({"steps": 1}, config) == config
    assert checked({"algo": "no_such_module:Mine", "width": 1})["width"] == 1  # which is not imported


@pytest.mark.parametrize(
    "text", ["Walker: {measure: reward, thresholds: [1]}", '{"measure": "reward", "thresholds": [1]}']
)
def test_an_early_curriculum_file_is_named(tmp_path, text):
    (tmp_path / "lessons").write_text(text)
    with pytest.raises(ValueError, match="separate curriculum file"):
        read_config(tmp_path / "lessons")


def test_a_stored_run_of_a_team_keeps_its_credit_after_death(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text("team: true\n")
    assert "credit_after_death" not in read_config(path)[0]
    path.write_text(
        "team: true\n" + (Path(__file__).parents[2] / "release/0.1.0-b6ce62a/run_ppo/config.yaml").read_text()
    )
    assert read_config(path)[0]["credit_after_death"] is True

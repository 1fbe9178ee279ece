import shutil

import pytest
from stable_baselines3.common.callbacks import BaseCallback, EveryNTimesteps

from recall_rl import CheckpointCallback, load
from tests.agents.checkpoints.models import ppo, task


class Scores(BaseCallback):
    """Makes the training return peak at one step count."""

    def __init__(self, peak):
        super().__init__()
        self.peak = peak

    def _on_rollout_end(self):
        self.model.ep_info_buffer.clear()
        self.model.ep_info_buffer.append({"r": -abs(self.model.num_timesteps - self.peak), "l": 1})

    def _on_step(self):
        return True


def steps_in(folder):
    return sorted(int(path.name.split("_")[2]) for path in folder.glob("rl_model_*_steps.zip"))


def test_it_saves_at_the_first_rollouts_end_after_each_period(tmp_path):
    ppo().learn(192, CheckpointCallback(24, tmp_path, keep_checkpoints=None))  # 48 timesteps; a rollout has 32
    assert steps_in(tmp_path) == [64, 96, 160, 192]
    assert load(tmp_path / "rl_model_96_steps.zip")._n_updates == 3


def test_it_keeps_the_newest_five_and_the_best_across_a_resume(tmp_path):
    ppo().learn(8 * 32, [Scores(64), CheckpointCallback(16, tmp_path)])
    assert steps_in(tmp_path) == [64, 128, 160, 192, 224, 256]
    resumed = load(tmp_path / "rl_model_256_steps.zip", task())
    resumed.learn(64, [Scores(64), CheckpointCallback(16, tmp_path, keep_checkpoints=2)], reset_num_timesteps=False)
    assert steps_in(tmp_path) == [64, 288, 320]


def test_it_deletes_only_its_own_files(tmp_path):
    model = ppo().learn(16, CheckpointCallback(16, tmp_path))  # another run's, at 32
    shutil.copy(tmp_path / "rl_model_32_steps.zip", tmp_path / "rl_model_1_steps.zip")
    (tmp_path / "rl_model_2_steps.zip").write_text("notes")
    model.save(tmp_path / "rl_model_64_steps.zip")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.warns(UserWarning, match="rl_model_64_steps_2.zip"):
        model.learn(192, [Scores(192), CheckpointCallback(32, tmp_path, keep_checkpoints=1)])
    assert {path.name for path in set(tmp_path.iterdir()) - before.keys()} == {"rl_model_192_steps.zip"}
    assert {path: path.read_bytes() for path in before} == before


def test_a_second_run_leaves_the_first_runs_files_alone(tmp_path):
    ppo().learn(32, CheckpointCallback(16, tmp_path))
    first = (tmp_path / "rl_model_32_steps.zip").read_bytes()
    with pytest.warns(UserWarning, match="rl_model_32_steps_2.zip"):
        ppo().learn(32, CheckpointCallback(16, tmp_path))
    assert (tmp_path / "rl_model_32_steps.zip").read_bytes() == first


def test_under_an_event_it_saves_at_once(tmp_path):
    ppo().learn(32, EveryNTimesteps(12, CheckpointCallback(1, tmp_path)))
    assert steps_in(tmp_path) == [12, 24]


@pytest.mark.parametrize("arguments", [{"save_freq": 0}, {"keep_checkpoints": 0}, {"name_prefix": "a/b"}])
def test_bad_arguments(tmp_path, arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        CheckpointCallback(**{"save_freq": 1, "save_path": tmp_path} | arguments)

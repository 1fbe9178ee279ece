import pytest

from recall_rl.builder import plan
from recall_rl.config.layers import layered
from recall_rl.presets.sharing import Sharing, shared_out
from recall_rl.runs.files.folder import RunFolder
from recall_rl.runs.resuming import resumed_config

SETTINGS = {"n_steps": 64, "batch_size": 256, "sequence_length": 16}


@pytest.mark.parametrize(
    ("sharing", "fixed", "expected"),
    [
        (Sharing(2, 500_000), (), {"n_envs": 16, "n_steps": 64, "batch_size": 128}),
        (Sharing(2, 1_500_000), (), {"n_envs": 32, "n_steps": 64, "batch_size": 256}),
        (Sharing(8, 1_024_000), (), {"n_envs": 8, "n_steps": 64, "batch_size": 64}),
        (Sharing(256, 500_000), (), {"n_envs": 1, "n_steps": 16, "batch_size": 16}),
        (Sharing(2, 500_000), ("n_envs",), {"n_steps": 32, "batch_size": 128}),
        (Sharing(2, 500_000), ("n_envs", "n_steps", "batch_size"), {}),
    ],
)
def test_the_batch_grows_only_while_the_run_keeps_enough_updates(sharing, fixed, expected):
    assert shared_out(sharing, SETTINGS, 32, fixed) == expected


def test_two_workers_of_a_short_run_have_one_process_s_batch():
    alone, shared = (plan("MemoryCue-v0", sharing=Sharing(workers, 100_000)) for workers in (1, 2))
    assert alone.env.num_envs == 2 * shared.env.num_envs
    assert shared.settings == alone.settings | {"batch_size": alone.settings["batch_size"] // 2}


@pytest.mark.parametrize(
    ("own", "workers", "expected"),
    [({}, 1, (32, 256)), ({}, 8, (4, 32)), ({"n_envs": 8, "batch_size": 64}, 1, (8, 64))],
)
def test_a_resume_with_other_workers_shares_out_what_the_run_chose(tmp_path, own, workers, expected):
    folder, requested = RunFolder(tmp_path), {"env": "MemoryCue-v0", "workers": 4} | own
    chosen = SETTINGS | {"algo": "ppo", "steps": 100_000, "seed": 0, "n_envs": 8, "batch_size": 64}
    folder.write_config(layered(chosen, requested))
    folder.write_summary("stopped", 0, requested)
    config = resumed_config(folder, {"workers": workers})
    assert (config["n_envs"], config["batch_size"]) == expected

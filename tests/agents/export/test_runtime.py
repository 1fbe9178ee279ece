import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from gymnasium import spaces

from recall_rl import Agent
from recall_rl.agents.export.description import build_space, describe_space
from tests.agents.export.models import Session, assert_close, build, exported, vec
from tests.tasks import ACTION_SPACES, OBSERVATION_SPACES, Anything, Gates

HYBRID = spaces.Dict([("turn", spaces.Discrete(3, start=1)), ("push", spaces.Box(-20, 30, (1,)))])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model = build(Anything(action_space=HYBRID), previous_action=True)
    return model, exported(model, tmp_path_factory.mktemp("export"))


def test_acting_imports_neither_torch_nor_sb3(saved):
    model, path = saved
    script = f"""
import json, sys
from recall_rl import Agent
agent = Agent.load({str(path)!r})
pushes = [agent.act([0.1, 0.2, 0.3])["push"].item() for _ in range(3)]
agent.act([0, 0, 0], deterministic=False)
print(json.dumps([pushes, sorted(sys.modules.keys() & {{"torch", "stable_baselines3", "numba", "onnx"}})]))
"""
    pushes, imported = json.loads(
        subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    )
    reference = model.agent()
    assert imported == []
    assert_close(pushes, [reference.act([0.1, 0.2, 0.3])["push"].item() for _ in range(3)])


def test_a_file_of_format_version_1_still_acts_the_same():
    agent = Agent.load(Path(__file__).with_name("version_1.onnx"))
    obs = {"speed": [0.5, -1], "phase": 2, "eye": np.arange(48, dtype=np.uint8).reshape(4, 4, 3)}
    actions = [agent.act(obs, [True, True, False]) for _ in range(2)]
    assert [action["turn"] for action in actions] == [2, 2]
    assert [action["push"].item() for action in actions] == pytest.approx([4.85675, 4.6955], abs=1e-3)


def test_a_batch_with_a_reset_for_each_row(saved):
    agents, rng = (Agent.load(saved[1]), saved[0].agent()), np.random.default_rng(0)
    for rows in 4, 2:
        for _ in range(6):
            obs, ended = rng.uniform(-1, 1, (rows, 3)), rng.random(rows) < 0.3
            assert_close(*(agent.act(obs) for agent in agents))
            for agent in agents:
                agent.reset(ended)
        for agent in agents:
            agent.reset()


@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_sampled_actions_follow_the_models_distribution(algo, tmp_path):
    model, count = build(Anything(action_space=HYBRID), algo, previous_action=True), 20_000
    exported_agent, summaries = Agent.load(exported(model, tmp_path)), []
    np.random.seed(0)
    for agent in exported_agent, model.agent():
        for _ in range(2):  # the second step depends on what the first one drew
            actions = agent.act(np.zeros((count, 3)), [[True, False, True]] * count, deterministic=False)
        turns, pushes = np.array([[action["turn"], action["push"].item() / 25] for action in actions]).T
        assert set(turns) == {1, 3}
        assert_close(agent._state[:, -3:], np.eye(3, dtype=np.float32)[turns.astype(int) - 1])
        assert_close(agent._state[:, -4], np.float32(pushes - 0.2))
        summaries.append([(turns == 1).mean(), pushes.mean(), pushes.std()])
    np.testing.assert_allclose(*summaries, atol=0.03)


def test_an_image_may_come_in_either_layout(tmp_path):
    space = OBSERVATION_SPACES["small image"]
    model, image = build(Anything(space, ACTION_SPACES["box"])), space.sample()
    path = exported(model, tmp_path)
    for obs in image, image.transpose(2, 0, 1), image.tolist():
        assert_close(Agent.load(path).act(obs), model.agent().act(image))
    with pytest.raises(ValueError, match="uint8, cannot hold"):
        Agent.load(path).act(image / 255)


def test_a_model_that_needs_masks_says_so(tmp_path):
    agent = Agent.load(exported(build(Gates()).learn(8), tmp_path))
    with pytest.raises(ValueError, match="needs action_masks"):
        agent.act([0])


def test_the_file_obeys_masks_in_the_observation_by_itself(tmp_path):
    session = Session(exported(build(Gates("observation")), tmp_path))
    obs = {"obs/cue": np.zeros((4, 1), np.float32), "obs/action_mask": np.eye(4, dtype=np.int8)}
    rest = {"state_in": np.zeros((4, 6), np.float32), "episode_start": np.ones(4, bool)}
    assert session(obs | rest | {"action_masks": np.ones((4, 4), bool)})["action"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: None, "not written by Recall"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 2'), "needs a newer Recall"),
        (lambda text: text.replace('"Discrete"', '"Graph"'), "unknown type 'Graph'"),
        (lambda text: text.replace('"state_size"', '"size"'), "metadata is damaged"),
        (lambda text: text[:50], "metadata is damaged"),
        (lambda text: "[]", "metadata is damaged"),
    ],
)
def test_bad_metadata_is_named(edit, message, saved, tmp_path):
    model = onnx.load(saved[1])
    text = edit(model.metadata_props[0].value)
    onnx.helper.set_model_props(model, {} if text is None else {"recall": text})
    onnx.save(model, tmp_path / "bad.onnx")
    with pytest.raises(ValueError, match=f"bad.onnx: .*{message}"):
        Agent.load(tmp_path / "bad.onnx")


def test_other_files_are_named(saved, tmp_path):
    for content in b"", b"version https://git-lfs", saved[1].read_bytes()[:500]:
        (tmp_path / "bad.onnx").write_bytes(content)
        with pytest.raises(ValueError, match="damaged, or not an ONNX model"):
            Agent.load(tmp_path / "bad.onnx")
    with pytest.raises(FileNotFoundError):
        Agent.load(tmp_path / "absent.onnx")
    with pytest.raises(ValueError, match="written for unity.*target='onnx'"):
        Agent.load(exported(build(vec()), tmp_path, "unity"))


def test_a_missing_runtime_gives_the_install_command(saved, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ImportError, match=r"recall-rl\[onnx\]"):
        Agent.load(saved[1])


def test_every_space_survives_json():
    unbounded = spaces.Box(np.float32([-np.inf, 0]), np.inf)
    for space in *OBSERVATION_SPACES.values(), *ACTION_SPACES.values(), HYBRID, unbounded:
        rebuilt = build_space(json.loads(json.dumps(describe_space(space), allow_nan=False)))
        assert describe_space(rebuilt) == describe_space(space)
        assert all(rebuilt.contains(space.sample()) for _ in range(5))

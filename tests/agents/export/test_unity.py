import numpy as np
import onnx
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecNormalize

from recall_rl import Core
from recall_rl.agents.cores.stack import CORES
from recall_rl.agents.export.engines.unity import OPERATORS
from tests.agents.export.models import Session, assert_close, build, exported, vec
from tests.tasks import ACTION_SPACES, OBSERVATION_SPACES, Anything, Gates

HYBRID = spaces.Tuple([spaces.MultiDiscrete([3, 2]), spaces.Box(-2, 4, (2,))])
CAMERA = spaces.Box(0, 255, (10, 12, 3), np.uint8)


def inspect(session):
    """What ML-Agents does first: one step on zeros, masks included."""
    return session({name: np.zeros((1, *shape[1:]), np.float32) for name, (_, shape) in session.inputs.items()})


def test_the_tensors_that_ml_agents_checks_for(tmp_path):
    space = spaces.Tuple([CAMERA, spaces.Box(-1, 1, (4,)), spaces.Discrete(3), spaces.Box(-1, 1, (2, 5))])
    path = exported(build(Anything(space, HYBRID), core="lstm"), tmp_path, "unity")
    session = Session(path)
    assert session.inputs == {
        "obs_0": ("float", ["batch", 3, 10, 12]),
        "obs_1": ("float", ["batch", 4]),
        "obs_2": ("float", ["batch", 1]),
        "obs_3": ("float", ["batch", 2, 5]),
        "action_masks": ("float", ["batch", 5]),
        "recurrent_in": ("float", ["batch", 1, 12]),
    }
    assert session.outputs == {
        "recurrent_out": ("float", ["batch", 1, 12]),
        "continuous_actions": ("float", ["batch", 2]),
        "deterministic_continuous_actions": ("float", ["batch", 2]),
        "discrete_actions": ("int64", ["batch", 2]),
        "deterministic_discrete_actions": ("int64", ["batch", 2]),
        "version_number": ("float", [1]),
        "memory_size": ("float", [1]),
        "continuous_action_output_shape": ("float", [1]),
        "discrete_action_output_shape": ("float", [1, 2]),
    }
    outputs = inspect(session)
    assert [outputs[name].tolist() for name in list(session.outputs)[5:]] == [[3], [12], [2], [[3, 2]]]
    assert session.outputs.keys() <= {name for node in onnx.load(path).graph.node for name in node.output}


def test_what_is_unused_is_absent(tmp_path):
    session = Session(exported(build(Anything(action_space=ACTION_SPACES["box"]), core="none"), tmp_path, "unity"))
    assert list(session.inputs) == ["obs_0"]
    assert not [name for name in session.outputs if "discrete" in name or "recurrent" in name]
    assert inspect(session)["memory_size"] == 0


@pytest.mark.parametrize("algo", ["ppo", "sac"])
@pytest.mark.parametrize("core", CORES)
def test_every_core_plays_as_in_python_on_operators_that_unity_has(core, algo, tmp_path):
    env = Anything(spaces.Tuple([CAMERA, spaces.Box(-1, 1, (4,))]), HYBRID)
    model = build(env, algo, core=core, memory_size=8, previous_action=algo == "sac", normalize_observations=True)
    path = exported(model, tmp_path, "unity")
    assert {node.op_type for node in onnx.load(path).graph.node} <= OPERATORS
    session, agent, mask = Session(path), model.agent(), [0, 1, 1, 1, 1]
    memory = np.zeros((1, 1, int(inspect(session)["memory_size"][0])))
    env.reset(seed=0)
    for _ in range(6):
        image, vector = env.observation_space.sample()
        feed = {"obs_0": [image.transpose(2, 0, 1) / 255], "obs_1": [vector], "action_masks": [mask]}
        feed |= {"recurrent_in": memory} if memory.size else {}
        outputs = session({name: np.float32(rows) for name, rows in feed.items()})
        action = [outputs[f"deterministic_{kind}_actions"][0] for kind in ("discrete", "continuous")]
        assert_close(action, agent.act((image, vector), mask))
        memory = outputs.get("recurrent_out", memory)


class ModelRunner:
    """ML-Agents' order of calls: an ending queues a row too, and every row's `recurrent_out` is kept."""

    def __init__(self, path):
        self.session, self.queue, self.memories = Session(path), [], {}

    def put(self, agent, obs=None):
        self.queue.append((agent, obs))

    def decide(self):
        rows = {name: [] for name in self.session.inputs}
        zeros = {name: np.zeros(shape[1:]) for name, (_, shape) in self.session.inputs.items()}
        for agent, obs in self.queue:
            if obs is None:
                self.memories.pop(agent, None)
            rows["obs_0"].append(zeros["obs_0"] + (0 if obs is None else obs))
            rows["recurrent_in"].append(self.memories.get(agent, zeros["recurrent_in"]))
        outputs = self.session({name: np.float32(values) for name, values in rows.items()})
        agents, self.queue = [agent for agent, _ in self.queue], []
        self.memories |= dict(zip(agents, outputs["recurrent_out"], strict=True))
        return dict(zip(agents, outputs["deterministic_continuous_actions"], strict=True))


@pytest.mark.parametrize("previous_action", [False, True])
@pytest.mark.parametrize("core", [core for core in CORES if core != "none"])
def test_an_episode_starts_clean_after_unitys_call_at_the_last_ones_end(core, previous_action, tmp_path):
    options = {"core": core, "memory_size": 8, "previous_action": previous_action}
    model, rng = build(Anything(action_space=ACTION_SPACES["box"]), **options), np.random.default_rng(0)
    runner, references = ModelRunner(exported(model, tmp_path, "unity")), [model.agent(), model.agent()]
    for step in range(24):
        observations = rng.uniform(-1, 1, (2, 3)).astype(np.float32)
        if step % 4 == 3:
            runner.put(agent := step // 4 % 2)
            references[agent].reset()
            if step > 12:  # between two decisions, as with a decision period above 1
                runner.decide()
                observations[agent] *= step > 16
        for agent, obs in enumerate(observations):
            runner.put(agent, obs)
        for agent, action in runner.decide().items():
            assert_close(action, references[agent].act(observations[agent]))


def test_a_first_observation_of_zero_can_be_told_from_an_ending(tmp_path):
    model = build(Anything(spaces.Discrete(4), ACTION_SPACES["box"]))
    with pytest.warns(UserWarning, match="send 1e-6 in place of one 0"):
        runner, reference = ModelRunner(exported(model, tmp_path, "unity")), model.agent()
    for obs in 0, 2, 0:
        runner.put("only", obs or 1e-6)
        assert_close(runner.decide()["only"], reference.act(obs))


@pytest.mark.parametrize("name", ["scalar box", "multidiscrete matrix", "nested"])
def test_other_observations(name, tmp_path):
    session = Session(exported(build(Anything(OBSERVATION_SPACES[name])), tmp_path, "unity"))
    assert all(2 <= len(shape) <= 4 for _, shape in session.inputs.values())


def test_a_camera_behind_vec_normalize_still_runs_from_0_to_1(tmp_path):
    env = VecNormalize(vec(observation_space=CAMERA, action_space=ACTION_SPACES["box"]))
    model, image = build(env, core="none").learn(16), CAMERA.sample()
    outputs = Session(exported(model, tmp_path, "unity"))({"obs_0": np.float32([image.transpose(2, 0, 1) / 255])})
    assert_close(outputs["deterministic_continuous_actions"][0], model.agent().act(image))


@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_sampled_actions_follow_the_models_distribution(algo, tmp_path):
    model, count = build(Anything(action_space=HYBRID), algo), 30_000
    obs, masks = np.zeros((count, 3), np.float32), np.float32([[1, 0, 1, 1, 1]] * count)
    feed = {"obs_0": obs, "action_masks": masks, "recurrent_in": np.zeros((count, 1, 6), np.float32)}
    outputs = Session(exported(model, tmp_path, "unity"))(feed)
    found = np.column_stack([outputs["discrete_actions"] / 2, outputs["continuous_actions"] / 6])
    wanted = np.array([[*choices / 2, *values / 6] for choices, values in model.agent().act(obs, masks, False)])
    assert set(outputs["discrete_actions"][:, 0]) == {0, 2}
    # Above six standard errors of the difference, since ONNX Runtime draws its own numbers.
    np.testing.assert_allclose([found.mean(0), found.std(0)], [wanted.mean(0), wanted.std(0)], atol=0.03)


@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_a_memory_of_the_last_action_follows_whichever_kind_of_action_the_game_takes(algo, tmp_path):
    model, count = build(Anything(action_space=HYBRID), algo, previous_action=True), 50
    session, obs = Session(exported(model, tmp_path, "unity")), np.ones((count, 3), np.float32)
    feed = {"obs_0": obs, "action_masks": np.ones((count, 5), np.float32)}
    first = session(feed | {"recurrent_in": np.zeros((count, 1, 26), np.float32)})
    assert len(np.unique(first["discrete_actions"], axis=0)) > 1
    assert len(np.unique(first["continuous_actions"], axis=0)) > 1
    memories = np.split(first["recurrent_out"][:, 0], 2, axis=1)
    for kind, memory in zip(["deterministic_", ""], memories, strict=True):
        choices, values = first[f"{kind}discrete_actions"], first[f"{kind}continuous_actions"]
        taken = np.hstack([(values - 1) / 3, np.eye(3)[choices[:, 0]], np.eye(2)[choices[:, 1]]])
        assert_close(memory[:, 6:], np.float32(taken))
    reference = model.agent()
    reference.load_state_dict({"memory": memories[1]})
    reference.act(obs)
    second = session(feed | {"recurrent_in": first["recurrent_out"]})
    assert_close(second["recurrent_out"][:, 0, 13:19], reference.state_dict()["memory"][:, :6])


def test_masks_in_the_observation_come_from_unitys_own(tmp_path):
    session = Session(exported(build(Gates("observation"), core="none"), tmp_path, "unity"))
    outputs = session({"obs_0": np.zeros((4, 1), np.float32), "action_masks": np.eye(4, dtype=np.float32)})
    assert outputs["discrete_actions"].tolist() == [[0], [1], [2], [3]]


def test_choices_must_count_from_zero(tmp_path):
    with pytest.raises(ValueError, match="Unity's discrete actions count from 0"):
        exported(build(Anything(action_space=ACTION_SPACES["discrete from 5"])), tmp_path, "unity")


def test_an_operator_that_unity_lacks_is_named(tmp_path):
    class Determinant(Core):
        state_size = 0

        def forward(self, inputs, state, starts):
            return torch.det(inputs[..., None] + torch.eye(3))[..., None].repeat(1, 1, self.memory_size), state

    with pytest.warns(UserWarning, match="'Det'.*Unity may not import"):
        exported(build(core=Determinant), tmp_path, "unity")

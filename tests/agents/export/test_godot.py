import random
import subprocess
import sys
from contextlib import closing
from importlib.resources import files

import numpy as np
import pytest
from gymnasium import spaces

from recall_rl import Agent, GodotVecEnv, RecurrentPPO
from recall_rl.agents.cores.stack import CORES
from recall_rl.envs.godot.layout import read_layout
from recall_rl.envs.godot.replies import read_reset
from tests.agents.export.models import Session, build, exported
from tests.agents.export.plugin import OnnxModel, decode, start_game
from tests.envs.godot.stand_in import Cue, Probe, command
from tests.tasks import ACTION_SPACES, Anything, Gates


class Recorded(Probe):
    """Keeps what it last showed. It also shows a key that it does not declare."""

    def get_obs(self):
        self.shown = super().get_obs() | {"debug": [1.0]}
        self.shown_masks = self.action_masks()
        return self.shown

    def action_masks(self):
        return [[True, self.number % 2 == 0, self.steps % 2 == 0], [True, True]]


def layout_of(agent):
    described = {"observation_space": agent.get_obs_space(), "action_space": agent.get_action_space()}
    return read_layout({"n_agents": 1} | described)


def model_for(agent, **options):
    layout = layout_of(agent)
    return build(Anything(layout.observations, layout.action_space), **options)


def assert_same_action(in_game, in_python):
    assert list(in_game) == list(in_python)
    np.testing.assert_allclose(np.hstack([*in_game.values()]), np.hstack([*in_python.values()]), atol=1e-4)


@pytest.mark.parametrize(("algo", "core"), [*(("ppo", core) for core in CORES), ("sac", "gru")])
def test_the_script_plays_as_the_model_does_through_godot_vec_env(algo, core, tmp_path):
    """With a camera, a discrete observation, masks, and episodes that end at different times."""
    agents = [Recorded(number, {"length": 3}) for number in range(2)]
    agents[1].steps = 1
    options = {"memory_size": 8, "previous_action": True, "normalize_observations": True}
    model, layout = model_for(agents[0], algo=algo, core=core, **options), layout_of(agents[0])
    frame, references = start_game(exported(model, tmp_path, "godot"), agents), [model.agent() for _ in agents]
    for _ in range(8):
        frame()
        for agent, reference in zip(agents, references, strict=True):
            (wanted,) = reference.act(read_reset(layout, {"obs": [agent.shown]})[0], agent.shown_masks)
            assert_same_action(agent.action, wanted)
            if agent.done:
                reference.reset()


def test_the_memory_holds_the_choices_that_the_plugin_drew(tmp_path):
    agent = Cue(0, {"length": 9})
    model = model_for(agent, previous_action=True)
    frame, reference = start_game(exported(model, tmp_path, "godot"), [agent], pick=np.argmin), model.agent()
    for _ in range(4):
        obs = agent.get_obs()
        frame()
        forced = [np.eye(3)[agent.action["turn"]], np.eye(2)[agent.action["jump"]]]
        assert_same_action(agent.action, reference.act(obs, forced))


def test_masks_in_the_info_reach_a_model_without_memory(tmp_path):
    agent = Cue(0, {"only": "turn"})
    model = model_for(agent, core="none")
    model.policy.requires_masks = True
    frame = start_game(exported(model, tmp_path, "godot"), [agent])
    for allowed in range(3):
        agent.ending = {"action_mask": [choice == allowed for choice in range(3)]}
        frame()
        assert agent.action == {"turn": allowed}


@pytest.mark.parametrize("core", ["gru", "none"])
@pytest.mark.parametrize("options", [{}, {"only": "push"}, {"only": "turn"}])
def test_each_mix_of_actions_and_the_stock_node_without_memory(options, core, tmp_path):
    agent = Cue(0, options)
    model, space, obs = model_for(agent, core=core), agent.get_action_space(), agent.get_obs()
    path, wanted = exported(model, tmp_path, "godot"), model.agent().act(obs)
    wanted = {options["only"]: wanted} if options else wanted
    start_game(path, [agent])()
    assert_same_action(agent.action, wanted)
    if core == "none":
        stock = OnnxModel(path, space)
        assert_same_action(decode(stock.run_inference(obs, 1)["output"], space, stock.action_means_only), wanted)


def test_the_tensors_that_games_rely_on(tmp_path):
    session = Session(exported(model_for(Probe(0, {})), tmp_path, "godot"))
    widths = {"obs": 3, "camera_2d": 4320, "phase": 1, "recall_memory": 6, "recall_masks": 5, "recall_choices": 5}
    inputs = {name: ("float", ["batch", width]) for name, width in widths.items()}
    assert session.inputs == inputs | {"state_ins": ("float", ["batch"])}
    assert session.outputs == {"output": ("float", ["batch", 3 + 4 + 2 + 6]), "state_outs": ("float", ["batch"])}


def test_models_from_other_envs(tmp_path):
    image = build(Anything(spaces.Box(0, 255, (10, 12, 3), np.uint8), spaces.MultiBinary(2)), core="none")
    pixels = image.env.unwrapped.observation_space.sample()
    model = OnnxModel(exported(image, tmp_path, "godot"), {})
    logits = np.reshape(model.run_inference({"obs": pixels.reshape(-1)}, 1)["output"], (2, 2))
    assert logits.argmax(axis=1).tolist() == image.agent().act(pixels).tolist()
    model = OnnxModel(exported(build(Gates("observation"), core="none"), tmp_path, "godot"), {})
    for allowed, mask in enumerate(np.eye(4)):
        assert np.argmax(model.run_inference({"cue": [0], "action_mask": mask}, 1)["output"]) == allowed


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (Anything(action_space=ACTION_SPACES["box"]), "clamps continuous actions.*RescaleAction"),
        (Anything(action_space=ACTION_SPACES["discrete from 5"]), "count from 0"),
        (Anything(spaces.Dict(output=spaces.Discrete(2))), "needs the name 'output'"),
    ],
)
def test_what_the_plugin_cannot_play_is_refused(env, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        exported(build(env), tmp_path, "godot")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("parameter", ["obs : Array", "obs: Array", "obs: Dictionary"])
def test_a_plugin_that_is_too_old_is_named(parameter, tmp_path, recwarn):
    wrapper = tmp_path / "addons/godot_rl_agents/onnx/wrapper/ONNX_wrapper.gd"
    wrapper.parent.mkdir(parents=True)
    wrapper.write_text(f"func run_inference({parameter}, state_ins: int) -> Dictionary:")
    exported(build(), tmp_path / "models", "godot")
    advice = f"Replace {tmp_path / 'addons/godot_rl_agents'} with"
    assert any(advice in str(warning.message) for warning in recwarn) == ("Array" in parameter)


def test_an_edited_script_is_kept(tmp_path):
    (tmp_path / "recall_sync.gd").write_text("mine")
    exported(build(), tmp_path, "godot")
    assert (tmp_path / "recall_sync.gd").read_text() == "mine"


@pytest.mark.parametrize("tool", [["gdtoolkit.linter"], ["gdtoolkit.formatter", "--check"]])
def test_gdtoolkit_accepts_the_script(tool):
    script = files("recall_rl.agents.export") / "recall_sync.gd"
    result = subprocess.run([sys.executable, "-m", *tool, str(script)], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr


def train_on_cue(core, seed):
    with closing(GodotVecEnv(command(agents=16, length=4), seed=seed, action_repeat=1)) as env:
        network = {"core": core, "memory_size": 32, "memory_horizon": 4, "net_arch": [32]}
        settings = {"n_steps": 16, "batch_size": 64, "n_epochs": 4, "learning_rate": 3e-3, "gamma": 0.9}
        return RecurrentPPO("MemoryPolicy", env, policy_kwargs=network, seed=seed, **settings).learn(16_384)


def return_in_training(agent, seed):
    with closing(GodotVecEnv(command(agents=16, length=4), seed=seed, action_repeat=1)) as env:
        obs, total = env.reset(), 0
        for _ in range(4 * 7):
            obs, rewards, dones, _ = env.step(agent.act(obs))
            agent.reset(dones)
            total += rewards.sum()
    return total / (16 * 7)


def return_in_game(path, seed):
    random.seed(seed)
    agents = [Cue(number, {"length": 4}) for number in range(4)]
    frame = start_game(path, agents)
    for _ in range(4 * 25):
        frame()
    return sum(agent.reward for agent in agents) / 100


@pytest.mark.parametrize("core", ["gru", "none"])
def test_a_gru_learns_a_cue_with_mixed_actions_and_takes_it_into_the_game(core, tmp_path):
    """A perfect return is 1, and the best without memory 4/9."""
    model = train_on_cue(core, seed=0)
    returns = [
        return_in_training(model.agent(), seed=1000),
        return_in_training(Agent.load(exported(model, tmp_path)), seed=1001),
        return_in_game(exported(model, tmp_path, "godot"), seed=1002),
    ]
    assert min(returns) > 0.95 if core == "gru" else max(returns) < 0.6

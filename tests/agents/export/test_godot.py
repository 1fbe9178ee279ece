"""The targets for Godot. recall_sync.gd runs in the real engine, in the game of tests/envs/godot/project."""

import contextlib
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

from recall_rl import GodotVecEnv, RecurrentPPO
from recall_rl.agents.export.engines.sync_script import SCRIPT, write_sync_script
from recall_rl.envs.godot.channel import Channel, Disconnected
from recall_rl.envs.godot.layout import read_layout
from recall_rl.envs.godot.replies import read_reset
from tests.agents.export.models import Session, build, exported
from tests.envs.godot.engine import needs_godot, new_game, printed_by
from tests.envs.godot.stand_in import Cue, Probe
from tests.tasks import ACTION_SPACES, Anything, Gates

both_targets = pytest.mark.parametrize("target", ["godot", "gdscript"])


class SmallProbe(Probe):
    def get_obs_space(self):
        return super().get_obs_space() | {"camera_2d": {"size": [3, 9, 10], "space": "box"}}

    def get_obs(self):
        pixels = np.random.default_rng(self.steps).bytes(270)
        return super().get_obs() | {"camera_2d": pixels.hex(), "undeclared": [1.0]}


def spaces_of(agent):
    return {"observation_space": agent.get_obs_space(), "action_space": agent.get_action_space()}


def layout_of(agent):
    return read_layout({"n_agents": 1} | spaces_of(agent))


def model_for(agent, **options):
    layout = layout_of(agent)
    return build(Anything(layout.observations, layout.action_space), **options)


def serve_onnx(listener, path, action_space):
    """In place of the plugin's C#, which needs the .NET edition."""
    session, channel = Session(path), Channel(listener.accept()[0])
    size, parts = session.outputs["output"][1][1], action_space.values()
    is_continuous = all(part["action_type"] == "continuous" for part in parts)
    channel.send({"size": size, "means_only": is_continuous and size == sum(part["size"] for part in parts)}, 60)
    with contextlib.closing(channel), contextlib.suppress(Disconnected):
        while feed := channel.receive(60):
            outputs = session({name: np.float32([values]) for name, values in feed.items()})
            channel.send({"output": outputs["output"][0].tolist()}, 60)


def actions_in_game(model, target, folder, agent, recordings, *flags, node=""):
    """`recordings` has the steps of each controller, and `node` the Sync node's settings. Returns the actions."""
    entries = [
        {"class": "recording.gd", "steps": [step | {"agent": number} for step in steps]} | spaces_of(agent)
        for number, steps in enumerate(recordings)
    ]
    command = [*new_game(folder, entries, f"models/{SCRIPT}"), *flags]
    (folder / "main.tscn").write_text((folder / "main.tscn").read_text() + node)
    model.export(path := folder / "models" / ("policy.onnx" if target == "godot" else "policy.gd"), target=target)
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        listener.settimeout(60)
        if target == "godot":
            pool.submit(serve_onnx, listener, path, agent.get_action_space())
            command.append(f"--onnx_port={listener.getsockname()[1]}")
        printed = printed_by(command, "ACTION ")
    return [[action for who, action in printed if who == number] for number in range(len(recordings))]


def recording(agent, count, masks=None):
    steps = []
    for index in range(count):
        steps.append({"obs": agent.get_obs(), "ends": agent.steps + 1 == agent.length})
        steps[-1] |= {"masks": masks(index)} if masks else {}
        agent.steps = (agent.steps + 1) % agent.length
    return steps


def assert_same_actions(model, agent, steps, in_game, forces=False):
    """With `forces`, the model is made to take the game's choices."""
    reference, layout = model.agent(), layout_of(agent)
    for step, found in zip(steps, in_game, strict=True):
        masks = [np.eye(3)[found["turn"]], np.eye(2)[found["jump"]]] if forces else step.get("masks")
        (wanted,) = reference.act(read_reset(layout, {"obs": [step["obs"]]})[0], masks)
        wanted = wanted if isinstance(wanted, dict) else {next(iter(layout.actions)): wanted}
        assert list(found) == list(wanted)
        np.testing.assert_allclose(np.hstack([*found.values()]), np.hstack([*wanted.values()]), atol=1e-4)
        if step["ends"]:
            reference.reset()


@needs_godot
@both_targets
def test_the_script_plays_as_the_model_does(target, tmp_path):
    """With a camera, a discrete observation, masks, and episodes that end inside set_action at different times."""
    agents = [SmallProbe(number, {"length": 3}) for number in range(2)]
    agents[1].steps = 1
    model = model_for(agents[0], previous_action=True, normalize_observations=True)
    recordings = [recording(agent, 8, lambda i: [[True, i % 3 == 0, i % 2 == 0], [True, True]]) for agent in agents]
    for steps, actions in zip(recordings, actions_in_game(model, target, tmp_path, agents[0], recordings), strict=True):
        assert_same_actions(model, agents[0], steps, actions)


@needs_godot
def test_the_memory_holds_the_choices_that_the_plugin_drew(tmp_path):
    agent = Cue(0, {"length": 9})
    model, steps = model_for(agent, previous_action=True), recording(agent, 4)
    (actions,) = actions_in_game(model, "godot", tmp_path, agent, [steps], "--sample")
    assert_same_actions(model, agent, steps, actions, forces=True)


@needs_godot
def test_the_node_decides_whether_a_gdscript_policy_samples(tmp_path):
    agent = Cue(0, {"length": 1, "only": "push"})
    (actions,) = actions_in_game(model_for(agent), "gdscript", tmp_path, agent, [recording(agent, 30)], "--sample")
    assert len({action["push"][0] for action in actions}) > 2


@needs_godot
@pytest.mark.parametrize("always_likeliest", [False, True])
def test_a_gdscript_policy_that_samples_does_so_on_a_node_as_it_comes(always_likeliest, tmp_path):
    agent = Cue(0, {"length": 1, "only": "push"})
    model, steps = model_for(agent), recording(agent, 1) * 10
    model.policy.plays_sampled, model.policy.log_std.data[:] = True, -1
    model.policy.action_net.weight.data.zero_()  # around a mean beyond the bounds, all draws would be clipped alike
    node = "always_likeliest = true\n" * always_likeliest
    (actions,) = actions_in_game(model, "gdscript", tmp_path, agent, [steps], node=node)
    assert (len({action["push"][0] for action in actions}) == 1) == always_likeliest


def test_an_onnx_model_that_should_sample_says_what_the_plugin_needs(tmp_path):
    model = model_for(Cue(0, {}))
    model.policy.plays_sampled = True
    with pytest.warns(UserWarning, match="Deterministic Inference off"):
        exported(model, tmp_path, "godot")


@needs_godot
@both_targets
def test_masks_reach_a_model_without_memory(target, tmp_path):
    agent = Cue(0, {"only": "turn"})
    model, steps = model_for(agent, core="none"), recording(agent, 3, lambda index: np.eye(3)[index].tolist())
    model.policy.requires_masks = True
    assert actions_in_game(model, target, tmp_path, agent, [steps]) == [[{"turn": 0}, {"turn": 1}, {"turn": 2}]]


@needs_godot
@pytest.mark.parametrize(("options", "core"), [({}, "none"), ({"only": "push"}, "none"), ({"only": "push"}, "gru")])
def test_each_layout_of_the_onnx_output(options, core, tmp_path):
    agent = Cue(0, options)
    model, steps = model_for(agent, core=core), recording(agent, 6)
    assert_same_actions(model, agent, steps, *actions_in_game(model, "godot", tmp_path, agent, [steps]))


def test_the_tensors_that_games_rely_on(tmp_path):
    session = Session(exported(model_for(Probe(0, {})), tmp_path, "godot"))
    widths = {"obs": 3, "camera_2d": 4320, "phase": 1, "recall_memory": 6, "recall_masks": 5, "recall_choices": 5}
    inputs = {name: ("float", ["batch", width]) for name, width in widths.items()}
    assert session.inputs == inputs | {"state_ins": ("float", ["batch"])}
    assert session.outputs == {"output": ("float", ["batch", 3 + 4 + 2 + 6]), "state_outs": ("float", ["batch"])}


def test_models_from_other_envs(tmp_path):
    def output(model, **inputs):
        feed = {name: np.float32(values).reshape(1, -1) for name, values in inputs.items()}
        return Session(exported(model, tmp_path, "godot"))(feed | {"state_ins": np.float32([1])})["output"]

    image = build(Anything(spaces.Box(0, 255, (10, 12, 3), np.uint8), spaces.MultiBinary(2)), core="none")
    pixels = image.env.unwrapped.observation_space.sample()
    assert output(image, obs=pixels).reshape(2, 2).argmax(axis=1).tolist() == image.agent().act(pixels).tolist()
    for allowed in 1, 2:
        assert (
            output(build(Gates("observation"), core="none"), cue=0, action_mask=np.eye(4)[allowed]).argmax() == allowed
        )


@pytest.mark.parametrize(("options", "width"), [({}, 7), ({"only": "push"}, 1), ({"only": "turn"}, 3)])
def test_without_memory_the_tensors_are_those_of_the_stock_node(options, width, tmp_path):
    session = Session(exported(model_for(Cue(0, options), core="none"), tmp_path, "godot"))
    assert (list(session.inputs), session.outputs["output"][1][1]) == (["obs", "state_ins"], width)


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


def test_a_script_that_nobody_edited_is_replaced(tmp_path):
    script = tmp_path / SCRIPT
    for earlier in Path(__file__).with_name("recall_sync_0_1.gd"), files("recall_rl.agents.export.engines") / SCRIPT:
        shutil.copy(earlier, script)
        for name in "first.gd", "second.gd":
            assert write_sync_script(tmp_path / name, is_gdscript=True) == [script]
            assert f'policy_path := "{name}"' in script.read_text()
            script.write_text(script.read_text().replace("\t", "    "), "utf-8-sig", newline="\r\n")


def test_an_edited_script_is_kept(tmp_path):
    (script,) = write_sync_script(tmp_path / "policy.onnx", is_gdscript=False)
    shipped = script.read_text()
    script.write_text(shipped + "var mine")
    with pytest.warns(UserWarning, match="has been edited"):
        exported(build(), tmp_path, "godot")
    assert (script.read_text(), (tmp_path / f"{SCRIPT}.new").read_text()) == (shipped + "var mine", shipped)


@needs_godot
@pytest.mark.parametrize("core", ["gru", "none"])
def test_a_gru_learns_a_cue_in_the_engine_and_plays_it_with_no_python(core, tmp_path):
    """A perfect return is 1, and the best without memory 5/12."""
    agents = [{"class": "cue.gd"}] * 16
    with contextlib.closing(GodotVecEnv(new_game(tmp_path, agents), seed=0)) as env:
        network = {"core": core, "memory_size": 32, "memory_horizon": 4, "net_arch": [32]}
        settings = {"n_steps": 16, "batch_size": 64, "n_epochs": 4, "learning_rate": 3e-3, "gamma": 0.9}
        model = RecurrentPPO("MemoryPolicy", env, policy_kwargs=network, seed=0, **settings).learn(16_384)
    model.export(tmp_path / "policy.gd", target="gdscript")
    score = np.mean(printed_by(new_game(tmp_path, agents, SCRIPT), "RETURN ", frames=40))
    assert score > 0.9 if core == "gru" else score < 0.6

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import recall_rl
from recall_rl.base.arrays import named
from recall_rl.envs.process import find_command, unity_build
from tests.agents.export.models import Session
from tests.envs.godot.watch import assert_all_ended, free_port, posix_only, started
from tests.envs.unity.engine import Academy
from tests.envs.unity.script import COUNTS, EPISODES, SCENES, SEED, choose, summary
from tests.envs.unity.stand_in import MAPS, build, command

# What the real mlagents_envs saw of the stand-in: see reference.py.
REFERENCE = json.loads(Path(__file__).with_name("reference.json").read_text())


def sensors_of(obs, row):
    return [rows[row] for rows in named(obs).values()]


def episodes_of(env, numbering):
    """As reference.py notes them, and also each one's reported return."""
    episodes, running, obs = {}, {}, env.reset()
    is_hybrid = isinstance(env.action_space, spaces.Dict)
    sizes = (2, (3, 2)) if is_hybrid else (0, (int(env.action_space.n),))
    for _ in range(150):
        actions = [env.action_space.sample() for _ in range(env.num_envs)]  # which rows that wait must ignore
        for row in np.flatnonzero(env.active if env.pending is None else env.active & ~env.pending):
            sensors, allowed = sensors_of(obs, row), env.action_masks()[row]
            own = episodes.setdefault(int(sensors[numbering][0]), [])
            if row not in running:
                own.append(running.setdefault(row, {"seen": [], "allowed": [], "rewards": []}))
            own[-1]["seen"].append(summary(sensors))
            own[-1]["allowed"].append("".join(map(str, allowed.astype(int))))
            values, choices = choose(sensors, allowed, *sizes, len(own))
            actions[row] = {"continuous": values, "discrete": choices} if is_hybrid else choices[0]
        step = env.step_batch(actions)
        obs = step.obs
        for row in [row for row in running if env.pending is None or not env.pending[row]]:
            running[row]["rewards"].append(float(step.rewards[row]))
            if step.terminated[row] or step.truncated[row]:
                ending = {"last": summary(sensors_of(step.final_obs, row)), "interrupted": bool(step.truncated[row])}
                running.pop(row).update(ending, total=step.infos[row]["episode"]["r"])
    return {str(number): own[:EPISODES] for number, own in sorted(episodes.items())}


@pytest.mark.parametrize("scene", SCENES)
def test_it_sees_the_steps_that_mlagents_envs_saw(scene, start):
    behavior, numbering = SCENES[scene]
    env = start(f"{scene}+hallway", {"count": COUNTS[scene]}, behavior=behavior, seed=SEED, self_play=False)
    found, wanted = episodes_of(env, numbering), REFERENCE[scene]
    assert found.keys() == wanted.keys()
    for number, episodes in wanted.items():
        for ours, theirs in zip(found[number], episodes, strict=True):
            assert ours.pop("total") == sum(theirs["rewards"])
            if scene == "dungeon" and not theirs["interrupted"]:  # all learn of the hero's cost, and it of their gain
                learned = [0, -0.25 + 0.99**3] if int(number) % 3 == 0 else [0, -0.25, 0, 0, 1]
                theirs = theirs | {"rewards": pytest.approx(learned)}
            assert ours == theirs
    endings = {episode["interrupted"] for episodes in wanted.values() for episode in episodes}
    assert endings == ({False} if scene == "duel" else {False, True})
    assert env.privileged_size == (3 if scene == "dungeon" else 0)


def test_the_game_is_told_what_mlagents_envs_tells_it(start, tmp_path):
    with pytest.warns(UserWarning, match="sees nothing"):
        env = start("gazer", seed=SEED, time_scale=7.5, no_graphics=True)
    assert list(env.observation_space.spaces) == ["Buffer", "Camera", "Grey", "Grid", "Stacked", "aVector"]
    with pytest.raises(ValueError, match="Unity cannot take the env parameter 'size'"):
        recall_rl.Curriculum(env, {"size": {"choice": [1, 2]}})
    samplers = {"mass": {"uniform": [1, 2]}, "wind": {"gaussian": [3, 0.5]}, "size": {"uniform": [[1, 2], [4, 8]]}}
    recall_rl.Curriculum(env, {"length": 2} | samplers).reset()
    env.close()
    told = max((json.loads((tmp_path / str(pid)).read_text()) for pid in started(tmp_path)), key=len)
    assert told.pop("arguments") == ["-nographics", "-batchmode", "-logFile", "-"]
    assert told == REFERENCE["told"]


def test_images_keep_the_games_layout_from_the_link_to_the_export(start, tmp_path):
    """Among them are a grid with more channels than columns, and one of floats."""
    model = recall_rl.make(start("mapper"), core="none", memory_horizon=5, seed=0)
    model.export(tmp_path / "policy.onnx", target="unity")
    taken = [tuple(shape[1:]) for name, (_, shape) in Session(tmp_path / "policy.onnx").inputs.items() if "obs" in name]
    assert taken == [box.shape for box in model.observation_space.values()] == [shape for shape, _ in MAPS.values()]


class Inference:
    """Unity's ModelRunner: an ending queues a row of zeros, and each row's `recurrent_out` is kept for its agent."""

    def __init__(self, path):
        self.session, self.queue, self.memories, self.returns = Session(path), [], {}, []

    def put(self, agent, state):
        self.queue.append((agent.id, state))
        self.returns += [agent.reward] * state.done

    def decide(self, academy):
        queue, self.queue = self.queue, []
        feed = {
            name: np.zeros((len(queue), *shape[1:]), np.float32) for name, (_, shape) in self.session.inputs.items()
        }
        for row, (agent, state) in enumerate(queue):
            if state.done:
                self.memories.pop(agent, None)
                continue
            for index, values in enumerate(state.sensors.values()):
                feed[f"obs_{index}"][row] = values
            feed["action_masks"][row] = np.logical_not(state.forbidden)
            if agent in self.memories:
                feed["recurrent_in"][row] = self.memories[agent]
        if not queue:
            return {}
        outputs, ids = self.session(feed), [agent for agent, _ in queue]
        self.memories |= dict(zip(ids, outputs.get("recurrent_out", ()), strict=False))
        return {
            agent: ([], choices) for agent, choices in zip(ids, outputs["deterministic_discrete_actions"], strict=True)
        }


def score_in_the_game(path):
    academy = Academy(inference := Inference(path))
    build(academy, "hallway", 4)
    while len(inference.returns) < 200:
        academy.step()
    return np.mean(inference.returns)


def test_a_memory_task_is_learned_live_and_its_export_plays_it(start, tmp_path):
    model = recall_rl.make(start("hallway", {"count": 32}, seed=0), seed=0, n_steps=15, batch_size=120)
    model.export(tmp_path / "untrained.onnx", target="unity")
    assert score_in_the_game(tmp_path / "untrained.onnx") < 0.5
    model.learn(25_000)
    model.export(tmp_path / "Hallway.onnx", target="unity")
    assert score_in_the_game(tmp_path / "Hallway.onnx") > 0.95


def test_two_teams_learn_by_self_play_on_each_side(start, tmp_path):
    settings = {"save_steps": 300, "swap_steps": 100, "team_change": 500}
    env, sides = start("duel", {"count": 8}, self_play=settings, seed=0), set()
    model = recall_rl.RecurrentPPO("MemoryPolicy", env, 3e-3, n_steps=16, batch_size=64, n_epochs=4, seed=0)
    model.learn(2500, lambda names, _: sides.update(names["new_obs"][:, 0].tolist()) or True)
    league = env.get_modules()["Module:SelfPlay"]
    assert (env.num_envs, sides) == (8, {0, 1})
    assert league.progress.wins > league.progress.losses > 0
    assert league.pool.rating > 1200
    assert len(league.pool.snapshots) > 5


def test_agents_beyond_the_rows_stop_the_run(start):
    env = start("hallway", max_agents=2, time_scale=200)
    with pytest.raises(RuntimeError, match="more learning agents than the 2 .* max_agents="):
        env.reset()


def test_only_the_editor_limits_the_time_scale():
    with pytest.raises(ValueError, match="time_scale"):
        recall_rl.UnityVecEnv(time_scale=200)


@pytest.mark.parametrize("name", ["Hallway", "Hallway/", "Hallway/Product", "Hallway/Product.exe"])
def test_a_build_is_found_by_its_folder_stem_or_program(name, tmp_path):
    (tmp_path / "Hallway/Product_Data").mkdir(parents=True)
    for file in "Product.exe", "UnityCrashHandler64.exe":
        (tmp_path / "Hallway" / file).touch(0o755)
    assert find_command(f"{tmp_path}/{name}") == [str(tmp_path / "Hallway/Product.exe")]
    assert unity_build(str(tmp_path)) is None


def test_the_editor_connects_when_play_is_pressed():
    port = free_port()
    with subprocess.Popen([*command("hallway", waits=1, stop=40), "--mlagents-port", str(port)]) as editor:
        try:
            env = recall_rl.UnityVecEnv(port=port)
            with pytest.raises(RuntimeError, match=f"Cannot listen on 127.0.0.1:{port}"):
                recall_rl.UnityVecEnv(port=port)
            with pytest.raises(RuntimeError, match="The game in the Unity editor has stopped playing"):
                play(env)
        finally:
            editor.kill()


def play(env):
    env.reset()
    for _ in range(100):
        env.step(np.ones(env.num_envs, int))


@posix_only
@pytest.mark.parametrize(
    ("scenes", "options", "arguments", "message"),
    [
        ("hallway", {"crash": 40}, {}, r"(?s)exited with status 3\. Its last output:.*NullReferenceException"),
        ("hallway", {"hang": 40}, {"timeout": 2}, "did not answer within 2 s"),
        ("hallway", {"version": "2.0.0"}, {}, "speaks version '2.0.0' of ML-Agents' protocol, and Recall speaks 1.5.0"),
        ("hallway+gazer", {}, {}, r"the behaviours \['Gazer', 'Hallway'\]"),
        ("hallway", {}, {"self_play": True}, "Self-play needs two teams"),
    ],
)
def test_a_failure_names_its_cause_and_leaves_no_process(scenes, options, arguments, message, start, tmp_path):
    with pytest.raises((RuntimeError, ValueError), match=message):
        play(start(scenes, options, **arguments))
    assert_all_ended(tmp_path, 1)


def test_a_program_that_never_connects():
    with pytest.raises(RuntimeError, match="exited with status 0 before it connected"):
        recall_rl.UnityVecEnv([sys.executable, "-c", "pass"])
    with pytest.raises(RuntimeError, match=r"did not connect to 127\.0\.0\.1:\d+ within 0\.2 s"):
        recall_rl.UnityVecEnv([sys.executable, "-c", "import time; time.sleep(60)"], connect_timeout=0.2)


@posix_only
def test_python_exits_and_the_game_ends_though_nobody_closed_the_link(tmp_path):
    script = (
        "from recall_rl.envs.output import GameLog\n"
        "from recall_rl.envs.unity.link import UnityLink\n"
        f"link, game = UnityLink('game', 0, 60), {command('hallway', pids=tmp_path)!r}\n"
        "link.launch([*game, '--mlagents-port', str(link.port)], GameLog('unity'))\n"
        "link.greet(0, 1, 60)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
    assert_all_ended(tmp_path, 1)

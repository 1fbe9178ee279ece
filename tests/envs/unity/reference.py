"""Drive the stand-in with the real mlagents_envs 1.1.0, and write what it sees to reference.json.

That package needs Python 3.10, so this runs in an environment of its own, from the repository's root:

    OTHER/bin/python -m tests.envs.unity.reference .venv/bin/python
"""

import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import mlagents_envs
import numpy as np
from mlagents_envs import rpc_communicator
from mlagents_envs.base_env import ActionTuple
from mlagents_envs.environment import UnityEnvironment
from mlagents_envs.side_channel.engine_configuration_channel import EngineConfig, EngineConfigurationChannel
from mlagents_envs.side_channel.environment_parameters_channel import EnvironmentParametersChannel
from mlagents_envs.side_channel.stats_side_channel import StatsSideChannel

from tests.envs.unity.script import COUNTS, EPISODES, SCENES, SEED, choose, summary


class OnLoopback(rpc_communicator.RpcCommunicator):
    """The package's own listens on every address."""

    def create_server(self):
        self.server = grpc.server(ThreadPoolExecutor(2))
        self.unity_to_external = rpc_communicator.UnityToExternalServicerImplementation()
        rpc_communicator.add_UnityToExternalProtoServicer_to_server(self.unity_to_external, self.server)
        self.port, self.is_open = self.server.add_insecure_port("127.0.0.1:0"), True
        self.server.start()


class Environment(UnityEnvironment):
    def _get_communicator(self, worker_id, base_port, timeout_wait):
        communicator = OnLoopback(worker_id, base_port, timeout_wait)
        self._port = communicator.port
        return communicator


def start(python, scene, folder, channels=()):
    program = Path(folder, "game")
    words = f"{scene} --count={COUNTS.get(scene, 1)} --pids={folder}"
    program.write_text(f'#!/bin/sh\nexec "{python}" -m tests.envs.unity.stand_in {words} "$@"\n')
    program.chmod(0o755)
    return Environment(str(program), seed=SEED, side_channels=list(channels))


def sensors_of(step, spec):
    pictures = [one.name in ("Camera", "Grey", "Stacked") for one in spec.observation_specs]
    return [np.rint(one * 255).astype(np.uint8) if is_picture else one for one, is_picture in zip(step.obs, pictures)]  # noqa: B905


def episodes_of(env, numbering):
    """By agent: each episode's observations, masks and rewards, and how it ended."""
    episodes, running = {}, {}
    env.reset()
    for _ in range(200):
        for name, spec in env.behavior_specs.items():
            deciding, ending = env.get_steps(name)
            for step in ending.values():
                if episode := running.pop(step.agent_id, None):
                    episode["rewards"].append(float(step.reward + step.group_reward))
                    episode |= {"last": summary(sensors_of(step, spec)), "interrupted": bool(step.interrupted)}
            for step in deciding.values():
                sensors, own = sensors_of(step, spec), episodes.setdefault(int(step.obs[numbering][0]), [])
                if step.agent_id in running:
                    running[step.agent_id]["rewards"].append(float(step.reward + step.group_reward))
                else:
                    own.append(running.setdefault(step.agent_id, {"seen": [], "allowed": [], "rewards": []}))
                allowed = ~np.concatenate(step.action_mask)
                own[-1]["seen"].append(summary(sensors))
                own[-1]["allowed"].append("".join(map(str, allowed.astype(int))))
                sizes = spec.action_spec.continuous_size, spec.action_spec.discrete_branches
                values, choices = choose(sensors, allowed, *sizes, len(own))
                env.set_action_for_agent(name, step.agent_id, ActionTuple(np.array([values]), np.array([choices])))
        env.step()
    return {number: own[:EPISODES] for number, own in sorted(episodes.items())}


def side_channels(python, folder):
    """What the game was told, and the statistics of its first episode."""
    engine, parameters, statistics = EngineConfigurationChannel(), EnvironmentParametersChannel(), StatsSideChannel()
    engine.set_configuration(EngineConfig(84, 84, 5, 7.5, -1, 60))
    parameters.set_float_parameter("length", 2)
    parameters.set_uniform_sampler_parameters("mass", 1, 2, 0)
    parameters.set_gaussian_sampler_parameters("wind", 3, 0.5, 0)
    parameters.set_multirangeuniform_sampler_parameters("size", [(1, 2), (4, 8)], 0)
    env = start(python, "hallway", folder, [engine, parameters, statistics])
    env.reset()
    while not statistics.stats:
        (name,) = env.behavior_specs
        env.set_actions(name, ActionTuple(discrete=np.ones((len(env.get_steps(name)[0]), 1))))
        env.step()
    env.close()
    told = json.loads(next(file for file in Path(folder).iterdir() if file.name.isdigit()).read_text())
    del told["arguments"]
    return {"told": told, "statistics": {name: values[0][1].name for name, values in statistics.stats.items()}}


def main(python):
    seen = {"mlagents_envs": mlagents_envs.__version__}
    for scene, (_, numbering) in SCENES.items():
        with tempfile.TemporaryDirectory() as folder:
            env = start(python, scene, folder)
            seen[scene] = episodes_of(env, numbering)
            env.close()
    with tempfile.TemporaryDirectory() as folder:
        seen |= side_channels(python, folder)
    Path(__file__).with_suffix(".json").write_text(json.dumps(seen, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main(sys.argv[1])

"""Write the fixture of the current format version: python -m tests.agents.checkpoints.make_fixture

Run it when the version goes up. The fixture of a version that has been released must never be written again.
"""

import json
from pathlib import Path

from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize

from recall_rl.agents.checkpoints.manifest import VERSION
from tests.agents.checkpoints.models import play, ppo, sac, task

FOLDER = Path(__file__).parent
TINY = {"memory_size": 4, "net_arch": [4]}


def describe_run(model):
    optimizer = getattr(model, "actor", model.policy).optimizer
    return {
        "memory": model._fresh_state().tolist(),
        "envs": [
            [env.get_wrapper_attr("_elapsed_steps"), env.unwrapped.state_dict()] for env in model.env.unwrapped.envs
        ],
        "adam": [[state["step"].item(), state["exp_avg"].flatten()[0].item()] for state in optimizer.state.values()],
        "replay": model.replay_buffer.size() if hasattr(model, "replay_buffer") else None,
        "learning_rate": model.lr_schedule(0.3),
    }


def main():
    folder, expected = FOLDER / f"version_{VERSION}", {}
    schedule = LinearSchedule(0.02, 0.01, 1.0)
    builders = {
        "ppo": lambda env: ppo(VecNormalize(env), learning_rate=schedule, normalize_reward=True, policy_kwargs=TINY),
        "sac": lambda env: sac(env, learning_rate=schedule, policy_kwargs=TINY | {"core": "gru"}),
    }
    for name, build in builders.items():
        model = build(task(discrete=False)).learn(64)
        model.save(folder / f"{name}.zip", include=["replay_buffer"] if name == "sac" else [])
        expected[name] = {"actions": play(model.agent()), "run": describe_run(model)}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main()

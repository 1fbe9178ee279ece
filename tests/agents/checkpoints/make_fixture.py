"""Write the fixture of the current format version: python -m tests.agents.checkpoints.make_fixture

Run it when the version goes up. The fixture of a version that has been released must never be written again.
"""

import json
from functools import partial
from pathlib import Path

import numpy as np
import stable_baselines3
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize

from recall_rl import GAIL, RND, Cloning, Curiosity, EpisodicNovelty, RewardWrapper, SelfPlay, record, save
from recall_rl.agents.checkpoints.manifest import VERSION
from tests.agents.checkpoints.models import ROLLOUT, play, ppo, sac, task
from tests.wrappers.self_play.games import InTurn

FOLDER = Path(__file__).parent
TINY = {"memory_size": 4, "net_arch": [4]}


def describe_run(model):
    optimizer = getattr(model, "actor", model.policy).optimizer
    return {
        "memory": model.collector.fresh_state().tolist(),
        "envs": [
            [env.get_wrapper_attr("_elapsed_steps"), env.unwrapped.state_dict()] for env in model.env.unwrapped.envs
        ],
        "adam": [[state["step"].item(), state["exp_avg"].flatten()[0].item()] for state in optimizer.state.values()],
        "replay": model.replay_buffer.size() if hasattr(model, "replay_buffer") else None,
        "learning_rate": model.lr_schedule(0.3),
    }


def game():
    return SelfPlay(partial(InTurn, pay=[{}, {}, {}, {"a": 1, "b": -1}]), 2, "a", save_steps=30, swap_steps=25)


def describe_extras(model):
    """As a flat list: the pool's ratings and memories, or each provider's rewards for a fixed batch."""
    if isinstance(model.env, SelfPlay):
        pool, found = model.env._league.pool, [model.env.elo]
        for snapshot in pool.snapshots:
            agent = pool.agent_of(snapshot)
            agent.reset()
            agent.act(np.ones(2), np.ones(4))
            found += [snapshot.rating, *agent._state[0].tolist()]
        return found
    batch = {"obs": np.linspace(-1, 1, 4, dtype=np.float32).reshape(1, 4, 1), "actions": np.array([[0, 1, 1]])}
    batch |= {name: np.zeros((1, 3), bool) for name in ("terminated", "truncated", "done")}
    batch |= {"rewards": np.zeros((1, 3), np.float32), "mask": np.ones((1, 3), bool)}
    return [reward for provider in model.reward_providers for reward in provider.evaluate(batch)[0].tolist()]


def models_with_extras():
    demos, small = record(task(), lambda obs: int(obs[0] >= 0), 4, seed=0), {"hidden_size": 4}
    providers = [kind(**small) for kind in (Curiosity, RND, EpisodicNovelty)]
    providers.append(GAIL(demos, memory_size=4, use_vail=True, **small))
    yield "providers", ppo(policy_kwargs=TINY, reward_providers=providers, cloning=Cloning(demos)).learn(64)
    wrapper = RewardWrapper(task(), [RND(**small)])
    stock = stable_baselines3.PPO("MlpPolicy", wrapper, policy_kwargs={"net_arch": [4]}, **ROLLOUT).learn(320)
    stock.reward_providers = list(wrapper.providers)  # as loading sets it
    yield "wrapper", stock
    yield "self_play", ppo(game(), policy_kwargs=TINY).learn(64)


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
    for name, model in models_with_extras():
        save(model, folder / f"{name}.zip")
        expected[name] = describe_extras(model)
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main()

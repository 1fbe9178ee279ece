"""Learn tic-tac-toe from self-play alone, and meet a random player. Needs `pip install "recall-rl[self-play]"`."""

import pettingzoo

import recall_rl
from recall_rl import SelfPlay, play


def make_game() -> pettingzoo.AECEnv:
    return pettingzoo.make("aec", "classic/tictactoe_v3")


env = SelfPlay(make_game, n_envs=16, save_steps=2_000)
model = recall_rl.make(env, seed=0)
untrained = model.agent()

model.learn(10_000)  # 200,000 steps make it all but unbeatable by a random player
print(f"Elo: {env.elo:.0f}")
print("Against random moves:", play(make_game, [model, None], games=200, seed=0))
print("Against its untrained self:", play(make_game, [model, untrained], games=200, deterministic=False, seed=0))

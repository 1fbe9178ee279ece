"""Train on Memory1D, then play an episode."""

import gymnasium as gym

import recall_rl

model = recall_rl.make("Memory1D-v0", seed=0).learn(3_000)
env = gym.make("Memory1D-v0", render_mode="ansi")
print(f"Mean return: {recall_rl.evaluate(model, env, n_eval_episodes=100)[0]:.3f}")

agent = model.agent()
obs, _ = env.reset(seed=0)
done = False
while not done:
    print(env.render())
    obs, _, terminated, truncated, _ = env.step(agent.act(obs))
    done = terminated or truncated

"""Train on EnvPool's CartPole, save, reload and play. Needs the envpool extra."""

import envpool
import gymnasium as gym

import recall_rl

model = recall_rl.make(envpool.make_gymnasium("CartPole-v1", num_envs=32, seed=0), seed=0)
model.learn(100_000).save("cartpole.zip")

agent, env = recall_rl.Agent.load("cartpole.zip"), gym.make("CartPole-v1")
obs, _ = env.reset(seed=0)
steps, done = 0, False
while not done:
    obs, _, terminated, truncated, _ = env.step(agent.act(obs))
    steps, done = steps + 1, terminated or truncated
print(f"The pole stayed up for {steps} steps")

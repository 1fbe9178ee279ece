"""Learn a memory task from 20 demonstrations, never using its reward."""

import recall_rl


class Expert:
    """Walks towards the last goal that it saw."""

    goal = 0.0

    def __call__(self, obs):
        self.goal = obs[0] or self.goal
        return int(self.goal > 0)


demos = recall_rl.record("Memory1D-v0", Expert(), 20, seed=0)
gail = recall_rl.GAIL(demos, learning_rate=3e-3, gamma=0.9, memory_size=16, hidden_size=32)
model = recall_rl.make("Memory1D-v0", seed=0, reward_providers=[gail], extrinsic_strength=0)
for steps in 0, 1_000:
    score, _ = recall_rl.evaluate(model.learn(steps), model.get_env(), 50, deterministic=False)
    print(f"After {model.num_timesteps} steps, the mean return is {score:.2f}")

"""An sb3-contrib script in which only the import has changed."""

from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from recall_rl import RecurrentPPO

env = VecNormalize(make_vec_env("CartPole-v1", n_envs=8))
model = RecurrentPPO("MlpLstmPolicy", env, n_steps=32, batch_size=256, policy_kwargs={"lstm_hidden_size": 32}, seed=0)
model.learn(8_000)

env.training = False
mean, std = evaluate_policy(model, env, n_eval_episodes=8)
print(f"Return: {mean:.0f} ± {std:.0f}")

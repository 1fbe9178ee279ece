# recall train --config examples/configs/curious_sac.yaml
version: 1
env: Memory1D-v0
env_kwargs:
  discrete: false
algo: sac
steps: 1500
reward_providers:
  curiosity:
    strength: 0.002

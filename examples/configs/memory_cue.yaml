# recall train --config examples/configs/memory_cue.yaml
version: 1
env: MemoryCue-v0
env_kwargs:
  length: 10
steps: 2e4
core: gru
memory_size: 32
learning_rate: {start: 3e-3, end: 3e-4}
policy_kwargs:
  net_arch: [32]

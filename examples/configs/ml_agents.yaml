# An ML-Agents trainer file.
# recall train Memory1D-v0 --config examples/configs/ml_agents.yaml
behaviors:
  Corridor:
    trainer_type: ppo
    hyperparameters:
      batch_size: 64
      buffer_size: 256
      learning_rate: 3.0e-3
      beta: 0.001
      num_epoch: 6
    network_settings:
      hidden_units: 32
      num_layers: 1
      memory:
        sequence_length: 16
        memory_size: 64
    reward_signals:
      extrinsic:
        gamma: 0.95
    max_steps: 8.0e3
    time_horizon: 64

# Every setting of 0.1.0's learners and policies.
ppo:
  <<: &both
    {seed: 1, policy: MemoryPolicy, learning_rate: {start: 0.1, end: 0}, batch_size: 8, sequence_length: null,
     n_steps: 8, gamma: 1, extrinsic_strength: 0.5, use_sde: false, sde_sample_freq: -1, device: cpu,
     use_kernels: true, use_masking: true}
  algo: ppo
  n_epochs: 1
  gae_lambda: 0
  clip_range: {start: 0.2, end: 0.1}
  clip_range_vf: null
  ent_coef: {start: 0.1, end: 0}
  vf_coef: 0
  max_grad_norm: 1
  target_kl: null
  normalize_advantage: true
  normalize_reward: true
  adaptive_credit: true
  novelty_bonus: 0.1
  barrier_ratio: 0.1
  rollout_growth: 2
  center_values: true
  framework: torch
  policy_kwargs:
    <<: &policy
      {net_arch: {pi: [8], vf: [], qf: [8]}, activation_fn: ELU, n_lstm_layers: 1, previous_action: true,
       normalize_observations: true, normalize_images: true, log_std_init: -1, use_expln: false,
       share_features_extractor: true, features_extractor_kwargs: {features_dim: 8}, optimizer_class: SGD,
       optimizer_kwargs: {momentum: 0.9}}
    shared_lstm: true
    enable_critic_lstm: false
    privileged_size: 0
    full_rate_width: 0
    ortho_init: true
    full_std: true
    squash_output: false
    lstm_hidden_size: 8
    lstm_kwargs: {bias: false}
sac:
  <<: *both
  algo: sac
  save_replay_buffer: true
  buffer_size: 100
  learning_starts: 0
  tau: 1
  train_freq: [1, episode]
  gradient_steps: -1
  ent_coef: auto_0.1
  target_entropy: -1
  target_update_interval: 1
  use_sde_at_warmup: false
  burn_in: null
  core_learning_rate: {start: 0.1, end: 0}
  policy_kwargs: {<<: *policy, n_critics: 1, clip_mean: 2}

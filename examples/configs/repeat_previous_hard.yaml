# recall train popgym-RepeatPreviousHard-v0 --config examples/configs/repeat_previous_hard.yaml
version: 1
gamma: 0  # an action changes nothing but its own reward
# Plain PPO.
adaptive_credit: false
novelty_bonus: 0
center_values: false
barrier_ratio: 0
focus_entropy: false
normalize_advantage: true
vf_coef: 0.5
learning_rate: {start: 3e-3, end: 0}
core: linear
memory_size: 448
memory_horizon: 155
policy_kwargs: {net_arch: [], previous_action: false, full_rate_width: 0}
steps: 1.5e5
n_steps: 155
sequence_length: 155
batch_size: 310
n_epochs: 4
ent_coef: 0.02

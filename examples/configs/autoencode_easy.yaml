# recall train popgym-AutoencodeEasy-v0 --config examples/configs/autoencode_easy.yaml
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
memory_size: 128
memory_horizon: 103
policy_kwargs: {n_lstm_layers: 2, net_arch: {pi: [256], vf: [32]}, previous_action: false, full_rate_width: 0}
steps: 2e6
n_steps: 103
sequence_length: 103
batch_size: 103
n_epochs: 2
ent_coef: 0.1

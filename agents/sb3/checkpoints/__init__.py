"""Saving and loading SB3's models, Recall's and the stock ones. This file makes SB3's kinds of value storable."""

import stable_baselines3.common.sb2_compat.rmsprop_tf_like  # noqa: F401  # a file can name only imported classes
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3.common import noise, utils
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit
from stable_baselines3.her.goal_selection_strategy import GoalSelectionStrategy

from recall_rl.agents.checkpoints.classes import BASES, OTHER_BASES
from recall_rl.agents.checkpoints.records import RECORDS, Record

BASES.update(algorithm=BaseAlgorithm, features_extractor_class=BaseFeaturesExtractor, policy=BasePolicy)
BASES.update(policy_class=BasePolicy, replay_buffer_class=BaseBuffer, rollout_buffer_class=BaseBuffer)
OTHER_BASES.append(BaseBuffer)
_OU_FIELDS = "_mu", "_sigma", "_theta", "_dt", "_dtype", "initial_noise", "noise_prev"
RECORDS.update(
    (record.cls.__name__, record)
    for record in [
        Record(utils.FloatSchedule, ("value_schedule",), utils.FloatSchedule),
        Record(utils.ConstantSchedule, ("val",)),
        Record(utils.LinearSchedule, ("start", "end", "end_fraction")),
        Record(TrainFreq, TrainFreq._fields, TrainFreq),
        Record(TrainFrequencyUnit, ("value",), TrainFrequencyUnit),
        Record(GoalSelectionStrategy, ("value",), GoalSelectionStrategy),
        Record(RNNStates, RNNStates._fields, RNNStates),
        Record(noise.NormalActionNoise, ("_mu", "_sigma", "_dtype")),
        Record(noise.OrnsteinUhlenbeckActionNoise, _OU_FIELDS),
        Record(noise.VectorizedActionNoise, ("n_envs", "_base_noise", "_noises")),
    ]
)

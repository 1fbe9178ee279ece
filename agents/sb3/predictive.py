"""The predictive learner as an SB3 model."""

from dataclasses import dataclass

from recall_rl.agents.learners.predictive.learner import PredictiveLearner
from recall_rl.agents.learners.predictive.settings import PredictiveSettings
from recall_rl.agents.sb3.fronts import LearnerFront


@dataclass(eq=False, repr=False)
class PredictiveSAC(LearnerFront, PredictiveSettings):  # type: ignore[misc]
    Learner = PredictiveLearner

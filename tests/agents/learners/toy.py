"""A whole learner that derives from nothing of Recall's: REINFORCE, with an actor that sees its previous action."""

from dataclasses import dataclass

import numpy as np
import torch

from recall_rl.agents.acting.actor import ActorPolicy
from recall_rl.agents.networks.distribution import ActionDistribution
from recall_rl.base.settings import Amount, Positive
from recall_rl.base.spaces.actions import ActionSpec
from recall_rl.base.spaces.observations import ObservationSpec


class ToyActor(torch.nn.Module):
    def __init__(self, observation_space, action_space, width):
        super().__init__()
        self.observations, self.actions = ObservationSpec(observation_space), ActionSpec(action_space)
        self.state_size = self.previous_action_size = self.actions.encoded_size
        self.hidden = torch.nn.Linear(observation_space.shape[0] + self.state_size, width)
        self.head = torch.nn.Linear(width, self.actions.encoded_size)

    def forward(self, obs, state, masks):
        outputs = self.head(self.hidden(torch.cat([obs, state], dim=1)).tanh())
        return ActionDistribution(self.actions, outputs, masks=masks), state[:, :0]


class Toy:
    @dataclass(kw_only=True)
    class Settings:
        learning_rate: Amount = 0.03
        steps_per_batch: Positive = 16
        width: Positive = 8

    def __init__(self, settings, context):
        self.settings, self.steps = settings, []
        self.actor = ToyActor(context.observation_space, context.action_space, settings.width)
        self.optimizer = torch.optim.Adam(self.actor.parameters())

    def policy(self):
        return ActorPolicy(self.actor)

    def observe(self, step):
        self.steps.append([rows[step.active] for rows in (step.obs, step.state, step.decision.actions, step.rewards)])
        return len(self.steps) == self.settings.steps_per_batch

    def update(self):
        obs, state, actions, rewards = (torch.tensor(np.concatenate(one)) for one in zip(*self.steps, strict=True))
        loss = -(self.actor(obs, state, None)[0].log_prob(actions) * (rewards - rewards.mean())).mean()
        self.optimizer.param_groups[0]["lr"], self.steps = self.settings.learning_rate, []
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return {"loss": loss.item()}

    def parts(self):
        return {"Optimizer": self.optimizer}

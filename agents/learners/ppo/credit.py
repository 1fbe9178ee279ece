"""Choose, from the run's own data, how far back a reward is credited.

Advantages that look only a few steps ahead are quiet but may be wrong. Those that look to the episode's end are right
but noisy. So the run stands on a ladder of estimates, and compares the policy gradients that they give. It climbs when
a longer one points elsewhere by more than noise explains, and descends when a shorter one cannot be told from any
longer one. This is Lepski's rule for choosing a bandwidth.
"""

from itertools import pairwise

import numpy as np
import torch
from torch import nn

from recall_rl.agents.acting.runners import Runner
from recall_rl.agents.learners.ppo.rollout import Rollout
from recall_rl.agents.networks.distribution import ActionDistribution
from recall_rl.agents.networks.network import PPONetwork
from recall_rl.agents.networks.trunk import as_tensors

# The rungs: plain returns at these discounts, then the model's own discount with its `gae_lambda` and these lambdas.
DISCOUNTS, LAMBDAS = (0.0, 0.5, 0.8), (0.98, 1.0)
WITNESS = 0.93  # one more discount, only compared with: the critic's errors would count against the short rungs
HOME, RUNGS = len(DISCOUNTS), len(DISCOUNTS) + 1 + len(LAMBDAS)
GROUPS = 16  # of steps. Products are taken only between groups, so that noise averages to zero.
KEPT = 0.9  # the share of the evidence that each rollout passes on
WARM_UP = 3  # rollouts
CLIMB, DESCEND, SIGNAL = 3.5, 1.5, 3.0  # in standard errors
MOST_OUTPUTS = 32  # more are projected onto as many


class Credit(nn.Module):
    gradients: torch.Tensor  # [groups, rungs and the witness, outputs, features]: fading sums, for the last layer
    counts: torch.Tensor  # the rung, and the rollouts seen

    def __init__(self, network: PPONetwork) -> None:
        super().__init__()
        heads, outputs = network.policy.mlp_extractor, min(network.actions.encoded_size, MOST_OUTPUTS)
        self.width = heads.latent_dim_pi + heads.latent_dim_vf  # of a rollout's latents
        self.register_buffer("gradients", torch.zeros(GROUPS, RUNGS + 1, outputs, 1 + heads.latent_dim_pi))
        self.register_buffer("counts", torch.tensor([HOME, 0]))

    def setting(self, rollout: Rollout) -> tuple[float, float]:
        """The discount and lambda that the actor learns with now."""
        return _ladder(rollout)[int(self.counts[0])]

    def forward(
        self, runner: Runner, rollout: Rollout, rewards: np.ndarray, last_values: np.ndarray, dones: np.ndarray
    ) -> np.ndarray:
        """Advantages [steps, envs]. Unlike the rollout's own, `rewards` lack what truncated episodes had to come."""
        values, peers = np.concatenate([rollout.values, last_values[None]]), rollout.peers
        has_critic = np.array([HOME <= rung < RUNGS for rung in range(RUNGS + 1)])[:, None, None]
        paid, ladder = np.where(has_critic, rollout.rewards, rewards), np.array(_ladder(rollout), np.float32)
        estimates = rollout.estimate_advantages(paid, has_critic * values, dones, *ladder.T[..., None, None])
        # Rows lie env after env, so that groups share few episodes. Those that are no steps are all zeros.
        is_real, estimates = rollout.active.T.ravel(), estimates.T.reshape(-1, RUNGS + 1)
        features = rollout.latents.reshape(len(is_real), -1)
        features[:, 0], features[~is_real] = 1, 0  # in place, as a copy would take longer than all else here
        moments = peers.sum((features.T @ features).astype(np.float64))
        if not moments[0, 0]:
            return rollout.advantages

        # Plain returns get a baseline by regression on the heads' last layers.
        plain = [*range(HOME), RUNGS]
        weights = np.linalg.solve(_ridge(moments, 1e-3), peers.sum(features.T @ estimates[:, plain]))
        estimates[:, plain] -= features @ weights.astype(np.float32)

        width = self.gradients.shape[3]
        centred = estimates - peers.sum(estimates.sum(axis=0)) / np.float32(moments[0, 0])
        scores = _scores(runner, rollout, features[:, 1:width], self.gradients.shape[2])
        self._add(rollout, centred * is_real[:, None], np.where(is_real[:, None], scores, 0), features[:, :width])
        self._move(np.linalg.inv(np.linalg.cholesky(_ridge(moments[:width, :width], 1e-2))).T.astype(np.float32))
        return estimates[:, int(self.counts[0])].reshape(rollout.n_envs, -1).T.copy()

    def _add(self, rollout: Rollout, estimates: np.ndarray, scores: np.ndarray, features: np.ndarray) -> None:
        """Each rollout weighs the same, whatever the size of its rewards."""
        totals = features[:, 0].cumsum(dtype=np.int64)  # each group has as many real steps
        edges = totals.searchsorted(totals[-1] * np.arange(GROUPS + 1) // GROUPS, "right").tolist()
        factors = estimates.T.copy()[:, None], scores.T.copy()  # their product is [rungs, outputs, rows]
        sums = np.array([(factors[0][..., a:b] * factors[1][:, a:b]) @ features[a:b] for a, b in pairwise(edges)])
        squares = rollout.peers.sum(np.square([np.linalg.norm(estimates[:, RUNGS - 1]), np.linalg.norm(scores)]))
        self.gradients.mul_(KEPT).add_(torch.from_numpy(rollout.peers.sum(sums) / (np.sqrt(squares).prod() + 1e-12)))
        self.counts[1] += 1

    def _move(self, whitening: np.ndarray) -> None:
        rung, rollouts = self.counts.tolist()
        white = (self.gradients.numpy() @ whitening).reshape(GROUPS, RUNGS + 1, -1).astype(np.float64)

        def bias(rung: int) -> float:
            longer = range(rung + 1, RUNGS) if rung >= HOME else [*range(rung + 1, HOME), RUNGS - 1, RUNGS]
            return max((_agreement(white[:, other] - white[:, rung]) for other in longer), default=0)

        if rollouts < WARM_UP:
            return
        if bias(rung) > CLIMB:
            self.counts[0] += 1
        # Where nothing is being learned, nothing differs either. So it descends only to a clear signal.
        elif rung and bias(rung - 1) < DESCEND and _agreement(white[:, rung - 1]) > SIGNAL:
            self.counts[0] -= 1


def _ladder(rollout: Rollout) -> list[tuple[float, float]]:
    gamma, lam = rollout.gamma, rollout.gae_lambda
    short = [(min(discount, gamma), 1.0) for discount in (*DISCOUNTS, WITNESS)]
    return [*short[:-1], *((gamma, max(lam, other)) for other in (lam, *LAMBDAS)), short[-1]]


def _agreement(vectors: np.ndarray) -> float:
    """How clearly the groups' vectors share a direction, in standard errors. Noise gives about 0 ± 1."""
    products = vectors @ vectors.T
    np.fill_diagonal(products, 0)  # each pair is left twice
    return float(products.sum() / (2**0.5 * np.linalg.norm(products) or 1))


def _ridge(moments: np.ndarray, share: float) -> np.ndarray:
    return moments + np.eye(len(moments)) * share * moments.trace() / len(moments)


def _scores(runner: Runner, rollout: Rollout, latents: np.ndarray, size: int) -> np.ndarray:
    """[rows, size]: the gradient of each action's log-probability by the actor's outputs."""
    policy, spec, taken = runner.network.policy, runner.actions, (rollout.actions, rollout.action_masks)
    rows = [None if one is None else one.swapaxes(0, 1).reshape(len(latents), -1) for one in taken]
    outputs, actions, allowed = (as_tensors(one, policy.device) for one in (runner.outputs(latents), *rows))
    log_std = policy.log_std.detach() if spec.continuous and not policy.use_sde else None
    with torch.enable_grad():
        total = ActionDistribution(spec, outputs.requires_grad_(), log_std, allowed).log_prob(actions).sum()
        scores = torch.autograd.grad(total, outputs)[0].cpu().numpy()
    if scores.shape[1] == size:
        return scores
    return scores @ np.random.default_rng(0).standard_normal((scores.shape[1], size), np.float32)

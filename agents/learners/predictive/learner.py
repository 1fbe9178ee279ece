"""The memory trains in bursts, and is frozen between them. So the actor and the critics learn from single rows."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from recall_rl.agents.acting.runners import Fingerprint
from recall_rl.agents.imitation import handover
from recall_rl.agents.kernels.adam import ClippedStep
from recall_rl.agents.kernels.helper import HELPER
from recall_rl.agents.kernels.obstacles import Obstacle
from recall_rl.agents.kernels.precision import PRECISION
from recall_rl.agents.learners import horizon
from recall_rl.agents.learners.guidance import Imitation
from recall_rl.agents.learners.predictive import hindsight
from recall_rl.agents.learners.predictive.acting import policy_of
from recall_rl.agents.learners.predictive.kernel_update import KernelUpdate
from recall_rl.agents.learners.predictive.networks import Networks
from recall_rl.agents.learners.predictive.prediction import train_memory
from recall_rl.agents.learners.predictive.replay import Replay, measure, taken
from recall_rl.agents.learners.predictive.settings import PredictiveSettings
from recall_rl.agents.learners.predictive.table import Table, blocks, draw_recent, features_of
from recall_rl.agents.learners.predictive.torch_update import REWARD_SHARE, TorchUpdate
from recall_rl.agents.learners.protocol import Context
from recall_rl.agents.learners.relabelling import relabelled
from recall_rl.base.arrays import Arrays
from recall_rl.base.normalizer import Normalizer
from recall_rl.base.protocols import ComputePath, Decision, Policy, Stateful
from recall_rl.base.spaces.actions import ActionSpec
from recall_rl.base.spaces.observations import ObservationSpec
from recall_rl.base.spaces.slots import match_slots
from recall_rl.base.transition import Transition
from recall_rl.base.units import believable, two_largest
from recall_rl.episodes.columns import from_columns, to_columns
from recall_rl.episodes.ring import Columns
from recall_rl.episodes.sequences import generator
from recall_rl.wrappers.rewards.demonstrations import Demonstrations
from recall_rl.wrappers.rewards.provider import RewardProvider

ROUND_STEPS = 8  # env steps between two rounds of updates
ACTOR_INTERVAL = 2  # updates of the critics for each of the actor
SHARED_TARGETS = 4  # updates whose targets are worked out in one pass
FEWEST_BURST_STEPS, BURST_GROWTH = 200, 0.03  # of the replay, so that a burst's cost is a fixed share
FADE_STEPS, MEMORY_FADE_STEPS, MEMORY_FADE = 10_000, 3_000, 0.7  # rates fall as a power of the steps beyond these
VALUE_ENTROPY, CHOICE_ENTROPY = -0.7, 0.4  # the targets: for each value, and as a share of a branch's largest
FIRST_VIEW, VIEW_STEPS = 25, 300  # half the steps that the discount spans at first, and the env steps that add one
RANDOM_EPISODES, MOST_RANDOM = 5, 5  # it plays so many at random, for at most so many times `learning_starts`
FIRST_ENT_COEF, ENT_COEF_RATE = 0.1, 0.005
AVERAGED_STEPS = 1_000
MEMORY_DECAY = 0.004  # for each step
HANDOVER = 1000, 2000  # env steps after `pretrain`: of the critics alone, and while the actor's rates rise
# After logs: the pull to the values and to the choices that were taken, and the env steps that quarter it.
VALUE_PULL, CHOICE_PULL, PULL_STEPS = 3.0, 0.15, 3_000
LOG_STEPS, LOG_ENT_COEF = 4_000, 0.003  # it first learns as much as in so many steps, and starts with little noise
REPLAY_BYTES = 400_000_000  # of observations. A burst holds a second copy.
SLOT_BYTES = 50  # half of what a slot adds to each row of the table


@dataclass
class Progress:
    log_ent_coefs: list[float]
    steps: int = 0
    round_at: int = 0
    burst_at: int = 0
    reward_scale: float = 1.0
    episode_length: float = horizon.LONGEST
    gap: float = 0.0  # steps between two clues
    ending_share: float = 0.0  # of the episodes: those that the task ended, and not a time limit
    episodes: int = 0
    began_untrained: bool | None = None  # and so with random actions
    normalizer: dict[str, Any] | None = None  # VecNormalize's statistics at the last burst

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update(asdict(Progress(**state)))


class Lessons(NamedTuple):
    """For each row of `table`, a critic that reads `inputs` learns `returns + discounts * value(ahead)`."""

    table: Table
    inputs: np.ndarray
    returns: np.ndarray
    ahead: np.ndarray
    discounts: np.ndarray


class PredictiveLearner:
    Settings = PredictiveSettings
    policy_of = staticmethod(policy_of)
    keeps_near_demos = True

    def __init__(self, settings: PredictiveSettings, context: Context) -> None:
        for provider in settings.reward_providers or ():
            if provider.gamma not in (settings.gamma, RewardProvider().gamma):
                raise ValueError(
                    f"{provider.name} has gamma={provider.gamma}, but the predictive learner adds all rewards up and "
                    "discounts them alike. Leave the provider's unset, or give the learner the same."
                )
        self.settings, self.context = settings, context
        self.networks = networks = Networks(context.observation_space, context.action_space, settings)
        self.actor, spec = networks.to(context.device).actor, networks.actor.memory.choices
        predicting = [{"params": module.parameters()} for module in (self.actor.memory, networks.predictor)]
        self.optimizers = {
            "Actor": torch.optim.Adam(networks.explorer.head.parameters()),
            "Critic": torch.optim.Adam(networks.critics.parameters()),
            "Memory": torch.optim.Adam(predicting, betas=(0.9, 0.99)),
        }
        self.progress = Progress([float(np.log(FIRST_ENT_COEF))] * (bool(spec.continuous) + len(spec.branches)))
        self.replay_buffer = Replay(context.n_envs, self.actor.actions.mask_size)
        self._imitation = Imitation(settings, context, networks.explorer.parameters())
        self._built_for: tuple[Fingerprint, bool] | None = None
        self._checked_env: object = None

    @staticmethod
    def preset(observation_space: spaces.Space, action_space: spaces.Space) -> dict[str, Any]:
        sensors = ObservationSpec(observation_space).sensors.values()
        size = sum(int(np.prod(sensor.shape)) * np.dtype(sensor.dtype).itemsize for sensor in sensors)
        slots = match_slots(ObservationSpec(observation_space), ActionSpec(action_space), True)
        size += SLOT_BYTES * slots.size if slots else 0
        return {
            "slots": True,
            "novelty": True,
            "bfloat16": True,
            "steps": 20_000,
            "device": "cpu",
            "buffer_size": min(PredictiveSettings.buffer_size, REPLAY_BYTES // size),
        }

    @property
    def path(self) -> ComputePath:
        return self._current_update().path

    @property
    def gamma(self) -> float:
        """A short view is learned sooner. But where episodes can end, one that stays short trades the end for haste.

        Like all that the table depends on, it changes only at a burst.
        """
        progress = self.progress
        longest = min(FIRST_VIEW + progress.burst_at / VIEW_STEPS, horizon.LONGEST * (1 + progress.ending_share) / 2)
        reach = max(progress.gap, self.settings.memory_horizon or 0)
        own = horizon.discount_for(progress.episode_length, reach, 2, longest)
        return own if self.settings.gamma is None else self.settings.gamma

    def parts(self) -> dict[str, Stateful]:
        nets = self.networks
        modules = {"Explorer": nets.explorer.head, "Predictor": nets.predictor, "Critics": nets.critics}
        parts: dict[str, Stateful] = {"Module:Targets": nets.targets, "Module:Progress": self.progress}
        parts |= {f"Module:{name}": part for name, part in modules.items()}
        parts |= {f"Optimizer:{name}": part for name, part in self.optimizers.items()}
        return parts | self._imitation.parts()

    def policy(self) -> Policy:
        self._current_update()
        thread = threading.get_ident()  # each has its own, as kernels reuse their working memory
        return self._policies.get(thread) or self._policies.setdefault(thread, policy_of(self.actor))

    def pretrain(self, demos: Demonstrations, clone: Callable[..., None]) -> None:
        """A fresh model also learns from the rewards, if there are any, and keeps the steps in its replay."""
        replay, episodes = self.replay_buffer, demos.buffer.episodes.values()
        clone(self.networks.explorer)
        replay.table, self.progress.began_untrained = None, False
        if not replay.rows.tail and any(episode.rewards.any() for episode in episodes):
            for episode in episodes:
                replay.add_log(episode, self.actor.actions)
            with PRECISION.bfloat16(self.settings.bfloat16):
                self._learn_from_logs()
        _follow(self.actor.head, self.networks.explorer.head, 1)
        handover.begin(self.actor)

    def _learn_from_logs(self) -> None:
        self.begin()
        self.progress.log_ent_coefs = [float(np.log(LOG_ENT_COEF))] * len(self.progress.log_ent_coefs)
        self._burst(steps := min(LOG_STEPS, 2 * self.replay_buffer.logged))
        self.replay_buffer.table = self._lessons()
        for before in range(0, steps, ROUND_STEPS):
            self._round(self.replay_buffer.table, before, before + ROUND_STEPS)

    def begin(self) -> None:
        if (env := self.context.env) and env is not self._checked_env:
            self._goal_env = env if self.settings.hindsight and hindsight.has_goals(env) else None
            self._checked_env = env
        self._current_update()

    def decide(self, obs: Arrays, state: np.ndarray, masks: np.ndarray | None) -> Decision:
        actions, state = self._update.policy.act(obs, state, masks, False)
        if self._acts_at_random():
            actions = self.actor.actions.random(len(state), masks, generator(None))
            if size := self.actor.previous_action_size:
                state[:, -size:] = self.actor.actions.encode(actions)
        return Decision(actions, state)

    def observe(self, step: Transition) -> bool:
        self.replay_buffer.add(step)
        self.progress.steps += step.size
        self.progress.episodes += int(np.count_nonzero(step.dones))
        return self.progress.steps >= self.progress.round_at + ROUND_STEPS

    def update(self) -> dict[str, float]:
        settings, progress, replay, figures = self.settings, self.progress, self.replay_buffer, {}
        before, progress.round_at = progress.round_at, progress.steps
        # A model that was loaded without its replay waits again.
        if min(progress.steps, replay.rows.tail) < settings.learning_starts and not replay.logged:
            return {}
        self._current_update()
        interval = max(FEWEST_BURST_STEPS, BURST_GROWTH * replay.size())
        with PRECISION.bfloat16(settings.bfloat16):
            if not replay.settled or progress.steps >= progress.burst_at + interval:
                figures = self._burst(progress.steps - progress.burst_at)
            if replay.table is None:  # it follows from what checkpoints hold, so a resumed run finds the same
                replay.table = self._lessons()
            with HELPER.helping(isinstance(self._update, KernelUpdate)):
                figures |= self._round(replay.table, before, progress.steps)
        handover.count(self.actor, progress.steps - before)
        return figures

    def _burst(self, new_steps: int) -> dict[str, float]:
        """Take in the new steps, and train all that the table depends on."""
        settings, progress, replay, memory = self.settings, self.progress, self.replay_buffer, self.actor.memory
        updates = round(new_steps * settings.memory_updates_per_step)
        known, progress.burst_at, share = replay.settled, progress.steps, self._actor_share()
        replay.settle(settings.buffer_size)
        if self._goal_env:
            hindsight.relabel(replay, self._goal_env, known)
            replay.settle(settings.buffer_size)
        progress.normalizer = asdict(normalizer) if (normalizer := self.context.normalizer()) else None
        rows, rewards = self._read(updates)
        progress.episode_length, progress.gap, progress.ending_share = measure(rows)
        fresh, steps = taken(rows, rows["position"] >= max(known, replay.logged)), ~rows["first"]
        memory.encoder.observe(from_columns("obs", fresh), starts=int(fresh["first"].sum()))

        # Scales are the replay's. If that lacks most of the run, the old ones still count.
        weight = min(1.0, replay.size() / min(progress.steps or 1, settings.buffer_size))
        changes = np.diff(features_of(self._update.reader, rows), axis=0)
        scale = float(np.sqrt(np.square(rewards[steps], dtype=float).mean())) or 1.0
        progress.reward_scale = weight * scale + (1 - weight) * progress.reward_scale
        usual = np.sqrt(np.square(changes[steps[1:]]).mean(axis=0)) + 1e-3
        memory.usual_change.lerp_(memory.usual_change.new_tensor(usual), weight * share)

        rate = settings.memory_learning_rate * (1 + self._age() / self._scarcity() / MEMORY_FADE_STEPS) ** -MEMORY_FADE
        for group, own in zip(self.optimizers["Memory"].param_groups, (share * rate, rate), strict=True):
            group["lr"] = own
        table = Table(rows, rewards / progress.reward_scale, self.actor, self._update.reader)
        step = ClippedStep(self.optimizers["Memory"], settings.use_kernels)
        loss = train_memory(self.networks, table, step, updates, self._scarcity())
        return {"prediction_loss": loss} | self._clone(updates)

    def _lessons(self) -> Lessons:
        settings, (rows, rewards) = self.settings, self._read()
        table = Table(rows, rewards / self.progress.reward_scale, self.actor, self._update.reader)
        if settings.novelty:
            table.add_novelty(self.actor.memory.feature_size)
        returns, ahead, discounts = table.returns(self.gamma, settings.n_steps)
        parts = [self._update.critic_inputs(table.beliefs[one], table.actions[one]) for one in blocks(len(returns))]
        inputs, predicted = map(np.concatenate, zip(*parts, strict=True))
        return Lessons(table, inputs, np.float32(REWARD_SHARE) * returns - predicted, ahead, discounts)

    def _round(self, lessons: Lessons, before: int, after: int) -> dict[str, float]:
        """The updates that are due for the steps between those two counts."""
        settings, progress, update, nets = self.settings, self.progress, self._update, self.networks
        first, last = (int(steps * settings.updates_per_step) for steps in (before, after))
        fade, share, steps = (1 + self._age() / FADE_STEPS) ** -0.5, self._actor_share(), after - before
        self.optimizers["Critic"].param_groups[0]["lr"] = fade * settings.learning_rate
        self.optimizers["Actor"].param_groups[0]["lr"] = fade * share * settings.actor_learning_rate
        spec, table, figures = self.actor.memory.choices, lessons.table, {"gamma": self.gamma}
        sizes = np.array([spec.continuous] * bool(spec.continuous) + table.largest_entropies)
        wanted = np.array([VALUE_ENTROPY] * bool(spec.continuous) + [CHOICE_ENTROPY] * len(spec.branches))
        logged = self.replay_buffer.logged
        closeness = (1 + progress.steps / PULL_STEPS) ** -2 if logged else 0.0
        pulls = np.repeat([VALUE_PULL, CHOICE_PULL], [spec.continuous, spec.mask_size]).astype(np.float32) * closeness

        batches = table.steps[draw_recent(len(table.steps), (last - first, settings.batch_size))]
        for index, rows in enumerate(batches):
            if index % SHARED_TARGETS == 0:
                group = batches[index : index + SHARED_TARGETS]
                values = update.next_values(*table.seen_at(lessons.ahead[group.ravel()])).reshape(group.shape)
                targets = lessons.returns[group] + lessons.discounts[group] * values
            inputs, actions = lessons.inputs.take(rows, axis=0), table.actions.take(rows, axis=0)
            figures["critic_loss"] = update.train_critics(inputs, actions, targets[index % SHARED_TARGETS])
            if (first + index) % ACTOR_INTERVAL == 0:
                entropies = update.train_actor(*table.seen_at(rows), np.exp(progress.log_ent_coefs), actions, pulls)
                lack = np.clip((wanted * sizes - entropies) / (sizes + 1e-3), -1, 1)
                rate = ENT_COEF_RATE * share * (1 - closeness)
                progress.log_ent_coefs = (progress.log_ent_coefs + rate * lack).tolist()
        with handover.frozen(self.actor.memory.parameters() if settings.cloning else ()):
            figures |= self._clone(len(batches) // ACTOR_INTERVAL)
        nets.shrink_memory_weights((1 - MEMORY_DECAY / self._scarcity() * fade * share) ** steps)
        _follow(nets.targets, nets.critics, 1 - (1 - settings.tau) ** steps)
        span = AVERAGED_STEPS if share < 1 else min(AVERAGED_STEPS, (after + logged) / 12)
        _follow(self.actor.head, nets.explorer.head, min(1, share * steps / span))
        return figures | {"ent_coef": float(np.exp(progress.log_ent_coefs).mean())}

    def _read(self, updates: int = 0) -> tuple[Columns, np.ndarray]:
        """The replay as the networks see it, and its rewards with the providers' after so many more updates."""
        rows = self.replay_buffer.read()
        obs, rewards = from_columns("obs", rows), believable(rows["rewards"], two_largest(np.zeros(2), rows["rewards"]))
        rewards = relabelled(self.settings, self.context, rows | {"obs": obs, "rewards": rewards}, updates)
        if self.progress.normalizer:
            rows |= to_columns("obs", Normalizer(**self.progress.normalizer)(obs))
        return rows, rewards

    def _clone(self, updates: int) -> dict[str, float]:
        size, rate = self.settings.batch_size, self.settings.actor_learning_rate
        return self._imitation.follow(self.networks.explorer, updates, size, rate)

    def _age(self) -> int:
        """In steps. Those of a log count once they have been learned from."""
        return self.progress.steps and self.progress.steps + min(self.replay_buffer.logged, LOG_STEPS)

    def _scarcity(self) -> float:
        """1 if every step has a reward of its own. What fades with experience does so by clues, and not by steps."""
        return max(1.0, self.progress.gap / 2)

    def _actor_share(self) -> float:
        """Logged rewards have taught the critics already."""
        share = handover.actor_share(self.actor, *HANDOVER)
        return 1.0 if self.replay_buffer.logged else share

    def _acts_at_random(self) -> bool:
        """It goes on after learning has started: an actor that takes over too soon keeps to the first gait it finds."""
        progress = self.progress
        if progress.began_untrained is None:
            progress.began_untrained = not handover.is_under_way(self.actor) and not self.actor.memory.has_seen_steps()
        times = MOST_RANDOM if progress.episodes < RANDOM_EPISODES else 1
        return progress.began_untrained and progress.steps < times * self.settings.learning_starts

    def _current_update(self) -> KernelUpdate | TorchUpdate:
        """On kernels, unless they would not do just what torch does. It is made again when its parts change."""
        use_kernels, known = self.settings.use_kernels, self._built_for
        if known and known[0].matches() and known[1] == use_kernels and all(s.is_current() for s in self._update.steps):
            return self._update
        steps = [ClippedStep(self.optimizers[name], use_kernels) for name in ("Actor", "Critic")]
        self.actor.memory.use_kernels, self.replay_buffer.table = use_kernels, None
        try:
            self._update: KernelUpdate | TorchUpdate = KernelUpdate(self.networks, steps)
        except Obstacle as obstacle:
            self._update = TorchUpdate(self.networks, steps, str(obstacle))
        self._built_for = Fingerprint(self.networks), use_kernels
        self._policies: dict[int, Policy] = {}
        return self._update


@torch.no_grad()
def _follow(average: nn.Module, module: nn.Module, share: float) -> None:
    for own, other in zip(average.parameters(), module.parameters(), strict=True):
        own.lerp_(other, share)

"""Findings about how the learning went."""

import math

import numpy as np

from recall_rl.advice import FEW_STEPS
from recall_rl.diagnosis.evidence import Evidence, smoothed
from recall_rl.diagnosis.recording import Recording, Sketch
from recall_rl.diagnosis.report import Finding
from recall_rl.runs.console.output import number
from recall_rl.runs.files.progress import (
    HIGH_RETURN,
    LOW_RETURN,
    MEAN_LENGTH,
    MEAN_RETURN,
    RECENT_EPISODES,
    UPDATES,
    columns,
)
from recall_rl.runs.samples import SURE

# Too few for an agent that has learned nothing, and for one that is still getting better.
FEW_ROLLOUTS, FEW_GRADIENT_STEPS = (30, 12), (500, 200)
COLLAPSED_ENTROPY, COLLAPSED_SPREAD = 0.1, 0.02  # of a uniform choice's, and of half the action's range
LITTLE_EXPLAINED, PREDICTABLE = 0.1, 0.3
# Shares of the lead over a random policy.
RISE, FALL, DEEP_FALL = 0.15, 0.3, 0.6
DETERMINISTIC_GAP, SAMPLED_GAP = 0.3, 0.7


def no_better_than_random(evidence: Evidence) -> Finding | None:
    best, random = evidence.best, evidence.random
    if not evidence.has_failed or best is None or random is None:
        return None
    core = (evidence.settings.get("policy_kwargs") or {}).get("core")
    advice = (
        'Give it a memory: leave out core="none". '
        * (core == "none")
        + "Deal with any other finding first. Then check that the observation shows what the reward depends on, "
        "and train for longer. If rewards are rare, add --novelty 0.1 or --demos."
        + " If a cue comes long before its reward, set memory_horizon to that distance."
        * (core is not None)
    )
    figures = {"score": best.mean, "random": random.mean, "episodes": len(best.values), "std": best.std}
    message = f"Its {evidence.unit} is {number(best.mean)}, and a random policy's is {number(random.mean)}."
    return Finding("no_better_than_random", f"The agent is no better than random. {message}", figures, advice)


def too_few_updates(evidence: Evidence) -> Finding | None:
    if "n_epochs" in evidence.settings:
        rollout = evidence.settings["n_steps"] * evidence.n_envs * evidence.workers
        # A rollout has fewer steps where some rows are idle, and an update fewer epochs where it stops early.
        epochs = int(columns(evidence.rows, UPDATES)[1].max(initial=0))
        count, limits = max(evidence.steps // rollout, epochs // evidence.settings["n_epochs"]), FEW_ROLLOUTS
        cause = f", one for each rollout of {rollout:,} steps"
        advice = f"Train for at least {100 * rollout:,} steps, or shorten the rollout with a lower n_steps or n_envs."
        advice += " If steps are scarce, --algo predictive learns more from each." * (evidence.steps <= FEW_STEPS)
    elif evidence.rows:
        count, limits = int(columns(evidence.rows, UPDATES)[1].max(initial=0)), FEW_GRADIENT_STEPS
        pace = ", lower learning_starts or train_freq, or raise gradient_steps" * ("train_freq" in evidence.settings)
        cause, advice = "", f"Train for longer{pace}."
    else:
        return None
    is_unfinished = evidence.has_learned and not evidence.is_solved and _is_rising(evidence)
    if not (count < limits[0] if evidence.has_failed else count < limits[1] and is_unfinished):
        return None
    message = f"The whole run had {count} update{'s' * (count != 1)}{cause}."
    return Finding("too_few_updates", message, {"updates": count, "steps": evidence.steps}, advice)


def _is_rising(evidence: Evidence) -> bool:
    values = evidence.curve[1]
    if len(values) < 6 or evidence.random is None:
        return True
    return bool(values[-1] - values[-1 - len(values) // 3] > RISE * (values[-1] - evidence.random.mean))


def still_improving(evidence: Evidence) -> Finding | None:
    """The run's last sixth beside its fourth. The log's mean lags, so that must not reach back to the start."""
    (steps, values), lengths = evidence.curve, columns(evidence.task_rows, MEAN_LENGTH)[1]
    best, random, sampled = evidence.best, evidence.random, evidence.sampled
    if len(steps) < 6 or best is None or random is None or not evidence.has_learned or evidence.is_solved:
        return None
    before, last = (float(part.mean()) for part in np.array_split(values, 6)[3::2])
    episodes = steps[-1] / lengths[-1] if len(lengths) else math.inf
    error = (sampled or best).std * math.sqrt(2 / max(RECENT_EPISODES, min(episodes / 6, 10 * RECENT_EPISODES)))
    if episodes < RECENT_EPISODES or last - before <= max(SURE * error, RISE * (last - random.mean)):
        return None
    message = f"Late in the run, the {evidence.unit} still rose from {number(before)} to {number(last)}."
    advice = f"Train on, with --resume --steps {2 * evidence.steps}."
    return Finding("still_improving", message, {"before": before, "last": last}, advice)


def policy_collapsed(evidence: Evidence) -> Finding | None:
    """A policy that has found the best play may stop exploring, so there must be a sign of something better."""
    actions, best = evidence.actions, evidence.best
    if actions.continuous:
        (steps, values), widest, limit = columns(evidence.rows, "train/std"), actions.radius.mean(), COLLAPSED_SPREAD
        name, remedy = "spread of its actions", "Lower learning_rate, or raise policy_kwargs.log_std_init or ent_coef."
    else:
        steps, values = columns(evidence.rows, "train/entropy_loss")
        widest, limit = -sum(map(math.log, actions.branches)), COLLAPSED_ENTROPY
        name, remedy = "entropy of its choices", "Lower learning_rate to a third, or raise ent_coef, to 0.02 or more."
    if not len(steps) or not widest or best is None or evidence.is_solved or evidence.settings.get("cloning"):
        return None
    shares = values / widest
    wide = np.flatnonzero(smoothed(shares) > limit)
    first = wide[-1] + 1 if len(wide) else 0
    if first == len(steps) or steps[first] > evidence.steps / 2:
        return None
    # The agent's own luck does not reach the best episode, or the threshold.
    reach = max(float(one.values.max()) + SURE * one.std for one in evidence.own)
    is_short = evidence.best_episode - reach > 0.1 * abs(reach) or evidence.threshold is not None
    if not evidence.has_failed and not is_short:
        return None
    share = abs(float(shares[-1]))
    message = (
        f"The policy stopped exploring by step {steps[first]:,.0f}, before it played well. "
        f"The {name} ended at {share:.1%} of a random policy's."
    )
    return Finding("policy_collapsed", message, {"step": int(steps[first]), "exploration_left": share}, remedy)


def score_fell(evidence: Evidence) -> Finding | None:
    steps, raw = evidence.curve
    if len(steps) < 5 or evidence.random is None:
        return None
    values, errors = smoothed(raw), _errors(evidence)
    top = int((values - SURE * errors).argmax())
    last = float(np.median(raw[-max(1, len(raw) // 20) :]))
    lead, fall = values[top] - evidence.random.mean, values[top] - last
    random_error = evidence.random.std / math.sqrt(len(evidence.random.values))
    noise = SURE * math.hypot(errors[top], errors[-1])
    if lead <= SURE * math.hypot(errors[top], random_error) or fall <= max(noise, FALL * lead):
        return None
    # The log lags behind the model, and sampled actions can lose what deterministic ones keep.
    if evidence.best is not None and values[top] - evidence.best.mean < FALL * lead and fall < DEEP_FALL * lead:
        return None
    message = (
        f"The {evidence.unit} in training fell from {number(values[top])} at step {steps[top]:,.0f} to {number(last)}."
    )
    kept = f"{evidence.best_checkpoint} is the best model that was kept. " if evidence.best_checkpoint else ""
    advice = (
        f"{kept}Lower learning_rate, or let it fall with {{start: A, end: 0}}. --eval-every N keeps the best model. "
        "If the env changes as it runs, that may be the cause."
    )
    return Finding("score_fell", message, {"best": float(values[top]), "step": int(steps[top]), "last": last}, advice)


def _errors(evidence: Evidence) -> np.ndarray:
    """[rows]: a generous standard error for each point of the curve."""
    steps, values = evidence.curve
    if evidence.is_endless:
        return np.full(len(steps), np.abs(np.diff(values)).mean())
    logged = columns(evidence.task_rows, MEAN_RETURN, LOW_RETURN, HIGH_RETURN, MEAN_LENGTH)
    if logged.shape[1] != len(steps):
        return np.full(len(steps), math.inf)
    _, _, low, high, length = logged
    episodes = np.clip(steps / length - evidence.n_envs / 2, 1, RECENT_EPISODES)
    # The first episodes to end are few, and are the short ones.
    return np.where(episodes < 5, math.inf, (high - low) / 2 / np.sqrt(episodes))


def sampled_deterministic_gap(evidence: Evidence) -> Finding | None:
    greedy, sampled, random = evidence.samples.get("deterministic"), evidence.sampled, evidence.random
    if greedy is None or sampled is None or random is None or not evidence.has_learned:
        return None
    gap = (sampled.mean - greedy.mean) / (max(greedy.mean, sampled.mean) - random.mean)
    if evidence.way == "deterministic" and gap > DETERMINISTIC_GAP and sampled.surely_beats(greedy):
        cause = "The policy relies on chance, as it must where it cannot tell two situations apart."
        advice = (
            "Play with sampled actions (--sample, or deterministic=False), or show the agent more, or train for longer."
        )
    elif evidence.way == "sampled" and -gap > DETERMINISTIC_GAP and greedy.surely_beats(sampled):
        cause = "The model samples unless it is told, as that was better after its training."
        advice = "Play with the likeliest actions here (--deterministic, or deterministic=True)."
    # Training's last episodes lag behind the model, so only fresh play can show this one.
    elif -gap > SAMPLED_GAP and "sampled" in evidence.samples and greedy.surely_beats(sampled):
        cause = "The policy is still close to random, and its deterministic score may be luck."
        advice = "Train for longer or lower ent_coef. Unity and Godot may sample, so check which your game does."
    else:
        return None
    message = f"Its {evidence.unit} is {number(sampled.mean)} with sampled actions and {number(greedy.mean)} without."
    figures = {"sampled": sampled.mean, "deterministic": greedy.mean, "random": random.mean}
    return Finding("sampled_deterministic_gap", f"{message} {cause}", figures, advice)


def critic_explains_nothing(evidence: Evidence) -> Finding | None:
    """Where returns are noise a sound critic explains nothing either, which matters only if the run has failed."""
    explained = columns(evidence.rows, "train/explained_variance")[1]
    if len(explained) < 10 or evidence.is_solved or (share := _late(explained)) > LITTLE_EXPLAINED:
        return None
    if (recording := evidence.recordings.get("sampled")) is None:
        return None
    possible = _predictable_share(recording, evidence.settings.get("gamma") or 0.99)
    message = f"Late in the run, the critic explained {max(share, 0):.0%} of the variation in returns, "
    if possible is not None and possible >= PREDICTABLE:
        message += f"where a plain regression on the observations explains {possible:.0%}."
        advice = "Set normalize_reward=true and vf_coef=0.5. If they are set, try another learning_rate or gamma."
    elif possible is not None and evidence.has_failed:
        message += "and a plain regression on the observations does little better: to the agent, they look like noise."
        advice = "Show the agent what the reward depends on, take chance out of the reward, or lower gamma."
    else:
        return None
    return Finding("critic_explains_nothing", message, {"explained_variance": share, "regression": possible}, advice)


def _late(values: np.ndarray) -> float:
    return float(np.median(values[len(values) // 2 :]))


def _predictable_share(recording: Recording, gamma: float) -> float | None:
    """Of the discounted return's variance, by a fit to the first half of the steps that is tested on the second.

    None if there are too few steps, or the return does not vary.
    """
    rewards, ages = np.array(recording.rewards), np.array(recording.ages)  # [steps, envs]
    returns, unseen = np.zeros_like(rewards), np.ones_like(rewards)  # the weight of what lies beyond the recording
    for step in reversed(range(len(rewards) - 1)):
        onward = gamma * (ages[step + 1] > 0)
        returns[step] = rewards[step] + np.where(onward > 0, onward * returns[step + 1], 0)
        unseen[step] = onward * unseen[step + 1]
    known = np.flatnonzero(np.isfinite(returns) & (unseen < 0.05))
    if len(known) < 200:
        return None
    obs = {key: rows[known] for key, rows in recording.observations().items()}
    sketch = Sketch(recording.spec, obs)(obs).astype(np.float64)
    features, targets = np.column_stack([sketch, np.abs(sketch), np.ones(len(known))]), returns.reshape(-1)[known]
    half = len(known) // 2
    weights = np.linalg.lstsq(features[:half], targets[:half], rcond=1e-6)[0]
    spread = targets[half:].var()
    if spread <= 1e-10 * np.square(targets).mean():
        return None
    return float(1 - (targets[half:] - features[half:] @ weights).var() / spread)

"""Findings about whether the agent is of any use, though it may beat a random policy."""

import math
import re

import numpy as np

from recall_rl.diagnosis.evidence import Evidence
from recall_rl.diagnosis.report import Finding
from recall_rl.runs.console.output import baseline_line, number
from recall_rl.runs.evaluations import PERIODIC_EPISODES
from recall_rl.runs.files.progress import EVAL_RETURN, INFO, columns
from recall_rl.runs.samples import SURE

FEWEST_ACTIONS, CONSTANT, ALIKE = 50, 0.98, 0.05  # steps; a share of them; and of half a value's range
RARE_SUCCESS = 0.05
HELD_OUT_GAP = 0.5  # of the lead over a random policy


def constant_action(evidence: Evidence) -> Finding | None:
    """One action may be the best, but not if it earns nothing."""
    played, spec, best = evidence.plays.get(evidence.way), evidence.actions, evidence.best
    if not evidence.steps or played is None or len(played.actions) < FEWEST_ACTIONS:
        return None
    if evidence.is_solved and best and (best.mean > 0 or evidence.threshold is not None):
        return None
    usual = np.median(actions := np.array(played.actions), axis=0)
    reach = np.concatenate([ALIKE * spec.radius, np.zeros(len(spec.branches))])
    if (share := float((np.abs(actions - usual) <= reach).all(axis=1).mean())) < CONSTANT:
        return None
    action = spec.single(spec.to_env(usual[None]))
    message = f"Whatever it saw, the agent took the action {action!s:.200} in {share:.0%} of {len(actions):,} steps."
    advice = (
        "Check whether the reward pays for doing nothing, or for ending an episode early. Otherwise train for longer, "
        "or with --algo predictive if steps are scarce."
    )
    return Finding("constant_action", message, {"share": share, "action": usual.tolist()}, advice)


def success_never_rose(evidence: Evidence) -> Finding | None:
    played = evidence.plays.get(evidence.way)
    final = played.score().get("info", {}) if played and played.episodes else {}
    logged = {name.removeprefix(INFO) for row in evidence.task_rows for name in row if name.startswith(INFO)}
    for name in sorted(name for name in {*logged, *final} if re.fullmatch(r"(is_?)?success", name, re.IGNORECASE)):
        values = columns(evidence.task_rows, INFO + name)[1]
        late = [*values[len(values) // 2 :], *([final[name]] if name in final else [])]
        if late and max(late[-1], float(np.mean(late))) <= RARE_SUCCESS:
            message = f"The env's {name!r} never rose: it was true at the end of {late[-1]:.0%} of the last episodes."
            advice = (
                "Check that succeeding pays more than failing early. If success is rare, add --novelty 0.1 or "
                "--demos. For an env with goals and compute_reward, use --algo predictive."
            )
            return Finding("success_never_rose", message, {"name": name, "share": float(late[-1])}, advice)
    return None


def behind_baseline(evidence: Evidence) -> Finding | None:
    figures = evidence.stored_score.get("baseline")
    if not figures or not figures["interval"] or figures["interval"][1] >= 0:
        return None
    advice = "Train for longer. Or start from the rule's own episodes: --demos takes what recall_rl.record saves."
    return Finding("behind_baseline", f"The agent is worse than your rule. {baseline_line(figures)}", figures, advice)


def held_out_gap(evidence: Evidence) -> Finding | None:
    """Between the training env and another: that of the run's evaluations, or the one that is diagnosed in."""
    way = evidence.way if evidence.is_other_env else "deterministic"  # as the evaluations played
    seen, fresh, random = evidence.stored.get(way), evidence.samples.get(way), evidence.random
    evaluations = columns(evidence.rows, EVAL_RETURN)[1]
    if fresh is None or random is None or evidence.is_endless:
        return None
    if evidence.is_other_env and seen is not None:
        unseen, error = fresh.mean, fresh.std / math.sqrt(len(fresh.values))
    elif len(evaluations) and not evidence.is_other_env:
        seen, unseen, error = fresh, float(evaluations[-1]), fresh.std / math.sqrt(PERIODIC_EPISODES)
    else:
        return None
    noise = SURE * math.hypot(error, seen.std / math.sqrt(len(seen.values)))
    if not seen.beats(random) or seen.mean - unseen <= max(noise, HELD_OUT_GAP * (seen.mean - random.mean)):
        return None
    message = f"Its mean return is {number(seen.mean)} where it trained, and {number(unseen)} in the other env."
    advice = "It may have learned its episodes by heart. Train on more varied ones, or keep best_model.zip."
    return Finding("held_out_gap", message, {"training": seen.mean, "held_out": unseen, "random": random.mean}, advice)

"""Every check, causes before symptoms, and those that a run can make as it ends."""

import shlex

import numpy as np

from recall_rl.agents.acting.snapshot import plays_sampled
from recall_rl.base.spaces.actions import ActionSpec
from recall_rl.diagnosis import env_checks, learning_checks, result_checks
from recall_rl.diagnosis.evidence import Evidence, threshold_of
from recall_rl.diagnosis.report import Finding
from recall_rl.runs.console.output import way_name
from recall_rl.runs.env_names import needs_naming
from recall_rl.runs.files.folder import RunFolder
from recall_rl.runs.files.progress import STEP_REWARD, columns
from recall_rl.runs.samples import FEWEST_EPISODES, Sample
from recall_rl.runs.training import Trained

CHECKS = (
    env_checks.reward_never_varied,
    env_checks.episodes_never_end,
    env_checks.observations_constant,
    env_checks.observations_outside_space,
    env_checks.observations_unscaled,
    learning_checks.too_few_updates,
    learning_checks.policy_collapsed,
    learning_checks.critic_explains_nothing,
    learning_checks.score_fell,
    learning_checks.no_better_than_random,
    learning_checks.sampled_deterministic_gap,
    result_checks.constant_action,
    result_checks.success_never_rose,
    result_checks.held_out_gap,
    result_checks.behind_baseline,
    learning_checks.still_improving,
    env_checks.env_bound,
)


def findings_in(evidence: Evidence) -> list[Finding]:
    return [finding for check in CHECKS if (finding := check(evidence)) is not None]


def closing_words(folder: RunFolder, trained: Trained) -> list[str]:
    """The findings that follow from the log and from the episodes that the run has played already."""
    model, config, evidence = trained.model, trained.config, Evidence(folder.model, folder)
    evidence.way = way_name(not plays_sampled(model.policy))
    plays = {name: one for name, one in (("random", trained.random), (evidence.way, trained.final)) if one}
    if not plays:
        return []
    evidence.actions, evidence.threshold, evidence.plays = ActionSpec(model.action_space), threshold_of(config), plays
    recent = [episode["r"] for episode in model.ep_info_buffer]
    if not evidence.has_logged_episodes and all(one.is_endless for one in plays.values()):
        evidence.longest_unended = max(max(one.lengths) for one in plays.values())
        recent = columns(evidence.rows, STEP_REWARD)[1, -10:].tolist()
    if len(recent) >= FEWEST_EPISODES and not evidence.is_self_play and evidence.task_rows:
        evidence.in_training = Sample(np.array(recent, np.float64))
    lines = [line for finding in findings_in(evidence) for line in finding.lines()]
    if not evidence.is_compared:
        lines.append("Too few episodes were played to tell whether the agent is better than random.")
    command = f"recall diagnose {shlex.quote(str(folder.name))}" + " --env ENV" * needs_naming(config["env"])
    return [*lines, f"To look deeper: {command}"] if lines else []

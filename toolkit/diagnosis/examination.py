"""`diagnose`: gather the evidence, and draw the findings."""

import contextlib
import os
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm

from recall_rl.agents.acting.agent import Agent
from recall_rl.agents.acting.episodes import Player
from recall_rl.agents.acting.players import AgentPlayer, RandomPlayer
from recall_rl.agents.checkpoints.generators import generators_kept
from recall_rl.agents.sb3.checkpoints.saving import save
from recall_rl.base.arguments import check_integer, check_number
from recall_rl.base.spaces.actions import ActionSpec
from recall_rl.base.spaces.observations import ObservationSpec
from recall_rl.config.layers import Config
from recall_rl.diagnosis.checks import findings_in
from recall_rl.diagnosis.evidence import Evidence, threshold_of
from recall_rl.diagnosis.memory import memory_use
from recall_rl.diagnosis.recording import Recording
from recall_rl.diagnosis.report import Diagnosis, MemoryUse
from recall_rl.runs.console.output import way_name
from recall_rl.runs.env_names import is_engine
from recall_rl.runs.envs.building import Cut
from recall_rl.runs.envs.given import is_ready, named_env
from recall_rl.runs.envs.stored import env_config_for
from recall_rl.runs.files.folder import RunFolder, find_model
from recall_rl.runs.playing import Budget, Played, cut_of, envs_for, play
from recall_rl.runs.samples import Sample, sample_of

MOST_ENVS = 32
# One way of playing gets this many episodes, unless they take more than these steps; then it gets the fewer.
EPISODES, PLAY_STEPS, FEWER_EPISODES = 256, 30_000, 64
STRETCH = 500  # the steps that stand in for an episode where none ends


def diagnose(
    run: str | os.PathLike[str] | BaseAlgorithm,
    env: Any = None,
    *,
    env_kwargs: dict[str, Any] | None = None,
    wrappers: list[str] | None = None,
    seed: int = 0,
    seconds: float = 40,
) -> Diagnosis:
    """Say why an agent is not learning, and whether it uses its memory. It plays fresh episodes, and changes no file.

    :param run: A run folder, a checkpoint or a model. The findings that come from the log need a run folder.
    :param env: As for `train`. By default the run's own, if that has an id.
    :param env_kwargs: Changes to the run's arguments of the env.
    :param wrappers: As "module:Class". By default the run's, of which any that are your own must be named here.
    :param seconds: About the most time to spend playing.
    """
    check_integer("seed", seed, 0)
    check_number("seconds", seconds, 0, above=True)
    if not isinstance(run, str | os.PathLike | BaseAlgorithm):
        raise ValueError(f"Expected a run folder, a checkpoint or a model to diagnose, not {run!r:.80}")
    if isinstance(run, BaseAlgorithm) and env is None:
        raise ValueError("A model needs an env to be diagnosed in, other than the one that it trains in: pass env=")
    given, named = (None, {}) if env is None else named_env(env, env_kwargs or {})
    with generators_kept(), contextlib.ExitStack() as cleanup:
        if isinstance(run, BaseAlgorithm):
            title, path = type(run).__name__, Path(cleanup.enter_context(tempfile.TemporaryDirectory()), "model.zip")
            save(run, path)
        else:
            title, path = os.fspath(run), find_model(Path(run).expanduser())
        evidence = Evidence(path, folder := RunFolder.around(path))
        arguments = named.get("env_kwargs", env_kwargs or {})
        config = env_config_for(path, named.get("env"), arguments, wrappers=wrappers) | {"seed": seed}
        if folder is not None:
            evidence.is_other_env = config.get("env_kwargs", {}) != folder.read_config().get("env_kwargs", {})
        if is_ready(given):  # it is the user's choice, just as it is
            config["expected_env"], evidence.env_workers = {}, 1
        evidence.threshold = threshold_of(config) if given is None else None
        memory = _examine(Agent.load(path), evidence, config, given, cut_of(path), seconds)
        findings = findings_in(evidence)
    if not evidence.rows:
        evidence.notes.append("There is no log, so the course of the training was not checked.")
    if missing := [name for name in evidence.plays if name not in evidence.samples]:
        evidence.notes.append(f"There was too little time to score {' and '.join(missing)} play. Raise --seconds.")
    scores, measure = {name: one.mean for name, one in evidence.samples.items()}, evidence.unit.replace(" ", "_")
    facts = evidence.steps, findings, memory, evidence.notes, measure, scores, evidence.is_compared, evidence.rows
    return Diagnosis(title, str(config["env"]), *facts)


def _examine(agent: Agent, evidence: Evidence, config: Config, given: object, cut: Cut, seconds: float) -> MemoryUse:
    """Add the three ways of playing to the evidence, and test the memory in the time that is left."""
    has_workers, seed, evidence.way = evidence.env_workers > 1, config["seed"], way_name(agent.deterministic)
    config = config | {"env_workers": evidence.env_workers * has_workers}
    n_envs, evidence.actions = (
        evidence.n_envs if has_workers else min(evidence.n_envs, MOST_ENVS),
        ActionSpec(agent.action_space),
    )
    env_seed = None if given is None and is_engine(config["env"]) else seed  # a game would restart for each seed
    with contextlib.ExitStack() as opened:
        venv = opened.enter_context(envs_for(agent, config, n_envs, cut, given=given))
        deadline, spec = time.monotonic() + seconds, ObservationSpec(venv.observation_space)
        if not evidence.has_logged_episodes:
            budget = Budget(venv.num_envs, patience=seconds / 8, longest=cut.steps + 1)
            players = RandomPlayer(venv.action_space, seed), AgentPlayer(agent, deterministic=False)
            evidence.longest_unended = _longest_unended(play(player, venv, budget, env_seed) for player in players)
        if evidence.is_endless:  # play then goes in stretches
            cut = Cut(min(STRETCH, max(10, evidence.longest_unended // 10)), is_forced=True)
            if env_seed is not None and not is_ready(given):
                opened.close()
                venv = opened.enter_context(envs_for(agent, config, n_envs, cut, given=given))
        budget = Budget(
            EPISODES, seconds / 10, PLAY_STEPS, seconds / 4, cut.steps + 1, FEWER_EPISODES, not cut.is_forced
        )
        for name in "random", "deterministic", "sampled":
            if name == "random":
                recording = Recording(RandomPlayer(venv.action_space, seed), spec)
            else:
                recording = Recording(AgentPlayer(agent, name == "deterministic"), spec, agent)
            evidence.recordings[name] = recording
            evidence.plays[name] = play(recording, venv, budget, env_seed, on_step=recording.note_rewards)

        def trial(player: Player) -> Sample | None:
            is_late = time.monotonic() > deadline
            return None if is_late else sample_of(play(player, venv, budget, env_seed), evidence.is_endless)

        return memory_use(agent, evidence, trial, seed)


def _longest_unended(plays: Iterable[Played]) -> int:
    """0 as soon as an episode has ended."""
    longest = 0
    for played in plays:
        if not played.is_endless:
            return 0
        longest = max(longest, *played.lengths)
    return longest

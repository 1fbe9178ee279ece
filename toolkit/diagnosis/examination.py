"""`diagnose`: gather the evidence, and draw the findings."""

import contextlib
import os
import tempfile
import time
from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from recall_rl.agents.acting.agent import Agent
from recall_rl.agents.acting.episodes import Player
from recall_rl.agents.acting.players import AgentPlayer, RandomPlayer
from recall_rl.agents.checkpoints.generators import generators_kept
from recall_rl.agents.checkpoints.manifest import MODEL_FORMAT, read_manifest
from recall_rl.agents.sb3.checkpoints.saving import save
from recall_rl.base.arguments import check_integer, check_number
from recall_rl.base.spaces.actions import ActionSpec
from recall_rl.base.spaces.observations import ObservationSpec
from recall_rl.config.layers import Config
from recall_rl.diagnosis.checks import findings_in
from recall_rl.diagnosis.evidence import Evidence, Sample, sample_of
from recall_rl.diagnosis.memory import memory_use
from recall_rl.diagnosis.recording import Recording
from recall_rl.diagnosis.report import Diagnosis
from recall_rl.diagnosis.stored import from_files, threshold_of
from recall_rl.runs.env_names import is_engine
from recall_rl.runs.envs.building import Cut, open_envs
from recall_rl.runs.envs.given import is_ready, named_env
from recall_rl.runs.envs.stored import env_config_for
from recall_rl.runs.files.folder import RunFolder, find_model
from recall_rl.runs.files.progress import MEAN_RETURN
from recall_rl.runs.playing import Budget, Played, play
from recall_rl.runs.scoring import cut_of, fitted_to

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
    if isinstance(run, BaseAlgorithm):
        if env is None:
            raise ValueError("A model needs an env to be diagnosed in, other than the one that it trains in: pass env=")
        with tempfile.TemporaryDirectory() as scratch:
            save(run, path := Path(scratch, "model.zip"))
            return _examine(type(run).__name__, path, env, env_kwargs or {}, wrappers, seed, seconds)
    if not isinstance(run, str | os.PathLike):
        raise ValueError(f"Expected a run folder, a checkpoint or a model to diagnose, not {run!r:.80}")
    return _examine(os.fspath(run), find_model(Path(run).expanduser()), env, env_kwargs or {}, wrappers, seed, seconds)


def _examine(
    title: str, path: Path, env: Any, env_kwargs: dict[str, Any], wrappers: Any, seed: int, seconds: float
) -> Diagnosis:
    manifest = None if path.suffix.lower() == ".onnx" else read_manifest(path)
    if manifest is None or manifest["format"] != MODEL_FORMAT:
        raise ValueError(
            f"{path} does not say how it was trained. Name a run folder, or a checkpoint that Recall saved."
        )
    given, named = (None, {"env": None, "env_kwargs": env_kwargs}) if env is None else named_env(env, env_kwargs)
    run, steps = RunFolder.around(path), manifest["num_timesteps"]
    config = env_config_for(path, named["env"], named["env_kwargs"], wrappers=wrappers) | {"seed": seed}
    if is_ready(given):  # it is the user's choice, just as it is
        config.pop("expected_env", None)
    logged = from_files(run, steps) | ({"env_workers": 1} if is_ready(given) else {})
    rows, workers = logged["rows"], logged.get("env_workers", 1)
    config |= {"env_workers": workers} if workers > 1 else {}
    with generators_kept(), contextlib.ExitStack() as cleanup:
        agent = Agent.load(path)
        n_envs = manifest["n_envs"] if workers > 1 else min(manifest["n_envs"], MOST_ENVS)
        trials = _Trials(agent, config, given, n_envs, cut_of(path), seconds, cleanup)
        unended = 0 if any(MEAN_RETURN in row for row in rows) else trials.look_for_an_ending()
        evidence = Evidence(
            manifest["settings"],
            steps,
            manifest["n_envs"],
            ActionSpec(agent.action_space),
            is_endless=unended > 0,
            longest_unended=unended,
            is_normalized=manifest["vec_normalize"],
            threshold=threshold_of(config) if given is None else None,
            **logged,
        )
        trials.gather(agent, evidence)
        findings = findings_in(evidence)
        memory = memory_use(agent, evidence, lambda player: trials.run(player, evidence), seed)
    if not rows:
        evidence.notes.append("There is no log, so the course of the training was not checked.")
    if missing := [name for name in evidence.plays if name not in evidence.samples]:
        evidence.notes.append(f"There was too little time to score {' and '.join(missing)} play. Raise --seconds.")
    scores = {name: sample.mean for name, sample in evidence.samples.items()}
    measure = evidence.unit.replace(" ", "_")
    return Diagnosis(
        title, config["env"], steps, findings, memory, evidence.notes, measure, scores, evidence.is_compared, rows
    )


class _Trials:
    """The envs, and the time that is left to play in them."""

    def __init__(
        self,
        agent: Agent,
        config: Config,
        given: Any,
        n_envs: int,
        cut: Cut,
        seconds: float,
        cleanup: contextlib.ExitStack,
    ) -> None:
        self._config, self._given, self._n_envs, self._cut = config, given, n_envs, cut
        self._agent, self._seed, self._seconds = agent, config["seed"], seconds
        self._is_game = given is None and is_engine(config["env"])  # which would restart for each seed
        self._envs = cleanup.enter_context(contextlib.ExitStack())
        self.venv = self._open()
        self._deadline = time.monotonic() + seconds

    def look_for_an_ending(self) -> int:
        """How long episodes went on, if none ended. Play then goes in stretches."""
        budget, longest = Budget(self.venv.num_envs, patience=self._seconds / 8, longest=self._cut.steps + 1), 0
        for player in RandomPlayer(self.venv.action_space, self._seed), AgentPlayer(self._agent, deterministic=False):
            played = play(player, self.venv, budget, None if self._is_game else self._seed)
            if not played.is_endless:
                return 0
            longest = max(longest, *played.lengths)
        self._cut = Cut(min(STRETCH, max(10, longest // 10)), is_forced=True)
        if not self._is_game and not is_ready(self._given):
            self._envs.close()
            self.venv = self._open()
        return longest

    def gather(self, agent: Agent, evidence: Evidence) -> None:
        spec = ObservationSpec(self.venv.observation_space)
        for name in "random", "deterministic", "sampled":
            if name == "random":
                recording = Recording(RandomPlayer(self.venv.action_space, self._seed), spec)
            else:
                recording = Recording(AgentPlayer(agent, name == "deterministic"), spec, agent)
            evidence.plays[name], evidence.recordings[name] = self._play(recording, recording), recording
        evidence.env_seconds = min(played.env_seconds / played.steps for played in evidence.plays.values())

    def run(self, player: Player, evidence: Evidence) -> Sample | None:
        return sample_of(self._play(player), evidence.is_endless) if time.monotonic() < self._deadline else None

    def _play(self, player: Player, recording: Recording | None = None) -> Played:
        limits = self._seconds / 10, PLAY_STEPS, self._seconds / 4, self._cut.steps + 1
        budget = Budget(EPISODES, *limits, FEWER_EPISODES, warms_up=not self._cut.is_forced)
        seed, on_step = None if self._is_game else self._seed, None if recording is None else recording.note_rewards
        return play(player, self.venv, budget, seed, on_step=on_step)

    def _open(self) -> VecEnv:
        venv = open_envs(self._config, self._n_envs, self._cut, self._given)
        if not is_ready(self._given):
            self._envs.callback(venv.close)
        return fitted_to(self._agent, venv, self._config["env"])

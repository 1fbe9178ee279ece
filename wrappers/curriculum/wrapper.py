"""Move an env's parameters through their lessons while a model learns in it."""

from collections import deque
from collections.abc import Mapping
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import SyncVectorEnv, VectorEnv
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from recall_rl.base.arrays import map_arrays
from recall_rl.wrappers.curriculum.attributes import UnknownParameter, parameterize
from recall_rl.wrappers.curriculum.lessons import Lesson, Sampler, read_parameters
from recall_rl.wrappers.games.members import MemberVecEnv
from recall_rl.wrappers.vector.gymnasium_vector import GymnasiumVecEnv
from recall_rl.wrappers.vector.pool import WorkerVecEnv
from recall_rl.wrappers.vector.serial import monitored
from recall_rl.wrappers.vectorize import layers_of, vectorize

COURSE = "Module:Curriculum"  # its name in a checkpoint
SMOOTHING = 0.25  # the weight of the earlier measure, as in ML-Agents


class Course:
    """Where each parameter stands, and so the module that a checkpoint holds. It counts as ML-Agents does."""

    def __init__(self, lessons: dict[str, list[Lesson]]) -> None:
        self.lessons = lessons
        self.numbers, self._smoothed = dict.fromkeys(lessons, 0), dict.fromkeys(lessons, 0.0)
        window = max([1, *(lesson.episodes for course in lessons.values() for lesson in course)])
        self.returns: deque[float] = deque(maxlen=window)  # of the latest episodes since any lesson ended

    def samplers(self) -> dict[str, Sampler]:
        return {name: self.lessons[name][number].value for name, number in self.numbers.items()}

    def advance(self, progress: float) -> list[Lesson]:
        """The lessons that end now."""
        current = {name: self.lessons[name][number] for name, number in self.numbers.items()}
        ended = {name: lesson for name, lesson in current.items() if self._is_passed(name, lesson, progress)}
        for name in ended:
            self.numbers[name] += 1
            self.returns.clear()
        return list(ended.values())

    def state_dict(self) -> dict[str, Any]:
        return {"lessons": dict(self.numbers), "smoothed": dict(self._smoothed), "returns": list(self.returns)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A parameter that is new starts at its first lesson, and one that has lost lessons takes its last."""
        for name, lessons in self.lessons.items():
            self.numbers[name] = min(int(state["lessons"].get(name, 0)), len(lessons) - 1)
            self._smoothed[name] = float(state["smoothed"].get(name, 0.0))
        self.returns = deque(state["returns"], self.returns.maxlen)

    def _is_passed(self, name: str, lesson: Lesson, progress: float) -> bool:
        if len(self.returns) < lesson.episodes:
            return False
        if lesson.reward is None or not self.returns:
            return lesson.progress is not None and progress > lesson.progress
        measure = sum(self.returns) / len(self.returns)
        if lesson.smoothing:
            measure = self._smoothed[name] = SMOOTHING * self._smoothed[name] + (1 - SMOOTHING) * measure
        return measure > lesson.reward


class Curriculum(VecEnvWrapper):
    """Sets an env's parameters for each episode. Lessons move on only while one of Recall's models learns in it.

    :param env: A Gymnasium env, several of them as a VecEnv or a SyncVectorEnv, a `Team`, `SelfPlay` or `UnityVecEnv`.
    :param env_parameters: By name, a value; `{"uniform": [low, high]}`, `{"gaussian": [mean, deviation]}` or
        `{"choice": [...]}`; or `{"lessons": [{"value": ..., "reward": 0.8}, ..., {"value": ...}]}`.
    """

    def __init__(self, env: gym.Env | VectorEnv | VecEnv, env_parameters: Mapping[str, Any]) -> None:
        self._course = Course(read_parameters(env_parameters))
        super().__init__(vectorize(env))
        if any(isinstance(layer, Curriculum) for layer in layers_of(self.venv)):
            raise ValueError("This env has a Curriculum already. Give all of its env_parameters to one.")
        has_lessons = any(len(lessons) > 1 for lessons in self._course.lessons.values())
        if has_lessons and isinstance(base := self.unwrapped, DummyVecEnv):
            base.envs[:] = map(monitored, base.envs)  # lessons count the episodes that Monitor reports
        self._learner: BaseAlgorithm | None = None
        self._sent: dict[str, Sampler] = {}
        self._steps_seen = -1
        self._send()

    @property
    def lessons(self) -> dict[str, int]:
        """The lesson that each parameter is in, counted from 0."""
        return dict(self._course.numbers)

    def get_modules(self) -> dict[str, Any]:
        return {COURSE: self._course}

    def attach(self, model: BaseAlgorithm | None) -> None:
        """With None, it no longer moves on by itself."""
        self._learner, self._steps_seen = model, -1
        self._send()

    def reset(self) -> VecEnvObs:
        self._send()  # a checkpoint may have brought other lessons
        return self.venv.reset()

    def step_wait(self) -> VecEnvStepReturn:
        obs, rewards, dones, infos = self.venv.step_wait()
        model, course = self._learner, self._course
        if model is None or not self._is_learning(model):
            return obs, rewards, dones, infos
        for row in np.flatnonzero(dones).tolist():
            if "episode" in infos[row]:
                course.returns.append(float(infos[row]["episode"]["r"]))
        total = getattr(model, "schedule_end", None) or model._total_timesteps
        ended = course.advance(model.num_timesteps / max(total, 1))
        for name, number in course.numbers.items():
            if len(course.lessons[name]) > 1:
                model.logger.record(f"lesson/{name}", number)
        if ended:
            self._send()
            if any(lesson.reset for lesson in ended):
                obs, dones = self._restart(obs, dones, infos)
        return obs, rewards, dones, infos

    def _is_learning(self, model: BaseAlgorithm) -> bool:
        """Whether the model counts these steps, as it does not those of an evaluation in its own env."""
        seen, self._steps_seen = self._steps_seen, model.num_timesteps
        return model.ep_info_buffer is not None and seen != model.num_timesteps

    def _restart(self, obs: Any, dones: np.ndarray, infos: list[dict[str, Any]]) -> tuple[Any, np.ndarray]:
        if isinstance(base := self.unwrapped, MemberVecEnv):
            base.restart()
            return obs, dones
        for row in np.flatnonzero(~dones).tolist():
            infos[row]["terminal_observation"] = map_arrays(lambda rows, row=row: rows[row].copy(), obs)  # type: ignore[misc]
            infos[row]["TimeLimit.truncated"] = True
        return self.venv.reset(), np.ones_like(dones)

    def _send(self) -> None:
        if (samplers := self._course.samplers()) != self._sent:
            _set_parameters(self.unwrapped, samplers)
            self._sent = samplers


def _set_parameters(base: VecEnv, samplers: dict[str, Sampler]) -> None:
    if hasattr(base, "set_parameters"):  # PettingZoo's games and Unity's
        base.set_parameters(samplers)
    elif isinstance(base, WorkerVecEnv):
        base.in_workers(partial(parameterize, samplers=samplers))
    elif isinstance(base, DummyVecEnv):
        parameterize(base, samplers)
    elif isinstance(base, GymnasiumVecEnv) and isinstance(base.env.unwrapped, SyncVectorEnv):
        parameterize(base.env.unwrapped, samplers)
    else:
        kind = type(base.env.unwrapped if isinstance(base, GymnasiumVecEnv) else base).__name__
        raise UnknownParameter(
            f"env_parameters are set before each env's reset, which a {kind} does not allow. Give make an id or a "
            "function, with env_workers for several processes."
        )

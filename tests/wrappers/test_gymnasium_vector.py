"""Each kind of vector env gives the same real steps as separate envs do."""

import pickle
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector
from stable_baselines3.common.vec_env import VecFrameStack, VecMonitor, VecNormalize

import recall_rl
from recall_rl.base.spaces.actions import ActionSpec
from recall_rl.base.spaces.observations import ObservationSpec
from recall_rl.wrappers.vector.batched import active_rows
from recall_rl.wrappers.vector.masks import MaskReader
from recall_rl.wrappers.vectorize import SerialVecEnv, monitored, vectorize
from tests.tasks import ACTION_SPACES, OBSERVATION_SPACES, Anything, Gates
from tests.wrappers.vector_envs import Clock, Clocks, each_mode, sync

CLOCKS = [partial(Clock, length) for length in (2, 3, 4)]
KINDS = {
    "sync": lambda mode: SyncVectorEnv(CLOCKS, copy=False, autoreset_mode=mode),
    "async": lambda mode: AsyncVectorEnv(CLOCKS, context="fork", autoreset_mode=mode),
    "numpy": lambda mode: Clocks(3, mode),
    "counted": lambda mode: vector.DictInfoToList(vector.RecordEpisodeStatistics(KINDS["sync"](mode))),
}


def real_steps(venv, count=9):
    """Each env's first real steps, read only once the env has moved on."""
    obs, taken, steps = venv.reset(), [], [[] for _ in range(venv.num_envs)]
    for _ in range(2 * count):
        taken.append((obs, venv.active, venv.step_batch(np.zeros(venv.num_envs, np.int64))))
        obs = taken[-1][2].obs
    for obs, active, step in taken:
        ended = step.terminated | step.truncated
        assert not (ended | (step.rewards != 0))[~active].any()
        assert [episode["l"] for episode in step.episodes] == [row + 2 for row in np.flatnonzero(ended)]
        assert [episode["is_success"] for episode in step.episodes] == step.terminated[ended].tolist()
        for row in np.flatnonzero(active):
            info = dict(step.infos[row], episode=[step.infos[row].get("episode", {}).get(key) for key in "rl"])
            arrays = obs, step.rewards, step.terminated, step.truncated, step.final_obs
            steps[row].append([*(array[row] for array in arrays), info])
    venv.close()
    return [row[:count] for row in steps]


@each_mode
@pytest.mark.parametrize("kind", KINDS)
def test_real_steps_are_those_of_separate_envs(kind, mode):
    expected = real_steps(SerialVecEnv([lambda build=build: monitored(build()) for build in CLOCKS]))
    ending = {"step": 2, "is_success": False, "episode": [3, 2], "terminal_observation": [0, 2]}
    np.testing.assert_equal(expected[0][1], [[0, 1], 2, False, True, [0, 2], ending | {"TimeLimit.truncated": True}])
    np.testing.assert_equal(real_steps(vectorize(KINDS[kind](mode))), expected)


def test_the_step_after_an_end_only_brings_the_next_observation():
    venv = VecNormalize(vectorize(Clocks(2, AutoresetMode.NEXT_STEP)), norm_obs=False, norm_reward=False)
    venv.reset()
    venv.step([0, 0])
    assert active_rows(venv) is None
    obs, _, dones, infos = venv.step([0, 0])
    assert (obs[0].tolist(), dones.tolist(), active_rows(venv).tolist()) == ([0, 2], [True, False], [False, True])
    obs, rewards, dones, infos = venv.step([0, 0])
    assert (obs[0].tolist(), rewards.tolist(), dones.tolist()) == ([1, 0], [0, 3], [False, True])
    assert infos[0] == {"began": 1, "TimeLimit.truncated": False}
    assert venv.unwrapped.reset_infos == [{"began": 1}, {"began": 0}]


def test_lazy_infos_act_as_a_list():
    venv = vectorize(Clocks(2, AutoresetMode.NEXT_STEP))
    venv.reset()
    infos = venv.step_batch(np.zeros(2, int)).infos
    infos[-1]["mine"] = 1
    infos[0] = {}
    assert pickle.loads(pickle.dumps(infos)) == [{}, {"step": 1, "mine": 1, "TimeLimit.truncated": False}] == infos[:]


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_the_envs_own_episode_figures_count(mode):
    env = vector.TransformReward(sync(lambda: monitored(Clock(2)), 1, mode), lambda rewards: rewards * 10)
    venv = vectorize(env)
    venv.reset()
    step = [venv.step_batch(np.zeros(1, int)) for _ in range(2)][-1]
    assert (step.rewards[0], step.episodes[0]["r"]) == (20, 3)


@each_mode
@pytest.mark.filterwarnings("ignore:.*Casting input")
@pytest.mark.parametrize(("obs_name", "action_name"), list(zip(OBSERVATION_SPACES, ACTION_SPACES, strict=False)))
def test_any_spaces_and_a_seed(mode, obs_name, action_name):
    obs_space = spaces.Tuple([OBSERVATION_SPACES[obs_name], OBSERVATION_SPACES["nested"]])
    build = partial(Anything, obs_space, ACTION_SPACES[action_name], limit=2, end_chance=0)
    spec, results = ActionSpec(build().action_space), []
    actions = spec.random(2, None, np.random.default_rng(0))
    for venv in SerialVecEnv([build] * 2), vectorize(sync(build, 2, mode)):
        venv.seed(5)
        first, _, step = venv.reset(), venv.step(spec.to_env(actions)), venv.step_batch(spec.to_arrays(actions))
        assert list(step.obs) == list(ObservationSpec(obs_space).sensors)
        results.append([first, step.final_obs, step.infos[1]["terminal_observation"], venv.get_attr("actions")])
    np.testing.assert_equal(*results)


class ClosedAtTheEnd(Gates):
    def _observe(self):
        obs, info = super()._observe()
        if self.steps == self.length:
            for mask in *self.masks, *info.values(), *([obs["action_mask"]] if isinstance(obs, dict) else []):
                mask[:] = 0
        return obs, info


@each_mode
@pytest.mark.parametrize("wrap", [lambda venv: venv, partial(VecNormalize, norm_obs=False)])
@pytest.mark.parametrize("source", ["method", "info", "observation", "none"])
def test_masks_are_those_of_the_next_real_step(mode, source, wrap):
    env = SyncVectorEnv([partial(ClosedAtTheEnd, source, length=length) for length in (2, 3)], autoreset_mode=mode)
    venv = wrap(vectorize(env))
    obs, reader = venv.reset(), MaskReader(venv)
    masks = reader.read(obs)
    for _ in range(14):
        expected = np.array([member.masks[0] for member in env.envs]) | ~venv.unwrapped.active[:, None]
        np.testing.assert_equal(masks, None if source == "none" or expected.all() else expected)
        obs, _, dones, infos = venv.step(expected.argmax(axis=1))
        masks = reader.read(obs, dones, infos)


def test_a_vector_env_gives_all_its_masks_in_one_call():
    env = Clocks(2, AutoresetMode.NEXT_STEP)
    env.action_masks = lambda: np.array([[True, False], [False, True]])
    venv = vectorize(vector.ClipReward(env, 0, 1))
    assert MaskReader(venv).read(venv.reset()).tolist() == [[True, False], [False, True]]
    assert np.stack(venv.env_method("action_masks")).shape == (2, 2)


@pytest.mark.parametrize("kind", ["sync", "async", "numpy"])
def test_attributes(kind):
    venv = vectorize(vector.ClipReward(KINDS[kind](AutoresetMode.NEXT_STEP), 0, 1))
    assert not venv.has_attr("missing")
    with pytest.raises(AttributeError, match="missing"):
        venv.get_attr("missing")
    venv.set_attr("length", 7, indices=1)
    assert venv.get_attr("length") == [2, 7, 4]
    assert venv.get_attr("action_space", 2) == [Clock.action_space]
    assert venv.env_method("rewards", np.array([5, 0.5, -1])) == [1, 0.5, 0]
    with pytest.raises(NotImplementedError, match="leave out indices"):
        venv.env_method("rewards", 1, indices=0)
    assert venv.env_is_wrapped(gym.wrappers.TimeLimit) == [False] * 3
    venv.close()


@pytest.mark.parametrize("how", ["sync", "vector_entry_point"])
def test_rendering(how, monkeypatch):
    pytest.importorskip("pygame")
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    venv = vectorize(gym.make_vec("CartPole-v1", 2, how, render_mode="rgb_array"))
    venv.reset()
    assert venv.render().shape == (800, 600, 3)


class Counting:
    """A model that remembers how many steps it has seen, and checks that against the clock."""

    def predict(self, obs, state, episode_start, deterministic):
        state = np.where(episode_start, 0, 0 if state is None else state + 1)
        is_final = obs[:, 1] == np.arange(len(obs)) + 2
        assert (state == obs[:, 1])[~is_final].all()
        return np.zeros(len(obs), int), state


@each_mode
def test_evaluation_neither_counts_nor_remembers_a_reset(mode):
    seen = []
    options = {"return_episode_rewards": True, "callback": lambda names, _: seen.append(names["current_lengths"][0])}
    assert recall_rl.evaluate(Counting(), Clocks(1, mode), 3, **options) == ([3, 3, 3], [2, 2, 2])
    assert seen == [1, 2] * 3


@each_mode
def test_recording_leaves_out_resets(mode):
    buffer = recall_rl.EpisodeBuffer()
    venv = recall_rl.RecordEpisodes(Clocks(1, mode), buffer)
    venv.reset()
    while len(buffer.episodes) < 2:
        venv.step(np.zeros(1, int))
    for number, episode in buffer.episodes.items():
        assert episode.obs.tolist() == [[number, step] for step in range(3)]
        assert episode.rewards.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("mode", "position", "value", "message"),
    [
        (AutoresetMode.NEXT_STEP, 0, np.zeros(2), r"shape \(2,\), but 3 envs of its space have the shape \(3, 2\)"),
        (AutoresetMode.NEXT_STEP, 1, 1.0, "one reward for each of its 3 envs"),
        (AutoresetMode.NEXT_STEP, 3, False, "one truncated flag for each"),
        (AutoresetMode.NEXT_STEP, 4, {"final_obs": None}, "AutoresetMode.SAME_STEP"),
        (AutoresetMode.SAME_STEP, 2, np.ones(3, bool), r"must give infos\['final_obs'\]"),
        (AutoresetMode.SAME_STEP, 4, [{}] * 3, "as one dict, not as a list"),
    ],
)
def test_results_that_do_not_fit_are_named(mode, position, value, message):
    class Faulty(Clocks):
        def step(self, actions):
            return [value if index == position else part for index, part in enumerate(super().step(actions))]

    venv = vectorize(Faulty(3, mode))
    venv.reset()
    with pytest.raises((ValueError, TypeError), match=message):
        venv.step([0, 0, 0])


def test_a_missing_mode_is_gymnasiums_default_with_a_warning():
    with pytest.warns(UserWarning, match="no metadata"):
        assert vectorize(Clocks(1, None)).mode is AutoresetMode.NEXT_STEP


@pytest.mark.filterwarnings("ignore:The environment is already wrapped")
@pytest.mark.parametrize("wrap", [VecMonitor, partial(VecFrameStack, n_stack=2)])
def test_wrappers_that_would_count_a_reset_are_refused(wrap):
    vectorize(wrap(vectorize(Clocks(2, AutoresetMode.SAME_STEP))))
    with pytest.raises(ValueError, match="resets on the next step"):
        vectorize(wrap(vectorize(Clocks(2, AutoresetMode.NEXT_STEP))))


@pytest.mark.filterwarnings("ignore:.*precision lowered")
def test_envpool():
    envpool = pytest.importorskip("envpool")
    venv = vectorize(envpool.make_gymnasium("CartPole-v1", num_envs=3, max_episode_steps=2, render_mode="rgb_array"))
    venv.seed(1)
    venv.reset()
    steps = [venv.step_batch(np.zeros(3, int)) for _ in range(5)]
    assert [step.rewards[0] for step in steps] == [1, 1, 0, 1, 1]
    assert [[episode["l"] for episode in step.episodes] for step in steps] == [[], [2] * 3, [], [], [2] * 3]
    assert steps[1].truncated.all()
    assert [steps[0].infos[2][key] for key in ("env_id", "elapsed_step")] == [2, 1]
    assert len(venv.get_images()) == 3
    with pytest.raises(ValueError, match="Leave out batch_size"):
        vectorize(envpool.make_gymnasium("CartPole-v1", num_envs=4, batch_size=2))
    with pytest.raises(TypeError, match="envpool.make_gymnasium"):
        vectorize(envpool.make_dm("CartPole-v1"))

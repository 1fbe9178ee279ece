import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecFrameStack

import recall_rl
from benchmarks.team_games import Pair, Passwords, Sacrifice, Survival, Weather, play_team
from recall_rl import Team
from tests.wrappers.self_play.games import both_kinds, ppo, resumable, sac, weights


class Shifts:
    """The member "fast" acts at every tick, "slow" at every third, "late" from tick 4 on, and "never" never.

    A member sees its number, its count of decisions and its last action, and each tick pays it that action.
    """

    possible_agents = ("fast", "slow", "late", "never")

    def observation_space(self, agent):
        return spaces.Box(0, 99, (3,), np.float32)

    def action_space(self, agent):
        return spaces.Discrete(4)

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, ["fast", "slow"]
        self.counts, self.last = dict.fromkeys(self.possible_agents, 0), dict.fromkeys(self.possible_agents, 0)
        return self.look()

    def look(self):
        self.asked = [agent for agent in self.agents if agent != "slow" or self.time % 3 == 0]
        rows = {one: [self.possible_agents.index(one), self.counts[one], self.last[one]] for one in self.asked}
        return rows, {one: {"action_mask": np.arange(4) != self.counts[one] % 4} for one in self.asked}

    def step(self, actions):
        assert list(actions) == self.asked
        for agent, action in actions.items():
            assert action != self.counts[agent] % 4
            self.counts[agent], self.last[agent] = self.counts[agent] + 1, action
        self.time, rewards = self.time + 1, {agent: self.last[agent] for agent in self.agents}
        self.agents = self.agents + ["late"] * (self.time == 4)
        (observations, infos), is_over = self.look(), self.time == 9
        truncations, self.agents = dict.fromkeys(self.agents, is_over), [] if is_over else self.agents
        return observations, rewards, dict.fromkeys(truncations, False), truncations, infos

    def close(self):
        pass


class Transitions(BaseCallback):
    def _on_step(self):
        self.seen = [*getattr(self, "seen", []), self.model.collector.transition]
        return True


def small(env, **policy):
    policy = {"memory_size": 8, "previous_action": True, "privileged_size": env.privileged_size} | policy
    return recall_rl.RecurrentPPO("MemoryPolicy", env, 0.0, n_steps=7, n_epochs=1, policy_kwargs=policy, seed=0)


def test_a_step_is_one_decision_with_its_own_outcome_whenever_that_comes():
    env, watch = Team(Shifts, 2), Transitions()
    model = small(env)
    model.learn(130, watch)
    assert model.num_timesteps == sum(step.size for step in watch.seen)
    for step in watch.seen:
        for row in np.flatnonzero(step.active):
            (member, count, _), action = step.obs[row], step.env_actions[row]
            assert (member, step.starts[row]) == (row % 4, count == 0)
            assert step.final_obs[row].tolist() == [member, count + 1, action]
            assert step.rewards[row] == action * (3 if member == 1 else 1)
    assert [episode["l"] for episode in model.ep_info_buffer][:3] == [9, 3, 5]


def test_each_member_has_a_memory_that_moves_only_with_its_decisions():
    model, watch = small(Team(Shifts, 1), shared_lstm=True), Transitions()
    with torch.no_grad():
        for tensor in model.policy.parameters():
            tensor += 0.3 * torch.randn_like(tensor)
    model.learn(30, watch)
    agent, steps = model.agent(), [step for step in watch.seen if step.active[1]]
    for step in steps:
        agent.reset(None if step.starts[1] else [])
        agent.act(step.obs[1], np.arange(4) == step.env_actions[1])
        np.testing.assert_allclose(agent.state_dict()["memory"][0], step.decision.state[1], atol=1e-6)
    assert len(steps) > 3
    # The weights have not moved, so the update must find the probabilities with which the held actions were drawn.
    assert model.logger.name_to_value["train/approx_kl"] < 1e-9

    game, total = Shifts(), 0
    (observations, infos), _ = game.reset(), agent.reset()
    while game.agents:
        actions = {name: int(infos[name]["action_mask"].argmax()) for name in observations}
        if "slow" in actions:
            actions["slow"] = agent.act(observations["slow"], infos["slow"]["action_mask"])
        observations, rewards, _, _, infos = game.step(actions)
        total += rewards["slow"]
    for player in model, model.agent():
        returns, lengths = recall_rl.evaluate(player, Team(Shifts, 1), 8, return_episode_rewards=True)
        assert len(returns) == 8
        assert {value for value, length in zip(returns, lengths, strict=True) if length == 3} == {total}


def test_recorded_episodes_hold_only_decisions():
    buffer = recall_rl.EpisodeBuffer(1000)
    model = recall_rl.make(recall_rl.RecordEpisodes(Team(Shifts, 1), buffer), n_steps=16, batch_size=16, seed=0)
    model.learn(30)
    for source in buffer, recall_rl.record(Team(Shifts, 1), model, 4, deterministic=False):
        slow = [episode for episode in source.episodes.values() if episode.obs[0, 0] == 1 and episode.length == 3]
        assert slow
        assert all((episode.obs[1:, 2] == episode.actions).all() for episode in slow)


@pytest.mark.parametrize("is_credited", [True, False])
def test_the_dead_earn_what_their_team_does_discounted(is_credited):
    env = Team(Sacrifice, 1, credit_after_death=is_credited)
    env.reset()
    steps = [env.step_batch(np.array([1, 0])) for _ in range(4)]
    assert [bool(step.terminated[0]) for step in steps] == [not is_credited, False, False, is_credited]
    assert sum(step.rewards[0] for step in steps) == pytest.approx(0.99**3 * is_credited)
    assert sorted((one["r"], one["l"]) for step in steps for one in step.episodes) == [(0, 1), (1, 4)]


def test_the_value_after_a_time_limit_counts_for_the_dead_by_its_discount():
    class Cut(Sacrifice):
        def step(self, actions):
            observations, rewards, ended, _, infos = super().step(actions)
            return observations, rewards, ended if self.agents else {}, {} if self.agents else ended, infos

    env = Team(Cut, 400)
    env.attach(type("Model", (), {"gamma": 0.8}))
    env.seed(0)
    env.reset()
    *_, step = [env.step_batch(np.ones(800, int)) for _ in range(4)]
    assert 0.8 * step.truncated[::2].mean() == pytest.approx(0.8**4, abs=0.06)
    assert (step.final_obs[::2][step.truncated[::2]] == [0, 1]).all()  # the survivor's


def test_a_turn_based_game():
    from pettingzoo.utils.conversions import parallel_to_aec

    class Parallel(Passwords):
        metadata, render_mode, possible_agents = {"name": "passwords"}, None, ["a", "b"]
        unwrapped = property(lambda self: self)

        def state(self):
            raise NotImplementedError

        def reset(self, seed=None, options=None):
            return super().reset(seed)[0], {"a": {}, "b": {}}

        def step(self, actions):
            return *super().step(actions)[:4], {"a": {}, "b": {}}

    env, episodes = Team(lambda: parallel_to_aec(Parallel()), 1), []
    obs = env.reset()
    assert env.active.tolist() == [True, False]
    words = np.zeros(2, int)
    for _ in range(24):
        words = np.where(obs[:, 0] == 0, words, obs[:, 0] > 0)
        obs, *_, ended = env.step_batch(words)
        episodes += ended
    assert [(one["r"], one["l"]) for one in episodes] == [(1, 6)] * 4


class Stated(Weather):
    def state(self):
        return np.array(list(self.weather.values()))


def test_the_critic_reads_the_state_or_else_the_teammates():
    env = Team(Stated, 2)
    obs = env.reset()
    np.testing.assert_allclose(env.privileged()[2:], [[*obs[2:, 4], 1, 0], [*obs[2:, 4], 0, 1]])
    env = Team(Weather, 2)
    obs = env.reset()
    np.testing.assert_allclose(env.privileged(), np.c_[obs[[1, 0, 3, 2]], np.ones(4)], atol=1e-6)


@pytest.mark.parametrize("shared", [False, True])
def test_a_privileged_critic_learns_on_kernels_as_in_torch(shared):
    trained = []
    for use_kernels in True, False:
        policy = {"privileged_size": 4, "memory_size": 8, "shared_lstm": shared}
        settings = {"n_steps": 12, "batch_size": 24, "n_epochs": 2, "seed": 0, "use_kernels": use_kernels}
        providers = [recall_rl.RND(hidden_size=4)]
        model = recall_rl.RecurrentPPO(
            "MemoryPolicy", Team(Shifts, 2), policy_kwargs=policy, reward_providers=providers, **settings
        )
        before = copy.deepcopy(model.policy.mlp_extractor.value_net[0].weight)
        assert model.compute_path().name == ("kernels" if use_kernels else "torch")
        trained.append(model.learn(60).policy.state_dict())
        assert (model.policy.mlp_extractor.value_net[0].weight != before)[:, 8:].all()
    torch.testing.assert_close(*trained, atol=2e-5, rtol=1e-3)


class Alone(gym.Env):
    """Its reward is all in its state, and none of it in its observation."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)
    state_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.luck = self.np_random.uniform(-1, 1)
        return np.zeros(1, np.float32), {}

    def state(self):
        return [self.luck]

    def step(self, action):
        return np.zeros(1, np.float32), self.luck, True, False, {}


def test_one_agents_state_reaches_its_critic_and_nothing_else(tmp_path):
    model = recall_rl.make(Alone, seed=0).learn(6000)
    blind = recall_rl.make(Alone, seed=0, policy_kwargs={"privileged_size": 0}).learn(6000)
    explained = [one.logger.name_to_value["train/explained_variance"] for one in (model, blind)]
    assert explained[0] > 0.8 > 0.1 > explained[1]
    model.save(tmp_path / "model.zip")
    recall_rl.load(tmp_path / "model.zip", Alone()).learn(1, reset_num_timesteps=False)
    model.policy.mlp_extractor.value_net[0].weight.data[:] = np.nan
    model.export(tmp_path / "model.onnx")
    for agent in model.agent(), recall_rl.Agent.load(tmp_path / "model.onnx"):
        assert agent.act([0.0]) in (0, 1)
    with pytest.raises(ValueError, match="critic reads 1 privileged values, but the env offers 0"):
        recall_rl.load(tmp_path / "model.zip", type("Bare", (Alone,), {"state_space": None})()).learn(1)


@pytest.mark.parametrize(
    ("game", "steps", "team", "control"),
    [
        (Passwords, 30_000, {}, {"core": "none"}),
        (Sacrifice, 10_000, {"credit_after_death": False}, {}),
    ],
)
def test_a_team_learns_what_its_control_cannot(game, steps, team, control):
    model = recall_rl.make(Team(game), seed=0).learn(steps)
    assert play_team(model.agent, game(), 100) > 0.95
    model = recall_rl.make(Team(game, **team), seed=0, **control).learn(steps)
    assert play_team(model.agent, game(), 100) < 0.5


def returns_of_first(game, leaves_at, **options):
    """What member 0 learns from in the third episode, undiscounted, if all others stay to the end."""
    env, totals = Team(game, 1, **options), []
    env.attach(type("Model", (), {"gamma": 1.0}))
    obs = env.reset()
    for episode in range(3):
        totals.append(0.0)
        for time in range(game.length):
            actions = np.zeros(len(obs), int)
            actions[0] = time == (leaves_at if episode else 0)
            totals[-1] += env.step_batch(actions).rewards[0]
    return totals[-1]


@pytest.mark.parametrize("parting_gift", [0.0, 1.0, 3.0])
def test_leaving_costs_a_member_that_is_paid_to_stay(parting_gift):
    game = type("Game", (Survival,), {"parting_gift": parting_gift})
    assert returns_of_first(game, 1) < returns_of_first(game, 5) < returns_of_first(game, 9)
    is_as_good = returns_of_first(game, 1, credit_after_death=True) >= returns_of_first(
        game, 9, credit_after_death=True
    )
    assert is_as_good


def test_private_rewards_reach_nobody_else():
    class Lottery(Survival):
        def pay(self, agent, leaves):
            return float(agent == "a")

    assert returns_of_first(Lottery, 4) == 5


def test_by_default_members_learn_to_survive():
    scores = []
    for credit in "auto", True:
        model = recall_rl.make(Team(Survival, 8, credit_after_death=credit), seed=0, memory_size=16).learn(30_000)
        scores.append(np.mean([episode["r"] for episode in model.ep_info_buffer]))
    assert scores[0] > 10 > 8 > scores[1]  # the best is 12


def test_sac_stores_the_episodes_of_members_that_wait_or_die():
    model = sac(Team(Shifts, 2)).learn(90)
    store = model.replay_buffer.store
    handles, steps, *_ = store.draw(500, np.random.default_rng(0))
    before, after = store.observations(handles, steps), store.observations(handles, steps + 1)
    assert (before[:, 1] == steps).all()
    assert (after[:, :2] == before[:, :2] + [0, 1]).all()
    assert set(before[:, 0]) == {0, 1, 2}
    assert sac(Team(Survival, 2)).learn(100).num_timesteps >= 100


@both_kinds
@pytest.mark.parametrize("build", [ppo, sac])
def test_a_team_resumes_exactly(tmp_path, kind, build):
    pay = [{"a": 1, "b": 1, "c": 1}] * 6 + [{"b": 2, "c": 1.5}]

    def env():
        team = Team(lambda: resumable(kind)(pay, "abc", exits={"a": 1}), 2)
        return recall_rl.Curriculum(team, {"truncates": {"choice": [False, True]}})

    whole = build(env()).learn(50)
    whole.save(tmp_path / "model.zip", include=["replay_buffer"] if build is sac else None)
    whole.learn(60, reset_num_timesteps=False)
    resumed = recall_rl.load(tmp_path / "model.zip", env()).learn(60, reset_num_timesteps=False)
    np.testing.assert_array_equal(weights(whole), weights(resumed))


@pytest.mark.parametrize("is_cut", [False, True])
def test_rllibs_flag_for_all_ends_the_episode(is_cut):
    class Flagged(Passwords):
        def step(self, actions):
            observations, rewards, *_ = super().step(actions)
            is_over, self.agents = self.time == 3, list(self.possible_agents)
            return observations, rewards, {"__all__": is_over and not is_cut}, {"__all__": is_over and is_cut}, {}

    env = Team(Flagged, 1)
    env.reset()
    *_, step = [env.step_batch(np.zeros(2, int)) for _ in range(3)]
    assert (step.truncated if is_cut else step.terminated).all()
    assert [episode["l"] for episode in step.episodes] == [3, 3]


@pytest.mark.parametrize("kind", ["parallel", "aec"])
def test_a_game_whose_state_is_data(kind):
    import pettingzoo

    assert small(Team(lambda: pettingzoo.make(kind, "classic/rps_v2"), 2)).learn(20).num_timesteps >= 20


def test_bad_teams_are_refused():
    class Unlike(Pair):
        def action_space(self, agent):
            return spaces.Discrete(2 if agent == "a" else 3)

    with pytest.raises(ValueError, match=r"'a' has the spaces .*Discrete\(2\).* 'b' has .*Discrete\(3\)"):
        Team(Unlike)
    with pytest.raises(TypeError, match="function that returns a new game"):
        Team(Passwords())
    with pytest.raises(RuntimeError, match=r"call reset\(\)"):
        Team(Passwords, 1).step(np.zeros(2, int))
    with pytest.raises(ValueError, match="VecFrameStack"):
        recall_rl.make(VecFrameStack(Team(Passwords, 1), 2))

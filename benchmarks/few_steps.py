"""What a learner makes of few steps, with nothing set and the task's id hidden. Each run adds its rows to
results/few_steps.csv, and a run that is there already is skipped.

python benchmarks/few_steps.py run [--tasks Pendulum Hopper] [--learners predictive ppo sac sb3 logs] [--seeds 71 72]
python benchmarks/few_steps.py run --long --seeds 71    # the suite and the control tasks go on to 100,000 steps
python benchmarks/few_steps.py table
python benchmarks/few_steps.py plot --published CSV    # with the columns task, method, steps and score

"logs" is the predictive learner, started from a log, and "sb3" is SB3's SAC. This needs: pip install ".[benchmarks]"
"""

import argparse
import functools
import itertools
import os
import time

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import gymnasium as gym
import numpy as np
import pandas as pd
import stable_baselines3
from default_tasks import OWN, RESULTS, build, first_values
from matplotlib.figure import Figure

import recall_rl
from recall_rl.wrappers.vectorize import SerialVecEnv, monitored

RUNS = RESULTS / "few_steps.csv"
FIELDS = "task,learner,seed,steps,score,success,first_ten,log,seconds"
POSITIONS = {"Hopper": 5, "HalfCheetah": 8, "Walker2d": 8, "Ant": 13}
HALF_WAY = {"Pendulum": -700, "LunarLander": -20}  # from random play to the target
NAMES = {"predictive": "Predictive", "ppo": "Recall's PPO", "sac": "Recall's SAC", "sb3": "SB3's SAC"}
RIVALS = "SimbaV2 UTD8", "DR.Q", "SAC ("
LOG_STEPS = {"Pendulum": 2_000, "LunarLander": 10_000, "Inventory": 10_000}
LOG_SEED, LOG_ROWS, TEST_SEED = 100, 5_000, 1_000_000


def hidden(env_id, positions=None, **options):
    env = gym.make(env_id, **options)
    env.unwrapped.spec = None
    return env if positions is None else first_values(env, positions)


def task(maker, name, steps, episodes=100, **options):
    """How to build it, the steps at which it is scored, and on how many episodes."""
    return functools.partial(maker, name, **options), steps, episodes


TASKS = {
    "Pendulum": task(build, "PendulumNoVelocity", [2_000, 4_000]),
    **{name: task(build, name, [5_000, 10_000, 20_000]) for name in ("LunarLander", "LunarLanderContinuous")},
    "Inventory": task(hidden, "or_gym_inventory:or_gym_inventory/InvManagementBacklog-v0", [10_000, 20_000]),
    "Highway": task(hidden, "highway_env:highway-fast-v0", [10_000], config={"vehicles_count": 8}),
    "Parking": task(hidden, "highway_env:parking-v0", [20_000]),
    **{name: task(build, name, [20_000]) for name in ("RepeatPreviousEasy", "RepeatFirstEasy")},
    **{name: task(build, name, [5_000, 20_000, 30_000], 1_000 if name == "KeyDoor" else 100) for name in OWN},
    **{name: task(build, name, [5_000, 20_000]) for name in ("Acrobot", "MountainCar")},
    **{name: task(hidden, f"{name}-v4", [5_000, 20_000, 50_000, 100_000], 10) for name in POSITIONS},
    **{f"{name}Positions": task(hidden, f"{name}-v4", [50_000], 10, positions=n) for name, n in POSITIONS.items()},
}
COMPARED = [*OWN, "Acrobot", "MountainCar", "LunarLander", "Pendulum", "Hopper"]
LONG = 5_000, 20_000, 100_000


@functools.cache
def log_of(name):
    """A constant order's 1,500 rows, or about 5,000 of an agent that is half trained."""
    make_env, steps, _ = TASKS[name]
    if name == "Inventory":
        return recall_rl.record(make_env(), lambda obs: [20, 15, 15], 50, seed=LOG_SEED)
    model, env = recall_rl.make(make_env, "predictive", seed=LOG_SEED), make_env()
    while True:
        model.learn(steps[-1] // 20, reset_num_timesteps=False)
        log = recall_rl.EpisodeBuffer()
        while log.summary()["env_steps"] < LOG_ROWS:
            (episode,) = recall_rl.record(env, model, 1, deterministic=False, seed=len(log)).episodes.values()
            log.add_episode(**vars(episode))
        if mean_return(log) >= HALF_WAY[name]:
            return log


def mean_return(log):
    return np.mean([episode.rewards.sum() for episode in log.episodes.values()])


def score(model, make_env, episodes):
    """The mean return, and the share of episodes that end in success."""
    flags = []

    def note(names, _):
        if names["done"]:
            flags.append(names["info"].get("is_success", np.nan))

    envs = SerialVecEnv([lambda: monitored(make_env())] * 10)
    return recall_rl.evaluate(model, envs, episodes, callback=note, seed=TEST_SEED)[0], np.mean(flags)


def measure(name, learner, seed, most, is_long):
    make_env, budgets, episodes = TASKS[name]
    budgets = sorted({*budgets, *LONG}) if is_long and name in COMPARED else budgets
    options, log = {}, log_of(name) if learner == "logs" else None
    if name == "MemoryCue":  # "repeat the last action" needs no memory
        options = {"previous_step": False} if learner == "predictive" else {"policy_kwargs": {"previous_action": False}}
    began, seconds = time.process_time(), 0.0
    options |= {"seed": seed, "stats_window_size": 10_000}
    if learner == "sb3":
        model = stable_baselines3.SAC("MlpPolicy", make_env(), **options)
    else:
        model = recall_rl.make(make_env, "predictive" if log else learner, **options)
    model = model.pretrain(log) if log else model
    for steps in [LOG_STEPS[name]] if log else [steps for steps in budgets if steps <= most]:
        model.learn(max(0, steps - model.num_timesteps), reset_num_timesteps=False)
        seconds += time.process_time() - began
        first_ten = np.mean([episode["r"] for episode in model.ep_info_buffer][:10] or np.nan)
        logged = mean_return(log) if log else np.nan
        figures = (*score(model, make_env, episodes), first_ten, logged, seconds)
        yield ",".join([name, learner, str(seed), str(steps), *(f"{one:.4g}".replace("nan", "") for one in figures)])
        began = time.process_time()


def table():
    """The predictive learner on each task, and then the three learners side by side."""
    runs, print_row = pd.read_csv(RUNS), lambda *cells: print("|", " | ".join(map(str, cells)), "|")
    runs["score"] = runs["success"].fillna(runs["score"])
    for name, (make_env, budgets, _) in TASKS.items():
        env = make_env()
        env.action_space.seed(0)
        chance = mean_return(recall_rl.record(env, lambda _, env=env: env.action_space.sample(), 10, seed=0))
        for steps in budgets[-2:] if name in POSITIONS else budgets[-1:]:
            own = runs.query("task == @name and steps == @steps and learner == 'predictive'")
            is_return = own["success"].isna().all()
            figures = map(rounded, (own["score"].median(), own["score"].min(), chance if is_return else None))
            print_row(name, f"{steps:,}", len(own), *figures, f"{1000 * own['seconds'].median() / steps:.1f}")
    medians = runs.groupby(["task", "learner", "steps"])["score"].median()
    for name in COMPARED:
        cells = ([medians.get((name, one, steps)) for one in ("predictive", "ppo", "sac")] for steps in LONG)
        print_row(name, *(" / ".join(map(rounded, three)) for three in cells))


def rounded(score):
    return "–" if score is None else f"{score:,.0f}" if abs(score) > 50 else f"{score:.{1 + (abs(score) < 2)}f}"


def plot(published):
    """The mean over the four MuJoCo tasks of each learner's median score."""
    runs, theirs = pd.read_csv(RUNS).query("task in @POSITIONS"), pd.read_csv(published)
    medians = runs.groupby(["learner", "steps", "task"])[["score", "seconds"]].median()
    ours = medians.groupby(["learner", "steps"]).filter(lambda one: len(one) == 4).groupby(["learner", "steps"]).mean()
    theirs = theirs[theirs["task"].isin([f"{name}-v4" for name in POSITIONS]) & (theirs["steps"] <= 100_000)]
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    by_steps, by_time = figure.subplots(1, 2, sharey=True)
    for learner, rows in ours.reset_index().groupby("learner"):
        by_steps.plot(rows["steps"], rows["score"], "o-", label=NAMES[learner])
        by_time.plot(rows["seconds"], rows["score"], "o-")
    for method, grey in zip(RIVALS, ("0.1", "0.4", "0.7"), strict=True):
        rows = theirs[theirs["method"].str.startswith(method)].pivot_table("score", "steps", "task").dropna()
        by_steps.plot(rows.mean(axis=1), "x--", color=grey, label=f"{method.strip(' (')}, as published")
    by_steps.set(xlabel="Env steps", ylabel="Mean of the four tasks' scores")
    by_time.set(xlabel="CPU seconds, for the runs made here", xscale="log")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(RESULTS.parents[1] / "docs" / "images" / "few_steps.png", dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["run", "table", "plot"])
    parser.add_argument("--published")
    parser.add_argument("--tasks", nargs="+", default=list(TASKS), choices=TASKS)
    parser.add_argument("--learners", nargs="+", default=["predictive"], choices=[*NAMES, "logs"])
    parser.add_argument("--seeds", nargs="+", type=int, default=range(71, 76))
    parser.add_argument("--most", type=int, default=100_000, help="steps of any run")
    parser.add_argument("--long", action="store_true")
    options = parser.parse_args()
    if options.part == "table":
        return table()
    if options.part == "plot":
        return plot(options.published)
    if not RUNS.exists():
        RUNS.write_text(FIELDS + "\n")
    for seed, name, learner in itertools.product(options.seeds, options.tasks, options.learners):
        if f"\n{name},{learner},{seed}," not in RUNS.read_text():
            rows = "\n".join(measure(name, learner, seed, options.most, options.long))
            print(rows, flush=True)
            with RUNS.open("a") as file:
                print(rows, file=file)


if __name__ == "__main__":
    main()

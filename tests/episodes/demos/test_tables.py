"""Logs with a row for each step."""

import io

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

from recall_rl import read_demos
from recall_rl.episodes.demos.fit import fit_demos

CLEAN = """day,level,price,order,profit,note
1,10.5,2,3,0.25,a
1,9.5,2,4,1.5,b
2,8,3,0,-1,c
"""
NAMES = {"observations": ["level", "price"], "actions": ["order"], "reward": "profit", "episode": "day"}
WANTED = [
    ([[10.5, 2], [9.5, 2], [9.5, 2]], [3, 4], [0.25, 1.5], False),
    ([[8, 3], [8, 3]], [0], [-1], False),
]
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
FORMS = {
    "clean": CLEAN,
    "semicolons and decimal commas": EUROPEAN,
    "semicolons and decimal points": CLEAN.replace(",", ";"),
    "days that look like no name, or like one number": CLEAN.replace("\n1,", "\n1.1,").replace("\n2,", "\n1.10,"),
    "a day called NA": CLEAN.replace("\n2,", "\nNA,"),
    "a minus sign": CLEAN.replace("-", "\N{MINUS SIGN}"),
    "tabs": CLEAN.replace(",", "\t"),
    "quoted decimal commas": '"' + EUROPEAN.replace(";", '","').replace("\n", '"\n"').removesuffix('"'),
    "a title": "Orders, by day\n\n" + CLEAN,
    "empty rows": CLEAN.replace("b\n", "b\n\n,,,,,\n  \n") + "\n\n",
    "capitals and spaces": CLEAN.replace("day,level,price", " Day , LEVEL,Price"),
    "Windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "a separator at each end": CLEAN.replace("a\n", "a,\n").replace("b\n", "b,\n"),
    "a day only where it changes": CLEAN.replace("1,9.5", ",9.5"),
    "days in turn": "day,level,price,order,profit\n1,10.5,2,3,0.25\n2,8,3,0,-1\n1,9.5,2,4,1.5",
}


def contents(buffer):
    episodes = buffer.episodes.values()
    return [(one.obs.tolist(), one.actions.tolist(), one.rewards.tolist(), one.terminated[-1]) for one in episodes]


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8", **names):
        (tmp_path / "log.csv").write_bytes(text.encode(encoding))
        return read_demos(tmp_path / "log.csv", **names)

    return read


@pytest.mark.parametrize("form", FORMS)
def test_a_file_as_a_spreadsheet_saves_it_gives_the_same_episodes(form, read):
    assert contents(read(FORMS[form], **NAMES)) == WANTED


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings(encoding, read):
    assert contents(read(CLEAN.replace("order", "ordré"), encoding, **NAMES | {"actions": "Ordré"})) == WANTED


def test_every_kind_of_table(tmp_path):
    frame = pd.read_csv(io.StringIO(CLEAN))
    np.savez(tmp_path / "log.npz", **{name: frame[name].to_numpy() for name in frame})
    assert contents(read_demos(frame.set_index("day"), **NAMES)) == contents(read_demos(tmp_path / "log.npz", **NAMES))
    assert contents(read_demos(frame, **NAMES)) == WANTED
    pytest.importorskip("pyarrow")
    frame.assign(obs=frame[["level", "price"]].to_numpy().tolist()).to_parquet(tmp_path / "log.parquet")
    assert contents(read_demos(tmp_path / "log.parquet", **NAMES | {"observations": None})) == WANTED


def test_the_usual_names_need_no_naming(read):
    text = (
        "obs_10,obs_2,Action,action_name,reward,terminated,truncated\n1,2,0,a,1,FALSE,\n3,4,1,b,2,TRUE,\n5,6,1,b,3,0,1"
    )
    assert contents(read(text)) == [([[2, 1], [4, 3], [4, 3]], [0, 1], [1, 2], True), ([[6, 5]] * 2, [1], [3], False)]


@pytest.mark.parametrize(
    "text",
    [
        "obs,action,next_obs,done\n1,0,2,0\n2,1,3,1\n7,1,8,1",
        "obs,action,done\n1,0,0\n2,1,1\n3,,\n7,1,1\n8,,",
        "obs,action,done\n1,0,0\n2,1,0\n3,,1\n7,1,0\n8,,1",
    ],
)
def test_final_observations(text, read):
    assert contents(read(text)) == [([[1], [2], [3]], [0, 1], [0, 0], True), ([[7], [8]], [1], [0], True)]


def test_next_observations_follow_the_names_of_the_observations(read):
    text = "obs_x,obs_v,next_obs_v,next_obs_x,act,Reward (EUR),episode_start\n1,2,4,3,0,7,1\n5,6,8,7,1,9,1"
    for names in {}, {"observations": ["obs_x", "obs_v"]}:
        first, second = contents(read(text, **names))
        assert (first, second) == (([[1, 2], [3, 4]], [0], [7], False), ([[5, 6], [7, 8]], [1], [9], False))


def test_a_final_row_among_cells_that_are_arrays():
    frame = pd.DataFrame({"obs": [1, 2], "action": [np.ones(2), None]})
    assert contents(read_demos(frame)) == [([[1], [2]], [[1, 1]], [0], False)]


def test_observations_in_other_units_are_noticed(read):
    with pytest.warns(UserWarning, match="100% of the demonstrations' values for the observation lie outside"):
        fit_demos(read(CLEAN, **NAMES), spaces.Box(-1, 1, (2,)), spaces.Discrete(5))


def test_arrays_keep_their_shapes(tmp_path):
    frames = np.arange(24, dtype=np.uint8).reshape(3, 2, 2, 2)
    np.savez(tmp_path / "log.npz", observations=frames, actions=np.eye(3), terminals=[0, 0, 1], timeouts=[0, 0, 0])
    (episode,) = read_demos(tmp_path / "log.npz").episodes.values()
    assert (episode.obs.dtype, episode.obs.shape, episode.actions.shape) == (np.uint8, (4, 2, 2, 2), (3, 3))


def test_a_log_fits_choices_values_dicts_and_matrices(read):
    for actions in spaces.Discrete(5), spaces.Box(0, 9, (1,)):
        fitted = fit_demos(read(CLEAN, **NAMES), spaces.Box(0, 20, (2, 1)), actions).episodes[0]
        assert (fitted.obs[0].tolist(), fitted.actions[1] in actions) == ([[10.5], [2]], True)
    demos = read(CLEAN, **NAMES | {"observations": {"stock": ["level"], "cost": "price"}})
    parts = spaces.Dict(cost=spaces.Discrete(4), stock=spaces.Box(0, 20, (1,)))
    assert fit_demos(demos, parts, spaces.Discrete(5)).episodes[1].obs["cost"].tolist() == [3, 3]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Title\n\n" + CLEAN.replace("9.5", "many"), "row 5, column 'level' holds 'many', and must be a number"),
        (CLEAN.replace("2,3,", "2,,"), "row 2, column 'order' is empty"),
        (CLEAN.replace("1.5,b", "inf,b"), "row 3, column 'profit' holds 'inf'"),
        (CLEAN.replace("9.5", '"1,234"'), "row 3, column 'level' holds '1,234'"),
        (EUROPEAN.replace("9,5", "1.234"), "row 3, column 'level' holds '1.234', and must be a number with a decimal"),
        ("day;level;price;order;profit\n1;950;1;1;1\n1;1.200;1;1;1", "row 3, column 'level' holds '1.200'"),
        (CLEAN.replace("2,4,", "2,,"), "row 3, column 'order' is empty"),
        (CLEAN.replace("9.5", "9,5"), "row 3 has more cells than the header"),
        (CLEAN.replace(".", ","), "row 2 has more cells than the header"),
        (CLEAN.replace("level", "levels"), "Unknown column 'level'. Did you mean 'levels'"),
        (CLEAN.replace("note", "Price"), "two columns have the name 'price'"),
    ],
)
def test_a_fault_is_named(text, message, read):
    with pytest.raises(ValueError, match=message):
        read(text, **NAMES)


def test_columns_that_cannot_be_told_are_asked_for(read):
    with pytest.raises(ValueError, match=r"which columns hold the observations.*'level'"):
        read(CLEAN)
    with pytest.raises(TypeError, match="Did you mean 'reward'"):
        read(CLEAN, rewards="profit")

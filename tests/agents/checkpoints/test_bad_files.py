import base64
import io
import json
import os
import pickle
import random
import sys
import zipfile

import numpy as np
import pytest
import sb3_contrib
import torch
from gymnasium import spaces

import recall_rl
from recall_rl import Agent, CheckpointError, RecurrentPPO, load
from recall_rl.agents.checkpoints import manifest
from recall_rl.agents.checkpoints.errors import DamagedCheckpoint, NewerCheckpoint
from tests.agents.checkpoints.models import LSTM, ROLLOUT, numbers, ppo, rewrite, task, weights
from tests.tasks import Anything


class MakesFolder:
    """Unpickling it leaves a harmless trace."""

    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return os.mkdir, (str(self.folder),)


def pickled(value):
    return {":serialized:": base64.b64encode(pickle.dumps(value)).decode()}


def tensors(value):
    torch.save(value, stream := io.BytesIO())
    return stream.getvalue()


def zipped(name):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        archive.writestr(name, "[1]")
    return stream.getvalue()


def stock(env=None, policy="MlpLstmPolicy", **settings):
    return sb3_contrib.RecurrentPPO(policy, env or task(), **{"policy_kwargs": dict(LSTM), **ROLLOUT} | settings)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda _: b"", "empty"),
        (lambda _: b"hello", "not a zip"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (lambda _: zipped("notes.txt"), "not a checkpoint"),
        (lambda _: zipped("data"), "not that of an SB3 model"),
        (lambda _: tensors({}), "not a checkpoint"),
        (lambda content: content[:-10], "truncated"),
        (lambda content: content[: len(content) // 2], "truncated"),
    ],
)
def test_files_that_are_not_checkpoints(path, trained, spoil, cause):
    path.write_bytes(spoil(path.read_bytes()))
    for open_it in load, RecurrentPPO.load, Agent.load:
        with pytest.raises(CheckpointError, match=rf"model\.zip: .*{cause}"):
            open_it(path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"recall.json": lambda fields: fields.update(version=2)}, "newer format version 2"),
        ({"recall.json": lambda fields: fields.update(version="1")}, "format version is '1'"),
        ({"recall.json": lambda fields: fields.pop("settings")}, "lacks 'settings'"),
        ({"recall.json": lambda fields: fields["settings"].update(n_steps="many")}, "n_steps must be"),
        ({"recall.json": lambda fields: fields["settings"]["policy_kwargs"].update(net_arch=[9])}, "does not fit"),
        ({"recall.json": "{"}, "not valid JSON"),
        ({"recall.json": "[" * 100_000}, "not valid JSON"),
        ({"policy.pth": None}, "'policy.pth' is missing"),
        ({"policy.optimizer.pth": b""}, "'policy.optimizer.pth' is damaged"),
        ({"run.pt": None}, "'run.pt' is missing"),
        ({"run.json": lambda run: run["generators"].update(torch=3)}, "damaged"),
        ({"state.json": lambda state: state["counters"].update(num_timesteps="x")}, "num_timesteps"),
        ({"state.json": lambda state: state["attributes"].update(predict=1)}, "'predict' would replace"),
    ],
)
def test_damaged_entries(path, trained, changes, cause):
    rewrite(path, changes)
    with pytest.raises(CheckpointError, match=rf"model\.zip: .*{cause}"):
        load(path)


def test_a_flipped_bit_is_refused_or_harmless(path, trained):
    content, rng, refused = path.read_bytes(), random.Random(0), 0
    for index in [*rng.sample(range(len(content)), 30), *rng.sample(range(len(content) - 700, len(content)), 30)]:
        spoilt = bytearray(content)
        spoilt[index] ^= 1 << rng.randrange(8)
        try:
            assert numbers(load(io.BytesIO(spoilt))) == numbers(trained)
        except CheckpointError:
            refused += 1
    assert refused > 15


def test_bad_bytes_are_called_damage_and_a_newer_format_is_not(path, trained):
    content = path.read_bytes()
    inside = zipfile.ZipFile(path).getinfo("policy.pth").header_offset + 500
    for spoilt in b"", bytes(len(content)), content[:-30], content[:inside] + b"spoilt" + content[inside + 6 :]:
        with pytest.raises(DamagedCheckpoint):
            load(io.BytesIO(spoilt))
    rewrite(path, {"recall.json": lambda fields: fields.update(version=2)})
    with pytest.raises(NewerCheckpoint):
        load(path)


@pytest.mark.parametrize("failure", [MemoryError(), OSError(5, "Input/output error"), RuntimeError("can't allocate")])
def test_a_machine_in_trouble_never_makes_a_sound_file_damaged(path, trained, failure, monkeypatch):
    class Failing(io.BytesIO):
        def read(self, *args):
            self.reads_left -= 1
            if self.reads_left == 0:
                raise failure
            return super().read(*args)

    def fail(*args, **kwargs):
        raise failure

    def check(file):
        with pytest.raises(CheckpointError) as caught:
            load(file)
        assert type(caught.value) is CheckpointError
        assert "damaged" not in str(caught.value)

    for reads_left in range(1, 20):
        file = Failing(path.read_bytes())
        file.reads_left = reads_left
        check(file)
    monkeypatch.setattr(torch, "load", fail)
    check(path)


def test_the_limit_on_unpacking(path, trained, monkeypatch):
    with pytest.raises(CheckpointError, match="limit is 1,000.*max_bytes"):
        load(path, max_bytes=1000)
    monkeypatch.setattr(manifest, "DEFAULT_MAX_BYTES", 10**6)
    content = path.read_bytes()
    rewrite(path, {"padding": bytes(10**7)}, zipfile.ZIP_DEFLATED)
    with pytest.raises(CheckpointError, match="would unpack"):
        load(path)
    assert numbers(load(path, max_bytes=10**8)) == numbers(trained)

    path.write_bytes(tensors([torch.zeros(10**6)]))
    rewrite(path, {}, zipfile.ZIP_DEFLATED)
    for entry in path.read_bytes(), tensors([torch.zeros(1).expand(10**12)]):
        path.write_bytes(content)
        rewrite(path, {"run.pt": entry})
        with pytest.raises(CheckpointError, match="would unpack"):
            load(path)


def test_our_files_run_no_code(path, trained):
    trace = path.with_name("trace")
    rewrite(path, {"data": lambda data: data.update(extra=pickled(MakesFolder(trace)))})
    assert numbers(load(path, trusted=True)) == numbers(load(path)) == numbers(trained)
    for content in tensors(MakesFolder(trace)), pickle.dumps(MakesFolder(trace)):
        rewrite(path, {"policy.pth": content})
        with pytest.raises(CheckpointError, match=r"policy\.pth"):
            load(path)
    assert not trace.exists()


@pytest.mark.parametrize("kind", ["class", "configured", "partial"])
@pytest.mark.parametrize("name", ["os:mkdir", "pathlib:Path", "torch.optim.sgd:SGD", "recall_rl:Agent", "colorsys:X"])
def test_a_named_class_must_be_imported_and_of_the_right_kind(path, name, kind, monkeypatch):
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    ppo().save(path)
    node = {"$": kind, "name": name, "config": {}, "args": [[], {}]}
    rewrite(path, {"recall.json": lambda fields: fields["settings"]["policy_kwargs"].update(core=node)})
    with pytest.raises(CheckpointError, match=f"'core' needs the class {name}"):
        load(path)
    assert "colorsys" not in sys.modules


@pytest.mark.parametrize("key", ["extra", "observation_space", "policy_class", "lr_schedule", "_last_obs"])
def test_sb3s_zips_run_no_code_unless_trusted(path, key):
    trace, model = path.with_name("trace"), stock()
    model.save(path)
    rewrite(path, {"data": lambda data: data.update({key: pickled([MakesFolder(trace)])})})
    with pytest.raises(
        CheckpointError, match=rf"model\.zip.*'{key}' \(it calls \w+:mkdir.*custom_objects.*trusted=True"
    ):
        load(path)
    assert torch.equal(weights(load(path, custom_objects={key: getattr(model, key, None)})), weights(model))
    assert not trace.exists()
    if key == "extra":
        load(path, trusted=True)
        assert trace.exists()


@pytest.mark.parametrize("value", [np.array([None]), eval, [[[0] * 200] * 200] * 200])
def test_the_allow_list_refuses(path, value):
    stock().save(path)
    rewrite(path, {"data": lambda data: data.update(extra=pickled(value))})
    with pytest.raises(CheckpointError, match="'extra'"):
        load(path)


def test_plain_json_cannot_replace_a_method(path):
    stock().save(path)
    rewrite(path, {"data": lambda data: data.update(predict=1)})
    with pytest.raises(CheckpointError, match="'predict'"):
        load(path)


def test_sb3s_lambda_schedules_have_two_ways_on(path):
    stock(learning_rate=lambda progress: progress / 100, clip_range=lambda _: 0.1).save(path)
    with pytest.raises(CheckpointError, match=r"custom_objects=\{'learning_rate': \.\.\., 'clip_range': \.\.\.\}"):
        load(path)
    assert load(path, trusted=True).lr_schedule(0.5) == 0.005
    assert load(path, custom_objects={"learning_rate": 0.5, "clip_range": 0.2}).lr_schedule(1) == 0.5


@pytest.mark.parametrize(
    ("policy", "space"),
    [
        ("MlpLstmPolicy", spaces.Box(-1, 1, (3,))),
        ("CnnLstmPolicy", spaces.Box(0, 255, (36, 36, 1), np.uint8)),
        ("MultiInputLstmPolicy", spaces.Dict(b=spaces.Box(-1, 1, (2,)), a=spaces.Discrete(3), c=spaces.MultiBinary(2))),
    ],
)
def test_both_directions_with_sb3_contrib(path, policy, space):
    def act_alike(first, second):
        states = [None, None]
        for obs in [env.observation_space.sample() for _ in range(4)]:
            (one, states[0]), (other, states[1]) = (
                model.predict(obs, state, deterministic=True)
                for model, state in zip((first, second), states, strict=True)
            )
            np.testing.assert_allclose(one, other, atol=1e-5)
            np.testing.assert_allclose(*states, atol=1e-5)

    env, options = Anything(space, spaces.Box(-1, 1, (2,))), LSTM | {"activation_fn": torch.nn.ELU}
    options |= {"features_extractor_kwargs": {"features_dim": 8}} if policy == "CnnLstmPolicy" else {}
    theirs = stock(env, policy, policy_kwargs=options).learn(16)
    theirs.save(path)
    act_alike(theirs, ours := RecurrentPPO.load(path, env))
    assert type(ours) is type(load(path)) is RecurrentPPO
    assert numbers(ours)["Optimizer"] == numbers(theirs)["Optimizer"]

    ours = ppo(env, policy, policy_kwargs=options, normalize_reward=True, learning_rate=lambda p: p / 100).learn(16)
    ours.save(path)
    act_alike(ours, theirs := sb3_contrib.RecurrentPPO.load(path, env))
    assert theirs.learn(16, reset_num_timesteps=False).num_timesteps == 32
    theirs.set_parameters(str(path))
    assert torch.equal(weights(theirs), weights(ours))
    data = json.loads(zipfile.ZipFile(path).read("data"))
    assert b"recall_rl" not in base64.b64decode(data["policy_class"][":serialized:"])


def test_only_models_are_saved(path):
    with pytest.raises(TypeError, match="Expected a model"):
        recall_rl.save(path, path)

"""Whatever goes wrong, the error names it and every process ends."""

import gc
import socket
import subprocess
import sys

import numpy as np
import pytest

from recall_rl import GodotVecEnv
from recall_rl.envs.godot.channel import Channel
from recall_rl.envs.godot.link import GodotLink
from recall_rl.envs.process import find_command
from tests.envs.godot.stand_in import command
from tests.envs.godot.watch import assert_all_ended, is_running, posix_only, started

pytestmark = posix_only

# Only the second of two games misbehaves, and each has a child process.
TWO_GAMES = {"only": "jump", "child": 1, "fault_seed": 1}


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("crash", "closed the connection and exited with status 1. Its last output:\nSCRIPT ERROR: the player fell"),
        ("killed", "closed the connection and was killed by signal 15"),
        ("cut_short", "closed the connection in the middle of a message"),
        ("stall", "did not answer the 'action' message within 0.3 s"),
        ("trickle", "did not answer the 'action' message within 0.3 s"),
        ("oversized", "announced a message of 4,294,967,295 bytes, and the limit is 256 MiB"),
        ("not_json", "sent a message that is not JSON .*<html>"),
        ("wrong_type", "sent a message of type 'reset' in place of 'step'"),
        ("short_obs", "sent .0. as the observation 'obs' of agent 0: it needs 6 plain number.s., not 1"),
    ],
)
def test_a_fault_in_play(start, tmp_path, fault, message):
    env = start(TWO_GAMES | {"fault": fault}, n_parallel=2, seed=0)
    env.reset()
    assert all(map(is_running, started(tmp_path)))
    if fault in ("stall", "trickle"):
        env._games[1].timeout = 0.3  # only now and only here, so that a busy machine cannot fail a healthy reply
    with pytest.raises(RuntimeError, match=f"Godot game 1 .* {message}"):
        env.step(np.zeros(4))
    assert_all_ended(tmp_path, 4)
    with pytest.raises(RuntimeError, match="is closed"):
        env.reset()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("no_start", "exited with status 1 before it connected. Its last output:\nERROR: could not load"),
        ("extra_agent", "has other agents than the first game"),
    ],
)
def test_a_fault_at_the_start(start, tmp_path, fault, message):
    with pytest.raises(RuntimeError, match=f"Godot game 1 .* {message}"):
        start(TWO_GAMES | {"fault": fault}, n_parallel=2, seed=0)
    assert_all_ended(tmp_path, 4)


@pytest.mark.parametrize(
    ("fault", "message"),
    [("never_connect", "did not connect to 127.0.0.1:.* needs a Sync node"), ("mute", "did not describe its agents")],
)
def test_a_game_that_stays_silent(start, tmp_path, monkeypatch, fault, message):
    launch = GodotLink.launch

    def launch_and_let_it_load(self, *arguments):
        launch(self, *arguments)
        while not started(tmp_path):
            assert self._process.ending(0.01) is None

    monkeypatch.setattr(GodotLink, "launch", launch_and_let_it_load)
    with pytest.raises(RuntimeError, match=message):
        start({"fault": fault}, connect_timeout=1.5)
    assert_all_ended(tmp_path, 1)


def test_a_game_that_changes_on_restart(start, tmp_path):
    env = start({"fault": "extra_agent", "fault_seed": 1}, seed=0)
    env.seed(1)
    with pytest.raises(RuntimeError, match="other agents"):
        env.reset()
    assert_all_ended(tmp_path, 2)


def test_the_timeout_argument_is_used(start):
    with pytest.raises(RuntimeError, match="within 0.2 s"):  # noqa: PT012
        env = start({"only": "jump", "fault": "stall"}, timeout=0.2)
        env.reset()
        env.step(np.zeros(2))


def test_a_game_that_will_not_quit_is_killed(start, tmp_path, monkeypatch):
    monkeypatch.setattr("recall_rl.envs.link.QUIT_GRACE", 0.2)
    env = start({"fault": "ignore_close", "child": 1})
    env.close()
    assert_all_ended(tmp_path, 2)
    env.close()


def test_a_forgotten_env_stops_its_games(tmp_path):
    GodotVecEnv(command(pids=tmp_path, child=1))
    gc.collect()
    assert_all_ended(tmp_path, 2)


def interrupt(*_):
    raise KeyboardInterrupt


def test_ctrl_c_at_the_start_stops_the_games(start, tmp_path, monkeypatch):
    monkeypatch.setattr(Channel, "receive", interrupt)
    with pytest.raises(KeyboardInterrupt):
        start()
    assert_all_ended(tmp_path, 1)


def test_training_can_go_on_after_ctrl_c(start, monkeypatch):
    env = start({"task": "probe", "only": "jump"}, n_parallel=2, timeout=np.inf, connect_timeout=np.inf)
    env.reset()
    with monkeypatch.context() as patch:
        patch.setattr(Channel, "receive", interrupt)
        with pytest.raises(KeyboardInterrupt):
            env.step(np.zeros(4))
    obs, _, _, infos = env.step(np.ones(4))
    assert obs["phase"].tolist() == [2] * 4
    assert [info["action"] for info in infos] == [{"jump": 1}] * 4


def test_only_loopback_is_listened_on():
    waiting = GodotLink("A game", 0, 1)
    assert waiting._listener.getsockname()[0] == "127.0.0.1"
    waiting.stop()


def test_a_taken_port(start):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        with pytest.raises(RuntimeError, match=f"Cannot listen on 127.0.0.1:{port}"):
            start(port=port)


def test_finding_the_program(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    inner = tmp_path / "My Game.app/Contents/MacOS/Other name"
    inner.parent.mkdir(parents=True)
    inner.touch(0o755)
    assert find_command("My Game.app") == [str(inner)]
    assert find_command([inner, "--level=2"]) == [str(inner), "--level=2"]
    with pytest.raises(FileNotFoundError, match="no exported game or program at 'my_game'"):
        find_command("my_game")
    (tmp_path / "project.godot").touch()
    for path in (tmp_path, tmp_path / "project.godot"):
        with pytest.raises(ValueError, match="is a Godot project"):
            find_command(path)


@pytest.mark.skipif(sys.platform != "linux", reason="Linux's export suffix")
@pytest.mark.parametrize(("machine", "suffix"), [("x86_64", "x86_64"), ("aarch64", "arm64")])
def test_an_export_that_cannot_run(tmp_path, monkeypatch, machine, suffix):
    monkeypatch.setattr("platform.machine", lambda: machine)
    export = tmp_path / f"game.{suffix}"
    export.write_bytes(b"MZ for another system")
    with pytest.raises(PermissionError, match="chmod"):
        GodotVecEnv(tmp_path / "game")
    export.chmod(0o755)
    with pytest.raises(RuntimeError, match="could not be started.*exported for this system"):
        GodotVecEnv(tmp_path / "game")


def test_games_end_when_python_exits_without_closing(tmp_path):
    code = (
        "from recall_rl import GodotVecEnv\n"
        f"env = GodotVecEnv({command(pids=tmp_path, child=1)!r})\n"
        "raise SystemExit(3)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 3
    assert_all_ended(tmp_path, 2)


@posix_only
@pytest.mark.parametrize("number", ["SIGTERM", "SIGKILL"])
def test_a_hung_game_ends_with_a_trainer_that_is_killed(tmp_path, number):
    game = ["sh", "-c", f'sleep 60 & touch "{tmp_path}/$!" "{tmp_path}/$$"; wait']
    code = (
        "import os, signal, time\n"
        "from recall_rl.envs.process import GameLog, GameProcess\n"
        f"game = GameProcess({game!r}, GameLog('godot'))\n"
        f"while len(os.listdir({str(tmp_path)!r})) < 2: time.sleep(0.01)\n"
        f"os.kill(os.getpid(), signal.{number})"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode < 0
    assert_all_ended(tmp_path, 2)


def test_on_windows_the_game_is_out_of_reach_of_ctrl_c(monkeypatch):
    def refuse(command, **options):
        raise OSError(options["creationflags"])

    monkeypatch.setattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 512, raising=False)
    monkeypatch.setattr(subprocess, "Popen", refuse)
    with pytest.raises(RuntimeError, match="could not be started: 512"):
        GodotVecEnv(command())

"""Find a game's program, run it, and be sure that it ends."""

import contextlib
import os
import platform
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

from recall_rl.envs.output import GameLog, GameOutput

GamePath = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

# What Godot adds to an export's name: by the system, and on Linux by the processor.
_SYSTEM_SUFFIXES = {"win32": ".exe", "darwin": ".app"}
_PROCESSOR_SUFFIXES = {"aarch64": ".arm64", "armv7l": ".arm32", "i686": ".x86_32", "riscv64": ".rv64"}
_UNITY_SUFFIXES = ".x86_64", ".arm64", ".exe", ".app"
# It waits for the end of its input, which comes when the trainer dies in any way, and then kills a process group.
_UNDERTAKER = "/bin/sh", "-c", 'read _; kill -s KILL -- "-$0"'


def find_command(env_path: GamePath) -> list[str]:
    """The command for an exported game, or for a list of a program and its arguments."""
    words = [env_path] if isinstance(env_path, str | os.PathLike) else env_path
    if not (isinstance(words, Sequence) and words and all(isinstance(word, str | os.PathLike) for word in words)):
        raise ValueError(f"env_path must be a path, or a list of a program and its arguments, not {env_path!r}")
    program, *arguments = (os.fspath(word) for word in words)
    return [_find_program(program), *arguments]


def unity_build(name: str) -> Path | None:
    """The program of a Unity build that is named by its file, its stem or its folder. None for anything else.

    A build is known by the folder of data that Unity puts beside the program, or on macOS inside it.
    """
    given = Path(os.path.expanduser(name))
    stem = str(given.with_suffix("") if given.suffix in _UNITY_SUFFIXES else given)
    if os.path.isdir(f"{stem}.app/Contents/Resources/Data"):
        return Path(f"{stem}.app")
    if not os.path.isdir(f"{stem}_Data"):
        inside = list(given.glob("*_Data")) if os.path.isdir(given) else []
        if len(inside) != 1:
            return None
        stem = str(inside[0]).removesuffix("_Data")
    programs = (given, *(Path(stem + suffix) for suffix in ("", *_UNITY_SUFFIXES)))
    return next((path for path in programs if path.is_file()), None)


def _find_program(name: str) -> str:
    """An absolute path, so that a game still restarts after the working directory has changed."""
    given = Path(name).expanduser()
    suffix = _SYSTEM_SUFFIXES.get(sys.platform) or _PROCESSOR_SUFFIXES.get(platform.machine(), ".x86_64")
    for path in (given, Path(f"{given}{suffix}"), unity_build(name) or given):
        programs = list(path.glob("Contents/MacOS/*")) if path.suffix == ".app" else []
        if len(programs) > 1:
            programs = [program for program in programs if program.name == path.stem]
        program = programs[0] if programs else path
        if program.is_file() and program.name != "project.godot":
            if not os.access(program, os.X_OK):
                raise PermissionError(f"The game {program} is not executable. Allow it with chmod +x.")
            return str(program.absolute())
    if found := shutil.which(name):
        return str(Path(found).absolute())
    project = given.parent if given.name == "project.godot" else given
    if (project / "project.godot").is_file():
        raise ValueError(
            f"{name} is a Godot project. Export it, or run it through the engine: "
            f"env_path={['godot', '--path', str(project)]}"
        )
    raise FileNotFoundError(f"There is no exported game or program at {name!r}")


def _start_apart(command: list[str], stdin: int, stdout: int) -> subprocess.Popen[bytes]:
    """Windows ignores `start_new_session`, and sends Ctrl-C to every process of a console that lacks this flag."""
    flags = getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)
    return subprocess.Popen(
        command, stdin=stdin, stdout=stdout, stderr=subprocess.STDOUT, start_new_session=True, creationflags=flags
    )


class GameProcess:
    """A game in a process group of its own, so Ctrl-C reaches only the trainer and `stop` reaches any children."""

    def __init__(self, command: list[str], log: GameLog) -> None:
        self._process = _start_apart(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
        self._undertaker = None
        if sys.platform != "win32":
            watch = [*_UNDERTAKER, str(self._process.pid)]
            self._undertaker = _start_apart(watch, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
        self.output = GameOutput(log, self._process.pid)
        # A full pipe would block the game.
        self._reader = threading.Thread(target=self._read_output, daemon=True)
        self._reader.start()

    def ending(self, wait: float = 0) -> str | None:
        """How the game ended, or None if it still runs after `wait` seconds."""
        try:
            status = self._process.wait(wait)
        except subprocess.TimeoutExpired:
            return None
        if status < 0:
            return f"was killed by signal {-status} ({signal.strsignal(-status)})"
        return f"exited with status {status}"

    def stop(self, grace: float) -> None:
        """Give the game `grace` seconds to end by itself, then kill whatever is left of it."""
        try:
            self.ending(grace)
        finally:
            if sys.platform == "win32":
                if self._process.poll() is None:
                    command = ["taskkill", "/F", "/T", "/PID", str(self._process.pid)]
                    subprocess.run(command, capture_output=True, check=False)
            else:
                # macOS refuses with PermissionError when only zombies are left in the group.
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()
            self._process.wait()
            if self._undertaker is not None:
                with self._undertaker:
                    self._undertaker.kill()
        if self._reader is not threading.current_thread():  # the garbage collector may run on any thread
            self._reader.join(1)

    def _read_output(self) -> None:
        output = self._process.stdout
        assert output is not None
        with output:
            while data := output.readline(1000):
                self.output.add(data)

"""Set up a virtual environment in .venv, then run the demo or the checks; or get Godot. Needs only Python."""

import argparse
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
TORCH = "torch==2.13.0"
# Repeating the last action would solve the demo's task with no memory.
DEMO = "--steps", "5000", "--set", "policy_kwargs.previous_action=false"
# Compiling all that is installed would take minutes, and little of it is ever imported.
INSTALL = "-m", "pip", "install", "--quiet", "--no-compile"


def python(*arguments: object, cwd: Path = ROOT) -> None:
    """Run the virtual environment's Python, and exit with its status if it fails."""
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}  # or each of the tests' processes would compile torch anew
    status = subprocess.run([str(PYTHON), *map(str, arguments)], cwd=cwd, env=env, check=False).returncode
    if status:
        sys.exit(status)


def source_folders() -> dict[str, str]:
    """By the package that each becomes."""
    import tomllib  # here, so that an old Python gets as far as the version message

    return tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"]


def set_up(requirement: str) -> None:
    """Install the checkout, unless these files have been installed with this pyproject.toml already."""
    files = [path for folder in source_folders().values() for path in (ROOT / folder).rglob("*") if path.is_file()]
    names = sorted(str(path) for path in files if "__pycache__" not in path.parts)
    digest = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + f"{names} {TORCH}".encode()).hexdigest()
    wanted, stamp = f"{digest} {requirement}", VENV / "installed.txt"
    if PYTHON.exists() and stamp.exists() and stamp.read_text().startswith(wanted):
        return
    print(f"Installing into {VENV}", flush=True)
    if not PYTHON.exists():
        venv.create(VENV, with_pip=True)
    # Torch goes first, or pip would satisfy the range with the newest build.
    python(*INSTALL, TORCH)
    # The strict mode links each file into a tree laid out like the package, which editors and mypy can follow.
    python(*INSTALL, "--config-settings", "editable_mode=strict", "--editable", requirement)
    stamp.write_text(wanted)


def check_types_and_layers() -> None:
    """On a copy laid out like the package, since mypy reports nothing about what is installed."""
    with tempfile.TemporaryDirectory() as tree:
        for package, folder in sorted(source_folders().items()):
            target = Path(tree, *package.split("."))
            shutil.copytree(ROOT / folder, target, ignore=shutil.ignore_patterns("__pycache__"))
        options = ["--config-file", ROOT / "pyproject.toml", "--cache-dir", ROOT / ".mypy_cache"]
        python("-m", "mypy", *options, "recall_rl", cwd=Path(tree))
        script = "from importlinter.cli import lint_imports_command; lint_imports_command()"
        python("-c", script, "--config", ROOT / "pyproject.toml", "--no-cache", cwd=Path(tree))


def lint() -> None:
    python("-m", "ruff", "check", ".")
    python("-m", "ruff", "format", "--check", ".")
    check_types_and_layers()
    python("-m", "mkdocs", "build", "--strict")


def main() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"Recall needs Python 3.11 or newer; this is {sys.version.split()[0]}.")
    parser = argparse.ArgumentParser(description=__doc__, epilog="Further arguments go to `recall train` or pytest.")
    parser.add_argument("command", choices=["demo", "godot", "lint", "test"])
    options, rest = parser.parse_known_args()
    if options.command == "godot":
        script = [sys.executable, str(ROOT / "tests/envs/godot/get_engine.py"), str(ROOT / "build/godot")]
        sys.exit(subprocess.run(script, check=False).returncode)
    if options.command == "demo":
        set_up(".")
        out = Path("runs", time.strftime("demo-%Y%m%d-%H%M%S"))
        python("-m", "recall_rl", "train", "Memory1D-v0", *DEMO, "--out", out, *rest)
        return
    set_up(".[dev]")
    lint()
    if options.command == "test":
        python("-m", "pytest", "--numprocesses", min(4, os.cpu_count() or 1), "-rfEs", *rest)  # says why it skips


if __name__ == "__main__":
    main()

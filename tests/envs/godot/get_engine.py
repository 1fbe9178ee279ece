"""Unpack Godot 4 from Debian's unstable suite into a folder. `python dev.py godot` runs this.

It needs no root and installs nothing: apt works on a state of its own, and the engine runs on the libraries that came
with it.
"""

import getpass
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
LAUNCHER = """#!/bin/sh
usr="$(dirname "$0")/files/usr"
exec "$usr/{loader}" --library-path "$usr/{libraries}:$usr/{libraries}/pulseaudio" "$usr/bin/godot" "$@"
"""


def debian_mirror():
    """The one that this system uses, or None if it is not Debian."""
    if not (shutil.which("apt-get") and KEYRING.exists()):
        return None
    listing = ["apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)"]
    return next((uri for uri in subprocess.check_output(listing, text=True).split() if uri.endswith("/debian/")), None)


def download(mirror, state):
    """The packages of Godot and of all that it needs, since to this apt nothing is installed."""
    for folder in "lists/partial", "archives/partial", "empty":
        (state / folder).mkdir(parents=True)
    (state / "status").touch()
    (state / "sources.list").write_text(f"deb [signed-by={KEYRING}] {mirror} unstable main\n")
    settings = {
        "Dir::State": state,
        "Dir::Cache": state,
        "Dir::State::status": state / "status",
        "Dir::Etc::SourceList": state / "sources.list",
        "Dir::Etc::SourceParts": state / "empty",
        "APT::Sandbox::User": getpass.getuser(),
        "APT::Install-Recommends": "false",
        "Acquire::Retries": 3,
    }
    # Without the first line, the system's hooks would work on its own caches after the update.
    lines = ["#clear APT::Update;", *(f'{name} "{value}";' for name, value in settings.items())]
    (state / "apt.conf").write_text("\n".join(lines) + "\n")
    for words in ["update", "--error-on=any"], ["install", "--download-only", "godot"]:
        subprocess.run(["apt-get", "-qq", "--config-file", state / "apt.conf", *words], check=True)
    return sorted(state.glob("archives/*.deb"))


def unpack(mirror, folder):
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as state:
        for package in download(mirror, Path(state)):
            subprocess.run(["dpkg-deb", "--extract", package, folder / "files"], check=True)
    usr = folder / "files/usr"
    loader = next(usr.glob("lib/*-linux-gnu/ld-linux*.so.?")).relative_to(usr)
    (folder / "godot").write_text(LAUNCHER.format(loader=loader, libraries=loader.parent))
    (folder / "godot").chmod(0o755)


def main(folder):
    if not (folder / "godot").exists():
        if (mirror := debian_mirror()) is None:
            sys.exit("Only Debian can fetch Godot this way. Install Godot 4, and set GODOT to the path of its program.")
        unpack(mirror, folder)
    print(folder / "godot", subprocess.check_output([folder / "godot", "--headless", "--version"], text=True).strip())


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())

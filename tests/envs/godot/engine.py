"""The real engine, and a copy of the small game in project/. `python dev.py godot` gets the engine."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

_FETCHED = Path(__file__).parents[3] / "build/godot/godot"
GODOT = os.environ.get("GODOT") or shutil.which(_FETCHED) or shutil.which("godot")
needs_godot = pytest.mark.skipif(not GODOT, reason="There is no Godot 4. Run `python dev.py godot`, or set GODOT.")


def new_game(folder, agents, script=None, is_imported=True):
    """`agents` has each controller's "class" and properties. `script` replaces the Sync node's."""
    shutil.copytree(Path(__file__).with_name("project"), folder, dirs_exist_ok=True)
    (folder / "agents.json").write_text(json.dumps(agents))
    if script:
        scene = folder / "main.tscn"
        scene.write_text(scene.read_text().replace("addons/godot_rl_agents/sync.gd", script))
    if is_imported:  # all that the game needs of an import, which takes seconds
        (folder / ".godot").mkdir(exist_ok=True)
        entry = '{"base": &"Node", "class": &"Controller", "icon": "", "is_abstract": false, "is_tool": false, '
        entry += '"language": &"GDScript", "path": "res://controller.gd"}'
        (folder / ".godot/global_script_class_cache.cfg").write_text(f"list=[{entry}]")
    return [GODOT, "--path", str(folder)]


def printed_by(command, prefix, frames=5000):
    """The JSON on each line of output that starts with `prefix`. No script may have an error."""
    words = [*command, "--headless", "--fixed-fps", "60", "--quit-after", str(frames)]
    output = subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=120).stdout
    assert "ERROR" not in output, output[:2000]
    return [json.loads(line.removeprefix(prefix)) for line in output.splitlines() if line.startswith(prefix)]

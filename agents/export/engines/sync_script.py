"""Put recall_sync.gd beside an export for Godot."""

import hashlib
import json
import re
import warnings
from importlib.resources import files
from pathlib import Path

from recall_rl.base.atomic import atomic_write

SCRIPT = "recall_sync.gd"
_PLUGIN = "addons/godot_rl_agents"
_STAMP = "# Recall replaces this script at each export, unless it has been edited. Checksum: "
# Of the scripts that were written with no such line.
_UNSTAMPED = "b7067147a97de9e4", "e1fb56f6c96f77e7"


def write_sync_script(export: Path, is_gdscript: bool) -> list[Path]:
    """A script that the user has edited stays, and the new one goes beside it. Returns what it wrote."""
    _check_plugin(export, is_gdscript)
    text, path = (files(__package__) / SCRIPT).read_text(encoding="utf-8"), export.with_name(SCRIPT)
    is_edited = path.exists() and _is_edited(path.read_text(encoding="utf-8-sig", errors="replace"), text)
    if is_gdscript:
        text = text.replace('policy_path := ""', f"policy_path := {json.dumps(export.name)}")
    if is_edited:
        path = path.with_name(f"{SCRIPT}.new")
        warnings.warn(
            f"{SCRIPT} has been edited, so it stays. Move your edits to {path}, and rename that.", stacklevel=4
        )
    with atomic_write(path) as file:
        file.write(f"{_STAMP}{_checksum(text)}\n{text}".encode())
    return [path]


def _is_edited(script: str, shipped: str) -> bool:
    first, _, rest = script.partition("\n")
    return first.strip() != _STAMP + _checksum(rest) and _checksum(script) not in {*_UNSTAMPED, _checksum(shipped)}


def _checksum(text: str) -> str:
    """Editors and git change line endings and indentation by themselves."""
    return hashlib.sha256("".join(text.split()).encode()).hexdigest()[:16]


def _check_plugin(export: Path, is_gdscript: bool) -> None:
    # The script overrides the first; an ONNX model needs the second to take a dictionary.
    file, needed = ("sync.gd", rb"func _initialize_inference_agents")
    if not is_gdscript:
        file, needed = "onnx/wrapper/ONNX_wrapper.gd", rb"run_inference\(obs *: *Dictionary"
    for plugin in (folder / _PLUGIN for folder in export.resolve().parents):
        if (plugin / file).is_file() and not re.search(needed, (plugin / file).read_bytes()):
            warnings.warn(
                f"This game's plugin is too old to play the export. Replace {plugin} with that folder of "
                "github.com/edbeeching/godot_rl_agents_plugin from commit 585dec7 (May 2025) on.",
                stacklevel=5,
            )

"""What a file holds, as plain data."""

import contextlib
import math
from pathlib import Path
from typing import Any

import numpy as np

from recall_rl.agents.checkpoints.errors import CheckpointError
from recall_rl.agents.checkpoints.manifest import MODEL_FORMAT, open_zip, read_manifest
from recall_rl.base.arrays import Arrays, named
from recall_rl.runs.files.folder import RunFolder, find_model

_SPACES = "observation_space", "action_space"
_STOCK_SETTINGS = "learning_rate", "gamma", "n_steps", "batch_size", "n_epochs", "buffer_size", "policy_kwargs"


def describe(path: Path) -> dict[str, Any]:
    run = RunFolder(path)
    if run.summary.is_file():
        summary = run.read_summary()
        facts = {"kind": "run folder", "env": run.read_config().get("env"), "status": summary["status"]}
        facts |= {"score": (summary["score"] or {}).get("mean_return"), "checkpoints": len(run.saved_checkpoints())}
        return facts | {"model": _checkpoint(find_model(path)) if run.models() else None}
    if not path.exists():
        path = Path(f"{path}.zip") if Path(f"{path}.zip").is_file() else path
    if not path.exists():
        raise FileNotFoundError(f"There is no file or folder at {path}")
    if path.suffix.lower() == ".onnx":
        return _export(path)
    if path.is_file() and path.suffix.lower() != ".npz":
        with open(path, "rb") as file:
            if file.read(2) == b"PK" or path.suffix.lower() == ".zip":
                return _checkpoint(path)
    return _demonstrations(path)


def noted_score(checkpoint: Path, measure: str = "mean_return") -> float:
    """What the run that saved it noted, or minus infinity."""
    with contextlib.suppress(FileNotFoundError, CheckpointError):
        if (score := ((read_manifest(checkpoint) or {}).get("note") or {}).get(measure)) is not None:
            return float(score)
    return -math.inf


def _checkpoint(path: Path) -> dict[str, Any]:
    """From the manifest, so that it works without the user's own classes."""
    from recall_rl.agents.checkpoints.archive import reader_of
    from recall_rl.agents.sb3.checkpoints.opening import load

    facts = {"kind": "checkpoint", "file": str(path), "bytes": path.stat().st_size}
    with open_zip(path) as source, source.blamed():
        if (manifest := source.manifest) is not None:
            facts["format_version"] = manifest["version"]
            if manifest["format"] != MODEL_FORMAT:
                return facts | {"kind": "policy", "policy": manifest["policy"]}
            facts |= {name: manifest[name] for name in ("algorithm", "num_timesteps", "n_envs")}
            facts |= {name: str(reader_of(source, "recall").read(manifest[name])) for name in _SPACES}
            facts |= {name: manifest[name] for name in ("vec_normalize", "replay_buffer")}
            modules = list(manifest["modules"] | manifest["env_modules"])
            return facts | {"modules": modules, "settings": _readable(manifest["settings"])}
    model = load(path, device="cpu")
    facts |= {"kind": "Stable-Baselines3 checkpoint", "algorithm": type(model).__name__}
    facts |= {"num_timesteps": model.num_timesteps, "n_envs": model.n_envs}
    facts |= {name: str(getattr(model, name)) for name in _SPACES}
    return facts | {"settings": _readable({name: vars(model)[name] for name in _STOCK_SETTINGS if name in vars(model)})}


def _readable(value: Any) -> Any:
    """Tagged values of a manifest in short, and anything that JSON lacks as text."""
    if isinstance(value, list | tuple):
        return [_readable(part) for part in value]
    if not isinstance(value, dict):
        is_plain = isinstance(value, int | str | None) or (isinstance(value, float) and math.isfinite(value))
        return value if is_plain else str(value)
    match value.get("$"):
        case None:
            return {name: _readable(part) for name, part in value.items()}
        case "FloatSchedule" | "ConstantSchedule":
            return _readable(value.get("value_schedule", value.get("val")))
        case "LinearSchedule":
            return {name: _readable(part) for name, part in value.items() if name != "$"}
        case "configured":
            return {"class": value["name"]} | _readable(value["config"])
    return _readable(value.get("name", value.get("items", value.get("value", f"<{value['$']}>"))))


def _export(path: Path) -> dict[str, Any]:
    from recall_rl.agents.export.description import build_space, read_description, require

    session = require("onnxruntime", "Reading ONNX").InferenceSession
    try:
        opened = session(path.read_bytes(), providers=["CPUExecutionProvider"])
        fields = read_description(opened.get_modelmeta().custom_metadata_map)
        fields |= {name: str(build_space(fields[name])) for name in _SPACES}
    except Exception as error:  # ONNX Runtime's errors have no base class of their own
        raise ValueError(f"Cannot read {path}: {error}") from None
    return {"kind": "ONNX export", "file": str(path), "bytes": path.stat().st_size} | fields


def _demonstrations(path: Path) -> dict[str, Any]:
    from recall_rl.episodes.demos.read import read_demos

    episodes = list(read_demos(path).episodes.values())
    lengths = [episode.length for episode in episodes]
    facts = {"kind": "demonstrations", "file": str(path), "episodes": len(episodes), "steps": sum(lengths)}
    if not episodes:
        return facts
    return facts | {
        "terminated": sum(bool(episode.terminated[-1]) for episode in episodes),
        "truncated": sum(bool(episode.truncated[-1]) for episode in episodes),
        "length": _spread(lengths),
        "return": _spread([float(episode.rewards.sum(dtype=np.float64)) for episode in episodes]),
        "observations": _shapes(episodes[0].obs),
        "actions": _shapes(episodes[0].actions),
        "action_masks": any(episode.action_masks is not None for episode in episodes),
    }


def _spread(values: list[Any]) -> dict[str, Any]:
    return _readable({"min": min(values), "mean": sum(values) / len(values), "max": max(values)})


def _shapes(arrays: Arrays) -> Any:
    shapes = {key: f"{array.dtype} {list(array.shape[1:])}" for key, array in named(arrays).items()}
    return shapes if isinstance(arrays, dict) else shapes.popitem()[1]

"""Acting, PPO's update and export in TensorFlow. No other module imports this folder; it is loaded by name."""

from importlib.util import find_spec

if find_spec("tensorflow") is None:
    raise ModuleNotFoundError('TensorFlow is not installed: pip install "recall-rl[tensorflow]"', name="tensorflow")

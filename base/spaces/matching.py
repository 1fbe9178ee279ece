"""Match the parts of two spaces by name. Gymnasium calls two Dicts equal whatever the order of their keys."""

import numpy as np
from gymnasium import spaces

from recall_rl.base.spaces.actions import ActionSpec
from recall_rl.base.spaces.layout import stated_layout, with_layout


def arranged_like(space: spaces.Space, model: spaces.Space) -> spaces.Space:
    """`space` with the order of keys, at every depth, and the image layouts of `model`. Other keys come last."""
    if isinstance(space, spaces.Dict) and isinstance(model, spaces.Dict):
        shared = {key: arranged_like(space[key], part) for key, part in model.spaces.items() if key in space.spaces}
        others = {key: part for key, part in space.spaces.items() if key not in shared}
        return spaces.Dict([*shared.items(), *others.items()])  # from pairs, which keep their order
    if isinstance(space, spaces.Tuple) and isinstance(model, spaces.Tuple) and len(space) == len(model):
        return spaces.Tuple(map(arranged_like, space.spaces, model.spaces))
    if space.shape == model.shape and stated_layout(space) != stated_layout(model):
        return with_layout(space, stated_layout(model))
    return space


def mask_columns(source: ActionSpec, target: ActionSpec) -> np.ndarray:
    """`masks[:, mask_columns(source, target)]` are the masks of `source` in the order of `target`'s parts."""
    ends = np.cumsum([part.mask_size for part in source.parts.values()])
    columns = dict(zip(source.parts, np.split(np.arange(source.mask_size), ends), strict=False))
    return np.concatenate([columns[key] for key in target.parts]) if target.parts else np.arange(source.mask_size)

"""What a callback may change in a model beside its weights, as numbers that another worker can take over."""

from functools import cache
from numbers import Real
from typing import Any, get_args, get_type_hints

from stable_baselines3.common.utils import ConstantSchedule

from recall_rl.base.settings import Schedule, setting_names


def current_values(model: Any) -> dict[str, Any]:
    """Before an update. A schedule is code, so it stands here as the value that this update will use."""
    model._update_current_progress_remaining(model.num_timesteps, model._total_timesteps)
    settings = {name: getattr(model, name) for name in ("lr_schedule", *setting_names(model.Learner.Settings))}
    schedules = [name for name in _scheduled(model.Learner.Settings) if callable(settings[name])]
    return {
        "numbers": {name: value for name, value in settings.items() if isinstance(value, Real | None)},
        "schedules": {name: float(settings[name](model._current_progress_remaining)) for name in schedules},
        "strengths": [teacher.strength for teacher in _teachers(model)],
        "trained": [tensor.requires_grad for tensor in model.policy.parameters()],
    }


def take_values(model: Any, values: dict[str, Any]) -> None:
    own = current_values(model)["schedules"]
    for name in values["numbers"].keys() & setting_names(model.Learner.Settings):
        setattr(model, name, values["numbers"][name])
    for name in _scheduled(model.Learner.Settings):
        if values["schedules"].get(name) not in (None, own.get(name)):
            setattr(model, name, ConstantSchedule(values["schedules"][name]))
    for teacher, strength in zip(_teachers(model), values["strengths"], strict=True):
        teacher.strength = strength
    for tensor, is_trained in zip(model.policy.parameters(), values["trained"], strict=True):
        tensor.requires_grad_(is_trained)


@cache
def _scheduled(settings: type) -> list[str]:
    return ["lr_schedule", *(name for name, hint in get_type_hints(settings).items() if Schedule in get_args(hint))]


def _teachers(model: Any) -> list[Any]:
    return list(filter(None, [*(getattr(model, "reward_providers", None) or ()), getattr(model, "cloning", None)]))

"""Types for a learner's settings, and their check. The fields of a dataclass are the one place that declares them."""

import dataclasses
from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, TypeAlias, TypeVar, get_type_hints

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model

Settings = TypeVar("Settings")
Schedule: TypeAlias = Callable[[float], float]  # of the share of the run that is left

Flag: TypeAlias = bool
Count: TypeAlias = Annotated[int, Field(ge=0)]
Positive: TypeAlias = Annotated[int, Field(ge=1)]
Amount: TypeAlias = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Limit: TypeAlias = Annotated[float, Field(ge=0)]  # infinity is no limit
Share: TypeAlias = Annotated[float, Field(ge=0, le=1)]
Rate: TypeAlias = Limit | Schedule


def read_settings(kind: type[Settings], owner: object) -> Settings:
    """The dataclass `kind`, from `owner`'s attributes of the same names. Raises ValueError for the first bad one."""
    key: type = kind
    values = {name: getattr(owner, name) for name in setting_names(key)}
    plain = {name: value.item() if isinstance(value, np.generic) else value for name, value in values.items()}
    try:
        _validator(key).model_validate(plain)
    except ValidationError as errors:
        error = errors.errors()[0]
        name, demand = str(error["loc"][0]), error["msg"].removeprefix("Input should ")
        demand = f"must {demand}" if demand != error["msg"] else f"is invalid ({demand})"
        raise ValueError(f"{name} {demand}, not {values[name]!r:.80}") from None
    return kind(**values)


@cache
def setting_names(kind: type) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(kind))


@cache
def _validator(kind: type) -> type[BaseModel]:
    hints = get_type_hints(kind, include_extras=True)
    fields: dict[str, Any] = {name: (hints[name], ...) for name in setting_names(kind)}
    return create_model(kind.__name__, __config__=ConfigDict(strict=True, arbitrary_types_allowed=True), **fields)

"""Checked blocks of settings, whose errors are one line that names the key."""

from collections.abc import Callable, Mapping
from types import NoneType, UnionType
from typing import Annotated, Any, ClassVar, Literal, Self, Union, get_args, get_origin

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, SkipValidation

from recall_rl.base.arguments import unknown_name
from recall_rl.base.settings import Amount, Schedule

Number = Annotated[float, Field(allow_inf_nan=False)]
Interval = Annotated[Number, Field(gt=0)]
# Every system takes forward slashes.
PathText = Annotated[str, Field(min_length=1), AfterValidator(lambda path: path.replace("\\", "/"))]


def one_of(*names: str) -> BeforeValidator:
    """For a name in any case."""

    def check(value: object) -> str:
        for name in names:
            if str(value).strip().lower() == name.lower():
                return name
        raise ValueError(unknown_name("value", value, names))

    return BeforeValidator(check)


class Block(pydantic.BaseModel):
    """A null is a setting left out, except for the `nullable` ones, where it is a value."""

    model_config = pydantic.ConfigDict(defer_build=True, protected_namespaces=())
    nullable: ClassVar[tuple[str, ...]] = ()

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: object) -> dict[str, object]:
        if not isinstance(data, dict):
            raise ValueError(f"should be a block of `key: value` lines, not {data!r:.60}")
        for key in data:
            if key not in cls.model_fields and cls.model_config.get("extra") != "allow":
                raise ValueError(cls.complaint(key))
        left_out = {key for key in cls.model_fields.keys() - cls.nullable if data.get(key) is None}
        return {key: value for key, value in data.items() if key not in left_out}

    @pydantic.field_validator("*", mode="wrap")
    @classmethod
    def _flags_are_no_numbers(cls, value: object, check: Callable[[object], object]) -> object:
        if type(result := check(value)) in (int, float) and isinstance(value, bool):
            raise ValueError(f"should be a number, not {str(value).lower()}")
        return result

    @classmethod
    def complaint(cls, key: str) -> str:
        return unknown_name("setting", key, cls.model_fields)

    @classmethod
    def read(cls, data: object, where: str = "") -> Self:
        """`where` is the block's own dotted name."""
        try:
            return cls.model_validate(data)
        except pydantic.ValidationError as errors:  # a union has one for each of its types, and the deepest fits best
            keys, error = max(((_keys_of(one, data), one) for one in errors.errors()), key=lambda pair: len(pair[0]))
        name = ".".join(filter(None, [where, *keys]))
        if error["type"] == "missing":
            raise ValueError(f"{name} is missing")
        if error["type"] == "value_error":
            message = str(error["ctx"]["error"])
        else:
            message = f"{error['msg'].removeprefix('Input ').split(', unable')[0]}, not {error['input']!r:.60}"
        raise ValueError(f"{name}{' ' if message.startswith('should') else ': '}{message}" if name else message)

    @classmethod
    def extended(cls, hints: Mapping[str, object]) -> type[Self]:
        """With an optional field for each of these types that a file can give, unless it has one of that name."""
        types = {name: _written_types(hint) for name, hint in hints.items() if name not in cls.model_fields}
        fields: Any = {name: (Union[*one], None) for name, one in types.items() if one not in ([], [NoneType])}
        block = pydantic.create_model(cls.__name__, __base__=cls, **fields)
        block.nullable = (*cls.nullable, *(name for name in fields if NoneType in types[name]))
        return block

    def given(self) -> dict[str, Any]:
        """What was set, as plain data."""
        return self.model_dump(exclude_unset=True, warnings=False)


class Ramp(Block):
    """A schedule: from `start` at the first step to `end` at the last, in a straight line."""

    start: Amount
    end: Amount


def _written_types(hint: Any) -> list[object]:
    """The members of a union, as a file gives them."""
    origin, parts = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        return [one for part in parts for one in _written_types(part)]
    if origin is Annotated:
        inner = _written_types(parts[0])
        return inner if isinstance(parts[-1], SkipValidation) or not inner else [hint]  # type: ignore[misc]
    if origin is Literal:
        return [Annotated[str, one_of(*parts)] if all(type(part) is str for part in parts) else hint]
    if origin is tuple:  # a file has a list
        return [Annotated[hint, AfterValidator(list)]]
    if origin in (list, dict):
        return [hint] if all(part is Any or _written_types(part) for part in parts) else []
    if hint in (bool, int, str, NoneType) or (isinstance(hint, type) and issubclass(hint, Block)):
        return [hint]
    return [Number] if hint is float else [Ramp] if hint == Schedule else []


def _keys_of(error: Mapping[str, Any], data: Any) -> list[str]:
    """The place of an error, without the names that pydantic gives to the members of a union."""
    keys = []
    for key in error["loc"]:
        if key in (data if isinstance(data, dict) else range(len(data)) if isinstance(data, list) else ()):
            keys.append(str(key))
            data = data[key]
    return [*keys, str(error["loc"][-1])] if error["type"] == "missing" else keys

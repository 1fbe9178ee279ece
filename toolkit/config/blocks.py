"""Checked blocks of settings, whose errors are one line that names the key."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from recall_rl.base.arguments import unknown_name


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"should be a number, not {str(value).lower()}")
    return value


def one_of(*names: str) -> BeforeValidator:
    """For a name in any case."""

    def check(value: Any) -> str:
        for name in names:
            if str(value).strip().lower() == name.lower():
                return name
        raise ValueError(unknown_name("value", value, names))

    return BeforeValidator(check)


Integer = Annotated[int, BeforeValidator(_not_a_flag)]
Count = Annotated[Integer, Field(ge=0)]
Positive = Annotated[Integer, Field(ge=1)]
Number = Annotated[float, BeforeValidator(_not_a_flag), Field(allow_inf_nan=False)]
Amount = Annotated[Number, Field(ge=0)]
Share = Annotated[Number, Field(ge=0, le=1)]
# Every system takes forward slashes.
PathText = Annotated[str, Field(min_length=1), AfterValidator(lambda path: path.replace("\\", "/"))]


class Block(BaseModel):
    """A null is a setting left out, except for the `nullable` ones, where it is a value."""

    model_config = ConfigDict(defer_build=True)
    nullable: ClassVar[tuple[str, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            raise ValueError(f"should be a block of `key: value` lines, not {data!r:.60}")
        for key in data:
            if key not in cls.model_fields and cls.model_config.get("extra") != "allow":
                raise ValueError(cls.complaint(key))
        left_out = {key for key in cls.model_fields.keys() - cls.nullable if data.get(key) is None}
        return {key: value for key, value in data.items() if key not in left_out}

    @classmethod
    def complaint(cls, key: str) -> str:
        return unknown_name("setting", key, cls.model_fields)

    @classmethod
    def read(cls, data: Any, where: str = "") -> Self:
        """`where` is the block's own dotted name."""
        try:
            return cls.model_validate(data)
        except ValidationError as errors:
            error = errors.errors()[0]
        name = ".".join(filter(None, [where, *map(str, error["loc"])]))
        if error["type"] == "missing":
            raise ValueError(f"{name} is missing")
        if error["type"] == "value_error":
            message = str(error["ctx"]["error"])
        else:
            message = f"{error['msg'].removeprefix('Input ').split(', unable')[0]}, not {error['input']!r:.60}"
        raise ValueError(f"{name}{' ' if message.startswith('should') else ': '}{message}" if name else message)

    def given(self) -> dict[str, Any]:
        """What was set, as plain data."""
        return self.model_dump(exclude_unset=True, warnings=False)

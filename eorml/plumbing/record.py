"""The base of every setting: a frozen, validated record with short error messages."""

import reprlib
from collections.abc import Mapping
from itertools import pairwise
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self, TypeAlias

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from eorml.plumbing.dependencies import as_array, is_quantity
from eorml.plumbing.errors import InputError, unknown


class Record(BaseModel):
    """Settings built from keywords, which are also the keys of the matching recipe table."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )

    positional: ClassVar[tuple[str, ...]] = ()
    """Fields that may be given without their name."""

    version: ClassVar[int] = 1
    """Raise this when a mend changes the results, so that stored ones are made again."""

    def __init__(self, /, *values: Any, **settings: Any) -> None:
        if len(values) > len(self.positional):
            raise TypeError(f"{type(self).__name__} takes its settings by name")
        try:
            super().__init__(**dict(zip(self.positional, values, strict=False)), **settings)
        except ValidationError as error:
            # A misspelt key also shows as a missing one; the spelling is the cause.
            first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
            raise InputError(self._explain(first)) from None

    @field_validator("*", mode="before")
    @classmethod
    def _no_truth_for_a_number(cls, value: Any, field: ValidationInfo) -> Any:
        if isinstance(value, bool):
            kind = str(cls.model_fields[str(field.field_name)].annotation)
            if "bool" not in kind and "Any" not in kind:
                raise ValueError(f"{str(value).lower()} is not a value that it can take")
        return value

    @classmethod
    def _explain(cls, problem: Mapping[str, Any]) -> str:
        key = problem["loc"][0] if problem["loc"] else None
        if problem["type"] == "extra_forbidden":
            return cls._explain_unknown(str(key))
        if problem["type"] == "missing" and len(problem["loc"]) == 1:
            return f"{key} is missing; give it a value"
        if problem["type"] == "value_error":
            return f"{key}: {problem['ctx']['error']}" if key else str(problem["ctx"]["error"])
        wanted = problem["msg"][0].lower() + problem["msg"][1:]
        return f"{key}: {wanted}, not {reprlib.repr(problem['input'])}"

    @classmethod
    def _explain_unknown(cls, key: str) -> str:
        return str(unknown("key", key, cls.model_fields))

    def replace(self, /, **changes: Any) -> Self:
        """A copy with some settings changed, validated afresh."""
        return type(self)(**{name: getattr(self, name) for name in self.model_fields_set} | changes)

    def describe(self) -> dict[str, Any]:
        """Everything that decides this record's results, as JSON values."""
        version = {"version": self.version} if self.version > 1 else {}
        return {"type": type(self).__name__, **self.model_dump(mode="json"), **version}


def _plain(values: Any) -> Any:
    if is_quantity(values):
        raise ValueError("give plain numbers, in the unit that the name states")
    if (array := as_array(values)) is not None:
        values = array.tolist()
    return [values] if isinstance(values, int | float) else values


def _rising(values: tuple[float, ...]) -> tuple[float, ...]:
    if len(values) < 2 or any(low >= high for low, high in pairwise(values)):
        raise ValueError(f"give at least two values, rising from low to high, not {list(values)}")
    return values


def _ordered(values: tuple[float, float]) -> tuple[float, float]:
    if values[0] > values[1]:
        raise ValueError(f"write [low, high], not {list(values)}")
    return values


Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Device = Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")]
Count = Annotated[int, Field(ge=1)]
if TYPE_CHECKING:  # A record holds tuples, but an editor must let lists and arrays be passed too.
    Numbers: TypeAlias = tuple[float, ...] | Any
    Counts: TypeAlias = tuple[int, ...] | Any
    Sizes: TypeAlias = Numbers
    Edges: TypeAlias = Numbers
else:
    Numbers = Annotated[tuple[float, ...], BeforeValidator(_plain), Field(min_length=1)]
    Counts = Annotated[tuple[Count, ...], BeforeValidator(_plain), Field(min_length=1)]
    Sizes = Annotated[tuple[NonNegative, ...], BeforeValidator(_plain), Field(min_length=1)]
    Edges = Annotated[tuple[NonNegative, ...], BeforeValidator(_plain), AfterValidator(_rising)]
Range = Annotated[tuple[float, float], BeforeValidator(_plain), AfterValidator(_ordered)]
Interval = Annotated[tuple[float, float], BeforeValidator(_plain), AfterValidator(_rising)]

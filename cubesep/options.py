"""The base of every set of options, in a recipe or in Python."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from cubesep.errors import InputError, unknown_name

MAX_NSIDE = 8192


def check_nside(nside: int) -> int:
    if nside > MAX_NSIDE:
        raise ValueError(f"Nside {nside} is above the limit of {MAX_NSIDE}; use a lower resolution")
    if nside < 2 or nside & (nside - 1):
        raise ValueError(f"Nside must be a power of two from 2 to {MAX_NSIDE}, not {nside}")
    return nside


def as_list(value: Any) -> Any:
    """People write one item bare, and several with commas but no brackets."""
    if isinstance(value, str):
        return [item.strip() for item in value.split(",")]
    return [value] if isinstance(value, int | float) else value


def _as_named_options(value: Any) -> Any:
    """Names alone, or names with options, in a list or a mapping."""
    value = as_list(value)
    if isinstance(value, list | tuple):
        items = [item if isinstance(item, dict) else {str(item): None} for item in value]
        value = {name: options for item in items for name, options in item.items()}
        if len(value) < sum(map(len, items)):
            raise ValueError("a name appears twice: keep one, or give the second a label of its own")
    return {name: options or {} for name, options in value.items()} if isinstance(value, dict) else value


def _rising(ells: tuple[int, int]) -> tuple[int, int]:
    if not 0 <= ells[0] < ells[1]:
        raise ValueError("give the last multipole that is removed and the first that is kept whole, as in [20, 40]")
    return ells


Nside = Annotated[int, AfterValidator(check_nside)]
Listed = BeforeValidator(as_list)
Named = BeforeValidator(_as_named_options)
HighPass = Annotated[tuple[int, int], Listed, AfterValidator(_rising)]


class Options(BaseModel):
    """Frozen, finite, and strict about names."""

    model_config = ConfigDict(
        frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, hide_input_in_errors=True, defer_build=True
    )

    def __init__(self, /, **values: Any) -> None:
        with _explained(type(self).__name__, ""):
            super().__init__(**values)

    # Nested options are to be validated without this wrapper, which would drop their place and context.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    @model_validator(mode="before")
    @classmethod
    def _only_known_keys(cls, values: Any) -> Any:
        if isinstance(values, dict):
            for key in values:
                if key not in cls.model_fields:
                    raise unknown_name("key", str(key), cls.model_fields)
            return {key: value for key, value in values.items() if value is not None}
        return values

    def over(self, defaults: Self) -> Self:
        """These options, and `defaults` for those that are None."""
        return self.model_copy(update={name: value for name, value in defaults if getattr(self, name) is None})

    @classmethod
    def parse(cls, values: Any, source: str, within: str = "", **context: Any) -> Self:
        """Validate outside input. The first fault becomes one line that names its key."""
        with _explained(source, within):
            return cls.model_validate(values, context=context)


@contextmanager
def _explained(source: str, within: str) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        fault = error.errors(include_url=False)[0]
        key = ".".join(str(part) for part in (within, *fault["loc"]) if part not in ("", "[key]"))
        message = fault["msg"].removeprefix("Value error, ").replace("Input should be", "must be")
        if fault["type"] == "missing":
            message = "is required; add it"
        elif fault["type"] in ("model_type", "dict_type"):
            message = "must be a mapping, as in `key: value`"
        elif fault["type"].endswith("_parsing") or fault["type"] == "literal_error":
            message = f"{message.split(', unable to')[0]}, not {fault['input']!r}"
        raise InputError(": ".join(filter(None, (source, key, message)))) from None

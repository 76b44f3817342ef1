"""Value types that accept what people write: `50k`, `250_000`, `3e-4`, `RMS`, `8,32`."""

import codecs
import hashlib
import io
import json
import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

T = TypeVar("T")

_NUMBER = re.compile(r"([+-]?\d[\d_]*\.?\d*(?:e[+-]?\d{1,2})?) ?([kmb]?)", re.IGNORECASE)
_MULTIPLIERS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}
_SHARE = re.compile(r"(\d+\.?\d*|\.\d+)\s*%")
_TIME = r"(\d+\.?\d*|\.\d+) *(d|days?|h|hrs?|hours?|m|mins?|minutes?|s|secs?|seconds?) *"
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_LARGEST = 2**63 - 1


class Settings(BaseModel):
    """A frozen group of settings that rejects unknown keys. It is a pydantic model, and the base of a part's options.

    Example:
        class Options(plugins.Settings):
            slope: float = 0.5  # For a norm, set as model.norm_options.slope.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)


def fingerprint(identity: Mapping[str, Any]) -> str:
    """Hashes JSON values to 16 hexadecimal digits, whatever the order of their keys."""
    return hashlib.sha256(json.dumps(identity, sort_keys=True, separators=(",", ":")).encode()).hexdigest()[:16]


def key(*parts: object) -> int:
    """Derives a random seed of 63 bits from such parts as (seed, purpose, position)."""
    return int.from_bytes(hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()) >> 1


class SettingError(ValueError):
    """An error that involves several settings. `keys` names them, so that the message can point at a line."""

    def __init__(self, message: str, *keys: str) -> None:
        super().__init__(message)
        self.keys = keys


def parse_whole(value: Any) -> Any:
    """Reads text such as `50k` or `250_000` as a whole number. Other types are left for pydantic to check."""
    if isinstance(value, bool):
        raise ValueError("expected a whole number")
    if not isinstance(value, str):
        return value
    match = _NUMBER.fullmatch(value.strip())
    if match is None:
        raise ValueError("expected a whole number, such as 2000, 50k or 250_000")
    number = Decimal(match[1].replace("_", "")) * _MULTIPLIERS[match[2].lower()]
    if number != number.to_integral_value():
        raise ValueError("expected a whole number")
    if abs(number) > _LARGEST:
        raise ValueError("the number is too large")
    return int(number)


def parse_share(value: Any) -> Decimal | None:
    """Reads `20%` as 0.2, and gives None for anything that is not a percentage."""
    match = _SHARE.fullmatch(value.strip()) if isinstance(value, str) else None
    return Decimal(match[1]) / 100 if match else None


def parse_amount(text: str) -> float:
    """Reads both `2%` and `0.02` as 0.02."""
    share = parse_share(text)
    return float(text if share is None else share)


def parse_duration(text: str) -> float:
    """Reads `2h`, `90min` or `1h30m` as seconds. A bare number is refused, since its unit would be a guess."""
    text = text.strip().lower()
    seconds = sum(float(number) * _SECONDS[unit[0]] for number, unit in re.findall(_TIME, text))
    if not re.fullmatch(f"({_TIME})+", text) or not seconds:
        raise ValueError("expected a time above 0 with its unit, such as 2h, 90min, 1h30m or 3d")
    return seconds


def _percentage(value: Any) -> Any:
    share = parse_share(value)
    return value if share is None else float(share)


def _amount(value: Any) -> str:
    text = str(value).strip()
    with suppress(ValueError):
        if 0 < parse_amount(text) < math.inf:
            return text
    raise ValueError("expected a percentage or a number above 0, such as 2% or 0.02")


def ambiguous_ratio(text: str) -> str:
    """Says why a ratio such as `3` probably lacks its percent sign, or gives an empty string if it is clear."""
    if parse_share(text) is None and float(text) >= 1:
        return f"{text} would be {float(text):.0%}. For {text} in a hundred, write {text}%."
    return ""


def as_list(value: Any) -> list[Any]:
    """Reads a value as a list: a list as it is, `8,32` split at its commas, and anything else as the only item."""
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, str):
        return [item.strip() for item in value.split(",")]
    return [] if value is None else [value]


def fold_case(value: Any) -> Any:
    """Strips and lower-cases text, and leaves other values alone."""
    return value.strip().lower() if isinstance(value, str) else value


def _distinct(values: tuple[T, ...]) -> tuple[T, ...]:
    return tuple(dict.fromkeys(values))


def _none_word(value: Any) -> Any:
    return None if fold_case(value) in ("none", "auto") else value


def _encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError:
        raise ValueError("not a known encoding. Try utf-8, utf-16-le or cp1252") from None
    return codecs.lookup(name).name  # One spelling, since it is part of an identity.


def derived(rule: Callable[[dict[str, Any]], Any], **limits: Any) -> Any:
    """Declares a field whose default follows from the fields above it."""
    return Field(default_factory=rule, **limits)


Whole = Annotated[int, Field(ge=0), BeforeValidator(parse_whole)]
Count = Annotated[int, Field(ge=1), BeforeValidator(parse_whole)]
Positive = Annotated[float, Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
OrPercentage = Annotated[T, BeforeValidator(_percentage)]
"""A number that may be written as `10%`."""
Amount = Annotated[str, BeforeValidator(_amount)]
"""A percentage or a number above 0. It is kept as it was written, since `2%` and `2` must be told apart."""
Encoding = Annotated[str, AfterValidator(_encoding)]
Word = Annotated[T, BeforeValidator(fold_case)]
"""A name that may be written in any case."""
Maybe = Annotated[T | None, BeforeValidator(_none_word)]
"""A value that may be left out. `config/layers.py` refuses `none` or `auto` for the settings where it misleads."""
Several = Annotated[tuple[T, ...], BeforeValidator(as_list), AfterValidator(_distinct)]
"""One value or a list, without repeats."""

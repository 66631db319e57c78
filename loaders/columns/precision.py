"""The float types that packed groups decode to."""

from typing import Any

import numpy as np

from packmix.kernels.halves import narrow_floats
from packmix.schemas.errors import JobError

from .conversion import Array, checked_value

FLOAT32 = np.dtype(np.float32)


def decoded_dtype(decode: Any) -> np.dtype[Any] | None:
    """Reads a loader's `decode`: true, false, or a type, by name or as any framework has it."""
    if decode is None or isinstance(decode, int | np.bool_):
        return FLOAT32 if decode else None
    name = getattr(decode, "name", None) or getattr(decode, "__name__", None) or str(decode)
    name = name.removeprefix("torch.")
    if name in ("float32", "float16"):
        return np.dtype(np.float32 if name == "float32" else np.float16)
    if name != "bfloat16":
        raise JobError(f"`decode` is {decode!r}; use True, False, 'float16' or 'bfloat16'")
    return bfloat16()


def bfloat16() -> np.dtype[Any]:
    try:
        import ml_dtypes
    except ImportError:
        raise JobError("NumPy has no bfloat16 of its own; run `pip install ml-dtypes`") from None
    brain: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return brain


def check_filler(option: str, column: str, given: Any, dtype: np.dtype[Any]) -> None:
    """Refuses a finite value for padding or nulls that a 16-bit type would make infinite."""
    if dtype != FLOAT32:
        value = checked_value(option, column, np.dtype(np.float64), given)
        with np.errstate(over="ignore"):
            if np.isfinite(value) and np.isinf(np.float32(value).astype(dtype)):
                raise JobError(f"{option}[{column!r}] is {given}, which is too large for {dtype}")


def as_precision(values: Array, dtype: np.dtype[Any], column: str) -> Array:
    """Rounds contiguous float32 values."""
    if dtype == FLOAT32:
        return values
    bits = np.empty(values.shape, np.uint16)
    if not narrow_floats(values, bits, is_bfloat16=dtype != np.float16):
        wider = "'bfloat16' or True" if dtype == np.float16 else "True"
        raise JobError(f"{column!r} has a value too large for {dtype}; pass decode={wider}")
    return bits.view(dtype)

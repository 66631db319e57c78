"""Evaluates filter conditions, which are data and never code, on whole columns."""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from ..schemas.errors import JobError
from ..schemas.job import Condition

Mask = npt.NDArray[np.bool_]

_ORDERINGS = {"<": "less", "<=": "less_equal", ">": "greater", ">=": "greater_equal"}
_NUMBER = r"^-?[0-9]+(\.[0-9]+)?$"


def passes_all(conditions: Sequence[Condition], batch: pa.RecordBatch) -> Mask:
    kept = np.ones(batch.num_rows, np.bool_)
    for condition in conditions:
        kept &= passes(condition, batch.column(condition.column))
    return kept


def passes(condition: Condition, column: pa.Array) -> Mask:
    """Null equals only null, so `!=` and `not in` keep null rows, and orderings drop them."""
    texts = [value for value in condition.values if value is not None]
    try:
        column, values = _comparable(column, texts)
        if condition.operator in _ORDERINGS:
            return _mask(_ordered(_ORDERINGS[condition.operator], column, values))
        if pa.types.is_floating(column.type):
            # Sets compare bits; adding zero turns -0 into 0.
            column, values = (pc.add(each, pa.scalar(0, each.type)) for each in (column, values))
        found = _mask(pc.is_in(column, values))
    except pa.ArrowException:
        raise JobError(
            f"the filter on {condition.column!r} cannot compare that {column.type} column with "
            f"{', '.join(map(repr, texts))}; give a value of the column's type"
        ) from None
    if None in condition.values:
        found |= _mask(column.is_null())
    return found if condition.operator in ("==", "in") else ~found


def _comparable(column: pa.Array, texts: Sequence[str]) -> tuple[pa.Array, pa.Array]:
    """Brings a column, and values as typed, to one type."""
    values = pa.array(texts, pa.string())
    if pa.types.is_null(column.type) or pa.types.is_string_view(column.type):
        return column.cast(pa.string()), values
    if pa.types.is_float16(column.type):
        return column.cast(pa.float32()), values.cast(pa.float16()).cast(pa.float32())
    try:
        return column, values.cast(column.type)
    except pa.ArrowInvalid:
        if pa.types.is_timestamp(column.type) and column.type.tz:
            # A time typed without an offset is in the column's zone.
            local = values.cast(pa.timestamp(column.type.unit))
            return column, pc.assume_timezone(local, column.type.tz)
        if pa.types.is_integer(column.type) or pa.types.is_decimal(column.type):
            # Such as 2.5, or 300 against an int8 column.
            return column.cast(pa.float64(), safe=False), values.cast(pa.float64())
        raise


def _ordered(function: str, column: pa.Array, values: pa.Array) -> pa.Array:
    as_typed = pc.call_function(function, [column, values[0]])
    is_text = column.type in (pa.string(), pa.large_string())
    if not is_text or not pc.match_substring_regex(values[0], _NUMBER).as_py():
        return as_typed
    # Folder values are text, yet `hour=9` comes before `hour=10`.
    is_number = pc.match_substring_regex(column, _NUMBER)
    numbers = pc.if_else(is_number, column, None).cast(pa.float64())
    as_numbers = pc.call_function(function, [numbers, values[0].cast(pa.float64())])
    return pc.coalesce(as_numbers, as_typed)


def _mask(booleans: pa.Array) -> Mask:
    return np.array(booleans.fill_null(False).to_numpy(zero_copy_only=False), np.bool_)

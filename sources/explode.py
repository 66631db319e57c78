"""`explode`: a row for each item of some list columns, beside which the other columns repeat."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from packmix.kernels.arrays import Counts
from packmix.schemas.arrow_types import as_tensor, is_list
from packmix.schemas.errors import InputError, JobError, suggest
from packmix.schemas.reserved import POSITION

POSITION_FIELD = pa.field(POSITION, pa.int32())


def exploded_schema(schema: pa.Schema, names: Sequence[str]) -> pa.Schema:
    """Gives the named columns the types of their items, and adds `_position`."""
    if not names:
        return schema
    if POSITION in schema.names:
        raise InputError(f"`explode` adds the column {POSITION!r}, which exists; rename that")
    for name in names:
        if (at := schema.get_field_index(name)) < 0:
            hint = suggest(name, schema.names)
            raise JobError(f"`explode` names {name!r}, which is no column; {hint}")
        schema = schema.set(at, schema.field(at).with_type(_item_type(schema.field(at))))
    return schema.append(POSITION_FIELD)


def explode(
    batch: pa.RecordBatch, names: Sequence[str], most_bytes: int, origin: Callable[[int], str]
) -> Iterator[tuple[pa.RecordBatch, Counts]]:
    """Yields the items in bounded batches, each with the rows of `batch` that they come from.

    A null list has no items. `origin` names a row for an error.
    """
    lists = [as_lists(batch.column(name)) for name in names]
    lengths, *others = (
        each.value_lengths().fill_null(0).to_numpy().astype(np.int64) for each in lists
    )
    for name, own in zip(names[1:], others, strict=True):
        if (differs := own != lengths).any():
            row = int(differs.argmax())
            raise InputError(
                f"{origin(row)} has {own[row]:,} items in column {name!r} and {lengths[row]:,} in "
                f"{names[0]!r}; the columns in `explode` need one length in each row"
            )
    items = {name: list_items(batch.column(name)) for name in names}
    parents = np.repeat(np.arange(batch.num_rows), lengths)
    positions = np.arange(len(parents)) - (np.cumsum(lengths) - lengths)[parents]
    # Repeating a long text beside each of its tokens would multiply the batch's size.
    row_bytes = 4 + batch.drop_columns(list(names)).nbytes / max(batch.num_rows, 1)
    row_bytes += sum(each.nbytes for each in items.values()) / max(len(parents), 1)
    step, schema = math.ceil(most_bytes / row_bytes), exploded_schema(batch.schema, names)
    for start in range(0, len(parents), step):
        rows = parents[start : start + step]
        columns = [
            items[name].slice(start, step) if name in items else column.take(rows)
            for name, column in zip(batch.schema.names, batch.columns, strict=True)
        ]
        columns.append(pa.array(positions[start : start + step].astype(np.int32)))
        yield pa.RecordBatch.from_arrays(columns, schema=schema), rows


def _item_type(field: pa.Field) -> pa.DataType:
    kind = field.type
    if is_list(kind):
        return kind.value_type
    order = list(as_tensor(kind).permutation)
    if isinstance(kind, pa.FixedShapeTensorType) and kind.shape and order == sorted(order):
        inner = kind.shape[1:]
        return pa.fixed_shape_tensor(kind.value_type, inner) if inner else kind.value_type
    raise JobError(
        f"`explode` names {field.name!r}, which is {kind}; name a column of lists, or of tensors "
        "whose axes are not permuted"
    )


def as_lists(column: pa.Array) -> pa.Array:
    """Sees a tensor as a list along its first axis."""
    if not isinstance(kind := column.type, pa.FixedShapeTensorType):
        return column
    values, present = column.storage.flatten(), column.is_valid().to_numpy(zero_copy_only=False)
    if len(kind.shape) > 1:
        values = pa.FixedSizeListArray.from_arrays(values, math.prod(kind.shape[1:]))
    return pa.LargeListArray.from_arrays(np.append(0, np.cumsum(present * kind.shape[0])), values)


def list_items(column: pa.Array) -> pa.Array:
    items, kind = as_lists(column).flatten(), _item_type(pa.field("", column.type))
    return items if items.type == kind else kind.wrap_array(items)

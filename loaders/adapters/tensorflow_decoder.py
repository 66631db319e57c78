"""Decoding packed rows in TensorFlow."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from .device import DevicePlan


class _Ops:
    def as_int32(self, array: Any) -> Any:
        return tf.cast(array, tf.int32)

    def take(self, array: Any, indices: Any) -> Any:
        return tf.gather(array, indices, axis=-1)

    def take_rows(self, table: Any, indices: Any) -> Any:
        return tf.gather(table, indices)

    def rint(self, array: Any) -> Any:
        return tf.math.rint(array)

    def where(self, condition: Any, chosen: Any, other: Any) -> Any:
        return tf.where(condition, chosen, other)

    def join_frames(self, array: Any, count: int) -> Any:
        frames = tf.shape(array)[-2]
        filled = tf.pad(array, [*[(0, 0)] * (array.shape.rank - 2), (0, -frames % count), (0, 0)])
        return _regrouped(filled, -(-frames // count), array.shape[-1] * count)

    def part_frames(self, array: Any, count: int, like: Any) -> Any:
        size = array.shape[-1] // count
        parted = _regrouped(array, tf.shape(array)[-2] * count, size)
        return tf.ensure_shape(parted[..., : tf.shape(like)[-2], :], [*like.shape[:-1], size])

    def shift_right(self, array: Any, bits: Any) -> Any:
        return tf.bitwise.right_shift(array, bits)

    def reshape(self, array: Any, last_axes: int, shape: tuple[int, ...]) -> Any:
        kept = array.shape.rank - last_axes
        sizes = tf.concat([tf.shape(array)[:kept], tf.constant(shape, tf.int32)], 0)
        return tf.ensure_shape(tf.reshape(array, sizes), [*array.shape[:kept], *shape])

    def einsum(self, subscripts: str, rows: Any, constant: Any) -> Any:
        # GPUs multiply float32 as TensorFloat-32 by default, and only a global flag stops that.
        rows, constant = tf.cast(rows, tf.float64), tf.cast(constant, tf.float64)
        return tf.cast(tf.einsum(subscripts, rows, constant), tf.float32)


def _regrouped(array: Any, frames: Any, size: int) -> Any:
    reshaped = tf.reshape(array, tf.concat([tf.shape(array)[:-2], [frames, size]], 0))
    return tf.ensure_shape(reshaped, [*array.shape[:-2], None, size])


def tensorflow_decoder(plan: DevicePlan) -> Callable[..., Any]:
    """Returns a function of TensorFlow operations, which suits `tf.function` and XLA."""

    def decode(packed: Any, lengths: Any = None, valid: Any = None, pad_value: float = 0) -> Any:
        """Decodes `[..., row_bytes]`. `lengths` finds padding frames; `valid` marks null rows."""
        if isinstance(packed, tf.RaggedTensor):
            plan.check(tuple(packed.shape), packed.dtype == tf.uint8, valid)
            return packed.with_flat_values(shaped(of_ragged(packed)))
        packed = tf.convert_to_tensor(packed)
        plan.check(tuple(packed.shape), packed.dtype == tf.uint8, valid)
        values = flat(packed)
        if lengths is not None:
            is_real = tf.sequence_mask(lengths, tf.shape(packed)[1])
            values = tf.where(is_real[..., None], values, float(pad_value))
        if valid is not None:
            is_present = tf.reshape(valid, [-1] + [1] * (values.shape.rank - 1))
            values = tf.where(is_present, values, np.nan)
        return shaped(values)

    def of_ragged(packed: Any) -> Any:
        if not plan.needs_cells(tuple(packed.shape)):
            return flat(packed.flat_values)
        # Laid from the edges of blocks, all rows decode as one.
        splits, block = tf.cast(packed.nested_row_splits[-1], tf.int64), plan.block_frames
        lengths, frames = splits[1:] - splits[:-1], packed.flat_values
        filled = lengths + -lengths % block
        starts = tf.cumsum(filled, exclusive=True)
        offsets = tf.ragged.range(starts, starts + lengths).flat_values
        spaced = tf.scatter_nd(
            offsets[:, None], tf.cast(frames, tf.int32), [tf.reduce_sum(filled), plan.row_bytes]
        )
        return tf.gather(flat(spaced), offsets)

    def flat(packed: Any) -> Any:
        packed = tf.ensure_shape(packed, [*packed.shape[:-1], packed.shape[-1] or plan.row_bytes])
        return plan.program.decode(_Ops(), plan.program.constants, packed)

    def shaped(values: Any) -> Any:
        return values if len(plan.shape) == 1 else _Ops().reshape(values, 1, plan.shape)

    return decode

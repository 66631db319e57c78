"""Decoding packed rows in JAX."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .device import DevicePlan


class _Ops:
    def as_int32(self, array: Any) -> Any:
        return jnp.asarray(array).astype(jnp.int32)

    def take(self, array: Any, indices: Any) -> Any:
        return jnp.asarray(array)[..., indices]

    def take_rows(self, table: Any, indices: Any) -> Any:
        return jnp.asarray(table)[indices]

    def rint(self, array: Any) -> Any:
        return jnp.rint(array)

    def where(self, condition: Any, chosen: Any, other: Any) -> Any:
        return jnp.where(condition, chosen, other)

    def join_frames(self, array: Any, count: int) -> Any:
        *leading, frames, size = array.shape
        filled = jnp.pad(array, [*[(0, 0)] * len(leading), (0, -frames % count), (0, 0)])
        return filled.reshape(*leading, -(-frames // count), count * size)

    def part_frames(self, array: Any, count: int, like: Any) -> Any:
        *leading, blocks, size = array.shape
        return array.reshape(*leading, blocks * count, size // count)[..., : like.shape[-2], :]

    def shift_right(self, array: Any, bits: Any) -> Any:
        return array >> bits

    def reshape(self, array: Any, last_axes: int, shape: tuple[int, ...]) -> Any:
        return array.reshape((*array.shape[: array.ndim - last_axes], *shape))

    def einsum(self, subscripts: str, rows: Any, constant: Any) -> Any:
        # Accelerators otherwise multiply in bfloat16 or TensorFloat-32.
        return jnp.einsum(subscripts, rows, constant, precision="highest")


def jax_decoder(plan: DevicePlan) -> Callable[..., jax.Array]:
    """Returns a pure function, which suits `jit`, `vmap` and sharded arrays."""

    def decode(
        packed: Any, lengths: Any = None, valid: Any = None, pad_value: float = 0
    ) -> jax.Array:
        """Decodes `[..., row_bytes]`. `lengths` finds padding frames; `valid` marks null rows."""
        plan.check(tuple(packed.shape), packed.dtype == np.uint8, valid)
        values: jax.Array = plan.program.decode(_Ops(), plan.program.constants, packed)
        if lengths is not None:
            is_real = jnp.arange(packed.shape[1]) < lengths[:, None]
            values = jnp.where(is_real[..., None], values, pad_value)
        if valid is not None:
            values = jnp.where(jnp.reshape(valid, (-1,) + (1,) * (values.ndim - 1)), values, np.nan)
        return values.reshape(*packed.shape[:-1], *plan.shape)

    return decode

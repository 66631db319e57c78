"""A rotation of wide rows that is a product of small ones, so that it costs little for each value.

A *stage* is an array `[outer, inner, size, size]`. It views a row as `[outer, size, inner]`, and
turns each run along the middle axis by a matrix of its own.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from .arrays import TILE_VALUES, Array, Floats, slices, transposed

MOST_STAGE_SIZE = 64


class StagedRotation:
    """Turns rows of `width` values, and has their components at `places` of the result.

    The trellis's kernels do the same as they go. Sums are added in order, so a row gets the same
    bytes in any batch and on any processor.
    """

    def __init__(self, width: int, stages: Sequence[Floats], places: Array) -> None:
        self.width, self._stages, self._places = width, stages, places.astype(np.int32)

    def components(self, rows: Floats) -> Floats:
        return np.asarray(_turned(rows, self._stages).take(self._places, axis=1))

    def rows(self, components: Floats) -> Floats:
        turned = np.zeros((len(components), self.width), np.float32)
        turned[:, self._places] = components
        return _turned(turned, self._inverses)

    @cached_property
    def forward(self) -> tuple[Array, ...]:
        """A kernel's arguments for `components`."""
        return self._arguments(self._stages)

    @cached_property
    def backward(self) -> tuple[Array, ...]:
        return self._arguments(self._inverses)

    @property
    def _inverses(self) -> list[Floats]:
        return [stage.swapaxes(2, 3) for stage in reversed(self._stages)]

    def _arguments(self, stages: Sequence[Floats]) -> tuple[Array, ...]:
        shapes = np.array([(each.shape[2], each.shape[1]) for each in stages], np.int64)
        matrices = np.concatenate([np.empty(0, np.float32), *map(np.ravel, stages)])
        return shapes.reshape(-1, 2), matrices, self._places


def _turned(rows: Floats, stages: Sequence[Floats]) -> Floats:
    if not stages:
        return rows
    turned = np.empty(rows.shape, np.float32)
    for part in slices(len(rows), max(4 * TILE_VALUES // rows.shape[1], 32)):
        values = transposed(rows[part])
        for stage in stages:
            outer, inner, size, _ = stage.shape
            given = values.reshape(outer, size, 1, inner, -1)
            matrices = stage.transpose(0, 3, 2, 1)[..., None]
            values = matrices[:, 0] * given[:, 0]
            for at in range(1, size):
                values += matrices[:, at] * given[:, at]
        turned[part] = values.reshape(rows.shape[1], -1).T
    return turned

"""Codes what a few principal axes leave of a wide row, along a product of small rotations."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from packmix.kernels.arrays import Array, Bytes, Floats, as_float32
from packmix.kernels.stages import MOST_STAGE_SIZE, StagedRotation
from packmix.kernels.trellis import Trellis

from ...array_checks import are_floats, is_array
from .components import ComponentCoder


@dataclass(frozen=True, eq=False, kw_only=True)
class DetailCoder(ComponentCoder):
    width: int
    # As `kernels/stages.py` has them, in the order of encoding.
    stages: tuple[Floats, ...]
    # Where each component lies in the rotated row.
    places: Array

    def encode(self, remainders: Floats) -> Bytes:
        zeros = np.zeros(len(remainders), np.uint8)
        heads = zeros.astype(np.int64)
        return self.trellis.encode(remainders, self._scales, self.weights, zeros, heads)

    def decode(self, packed: Bytes) -> Floats:
        zeros = np.zeros(len(packed), np.uint8)
        return self.trellis.decode(packed, self.spreads, zeros, self.unit)[0]

    @cached_property
    def trellis(self) -> Trellis:
        rotation = StagedRotation(self.width, self.stages, self.places)
        tables = self.code_bits, self.levels, self.gains, self.reaches
        return Trellis(self.row_bytes, 0, *tables, rotation=rotation)

    @cached_property
    def _scales(self) -> Floats:
        return as_float32(1 / (self.spreads.astype(np.float64) * self.unit))

    def _is_consistent(self) -> bool:
        return bool(
            super()._is_consistent()
            and type(self.width) is int
            and len(self.spreads) == 1
            and np.isfinite(self._scales).all()
            and np.float32(self.unit) > 0
            and is_array(self.places, np.int32, len(self.code_bits))
            and len(np.intersect1d(self.places, np.arange(self.width))) == len(self.places)
            and all(map(self._is_stage, self.stages))
            and self.trellis.bits <= 8 * self.row_bytes
        )

    def _is_stage(self, stage: Floats) -> bool:
        outer, inner, size, _ = stage.shape
        return bool(
            are_floats((outer, inner, size, size), stage)
            and size <= MOST_STAGE_SIZE
            and outer * inner * size == self.width
            and (np.abs(stage) <= 1).all()
        )

"""What held for every train row, and so is restored after decoding: signs, and unit length."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from packmix.kernels.arrays import (
    TILE_VALUES,
    Array,
    Bools,
    Counts,
    Floats,
    slices,
    squared_lengths,
)

from .array_checks import are_floats
from .device import DeviceOps, DeviceProgram

# Normalizing in bfloat16 rounds twice, each time by up to 0.4%.
_UNIT_TOLERANCE = 0.01
# With floors for under this share of the features, it is quicker to visit only those.
_FEW_FLOORS = 1 / 32


def of_other_length(matrix: Array) -> Bools:
    """Marks the rows that are finite, and neither of unit length nor all zeros."""
    squares = squared_lengths(matrix)
    doubtful = np.flatnonzero(~(np.abs(squares - 1) < _UNIT_TOLERANCE))
    # Again in one type and layout, so that the answer cannot depend on a row's batch.
    rows = np.ascontiguousarray(matrix[doubtful], np.float64)
    lengths, marks = np.sqrt(squared_lengths(rows)), np.zeros(len(matrix), bool)
    marks[doubtful] = (np.abs(lengths - 1) > _UNIT_TOLERANCE) & (lengths > 0) & (lengths < np.inf)
    return marks


@dataclass(frozen=True, eq=False)
class Constraints:
    # The least that each feature decodes as. Minus infinity if it was ever negative.
    floors: Floats | None = None
    # Rows that decode longer than this are scaled to unit length. Shorter ones stand for zeros.
    unit_above: float | None = None

    def apply(self, decoded: Floats) -> Floats:
        """Changes `[rows, width]` values in place. A row with a NaN keeps its scale."""
        if self.floors is None and self.unit_above is None:
            return decoded
        for part in slices(len(decoded), TILE_VALUES // decoded.shape[1]):
            rows = decoded[part]
            if self.floors is not None:
                if len(floored := self._floored) < _FEW_FLOORS * len(self.floors):
                    rows[:, floored] = np.maximum(rows[:, floored], self.floors[floored])
                else:
                    np.maximum(rows, self.floors, out=rows)
            if self.unit_above is not None:
                lengths = np.sqrt(squared_lengths(rows))
                rows /= np.where(lengths > self.unit_above, lengths, 1)[:, None]
        return decoded

    def after(self, program: DeviceProgram) -> DeviceProgram:
        """Returns a program that ends by doing what `apply` does."""
        constants, decode = dict(program.constants), program.decode
        if self.floors is not None:
            constants["floors"], decode = self.floors.copy(), partial(_with_floors, decode)
        if self.unit_above is not None:
            decode = partial(_with_unit_length, decode, self.unit_above)
        return DeviceProgram(constants, decode)

    def within(self, bounds: tuple[Floats, Floats]) -> tuple[Floats, Floats]:
        """Narrows a codec's bounds, since a value under its floor saturates too."""
        return bounds if self.floors is None else (np.maximum(bounds[0], self.floors), bounds[1])

    def rescaled(self, matrix: Array) -> Counts:
        """Returns the rows that will load with a unit length that they did not have."""
        return np.flatnonzero(self.unit_above is not None and of_other_length(matrix))

    def are_consistent(self, width: int) -> bool:
        floors, above = self.floors, self.unit_above
        if floors is not None and not (are_floats((width,), floors) and (floors < np.inf).all()):
            return False
        return above is None or (type(above) is float and 0 <= above < 1)

    @cached_property
    def _floored(self) -> Counts:
        return np.flatnonzero(self.floors is not None and np.isfinite(self.floors))


def _with_floors(
    decode: Callable[..., Any], ops: DeviceOps, constants: Mapping[str, Any], packed: Any
) -> Any:
    values = decode(ops, constants, packed)
    return ops.where(values < constants["floors"], constants["floors"], values)


def _with_unit_length(
    decode: Callable[..., Any],
    above: float,
    ops: DeviceOps,
    constants: Mapping[str, Any],
    packed: Any,
) -> Any:
    values = decode(ops, constants, packed)
    lengths = ops.einsum("...i,...i->...", values, values)[..., None] ** 0.5
    return values / ops.where(lengths > above, lengths, 1.0)

"""The tables by which a row's components become bits, whichever rotation gave them."""

from dataclasses import dataclass

import numpy as np

from packmix.kernels.arrays import Bytes, Floats
from packmix.kernels.trellis import LEVEL_LIMIT, MOST_CODE_BITS, first_level

from ...array_checks import are_floats, is_array

MOST_GAIN_BITS = 5
_LEAST_GAIN = 2.0**-40


@dataclass(frozen=True, eq=False, kw_only=True)
class ComponentCoder:
    row_bytes: int
    # Components decode to whole numbers of this.
    unit: float
    # `[bases, components]`: standard deviations in units, and how much each error counts.
    spreads: Floats
    weights: Floats
    code_bits: Bytes
    reaches: Floats
    levels: Floats
    gains: Floats

    def __post_init__(self) -> None:
        """Refuses arrays that do not belong together, as those of a damaged file may not."""
        if not self._is_consistent():
            raise ValueError("the arrays of a trellis codec do not fit together")

    def _is_consistent(self) -> bool:
        longest = int(self.code_bits.max(initial=0))
        return bool(
            type(self.row_bytes) is int
            and 0 < self.unit < np.inf
            and are_codes(self.code_bits, self.reaches)
            and are_floats((len(self.spreads), len(self.code_bits)), *self._by_basis, finite=True)
            and all((each > 0).all() for each in self._by_basis)
            and are_floats((int(first_level(longest + 1)),), self.levels)
            and (np.abs(self.levels) < LEVEL_LIMIT).all()
            and are_floats((self.gains.size,), self.gains, finite=True)
            and len(self.gains) in [1 << bits for bits in range(MOST_GAIN_BITS + 1)]
            and (np.diff(self.gains, prepend=0) >= 0).all()
            and self.gains[self.gains > 0].min() > _LEAST_GAIN
        )

    @property
    def _by_basis(self) -> tuple[Floats, Floats]:
        return self.spreads, self.weights


def are_codes(code_bits: Bytes, reaches: Floats) -> bool:
    return bool(
        is_array(code_bits, np.uint8, code_bits.size)
        and ((code_bits > 0) & (code_bits <= MOST_CODE_BITS)).all()
        and are_floats(code_bits.shape, reaches, finite=True)
        and (reaches > 0).all()
    )

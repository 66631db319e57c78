"""`pca`: rotates rows onto their principal components, and spends bits where they help most."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from packmix.kernels.arrays import (
    FLOAT32_INTEGERS,
    FLOAT32_MAX,
    TILE_VALUES,
    Array,
    Bytes,
    Floats,
    as_float32,
    slices,
)
from packmix.kernels.dispatch import compiled
from packmix.kernels.grid import Grid
from packmix.kernels.thresholds import BucketFinder
from packmix.schemas.limits import MAX_PCA_WIDTH

from ..array_checks import are_buckets, are_floats, is_array
from ..blas import one_blas_thread
from .components import Components
from .fit_statistics import FitStatistics
from .lookup import DecodeTables
from .scheme import Scheme
from .table_codec import TableCodec

# Values are rounded to integers up to 2**30, and the basis to multiples of 2**-16. A unit row of
# 4,096 entries sums to at most 2**6, so every partial sum of a rotation is exact in float64.
_VALUE_BITS = 30
_BASIS_BITS = 16
# Of the squared error; 0.04 dB.
_HARMLESS_NOISE = 0.01
_MEDIAN_ROWS = 255
_LEAST_ROTATED_ROWS = 512


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class PcaCodec(TableCodec):
    """Codes `rint((clip(row, low, high) - centre) * scale) @ basis.T` by thresholds.

    The rotation is exact, so its result does not depend on the order in which BLAS adds.
    """

    scheme = "pca"
    _least_block_rows = 2000
    low: Floats
    high: Floats
    centre: Floats
    scale: float
    # Components with no bits are left out, and the rest come longest code first.
    basis: Floats
    # Its entries are multiples of `2**-basis_bits`.
    basis_bits: int
    code_bits: Bytes
    thresholds: Floats
    levels: Floats
    offset: Floats

    def bounds(self) -> tuple[Floats, Floats]:
        return self.low, self.high

    def is_consistent(self) -> bool:
        codes, vectors = len(self.code_bits), (self.low, self.high, self.centre, self.offset)
        return bool(
            super().is_consistent()
            and are_floats((self.width,), *vectors, finite=True)
            and are_floats((codes, self.width), self.basis, finite=True)
            and is_array(self.code_bits, np.uint8, codes)
            and are_buckets(self.code_bits, self.thresholds, self.levels)
            and np.isfinite(self.levels).all()
            and (int(self.code_bits.sum()) + 7) // 8 == self.row_bytes
            and (self.low <= self.high).all()
            and 0 < self.scale < math.inf
            and self.basis_bits in range(_BASIS_BITS + 1)
        )

    def decode_matrix(self, packed: Bytes) -> Floats:
        decoded = np.empty((len(packed), self.width), np.float32)
        step = max(_LEAST_ROTATED_ROWS, 8 * TILE_VALUES // self.width)
        buffer = np.empty((min(step, len(packed)), len(self.basis)), np.float32)
        for rows in slices(len(packed), step):
            components = self._lookup.decode(packed[rows], buffer[: rows.stop - rows.start])
            np.matmul(components, self.basis, out=decoded[rows])
            decoded[rows] += self.offset
        return decoded

    def _codes(self, block: Floats) -> Bytes:
        basis = self._exact_basis
        # The compiled search goes along rows, and NumPy's down columns.
        components = np.empty((len(block), len(basis)), np.float32, "C" if compiled() else "F")
        for rows in slices(len(block), 1000):
            grid = self._grid.round(block[rows]).astype(basis.dtype, copy=False)
            np.matmul(grid, basis.T, out=components[rows], casting="same_kind")
        return self._finder.codes(components)

    @cached_property
    def _grid(self) -> Grid:
        return Grid(self.low, self.high, self.centre, self.scale)

    @cached_property
    def _exact_basis(self) -> Array:
        """The basis in the quickest type in which no sum of the rotation can round."""
        small = self._grid.largest_sum(self.basis) * 2.0**self.basis_bits <= FLOAT32_INTEGERS
        return self.basis if small else self.basis.astype(np.float64)

    @cached_property
    def _finder(self) -> BucketFinder:
        return BucketFinder(self.thresholds)

    def decode_tables(self) -> DecodeTables:
        return DecodeTables(self.code_bits, self.levels, self.basis, self.offset)


@one_blas_thread()
def fit_pca(stats: FitStatistics) -> PcaCodec:
    rows, bits = finite_rows(stats.sample, stats.extremes), stats.bits
    low, high, centre = input_range(rows, stats.extremes)
    reach = float(np.maximum(high - centre, centre - low).max())
    scale = 2.0 ** min(_VALUE_BITS - int(np.frexp(reach)[1]), 126)
    grid = Grid(low, high, centre, scale)
    fitted = Components.fit(grid.round(rows), np.flatnonzero(low < high), bits)
    shrink, basis_bits = _precision(fitted, grid.largest_sum(fitted.basis))
    basis = np.rint(fitted.basis * 2.0**basis_bits) / 2.0**basis_bits
    between = (fitted.levels[:, :-1] + fitted.levels[:, 1:]) / 2 + (basis @ fitted.mean)[:, None]
    return PcaCodec(
        bits=bits,
        width=stats.width,
        low=low,
        high=high,
        centre=centre,
        scale=scale / shrink,
        basis=as_float32(basis),
        basis_bits=basis_bits,
        code_bits=fitted.code_bits,
        thresholds=as_float32(np.where(np.isnan(between), np.inf, between / shrink)),
        levels=as_float32(np.nan_to_num(fitted.levels / scale)),
        offset=as_float32(centre + fitted.mean / scale),
    )


def _precision(fitted: Components, largest_sum: float) -> tuple[float, int]:
    """Returns how much coarser the grid may be, and the bits of the basis.

    A rotation that is exact in float32 is twice as fast, and is taken if it adds little error.
    """
    width = len(fitted.mean)
    options = []
    for basis_bits in range(8, _BASIS_BITS + 1):
        excess = 1.05 * largest_sum * 2.0**basis_bits / FLOAT32_INTEGERS
        shrink = 2.0 ** max(math.frexp(excess)[1], 0)
        noise = width * (shrink**2 + 2 * fitted.variance / 4.0**basis_bits) / 12
        options.append((noise, shrink, basis_bits))
    noise, shrink, basis_bits = min(options)
    return (shrink, basis_bits) if noise < _HARMLESS_NOISE * fitted.error else (1.0, _BASIS_BITS)


def finite_rows(sample: Floats, extremes: tuple[Floats, Floats]) -> Floats:
    """Replaces missing and infinite values with their feature's mean."""
    if not len(sample):
        return np.nan_to_num(np.stack(extremes))
    if (finite := np.isfinite(sample)).all():
        return sample
    counts = finite.sum(axis=0)
    means = sample.sum(axis=0, where=finite, dtype=np.float64) / np.maximum(counts, 1)
    means = np.where(counts > 0, means, np.nan_to_num(extremes[0]))
    return np.where(finite, sample, as_float32(means))


def input_range(rows: Floats, extremes: tuple[Floats, Floats]) -> tuple[Floats, Floats, Floats]:
    """Returns where values saturate, so that an outlier cannot swamp its row, and a centre."""
    low, high = (np.nan_to_num(end).astype(np.float64) for end in extremes)
    least, most = rows.min(axis=0).astype(np.float64), rows.max(axis=0).astype(np.float64)
    reach = 4 * (most - least).max() or np.inf
    low, high = np.maximum(low, least - reach), np.minimum(high, most + reach)
    # The fewer the rows, the further later ones will fall outside their range.
    margin = (high - low) * (1 / 8 + 2 / np.sqrt(len(rows)))
    # Larger values could overflow the decoder's sums. Constants are never rotated.
    largest = np.where(low < high, FLOAT32_MAX / 64 / len(low), FLOAT32_MAX)
    lower, upper = as_float32(np.stack([low - margin, high + margin]).clip(-largest, largest))
    # Centring on a median, unlike a mean, keeps ordinary values precise beside an outlier.
    first = np.sort(rows[:_MEDIAN_ROWS], axis=0)
    return lower, upper, first[len(first) // 2].clip(lower, upper) + 0


SCHEME = Scheme(
    fit=fit_pca,
    codec=PcaCodec,
    fractional=True,
    drops_outliers=True,
    max_width=MAX_PCA_WIDTH,
    has_missing_code=False,
)

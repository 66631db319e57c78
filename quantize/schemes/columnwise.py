"""`columnwise`: buckets for each feature, with a code only as long as it needs or deserves."""

import heapq
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from packmix.kernels.arrays import (
    Array,
    Bools,
    Bytes,
    Counts,
    Doubles,
    Floats,
    as_float32,
    find_missing,
    slices,
)
from packmix.kernels.bits import BitLayout
from packmix.kernels.levels import LevelLookup
from packmix.kernels.thresholds import BucketFinder
from packmix.schemas.bit_rates import bits_in_row

from ..array_checks import are_buckets, are_floats, is_array
from ..codec import Codec
from ..device import DeviceProgram
from ..summaries.sketches import DistinctValues
from .buckets import Spacing, fit_buckets, spacing_for_ranks
from .fit_statistics import FitStatistics
from .lloyd import MOST_BITS
from .lookup import DecodeTables, device_program
from .scheme import Scheme, TooFewBitsError

_BLOCK_VALUES = 64 * 8000
_LEAST_BLOCK_ROWS = 2000


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class ColumnwiseCodec(Codec):
    """`quantile` with a code length for each feature. One with no bits decodes as its `fill`."""

    scheme = "columnwise"
    is_monotone = True
    # By feature.
    column_bits: Bytes
    fill: Floats
    low: Floats
    high: Floats
    # By code.
    thresholds: Floats
    levels: Floats

    def feature_bits(self) -> Doubles:
        return self.column_bits.astype(np.float64)

    def bounds(self) -> tuple[Floats, Floats]:
        return self.low, self.high

    def is_consistent(self) -> bool:
        return (
            super().is_consistent()
            and are_floats((self.width,), self.fill, self.low, self.high)
            and is_array(self.column_bits, np.uint8, self.width)
            and are_buckets(self.column_bits[self._coded], self.thresholds, self.levels)
            and (int(self.column_bits.sum()) + 7) // 8 == self.row_bytes
        )

    def encode_matrix(
        self, matrix: Array, frames: Counts | None = None, *, complete: bool = False
    ) -> Bytes:
        packed, layout = np.empty((len(matrix), self.row_bytes), np.uint8), self._lookup.layout
        for rows in slices(len(matrix), max(_BLOCK_VALUES // self.width, _LEAST_BLOCK_ROWS)):
            block = as_float32(matrix[rows])
            missing = None if complete else find_missing(block)
            if missing is None:
                coded = block if len(self._coded) == self.width else block[:, self._coded]
                self._finder.encode(coded, layout, packed[rows])
                continue
            filled = self._fill_missing(block, missing, self._takes_missing, rows.start)
            codes = self._finder.codes(filled[:, self._coded])
            if self.imputed is None:
                codes = np.where(missing[:, self._coded], self._top_codes, codes)
            layout.pack(codes, packed[rows])
        return packed

    def decode_matrix(self, packed: Bytes) -> Floats:
        values = self._lookup.decode(packed)
        if len(self._coded) == self.width:
            return values
        decoded = np.tile(self.fill, (len(packed), 1))
        decoded[:, self._coded] = values
        return decoded

    def on_device(self) -> DeviceProgram:
        """A feature with no bits gets a code of length zero, whose only level is its `fill`."""
        levels = np.repeat(self.fill[:, None], self.levels.shape[1], axis=1)
        levels[self._coded] = self.levels
        return device_program(DecodeTables(self.column_bits, levels))

    @cached_property
    def _coded(self) -> Counts:
        return np.flatnonzero(self.column_bits)

    @cached_property
    def _top_codes(self) -> Bytes:
        return (2 ** self.column_bits[self._coded].astype(np.int64) - 1).astype(np.uint8)

    @cached_property
    def _takes_missing(self) -> Bools:
        """A varying feature with no bits may drop a missing value too. A constant may not."""
        takes = np.asarray(self.low != self.high)
        takes[self._coded] = np.isnan(self.levels[np.arange(len(self._coded)), self._top_codes])
        return takes

    @cached_property
    def _finder(self) -> BucketFinder:
        return BucketFinder(self.thresholds)

    @cached_property
    def _lookup(self) -> LevelLookup:
        return LevelLookup(BitLayout(self.column_bits[self._coded]), self.levels)


def fit_columnwise(stats: FitStatistics, spacing: Spacing) -> ColumnwiseCodec:
    distinct = stats.distinct_counts
    reserved = _reserved(stats, is_continuous=distinct > 2**MOST_BITS)
    # A missing code needs no bits where there is nothing else to tell it from.
    needed = np.ceil(np.log2(np.maximum(distinct + reserved, 1))).clip(0, MOST_BITS).astype(int)
    column_bits = _share_bits(stats, needed, np.minimum(1 + reserved, needed))
    if stats.missing == "auto" and (stats.is_scalars or spacing is Spacing.EQUAL_MASS):
        reserved |= stats.can_spare_a_code(column_bits)
    thresholds, levels = fit_buckets(stats, 2**column_bits, reserved, spacing)
    low, high = stats.extremes
    return ColumnwiseCodec(
        bits=stats.bits,
        width=stats.width,
        column_bits=column_bits.astype(np.uint8),
        fill=stats.medians(),
        low=low,
        high=high,
        thresholds=thresholds[column_bits > 0],
        levels=levels[column_bits > 0],
    )


def _reserved(stats: FitStatistics, is_continuous: Bools) -> Bools:
    if stats.missing != "auto":
        return stats.reserved()
    # If some columns have missing values, the others are likely to in other splits.
    is_usual = stats.weights is not None and bool(stats.has_missing.any())
    return np.asarray(stats.has_missing | (is_continuous & is_usual))


def _share_bits(stats: FitStatistics, needed: Counts, shortest: Counts) -> Counts:
    """Hands out a row's bits, each to the largest weight, which it then halves.

    A feature takes no more than it has `needed`, and either none or at least its `shortest`.
    """
    weights = np.ones(stats.width) if stats.weights is None else stats.weights
    least = int(stats.bits >= 1) if stats.weights is None else stats.min_bits
    bits = np.minimum(np.maximum(least, shortest), needed) * (least > 0)
    left = bits_in_row(stats.width, stats.bits) - int(bits.sum())
    if left < 0:
        raise TooFewBitsError(
            f"its values need {bits.sum():,} bits in all to have {least} each and a code for their "
            f"missing values, and `bits: {stats.bits}` gives {bits.sum() + left:,}; use more "
            f"`bits`{', a lower `min_bits`' * bool(stats.min_bits)} or `missing: impute`"
        )

    def claim(at: int) -> tuple[float, int, int]:
        step = max(int(shortest[at] - bits[at]), 1)
        return -weights[at] / 2 ** (bits[at] + (step - 1) / 2), int(bits[at]), at

    queue = [claim(at) for at in np.flatnonzero(bits < needed).tolist()]
    heapq.heapify(queue)
    while queue and left:
        at = heapq.heappop(queue)[-1]
        if (step := max(int(shortest[at] - bits[at]), 1)) <= left:
            bits[at] += step
            left -= step
            if bits[at] < needed[at]:
                heapq.heappush(queue, claim(at))
    # Bits that no feature needs are handed out too, which leaves room for missing codes.
    while left:
        usable = (bits < MOST_BITS) & (bits + 1 >= shortest)
        if not len(takers := np.flatnonzero(usable)[:left]):
            raise TooFewBitsError("one bit cannot hold values and a missing code; use more `bits`")
        bits[takers] += 1
        left -= len(takers)
    return np.asarray(bits)


def _fit(stats: FitStatistics) -> ColumnwiseCodec:
    keeps_order = stats.is_scalars or stats.weights is not None
    spacing = spacing_for_ranks(stats) if keeps_order else Spacing.LEAST_ERROR
    return fit_columnwise(stats, spacing)


def _sketch(bits: float, width: int, expected_rows: int | None) -> DistinctValues:
    return DistinctValues(width, 2**MOST_BITS)


SCHEME = Scheme(fit=_fit, codec=ColumnwiseCodec, sketch=_sketch, fractional=True, keeps_order=True)

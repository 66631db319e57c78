"""Rows far longer or shorter than most. They are coded at the usual length, with their size."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from packmix.kernels.arrays import Bools, Counts, Doubles, Floats, as_float32, slices

from ...array_checks import are_floats
from ..pca import input_range

# Sizes span this many octaves each way. A value beyond that is corrupt, or a placeholder.
OCTAVES = 16
LEAST_SIZE_BITS, MOST_SIZE_BITS = 6, 12
# How many times the usual length a row may have before it is far, by how much lengths vary.
_RATIOS, _SPREADS_TO_FAR, _COMMON_SHARE = (2, 16), 6, 0.02
# Lengths vary widely by chance if they rest on no more features than these.
_FEW_FEATURES = 4
# Rows that lie this many times closer to each other than to zero are measured from their middle.
_OFFSET = 64
# Beyond these, sizes could overflow float32.
_USUAL_LENGTHS = (2.0**-90, 2.0**70)
_LEAST_SURE_SQUARES = 1e-25
_FITTED_VALUES, _WEIGHED_ROWS = 1 << 22, 255


class Resized(NamedTuple):
    rows: Floats
    # Each row's index among the sizes, or -1 unless it is far.
    sizes: Counts
    # The rows that were far, or held a value beyond every size.
    changed: Bools


@dataclass(frozen=True, eq=False, kw_only=True)
class RowSizes:
    # Lengths are measured from here. It is zero, but for constants and rows with a large offset.
    pivot: Floats
    # What each feature counts for in a length, if a few would otherwise decide it.
    weights: Floats | None = None
    usual: float
    ratio: float
    # Zero, and then rising.
    factors: Floats
    # Where a value beyond every size saturates, so that it spares its row.
    low: Floats
    high: Floats

    @classmethod
    def fit(cls, rows: Floats, extremes: tuple[Floats, Floats], bits: int) -> Self | None:
        """Takes finite rows in random order. Returns None if they have no usual length."""
        rows = rows[: max(_FITTED_VALUES // rows.shape[1], 64)]
        least, most = np.nan_to_num(extremes)
        pivot, middle = np.where(least < most, 0, least), input_range(rows, extremes)[2]
        lengths, distances = _lengths(rows, pivot), _lengths(rows, middle)
        if 0 < _OFFSET * np.median(distances) < np.median(lengths):
            pivot, lengths = middle, distances
        if (weights := _evening_weights(rows - pivot)) is not None:
            lengths = _lengths(rows, pivot, weights)
        logs = np.log(lengths[lengths > 0])
        usual = float(np.exp(np.sort(logs)[len(logs) // 2])) if len(logs) else 0
        if not _USUAL_LENGTHS[0] < usual < _USUAL_LENGTHS[1]:
            return None
        apart, (least_apart, most_apart) = np.abs(logs - math.log(usual)), np.log(_RATIOS)
        # Lengths that are common, as that of silence is, are served better by centres.
        common = np.quantile(apart[apart < most_apart], 1 - _COMMON_SHARE) + math.log(1.5)
        reach = max(_SPREADS_TO_FAR * np.median(apart), common)
        ratio = float(np.exp(np.clip(reach, least_apart, most_apart)))
        larger = np.geomspace(ratio, 2.0**OCTAVES, 2 ** (bits - 1))
        ordinary = rows[(usual / ratio <= lengths) & (lengths <= usual * ratio)]
        low, high, _ = input_range(ordinary, extremes)
        factors = as_float32([0, *1 / larger[-2::-1], *larger])
        return cls(
            pivot=pivot,
            weights=weights,
            usual=usual,
            ratio=ratio,
            factors=factors,
            low=low,
            high=high,
        )

    @property
    def bits(self) -> int:
        return len(self.factors).bit_length() - 1

    def bounds(self, times: float) -> tuple[Floats, Floats]:
        """Holds every row of up to so many times the usual length."""
        reach = np.float32(self.usual * times) * (self.low < self.high)
        reach = reach if self.weights is None else reach / self.weights
        return self.pivot - reach, self.pivot + reach

    def resize(self, rows: Floats) -> Resized:
        """Brings far rows to the usual length, in a copy. Any batch gives a row the same result."""
        sizes, changed = np.full(len(rows), -1), np.zeros(len(rows), bool)
        shortest, longest = self.usual / self.ratio, self.usual * self.ratio
        with np.errstate(over="ignore", under="ignore"):
            centred = rows - self.pivot if self._has_pivot else rows
            centred = centred if self.weights is None else centred * self.weights
            squares = np.einsum("ij,ij->i", centred, centred).astype(np.float64)
        # That sum's last digits may vary, so it only clears the rows that are plainly ordinary.
        least = max(1.01 * shortest**2, _LEAST_SURE_SQUARES)
        doubtful = np.flatnonzero(~((least < squares) & (squares < 0.99 * longest**2)))
        if not len(doubtful):
            return Resized(rows, sizes, changed)
        own, (low, high) = rows[doubtful], self.bounds(2.0**OCTAVES)
        is_beyond = (own < low) | (own > high)
        np.copyto(own, own.clip(self.low, self.high), where=is_beyond)
        lengths = _lengths(own, self.pivot, self.weights)
        is_far = (lengths < shortest) | (lengths > longest)
        found = np.searchsorted(self._edges, lengths[is_far])
        divisors = np.where(found > 0, self.factors[found], 1)[:, None]
        own[is_far] = (own[is_far] - self.pivot) / divisors + self.pivot
        sizes[doubtful[is_far]], changed[doubtful] = found, is_far | is_beyond.any(axis=1)
        rows = rows.copy()
        rows[doubtful] = own
        return Resized(rows, sizes, changed)

    def is_consistent(self, width: int) -> bool:
        return bool(
            are_floats((width,), self.pivot, self.low, self.high, finite=True)
            and (self.low <= self.high).all()
            and (self.weights is None or are_floats((width,), self.weights))
            and np.isfinite(self.bounds(2.0**OCTAVES)).all()
            and _USUAL_LENGTHS[0] < self.usual < _USUAL_LENGTHS[1]
            and 1 < self.ratio < 2**OCTAVES
            and LEAST_SIZE_BITS <= self.bits <= MOST_SIZE_BITS
            and are_floats((1 << self.bits,), self.factors)
            and self.factors[0] == 0
            and (np.diff(self.factors) > 0).all()
            and self.factors[-1] <= 2**OCTAVES
        )

    @cached_property
    def _has_pivot(self) -> bool:
        return bool(self.pivot.any())

    @cached_property
    def _edges(self) -> Doubles:
        """The lengths above which the next size is the nearer."""
        lengths = self.factors[1:].astype(np.float64) * self.usual
        return np.concatenate([lengths[:1] / 2, np.sqrt(lengths[:-1] * lengths[1:])])


def _evening_weights(centred: Floats) -> Floats | None:
    sizes = np.median(np.abs(centred[:_WEIGHED_ROWS]), axis=0).astype(np.float64)
    squares = np.square(real := sizes[sizes > 0])
    if not len(real) or squares.sum() ** 2 > _FEW_FEATURES * np.square(squares).sum():
        return None
    usual = np.median(real)
    return as_float32(usual / sizes.clip(usual, usual * 2**OCTAVES))


def _lengths(rows: Floats, pivot: Floats, weights: Floats | None = None) -> Doubles:
    """Adds in order, unlike `sum`."""
    lengths = np.empty(len(rows))
    for part in slices(len(rows), (1 << 17) // rows.shape[1]):
        centred = rows[part].astype(np.float64) - pivot
        squares = np.square(centred if weights is None else centred * weights)
        lengths[part] = np.sqrt(squares.cumsum(axis=1)[:, -1])
    return lengths

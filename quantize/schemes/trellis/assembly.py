"""Turns centres and axes into a coder: shares out the bits, and rounds all to whole numbers."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from packmix.kernels.arrays import FLOAT32_MAX, Array, Bytes, Counts, Doubles, Floats, as_float32
from packmix.kernels.trellis import LEVEL_LIMIT, first_level

from .bases import Basis, HeldOutStats, new_variances
from .clusters import Clusters
from .coder import RESIDUAL_GRID_BITS, SEARCH_GRID_BITS, RowCoder, most_axis_bits
from .components import MOST_GAIN_BITS
from .detail import DetailCoder
from .levels import UNIT_ERRORS, component_reaches, fit_gains, normal_levels, share_code_bits
from .sizes import RowSizes
from .wide import Rotated

# Of the least error of any component: what each rounding may add.
_ROUNDING_NOISE = 0.01
_SEARCH_STEPS_PER_SPREAD = 8
_WEIGHT_RANGE = 16
_HIGHEST_GAIN = 2.0**16
# A detail's components decode to whole numbers of this share of the least spread.
_DETAIL_UNIT = 2.0**-14


@dataclass(frozen=True)
class RowLayout:
    """A coder's range and bytes. It is fitted on rows less the origin, scaled to within 1."""

    low: Floats
    high: Floats
    origin: Floats
    row_bytes: int
    size: RowSizes | None = None
    flag: int | None = None
    # Bits at the row's end that are left free.
    spare_bits: int = 0

    @cached_property
    def varied(self) -> Counts:
        return np.flatnonzero(self.low < self.high)

    @cached_property
    def scale(self) -> np.float32:
        return np.float32(2.0 ** min(-math.frexp(float((self.high - self.low).max()))[1], 126))

    @property
    def budget(self) -> int:
        return 8 * self.row_bytes - (self.flag is not None) - self.spare_bits

    def to_fit(self, rows: Floats) -> Floats:
        """Changes the rows in place."""
        np.clip(rows, self.low, self.high, out=rows)
        rows -= self.origin
        rows *= self.scale
        return rows

    def as_given(self, rows: Floats) -> Floats:
        return rows / self.scale + self.origin

    def coder(
        self, clusters: Clusters, basis: Basis, held_out: HeldOutStats, gain_bits: int
    ) -> RowCoder:
        """The basis has only the features that vary."""
        budget = self.budget - clusters.bits - gain_bits
        code_bits = share_code_bits(held_out.variances, budget)
        lengths = np.linalg.norm(basis.axes, axis=2).astype(np.float64)
        variance = np.square(held_out.spreads * lengths).sum(axis=1).mean() + basis.left_over
        unit, residual_scale, axis_bits = _rounding(held_out, code_bits, basis.tolerance, variance)
        used, axis_bits = len(code_bits), min(axis_bits, most_axis_bits(len(self.low)))
        lengths, gains = lengths[:, :used], 2**gain_bits - bool(self.size)
        tables = self._tables(held_out, code_bits, lengths, unit, gains)
        if basis.duals is not basis.axes and used:
            duals = basis.duals[:, :used]
            tables["duals"] = self._whole_axes(duals, axis_bits)
            tables["stretches"] = as_float32(lengths * np.linalg.norm(duals, axis=2))
        if self.size:
            far = share_code_bits(held_out.variances, max(budget - self.size.bits - gain_bits, 0))
            tables |= {"far_code_bits": far, "far_reaches": component_reaches(far)}
            tables["gains"] = np.append(tables["gains"], tables["gains"][-1])
        # Spare places repeat centres, so that any bytes decode.
        places = np.arange(2**clusters.bits) % len(clusters.centres)
        typical = math.sqrt(variance / len(self.varied)) if used else 1
        search_scale = min(_SEARCH_STEPS_PER_SPREAD / typical, 2.0**SEARCH_GRID_BITS)
        return RowCoder(
            row_bytes=self.row_bytes,
            flag=self.flag,
            low=self.low,
            high=self.high,
            origin=self.origin,
            search_scale=self._unscaled(search_scale),
            searched=clusters.features,
            centres=self.as_given(clusters.centres[places]).clip(self.low, self.high),
            basis_of=clusters.partitions[places].astype(np.uint8),
            residual_scale=self._unscaled(residual_scale),
            axes=self._whole_axes(basis.axes[:, :used], axis_bits),
            axis_bits=axis_bits,
            size=self.size,
            **tables,
        )

    def detail_coder(self, rotated: Rotated, held: Floats) -> DetailCoder:
        """Takes the held-out remainders, rotated."""
        stages, fitted, weights = rotated
        places = np.argsort(-fitted * weights, kind="stable")[: np.count_nonzero(fitted)]
        components = held.take(places, axis=1) * as_float32(np.sqrt(weights[places]))
        variances = new_variances(components, fitted[places] * weights[places])
        spreads = np.sqrt(variances)[None]
        held_out = HeldOutStats(variances, spreads, components / as_float32(spreads))
        code_bits = share_code_bits(variances, self.budget - MOST_GAIN_BITS)
        places = places[: len(code_bits)].astype(np.int32)
        lengths = weights[None, places] ** -0.5
        unit = _DETAIL_UNIT * float((spreads[:, : len(places)] * lengths).min(initial=1))
        tables = self._tables(held_out, code_bits, lengths, unit, 2**MOST_GAIN_BITS)
        return DetailCoder(
            row_bytes=self.row_bytes, width=len(self.low), stages=stages, places=places, **tables
        )

    def _tables(
        self, held_out: HeldOutStats, code_bits: Bytes, lengths: Doubles, unit: float, gains: int
    ) -> dict[str, Any]:
        """Returns the fields of a `ComponentCoder`, given the length of each component's axis."""
        spreads, reaches = held_out.spreads[:, : len(code_bits)], component_reaches(code_bits)
        highest = self._highest_gain(spreads * lengths, reaches)
        return {
            "unit": unit / float(self.scale),
            "spreads": as_float32(spreads * lengths / unit),
            "weights": _weights(spreads, code_bits),
            "code_bits": code_bits,
            "reaches": reaches,
            "levels": normal_levels()[: first_level(int(code_bits.max(initial=0)) + 1)],
            "gains": fit_gains(_wanted_gains(held_out, code_bits), gains, highest),
        }

    def _whole_axes(self, axes: Floats, bits: int) -> Array:
        whole = np.zeros((*axes.shape[:2], len(self.low)), "i2" if bits < 15 else "i4")
        units = axes / np.linalg.norm(axes, axis=2, keepdims=True)
        whole[..., self.varied] = np.rint(units.clip(-1, 1) * 2**bits)
        return whole

    def _unscaled(self, scale: float) -> float:
        return float(np.float32(min(scale * float(self.scale), 2.0**126)))

    def _highest_gain(self, spreads: Doubles, reaches: Floats) -> float:
        """Returns one that reaches across the bounds, unless decoding could then overflow."""
        spans = (self.high - self.low).astype(np.float64) * self.scale
        radius = np.median(spans[self.varied]) if self.size else np.linalg.norm(spans) / 2
        needed = radius / (spreads * reaches).min(initial=np.inf)
        largest_sum = LEVEL_LIMIT * np.linalg.norm(spreads, axis=1).max() / self.scale
        safe = FLOAT32_MAX / 8 / max(largest_sum, 1)
        return float(min(max(needed, 4), _HIGHEST_GAIN, safe))


def _wanted_gains(held_out: HeldOutStats, code_bits: Bytes) -> Doubles:
    components = held_out.components[:, : len(code_bits)]
    squares = np.einsum("ij,ij->i", components, components, dtype=np.float64)
    peaks = (np.abs(components) / component_reaches(code_bits)).max(axis=1, initial=0)
    return np.asarray(np.maximum(np.sqrt(squares / max(len(code_bits), 1)), peaks))


def _weights(spreads: Doubles, code_bits: Bytes) -> Floats:
    """Weighs errors by variance, but never so unevenly that a float32 sum would lose some."""
    errors = np.square(spreads) * UNIT_ERRORS[code_bits]
    shares = errors / errors.min(axis=1, keepdims=True, initial=np.inf)
    return as_float32(np.minimum(shares, _WEIGHT_RANGE**2) / UNIT_ERRORS[code_bits])


def _rounding(
    held_out: HeldOutStats, code_bits: Bytes, tolerance: float, variance: float
) -> tuple[float, float, int]:
    """Returns the coarsest unit, grid and axes that add little error, and so multiply fast."""
    if not len(code_bits):
        return 1, 1, 0
    errors = held_out.variances[: len(code_bits)] * UNIT_ERRORS[code_bits]
    allowed, gains = _ROUNDING_NOISE * tolerance * errors.min(), _wanted_gains(held_out, code_bits)
    # Rows that lie close to their centres have less error, and may take 25 times the share.
    quiet = min(5 * np.quantile(gains[gains > 0], 0.02), 1) if gains.any() else 1
    unit = math.sqrt(12 * allowed)
    scale = min(1 / (unit * quiet), 2.0**RESIDUAL_GRID_BITS)
    return unit / 2, scale, max(math.ceil(math.log2(variance / 6 / allowed) / 2), 8)

"""Gives a fitted codec the constraints that its train rows met, where its codes break them."""

from dataclasses import replace

import numpy as np

from packmix.kernels.arrays import Floats, as_float32, squared_lengths

from ..codec import Codec
from ..quality.evaluation import round_trip
from ..schemes.fit_statistics import EvalSample, FitStatistics
from ..schemes.scheme import scheme_named
from ..schemes.trellis.sizes import OCTAVES

_MEASURED_VALUES, _LEAST_MEASURED_ROWS = 1 << 19, 64


def with_constraints(codec: Codec, stats: FitStatistics) -> Codec:
    if (floors := _floors(codec, stats)) is not None:
        codec = replace(codec, floors=floors)
    if stats.has_unit_rows and (above := _unit_above(codec, stats)) is not None:
        codec = replace(codec, unit_above=above)
    return codec


def _floors(codec: Codec, stats: FitStatistics) -> Floats | None:
    """Half of the least train value, so that a positive feature also keeps its logarithm."""
    least, bound = stats.extremes[0], codec.bounds()[0]
    needed = least >= 0
    if codec.is_monotone and needed.any():
        needed &= round_trip(codec, stats, EvalSample(least[None]))[0] < least / 2
    if not needed.any():
        return None
    floors = np.where(bound > 0, np.minimum(least / 2, bound), least / 2)
    if scheme_named(codec.scheme).holds_far_rows:
        # A later row may be that much smaller.
        floors = floors * 2.0**-OCTAVES
    return as_float32(np.where(needed, floors, -np.inf))


def _unit_above(codec: Codec, stats: FitStatistics) -> float | None:
    """Returns None if the codes tell a row's length better than 1 does, as lossless ones do."""
    count = max(_MEASURED_VALUES // stats.width, _LEAST_MEASURED_ROWS)
    sample = stats.eval_sample(stats.sample[:count], stats.blocks)
    before, after = (
        np.sqrt(squared_lengths(np.ascontiguousarray(rows, np.float64)))
        for rows in (sample.rows, round_trip(codec, stats, sample))
    )
    is_unit, has_zeros = np.isfinite(before + after) & (before > 0), (before == 0).any()
    before, after = before[is_unit], after[is_unit]
    if np.square(after - before).sum() <= np.square(1 - before).sum():
        return None
    # One badly coded row must not bring the limit down to where rows of zeros decode.
    length = np.median(after) if has_zeros else after.min()
    # Rounded, since the last digit of a decoding may vary with the processor.
    return round(min(float(length), 1.0) / 2, 2)

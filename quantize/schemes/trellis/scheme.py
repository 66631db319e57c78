"""Fits the `trellis` codec: how features and rows are scaled, and whether frames go in blocks."""

from dataclasses import replace
from functools import partial

import numpy as np

from packmix.kernels.arrays import Floats, as_float32, slices
from packmix.schemas.bit_rates import bytes_in_row
from packmix.schemas.limits import MAX_PCA_WIDTH

from ...blas import one_blas_thread
from ..fit_statistics import FitStatistics
from ..pca import finite_rows, input_range
from ..scheme import Scheme
from .assembly import RowLayout
from .codec import TrellisCodec
from .design import WIDE, CoderDesigner
from .metric import Metric
from .sizes import LEAST_SIZE_BITS, MOST_SIZE_BITS, RowSizes

_MOST_ROWS, _LONG_ROWS = 1 << 15, 63
_LEAST_BLOCKS = 16
# A row of this many bits can always give its size. A shorter one does if train needs that.
_SIZED_ROW_BITS, _LEAST_SIZED_ROW_BITS = 128, 32
_ROW_BITS_PER_SIZE_BIT = 16
# A balanced codec gives each feature about this share of the decibels that its bits allow.
_BALANCED_SHARE = 0.75
_PART_VALUES = 1 << 20


@one_blas_thread()
def fit_trellis(stats: FitStatistics, noise: float | None = None) -> TrellisCodec:
    """Given the `noise` that a plain fit leaves in each value, it lifts small features above it."""
    width, row_bytes = stats.width, bytes_in_row(stats.width, stats.bits)
    scales = _felt_scales(stats) if noise is None else _balanced_scales(stats, noise)
    divisors = np.float32(1) if scales is None else scales
    size = _row_sizes(stats, divisors, 8 * row_bytes)
    if size is None:
        stats = stats.without_outliers(stats.ordinary_bounds)
    rows = finite_rows(stats.all_rows(_MOST_ROWS), stats.extremes)
    rows /= divisors
    if size:
        rows, long_rows = _at_usual_length(rows, size)
        peak = _at_usual_length(np.nan_to_num(stats.peak_row) / divisors, size)[1]
        long_rows, (low, high) = np.concatenate([peak, long_rows]), size.bounds(size.ratio)
        origin = input_range(rows[:256], (low, high))[2]
    else:
        least, most = np.array(stats.extremes) / divisors
        long_rows, (low, high, origin) = None, input_range(rows, (least, most))
    gradients = stats.sample[:0] if stats.gradients is None else stats.gradients * divisors
    metric = Metric.of(gradients, is_diagonal=width > MAX_PCA_WIDTH)
    layout = RowLayout(low, high, origin, row_bytes, size)
    designer = CoderDesigner(layout, metric, stats.shape, long_rows)
    codec = partial(TrellisCodec, bits=stats.bits, width=width)
    blocks = _usual_blocks(stats, divisors, size)
    if len(blocks) >= _LEAST_BLOCKS:
        frames = blocks.shape[1] // width
        low, high, origin = (np.tile(each, frames) for each in (low, high, origin))
        joined = RowLayout(low, high, origin, frames * row_bytes, flag=1, spare_bits=frames)
        block, block_error = CoderDesigner(joined, Metric.of(blocks[:0])).fit(blocks[:_MOST_ROWS])
        lone = replace(designer, layout=replace(layout, flag=0, spare_bits=1))
        single, error = lone.fit(rows.copy())
        if block_error < error:
            block = replace(block, scales=None if scales is None else np.tile(scales, frames))
            return codec(single=replace(single, scales=scales), block=block, marks_frames=True)
    return codec(single=replace(designer.fit(rows)[0], scales=scales))


def _row_sizes(stats: FitStatistics, divisors: Floats | np.float32, bits: int) -> RowSizes | None:
    if bits < (_LEAST_SIZED_ROW_BITS if len(stats.far_rows) else _SIZED_ROW_BITS):
        return None
    size_bits = int(np.clip(bits // _ROW_BITS_PER_SIZE_BIT, LEAST_SIZE_BITS, MOST_SIZE_BITS))
    rows, (low, high) = finite_rows(stats.sample, stats.extremes), stats.extremes
    return RowSizes.fit(rows / divisors, (low / divisors, high / divisors), size_bits)


def _at_usual_length(rows: Floats, size: RowSizes) -> tuple[Floats, Floats]:
    """Resizes rows in place, and drops those of zeros. Also returns some that were far longer."""
    kept, long_rows = 0, rows[:0].copy()
    for part in slices(len(rows), _PART_VALUES // rows.shape[1]):
        resized, sizes, _ = size.resize(rows[part])
        is_long = (sizes >= 0) & (size.factors[sizes] > 1)
        long_rows = np.concatenate([long_rows, resized[is_long]])[:_LONG_ROWS]
        resized = resized[sizes != 0]
        rows[kept : kept + len(resized)], kept = resized, kept + len(resized)
    return rows[:kept], long_rows


def _usual_blocks(
    stats: FitStatistics, divisors: Floats | np.float32, size: RowSizes | None
) -> Floats:
    """Returns `[blocks, values]`. One with a far frame is coded frame by frame, so is left out."""
    if stats.blocks is None or not len(stats.blocks):
        return stats.sample[:0]
    frames = finite_rows(stats.blocks.reshape(-1, stats.width), stats.extremes) / divisors
    blocks = frames.reshape(len(stats.blocks), -1)
    if size is None:
        return blocks
    return blocks[~size.resize(frames).changed.reshape(len(blocks), -1).any(axis=1)]


def _felt_scales(stats: FitStatistics) -> Floats | None:
    """One whole basis can follow the gradients by itself, and small rotations cannot."""
    if stats.gradients is None or stats.width <= WIDE:
        return None
    weights = Metric.of(stats.gradients, is_diagonal=True).along(np.asarray)
    return as_float32(np.where(stats.varies, weights**-0.5, 1))


def _balanced_scales(stats: FitStatistics, noise: float) -> Floats:
    """Raises small features to one spread: the least that leaves them enough of the decibels."""
    lower, upper = stats.ordered.quantiles(np.array([0.16, 0.84])).astype(np.float64).T
    variances = np.concatenate([part.variances() for _, part in stats.ordered.parts()])
    spreads = np.where(lower < upper, (upper - lower) / 2, np.sqrt(variances))
    spreads[stats.sentinels.idle] = 0
    octaves = np.log2(np.where(varies := spreads > 0, spreads, 1) / noise)
    # The noise grows by the mean of the octaves that features gain above it.
    ordered = np.sort(octaves[varies].clip(0))
    ranks = np.arange(len(ordered))
    kept = (np.cumsum(ordered) + ordered * ranks[::-1]) / max(len(ordered), 1)
    wanted = _BALANCED_SHARE * stats.bits
    floor = np.interp(wanted, [0, *kept], [0, *ordered])
    return as_float32(np.where(varies, 2 ** (octaves - floor).clip(-60, 0), 1))


SCHEME = Scheme(
    fit=fit_trellis,
    codec=TrellisCodec,
    fractional=True,
    codes_blocks=True,
    holds_far_rows=True,
    has_missing_code=False,
)

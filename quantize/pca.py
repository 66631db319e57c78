"""`pca`: rotates rows onto their principal components, and spends bits where they help most."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .arrays import FLOAT32_MAX, TILE_VALUES, Bytes, Doubles, Floats, as_float32, slices
from .buckets import BucketFinder
from .codec import Codec, DecodeTables
from .lloyd import MOST_BITS, allocate_bits, bell_quantizers, fit_quantizers
from .ordered import OrderedSample

# Values are rounded to integers up to 2**24, and the basis to multiples of 2**-22. A unit row of
# 4,096 entries sums to at most 2**6, so every partial sum of a rotation is exact in float64.
_VALUE_BITS = 24
_BASIS_BITS = 22
# With fewer sampled rows than this for each dimension, components flatter the rows they came from.
_AMPLE_ROWS_PER_DIMENSION = 16
_ROWS_TO_LEARN_SHAPE = 1000


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class PcaCodec(Codec):
    """Codes `rint((clip(row, low, high) - centre) * scale) @ basis.T` by thresholds.

    The rotation is exact, so its result does not depend on the order in which BLAS adds.
    """

    scheme = "pca"
    low: Floats
    high: Floats
    centre: Floats
    scale: float
    # Components with no bits are left out, and the rest come longest code first.
    basis: Floats
    code_bits: Bytes
    thresholds: Floats
    levels: Floats
    offset: Floats

    def bounds(self) -> tuple[Floats, Floats]:
        return self.low, self.high

    def _codes(self, block: Floats) -> Bytes:
        components = np.empty((len(self.basis), len(block)), np.float32)
        for rows in slices(len(block), max(256, TILE_VALUES // self.width)):
            grid = _on_grid(block[rows], self.low, self.high, self.centre, self.scale)
            components[:, rows] = self._exact_basis @ grid.T
        codes = np.empty(components.shape, np.uint8)
        self._finder.find(components, codes)
        return codes.T

    @cached_property
    def _exact_basis(self) -> Doubles:
        return self.basis.astype(np.float64)

    @cached_property
    def _finder(self) -> BucketFinder:
        return BucketFinder(self.thresholds)

    def _tables(self) -> DecodeTables:
        return DecodeTables(self.code_bits, self.levels, self.basis, self.offset)


def fit_pca(sample: Floats, extremes: tuple[Floats, Floats], bits: int) -> PcaCodec:
    """Fits to sampled rows in random order. Call it on one BLAS thread for repeatable results."""
    width = sample.shape[1]
    rows = _finite_rows(sample, extremes)
    low, high = _input_range(rows, extremes)
    centre = as_float32((low.astype(np.float64) + high) / 2)
    reach = float(np.maximum(high - centre, centre - low).max())
    scale = 2.0 ** min(_VALUE_BITS - int(np.frexp(reach)[1]), 126)
    grid = _on_grid(rows, low, high, centre, scale)
    mean = grid.mean(axis=0)
    grid -= mean
    # Constant features stay out of the rotation, so that they decode exactly.
    varied = np.flatnonzero(low < high)
    if len(varied) < width:
        grid = grid[:, varied]
    axes, expected = _principal_axes(grid)
    levels, errors = _component_quantizers(as_float32(grid @ axes), expected)
    del grid
    # Components of nothing soak up any bits that the real ones cannot take.
    spare = ((0, width - len(varied)), (0, 0))
    code_bits = allocate_bits(np.pad(errors, spare), width * bits)
    kept = np.argsort(-code_bits, kind="stable")[: np.count_nonzero(code_bits)]
    basis = np.zeros((len(kept), width), np.float32)
    thresholds = np.full((len(kept), 2 ** code_bits.max() - 1), np.inf, np.float32)
    decoded = np.zeros((len(kept), 2 ** code_bits.max()))
    for place, component in enumerate(kept.tolist()):
        if component < len(varied):
            own = levels[code_bits[component]][component]
            basis[place, varied] = axes[:, component]
            shift = axes[:, component] @ mean[varied]
            thresholds[place, : len(own) - 1] = (own[:-1] + own[1:]) / 2 + shift
            decoded[place, : len(own)] = own / scale
    return PcaCodec(
        bits=bits,
        width=width,
        low=low,
        high=high,
        centre=centre,
        scale=scale,
        basis=basis,
        code_bits=code_bits[kept].astype(np.uint8),
        thresholds=thresholds,
        levels=as_float32(decoded.clip(-FLOAT32_MAX, FLOAT32_MAX)),
        offset=as_float32(centre + mean / scale),
    )


def _on_grid(rows: Floats, low: Floats, high: Floats, centre: Floats, scale: float) -> Doubles:
    grid = np.maximum(rows, low)
    np.minimum(grid, high, out=grid)
    grid -= centre
    grid *= np.float32(scale)
    return np.asarray(np.rint(grid, out=grid), np.float64)


def _finite_rows(sample: Floats, extremes: tuple[Floats, Floats]) -> Floats:
    """Stands each feature's mean in for its missing and infinite values."""
    if not len(sample):
        return np.nan_to_num(np.stack(extremes))
    if (finite := np.isfinite(sample)).all():
        return sample
    counts = finite.sum(axis=0)
    means = sample.sum(axis=0, where=finite, dtype=np.float64) / np.maximum(counts, 1)
    means = np.where(counts > 0, means, np.nan_to_num(extremes[0]))
    return np.where(finite, sample, as_float32(means))


def _input_range(rows: Floats, extremes: tuple[Floats, Floats]) -> tuple[Floats, Floats]:
    """Chooses where values saturate, so that a wild one cannot swamp the rest of its row."""
    low, high = (np.nan_to_num(end).astype(np.float64) for end in extremes)
    least, most = rows.min(axis=0).astype(np.float64), rows.max(axis=0).astype(np.float64)
    reach = 4 * (most - least).max() or np.inf
    low, high = np.maximum(low, least - reach), np.minimum(high, most + reach)
    # The fewer the rows, the further later ones will fall outside their range.
    margin = (high - low) * 2 / np.sqrt(len(rows))
    ends = np.stack([low - margin, high + margin]).clip(-FLOAT32_MAX, FLOAT32_MAX)
    return as_float32(ends[0]), as_float32(ends[1])


def _principal_axes(centred: Doubles) -> tuple[Doubles, Doubles]:
    """Returns the axes as columns, and the variance that new rows should have along each."""
    rows, width = centred.shape
    scatter = centred.T @ centred
    sums, axes = np.linalg.eigh(scatter)
    variances = np.maximum(sums, 0) / rows
    if 2 < rows < _AMPLE_ROWS_PER_DIMENSION * width:
        # Axes from most of the rows show how much of the other rows the k-th axis catches.
        held = centred[: -(-rows // 5)]
        scatter -= held.T @ held
        caught = np.square(held @ np.linalg.eigh(scatter)[1]).mean(axis=0)
        variances = np.maximum(variances, _increasing(caught))
    axes *= 2.0**_BASIS_BITS
    return np.rint(axes, out=axes) / 2.0**_BASIS_BITS, variances


def _increasing(noisy: Doubles) -> Doubles:
    """Returns the nearest sequence that never falls, by pooling neighbours that do."""
    sums: list[float] = []
    counts: list[int] = []
    for total in noisy.tolist():
        count = 1
        while sums and sums[-1] * count > total * counts[-1]:
            total, count = total + sums.pop(), count + counts.pop()
        sums.append(total)
        counts.append(count)
    return np.repeat(np.divide(sums, counts), counts)


def _component_quantizers(components: Floats, variances: Doubles) -> tuple[list[Doubles], Doubles]:
    """Returns `levels[bits][component]` and `errors[component, bits]`."""
    bell_levels, bell_errors = bell_quantizers()
    levels = [np.sqrt(variances)[:, None] * own for own in bell_levels]
    errors = variances[:, None] * bell_errors
    if len(components) < _ROWS_TO_LEARN_SHAPE or not len(variances):
        return levels, errors
    for features, part in OrderedSample.of(components).parts():
        # The sample shows a component's shape only if it shows most of its variance.
        seen = part.variances()
        shown = seen > variances[features] / 2
        stretch = variances[features][shown, None] / seen[shown, None]
        fitted_levels, fitted_errors = fit_quantizers(part)
        errors[features][shown] = fitted_errors[shown] * stretch
        for bits in range(1, MOST_BITS + 1):
            levels[bits][features][shown] = fitted_levels[bits][shown] * np.sqrt(stretch)
    return levels, errors

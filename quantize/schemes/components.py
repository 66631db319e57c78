"""Principal components of a sample, each with its share of the bits and its levels."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from packmix.kernels.arrays import Bytes, Counts, Doubles, Floats, as_float32, slices
from packmix.schemas.bit_rates import bits_in_row

from ..progress import report
from ..summaries.held_out import distinct_rows
from ..summaries.ordered import OrderedSample
from .lloyd import MOST_BITS, allocate_bits, fit_quantizers, logistic_quantizers
from .refinement import refine

# With fewer sampled rows than this for each dimension, components overfit the sample.
_AMPLE_ROWS_PER_DIMENSION = 16
_ROWS_TO_LEARN_SHAPE = 1000
# Refining the axes is slow, and gains least where codes are long.
_MOST_BITS_TO_REFINE = 2
# Of the largest; smaller ones are rounding error.
_LEAST_EIGENVALUE = 1e-12


@dataclass(frozen=True)
class Components:
    """The components that got any bits, longest code first."""

    mean: Doubles
    # `[components, width]`.
    basis: Doubles
    code_bits: Bytes
    # `[components, most levels]`, measured from the mean and padded with NaN.
    levels: Doubles
    # A row's expected variance and squared error, summed over its values.
    variance: float
    error: float

    @classmethod
    def fit(cls, rows: Floats, varied: Counts, bits: float) -> Self:
        """Only the `varied` features are rotated, so that constant ones decode exactly."""
        width = rows.shape[1]
        if len(distinct := distinct_rows(rows)) < _AMPLE_ROWS_PER_DIMENSION * width:
            # Copies would make few rows seem enough to trust.
            rows = distinct
        mean = rows.mean(axis=0, dtype=np.float64)
        rows = rows if len(varied) == width else rows[:, varied]
        axes, variances = _principal_axes(rows, mean[varied])
        projected = _projected(rows, mean[varied], axes)
        choices, errors = _component_quantizers(projected, variances)
        # Empty components take any bits that the real ones cannot take.
        errors = np.pad(errors, ((0, width - len(varied)), (0, 0)))
        code_bits = allocate_bits(errors, bits_in_row(width, bits))
        kept = np.argsort(-code_bits, kind="stable")[: np.count_nonzero(code_bits)]
        basis = np.zeros((len(kept), width))
        levels = np.full((len(kept), 2 ** code_bits.max()), np.nan)
        for place, component in enumerate(kept.tolist()):
            if component < len(varied):
                own = choices[code_bits[component]][component]
                basis[place, varied], levels[place, : len(own)] = axes[:, component], own
        ample = len(rows) >= max(_AMPLE_ROWS_PER_DIMENSION * width, _ROWS_TO_LEARN_SHAPE)
        if ample and bits <= _MOST_BITS_TO_REFINE and kept.max() < len(varied):
            basis[:, varied], levels = refine(rows, mean[varied], basis[:, varied], levels)
        error = float(errors[np.arange(width), code_bits].sum())
        lengths = code_bits[kept].astype(np.uint8)
        return cls(mean, basis, lengths, levels, float(variances.sum()), error)


def _principal_axes(rows: Floats, mean: Doubles) -> tuple[Doubles, Doubles]:
    """Returns the axes as columns, and the variance that new rows should have along each."""
    count, width = rows.shape
    held = -(-count // 5) if 2 < count < _AMPLE_ROWS_PER_DIMENSION * width else 0
    captured = np.zeros(width)
    if held and count - held < width:
        captured = _held_out_variances(rows[held:], rows[:held], mean)
        scatter = _scatter(rows, mean)
    else:
        scatter = _scatter(rows[held:], mean)
        if held:
            # Axes from most of the rows show how much of the other rows the k-th axis captures.
            held_out = _projected(rows[:held], mean, np.linalg.eigh(scatter)[1])
            captured = np.square(held_out, dtype=np.float64).mean(axis=0)
            scatter += _scatter(rows[:held], mean)
    sums, axes = np.linalg.eigh(scatter)
    # Among axes that look alike, those with more of the sample get any odd bits.
    tilt = 1 + 1e-6 * np.arange(width) / max(width, 1)
    return axes, np.maximum(sums / count, isotonic_regression(captured) * tilt)


def _held_out_variances(fitted: Floats, held_out: Floats, mean: Doubles) -> Doubles:
    """Returns the held-out variance along each axis of the `fitted` rows, least first.

    There are fewer such rows than dimensions, so the axes come from their smaller Gram matrix.
    """
    centred, others = fitted - mean, held_out - mean
    products, overlaps = centred @ centred.T, others @ centred.T
    del centred
    sums, mixtures = np.linalg.eigh(products)
    real = sums > sums[-1] * _LEAST_EIGENVALUE
    spanned = np.square(overlaps @ mixtures).mean(axis=0)[real] / sums[real]
    spare = len(mean) - len(spanned)
    left = max(np.square(others).sum() / len(others) - spanned.sum(), 0)
    return np.concatenate([np.full(spare, left / spare), spanned])


def _scatter(rows: Floats, mean: Doubles) -> Doubles:
    scatter = np.zeros((len(mean), len(mean)))
    for part in _centred(rows, mean):
        scatter += part.T @ part
    return scatter


def _projected(rows: Floats, mean: Doubles, axes: Doubles) -> Floats:
    single = as_float32(axes)
    return np.concatenate([as_float32(part) @ single for part in _centred(rows, mean)])


def _centred(rows: Floats, mean: Doubles) -> Iterator[Doubles]:
    for part in slices(len(rows), 1024):
        report()
        yield rows[part] - mean


def isotonic_regression(noisy: Doubles) -> Doubles:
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
    unit_levels, unit_errors = logistic_quantizers()
    levels = [np.sqrt(variances)[:, None] * own for own in unit_levels]
    errors = variances[:, None] * unit_errors
    if len(components) < _ROWS_TO_LEARN_SHAPE or not len(variances):
        return levels, errors
    for features, part in OrderedSample.of(components).parts():
        # The sample shows a component's shape only if it shows most of its variance.
        fitted = part.variances()
        shown = fitted > variances[features] / 2
        stretch = variances[features][shown, None] / fitted[shown, None]
        fitted_levels, fitted_errors = fit_quantizers(part)
        errors[features][shown] = fitted_errors[shown] * stretch
        for bits in range(1, MOST_BITS + 1):
            levels[bits][features][shown] = fitted_levels[bits][shown] * np.sqrt(stretch)
    return levels, errors

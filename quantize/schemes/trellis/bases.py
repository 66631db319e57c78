"""Principal axes of residuals, and the variance that new rows have along them."""

from typing import NamedTuple

import numpy as np

from packmix.kernels.arrays import Doubles, Floats, as_float32, slices

from ...progress import report
from ..components import isotonic_regression
from .coder import RESIDUAL_GRID_BITS
from .levels import UNIT_ERRORS
from .metric import Metric

# A partition's covariance takes in this many rows of the pooled one for each dimension.
_POOLED_ROWS = 1 / 6
# What the fitted rows show of each variance counts for this many held-out rows.
_FITTED_ROWS = 8
# No component's spread is far below the error of the longest code, or the step of the finest grid:
# a harmless stray along it would raise the gain of its whole row.
_LEAST_VARIANCE = UNIT_ERRORS[-1] / 4
_LEAST_SPREAD = 2.0 ** (2 - RESIDUAL_GRID_BITS)
# No residual counts for more in a fit than one of this many times the median length.
_LONGEST_RESIDUAL = 2


class Basis(NamedTuple):
    """Each partition's axes, greatest first. Errors count alike in all of their components."""

    # `[partitions, axes, features]`. A residual is `(duals @ residual) @ axes`.
    axes: Floats
    duals: Floats
    # `[partitions, axes]`, and each axis's over the rows of all partitions.
    variances: Doubles
    pooled: Doubles
    # The variance of noise in every feature that adds 1 to a component's.
    tolerance: float = 1
    # The variance of a residual that lies along none of the axes.
    left_over: float = 0


class HeldOutStats(NamedTuple):
    """Held-out rows, measured along a basis."""

    # By the axis's rank, and by partition too.
    variances: Doubles
    spreads: Doubles
    # `[rows, axes]`, each over its expected standard deviation.
    components: Floats


def equal_weights(residuals: Floats) -> Floats:
    """Returns `[rows, 1]` factors. Each row has a gain, so a long one should not own the axes."""
    lengths = np.sqrt(np.einsum("ij,ij->i", residuals, residuals))[:, None]
    most = _LONGEST_RESIDUAL * np.median(lengths[lengths > 0]) if lengths.any() else 1
    return as_float32(most / np.maximum(lengths, most))


def principal_bases(residuals: list[Floats], metric: Metric) -> Basis:
    """A partition has few rows for its width, so its covariance is drawn towards that of all."""
    width, counts = residuals[0].shape[1], np.array([len(own) for own in residuals])
    scatters = np.zeros((len(residuals), width, width))
    for scatter, own in zip(scatters, residuals, strict=True):
        weights = equal_weights(own).astype(np.float64)
        for part in slices(len(own), 2048):
            report()
            wide = own[part] * weights[part]
            scatter += wide.T @ wide
    borrowed = _POOLED_ROWS * width + 1 if len(residuals) > 1 else 0
    if borrowed:
        scatters += scatters.sum(axis=0) * (borrowed / counts.sum())
    if roots := metric.roots:
        scatters = roots[0] @ scatters @ roots[0]
    sums, columns = np.linalg.eigh(scatters)
    variances = _floored(sums[:, ::-1] / (counts + borrowed)[:, None])
    rows = columns.transpose(0, 2, 1)[:, ::-1]
    duals, axes = [as_float32(rows @ root) for root in roots] if roots else [as_float32(rows)] * 2
    return Basis(axes, duals, variances, counts @ variances / counts.sum())


def held_out_stats(basis: Basis, residuals: list[Floats]) -> HeldOutStats:
    rotated = [own @ duals.T for own, duals in zip(residuals, basis.duals, strict=True)]
    variances = _floored(new_variances(np.concatenate(rotated), basis.pooled))
    spreads = spreads_of(basis, variances)
    whitened = [own / each for own, each in zip(rotated, spreads, strict=True)]
    return HeldOutStats(variances, spreads, as_float32(np.concatenate(whitened)))


def new_variances(held_out: Floats, fitted: Doubles) -> Doubles:
    """Returns what the components of new rows should have. Like the `fitted`, they never rise."""

    def blended(rows: Floats) -> Doubles:
        sums = np.square(rows).sum(axis=0, dtype=np.float64)
        blend = (sums + _FITTED_ROWS * fitted) / (len(rows) + _FITTED_ROWS)
        least = max(_LEAST_VARIANCE * blend.max(initial=0), _LEAST_SPREAD**2)
        return np.asarray(np.maximum(isotonic_regression(blend[::-1])[::-1], least))

    # A row is long if it needs a high gain, which one large component does not make it.
    spreads = as_float32(np.sqrt(blended(held_out * equal_weights(held_out))))
    return blended(held_out * equal_weights(held_out / spreads))


def spreads_of(basis: Basis, variances: Doubles) -> Doubles:
    """Keeps the partitions' proportions on each axis, and gives them these variances together."""
    return np.asarray(np.sqrt(_floored(basis.variances / basis.pooled * variances)))


def _floored(variances: Doubles) -> Doubles:
    floor = _LEAST_VARIANCE * variances.sum(axis=-1, keepdims=True)
    return np.asarray(np.maximum(variances, np.maximum(floor, _LEAST_SPREAD**2)))

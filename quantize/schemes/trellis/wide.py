"""Finds the structure of wide rows in time that grows only with their width.

Most of it lies along a tensor's short axes, such as a model's layers, which small rotations
remove. The rest lies mostly in a few directions across the whole row.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

from packmix.kernels.arrays import Bools, Counts, Doubles, Floats, as_float32, slices
from packmix.kernels.stages import MOST_STAGE_SIZE

from ...progress import report
from .bases import Basis, equal_weights, new_variances
from .levels import UNIT_ERRORS, share_code_bits
from .metric import Metric

_AXIS_COUNTS = (0, 16, 32, 64, 128, 256)
_SPARE_AXES, _POWER_ROUNDS = 16, 2
_GUESSED_AXES, _ROWS_PER_GUESSED_AXIS = 128, 8
_LEAST_GUESSED_SHARE = 1e-3
_MOST_STAGES = 3
# What a product for each value must gain, since it slows decoding. A stage's are twice as slow.
_DB_PER_PRODUCT = 0.0015
# Axes of more values than these leave the processor's cache, and cost up to so many times more.
_CACHED_WIDTH, _MOST_SLOWING = 4096, 4
_LEAST_STAGE_DB = 0.1
# A stage is tried on this many rows, and about this many of their values.
_TRIAL_ROWS, _TRIAL_VALUES = 1024, 1024
_PART_VALUES = 1 << 21


class Rotated(NamedTuple):
    """The stages that suit some rows, and by place in a rotated row what it holds and counts."""

    stages: tuple[Floats, ...]
    variances: Doubles
    weights: Doubles


@dataclass(frozen=True)
class WideRows:
    """Its methods take fitted residuals, of equal weight, and held-out ones."""

    shape: tuple[int, ...]
    varies: Bools
    bits: int
    metric: Metric

    def rotate(self, rows: Floats, held: Floats) -> Rotated:
        """Adds the stage that gains most on the held-out rows, for as long as one gains enough.

        It rotates both in place.
        """
        width, stages = rows.shape[1], list[Floats]()
        shapes = self._stage_shapes()
        while shapes and len(stages) < _MOST_STAGES:
            water = self._water_level(_mean_squares(rows))
            gains = [_stage_gain(rows, held, *shape, water) for shape in shapes]
            if max(gains) < _LEAST_STAGE_DB:
                break
            size, inner = shapes.pop(int(np.argmax(gains)))
            stage = _fit_stage(rows, _groups(width, size, inner)).reshape(-1, inner, size, size)
            if not stages:
                # Constants take no part, and so decode exactly.
                stage *= self.varies[_groups(width, size, inner)].reshape(-1, inner, 1, size)
            stages.append(stage)
            for each in (rows, held):
                _turn(each, [stage])
        weights = self.metric.along(lambda gradients: _turn(gradients.copy(), stages))
        return Rotated(tuple(stages), _mean_squares(rows), weights)

    def leading_axes(self, rows: Floats, held: Floats) -> tuple[Basis, int]:
        """Returns the directions that are worth coding by themselves, and the bits for them all.

        They are principal axes after each place is scaled to the variance that it is coded for.
        Each is coded only as finely as what is left, whose coder then mends its error.
        """
        # Stages are fitted to what a first guess at the axes leaves, or they would chase those.
        stages, variances, weights = self.rotate(*without_leading_axes(rows, held))
        water = self._water_level(variances * weights)
        coded_for = np.maximum(variances, water / weights)
        spreads = as_float32(np.sqrt(coded_for))
        back = [stage.swapaxes(2, 3) for stage in reversed(stages)]
        axes, fitted = _principal_axes(
            rows,
            _AXIS_COUNTS[-1],
            lambda given: _turn(given, stages) / spreads,
            lambda scaled: _turn(scaled / spreads, back),
        )
        held = _turn(held * equal_weights(held), stages) / spreads
        components = held @ axes.T
        price = _DB_PER_PRODUCT * np.clip(len(spreads) / _CACHED_WIDTH, 1, _MOST_SLOWING)
        sizes, trials = new_variances(components, fitted), []
        is_coded = variances * weights >= water
        for count in (count for count in _AXIS_COUNTS if count <= len(axes)):
            left = _mean_squares(held - components[:, :count] @ axes[:count])
            # An axis takes the bits that bring its error down to what is left along it.
            floor = max(float(left[is_coded].mean()) if is_coded.any() else 1, UNIT_ERRORS[-1])
            bits = int(np.rint(np.log2(sizes[:count] / floor) / 2 + 0.3).clip(0, 12).sum())
            error = _least_error(left * coded_for * weights, self.bits - bits)
            cost = 10 * math.log10(error * (1 + count / len(left))) + price * count
            trials.append((cost if 2 * bits <= self.bits else np.inf, count, bits, floor, left))
        _, count, bits, floor, left = min(trials, key=lambda trial: trial[0])
        scales = spreads * np.float32(math.sqrt(floor))
        axes, duals = (
            _turn(axes[:count] * each, back) * self.varies for each in (scales, 1 / scales)
        )
        fitted, tolerance = fitted[:count] / floor, floor / float(np.mean(1 / coded_for))
        left_over = float(left @ coded_for)
        return Basis(axes[None], duals[None], fitted[None], fitted, tolerance, left_over), bits

    def _stage_shapes(self) -> list[tuple[int, int]]:
        """Returns sizes and strides: along each axis, and along those that a flat row may hide."""
        width = len(self.varies)
        sizes = [size for size in range(2, MOST_STAGE_SIZE + 1) if not width % size]
        shapes = [(size, inner) for size in sizes for inner in (width // size, 1)]
        for axis, length in enumerate(self.shape):
            if fitting := [size for size in sizes if not length % size]:
                shapes.append((fitting[-1], math.prod(self.shape[axis + 1 :])))
        return list(dict.fromkeys(shapes))

    def _water_level(self, variances: Doubles) -> float:
        """Returns the variance under which a component gets no bits."""
        ordered = np.sort(np.maximum(variances, 1e-30))[::-1]
        levels = (np.cumsum(np.log2(ordered)) - 2 * self.bits) / np.arange(1, len(ordered) + 1)
        return float(2 ** levels.max())


def without_leading_axes(rows: Floats, held: Floats) -> tuple[Floats, Floats]:
    """Returns some of the rows, and the held-out ones, less a rough guess at their leading axes."""
    rows = rows[:_TRIAL_ROWS]
    variances = _mean_squares(rows)
    spreads = as_float32(np.sqrt(variances + _LEAST_GUESSED_SHARE * variances.mean() + 1e-30))
    count = min(_GUESSED_AXES, len(rows) // _ROWS_PER_GUESSED_AXIS)
    axes, _ = _principal_axes(rows, count, *[lambda each: each / spreads] * 2)
    left, held_left = (each - each @ (axes / spreads).T @ (axes * spreads) for each in (rows, held))
    return left, held_left


def _turn(rows: Floats, stages: Sequence[Floats]) -> Floats:
    """Rotates rows in place, as `kernels/stages.py` does, but with BLAS."""
    for stage, part in product(stages, slices(len(rows), _PART_VALUES // rows.shape[1])):
        report()
        outer, inner, size, _ = stage.shape
        viewed = rows[part].reshape(-1, outer, size, inner).transpose(1, 3, 2, 0)
        viewed[...] = stage @ np.ascontiguousarray(viewed)
    return rows


def _mean_squares(rows: Floats) -> Doubles:
    return np.asarray(np.einsum("ij,ij->j", rows, rows).astype(np.float64) / len(rows))


def _least_error(variances: Doubles, bits: int) -> float:
    ordered = np.sort(variances)[::-1]
    lengths = share_code_bits(ordered, max(bits, 0))
    error = ordered[: len(lengths)] @ UNIT_ERRORS[lengths] + ordered[len(lengths) :].sum()
    return float(error or 1)


def _groups(width: int, size: int, inner: int) -> Counts:
    """Returns `[groups, size]`: the places that each of a stage's matrices turns."""
    return np.arange(width).reshape(-1, size, inner).transpose(0, 2, 1).reshape(-1, size)


def _grouped(rows: Floats, groups: Counts) -> Floats:
    """Returns `[groups, size, rows]`."""
    return np.asarray(rows.take(groups.ravel(), axis=1).T.reshape(*groups.shape, len(rows)))


def _fit_stage(rows: Floats, groups: Counts) -> Floats:
    scatters = np.zeros((*groups.shape, groups.shape[1]))
    for part in slices(len(rows), 256):
        report()
        values = np.ascontiguousarray(_grouped(rows[part], groups))
        scatters += values @ values.transpose(0, 2, 1)
    return as_float32(np.linalg.eigh(scatters)[1].transpose(0, 2, 1)[:, ::-1]).clip(-1, 1)


def _stage_gain(rows: Floats, held: Floats, size: int, inner: int, water: float) -> float:
    """Returns the decibels that a stage would gain, less what its work costs."""
    groups = _groups(rows.shape[1], size, inner)
    chosen = np.random.default_rng(0).permutation(len(groups))[: _TRIAL_VALUES // size]
    groups = groups[np.sort(chosen)]
    before = np.ascontiguousarray(_grouped(held[:_TRIAL_ROWS], groups))
    after = _fit_stage(rows[:_TRIAL_ROWS], groups) @ before
    logs = [np.log10(np.square(each).mean(axis=2) + water).mean() for each in (before, after)]
    return 10 * float(logs[0] - logs[1]) - 2 * _DB_PER_PRODUCT * size


def _principal_axes(
    rows: Floats, most: int, mapped: Callable[[Floats], Floats], adjoint: Callable[[Floats], Floats]
) -> tuple[Floats, Doubles]:
    """Returns up to so many axes of the linearly `mapped` rows, and their variances.

    This is subspace iteration (Halko et al., 2011), so only a few mixtures of rows are mapped.
    """
    count = min(most + _SPARE_AXES, *rows.shape)
    mixtures = np.random.default_rng(0).standard_normal((len(rows), count), np.float32)
    for _ in range(_POWER_ROUNDS):
        report()
        mixtures = np.linalg.qr(rows @ adjoint(mapped(mixtures.T @ rows)).T)[0]
    spanning = mapped(mixtures.T @ rows).astype(np.float64)
    sums, turn = np.linalg.eigh(spanning @ spanning.T)
    kept = np.flatnonzero(sums > 1e-10 * sums.max())[::-1][:most]
    return as_float32((turn[:, kept] / np.sqrt(sums[kept])).T @ spanning), sums[kept] / len(rows)

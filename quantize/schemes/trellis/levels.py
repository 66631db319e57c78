"""The levels of each length of code, how bits are shared among components, and a row's gains."""

from functools import cache
from statistics import NormalDist

import numpy as np

from packmix.kernels.arrays import Bytes, Doubles, Floats, as_float32
from packmix.kernels.trellis import MOST_CODE_BITS, first_level

# A level is `stretch * q * (1 + bend * q**2)` for a normal quantile `q`. These pairs, from 1 bit
# up, were searched for on tails a little heavier than normal.
_SHAPES = ((1.05, 0), (1.2, 0.015), (1.32, 0.015), (1.44, 0.02), *[(1.43, 0.04)] * 4)
_LONG_SHAPE = (1.48, 0.025)
# The squared error that they leave of a standard normal value, from 0 bits.
UNIT_ERRORS = np.array([1, 0.305, 0.086, 0.0237, *(0.0064 / 3.95**extra for extra in range(9))])
# From this many gains, some are spent on rows unlike any in the sample.
_AMPLE_GAINS = 15
_SHARE_FOR_UNLIKE_ROWS = 0.3
_GAIN_POINTS = 256
# Levels whose error is this many times the usual count as out of reach.
_MOST_TAIL_ERROR = 500
_SMOOTHING_OCTAVES = 0.2
_OCTAVES_BELOW = 5


@cache
def normal_levels() -> Floats:
    """Returns the levels of every length of code, end to end."""
    parts = []
    for bits in range(1, MOST_CODE_BITS + 1):
        stretch, bend = _SHAPES[bits - 1] if bits <= len(_SHAPES) else _LONG_SHAPE
        shares = (np.arange(2 << bits) + 0.5) / (2 << bits)
        quantiles = np.array([NormalDist().inv_cdf(share) for share in shares.tolist()])
        parts.append(stretch * quantiles * (1 + bend * quantiles**2))
    return as_float32(np.concatenate(parts))


def share_code_bits(variances: Doubles, budget: int) -> Bytes:
    """Gives each bit to the component that gains most, and leaves out those that get none.

    The variances must not rise, and so neither do the lengths.
    """
    savings = variances[:, None] * -np.diff(UNIT_ERRORS)
    spent = np.argsort(-savings.ravel(), kind="stable")[:budget]
    return np.bincount(spent // MOST_CODE_BITS).astype(np.uint8)


def component_reaches(code_bits: Bytes) -> Floats:
    """How far a value may lie before it would cost a good share of the error of its whole row."""
    reaches = np.zeros(MOST_CODE_BITS + 1)
    for bits in np.unique(code_bits).tolist():
        levels = normal_levels()[first_level(bits) : first_level(bits + 1)]
        allowed = np.sqrt(len(code_bits) * UNIT_ERRORS[bits]) / 2
        # Every state has every other level, and a long code's lie far apart in its tails.
        errors = np.square(levels[2:] - levels[:-2]) / 12
        is_sparse = (errors > _MOST_TAIL_ERROR * UNIT_ERRORS[bits]) & (levels[:-2] > 0)
        reaches[bits] = levels[is_sparse.argmax() if is_sparse.any() else -2] + allowed
    return as_float32(reaches[code_bits])


def fit_gains(wanted: Doubles, count: int, highest: float) -> Floats:
    """Places gains densely where rows want them, and thinly from zero to the `highest`."""
    wanted = wanted[wanted > 0]
    octaves = np.log2(wanted if len(wanted) else np.ones(1)).clip(-20, np.log2(highest))
    if count == 1:
        return as_float32([np.sqrt(np.mean(4**octaves))])
    is_ample = count >= _AMPLE_GAINS
    width = _SMOOTHING_OCTAVES + 1 / len(octaves)
    low, high = octaves.min() - width, octaves.max() + width
    if is_ample:
        low, high = min(low, np.median(octaves) - _OCTAVES_BELOW), max(high, np.log2(highest))
    points = np.linspace(low, high, _GAIN_POINTS)
    histogram = np.bincount(np.searchsorted(points, octaves), minlength=_GAIN_POINTS)
    # The cube root of a density is the best density of levels for it.
    density = np.cbrt(np.exp(-np.square((points[:, None] - points) / width) / 2) @ histogram)
    unlike = _SHARE_FOR_UNLIKE_ROWS if is_ample else 1e-6
    shares = np.cumsum((1 - unlike) * density / density.sum() + unlike / _GAIN_POINTS)
    if not is_ample:
        usual = np.interp((np.arange(count - 1) + 0.5) / (count - 1), shares, points)
        # The last is for rows beyond the sample, whose clipping would cost the most.
        return as_float32(2 ** np.append(usual, max(octaves.max() + 1, usual[-1])))
    return as_float32([0, *2 ** np.interp(np.linspace(0, 1, count - 1), shares, points)])

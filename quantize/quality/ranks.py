"""Ranks and quantiles of weighted values."""

import numpy as np

from packmix.kernels.arrays import Array, Bools, Counts, Doubles, Floats


def sort_keys(values: Floats) -> Counts:
    """Returns signed 32-bit numbers, as int64, in the order of the values."""
    bits = (values + np.float32(0)).view(np.int32)
    return np.asarray(bits ^ ((bits >> 31) & 0x7FFFFFFF), np.int64)


def rank_errors(values: Floats, decoded: Floats, weights: Doubles) -> Doubles:
    """Returns how far each value's rank is from that of the sampled value nearest its decoding.

    All three are `[features, rows]`, and a value of no weight is left out, with an error of 0.

    Going by the nearest value means that a 1 which decodes as 0.98 has kept its rank among 0s and
    1s. A decoding takes the middle rank of its ties, but a tied value may claim any of theirs: a
    frequent 0 that decodes as 0.01 has hardly moved.
    """
    features, rows = values.shape
    values = np.where(weights > 0, values, np.float32(np.inf))
    order = (_sorted_places(values) + np.arange(features)[:, None] * rows).ravel()
    ordered = values.take(order)
    first = np.concatenate([[True], ordered[1:] != ordered[:-1]])
    first[::rows] = True
    starts = np.flatnonzero(first)
    ends, feature = np.append(starts[1:], len(order)), starts // rows
    mass = np.zeros((features, rows + 1))
    np.cumsum(weights.take(order).reshape(features, rows), axis=1, out=mass[:, 1:])
    mass /= np.maximum(mass[:, -1:], 1e-300)
    below, above = mass.take(starts + feature), mass.take(ends + feature)
    # With its feature's number above each key, one search serves them all.
    edges = (feature << 32) + sort_keys(_upper_edges(ordered[starts], ends % rows == 0))
    sought = sort_keys(np.where(weights > 0, decoded, values).take(order)).reshape(features, rows)
    nearest = edges.searchsorted((sought + (np.arange(features)[:, None] << 32)).ravel())
    ranks, own = (below + above) / 2, np.cumsum(first) - 1
    leeway = (above - below) / 2 * (1 - 1 / (ends - starts))
    errors = np.empty(len(order))
    errors[order] = np.maximum(np.abs(ranks[nearest] - ranks[own]) - leeway[own], 0)
    return errors.reshape(features, rows) * (weights > 0)


def _sorted_places(values: Floats) -> Counts:
    """Sorting values with their places attached is quicker than argsort, and settles ties."""
    keys = sort_keys(values) << 32 | np.arange(values.shape[1])
    keys.sort(axis=1)
    return keys & 0xFFFFFFFF


def _upper_edges(distinct: Floats, is_last: Bools) -> Floats:
    """Returns the highest float32 that is no nearer to the next value than to each."""
    following = np.where(is_last, np.inf, np.roll(distinct, -1)).astype(np.float64)
    middles = (distinct + following) / 2
    rounded = middles.astype(np.float32)
    # One step down, whichever the sign.
    rounded.view(np.int32)[...] -= (rounded > middles) * np.where(middles < 0, -1, 1).astype("i4")
    return rounded


def weighted_medians(values: Floats, weights: Doubles) -> Floats:
    """Takes `[features, rows]`, and returns `[features, 1]`."""
    order = _sorted_places(values)
    mass = np.cumsum(np.take_along_axis(weights, order, axis=1), axis=1)
    middle = np.count_nonzero(mass < mass[:, -1:] / 2, axis=1)[:, None]
    return np.take_along_axis(values, np.take_along_axis(order, middle, axis=1), axis=1)


def weighted_quantiles(values: Array, weights: Doubles, shares: Doubles) -> Doubles:
    order = np.argsort(values, kind="stable")
    mass = np.cumsum(weights[order])
    return np.asarray(values[order][np.searchsorted(mass, shares * mass[-1])], np.float64)

"""How many of its bits each feature and each source keeps, which a summed error can hide.

Equal-mass buckets of `b` bits leave `2**-b` of the rank error that one level would leave. So the
ratio of those two errors says how many bits any codec is worth, whatever the scale or the tails.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from packmix.kernels.arrays import (
    FLOAT32_MAX,
    TILE_VALUES,
    Array,
    Bools,
    Counts,
    Doubles,
    Floats,
    slices,
)
from packmix.schemas.stored.metadata import WorstFeature

from ..summaries.ordered import OrderedSample
from ..summaries.sentinels import LEARNED_WIDTH, LEAST_REPEATS, RARE_SHARE, Sentinels
from .ranks import rank_errors, sort_keys, weighted_medians

# A feature or source is lost if it keeps under this share of what its bits allow.
_LOST_SHARE = 3 / 8
_MOST_KEPT_BITS = 8
_ONE_LEVEL_RANK_ERROR = 0.25
# A small sample may fall short by chance, so a shortfall must exceed this many standard errors.
_STANDARD_ERRORS = 3
_LEAST_SOURCE_ROWS = 16
_MOST_SOURCE_FEATURES = 64
_INDEPENDENT_FEATURES = 8
# A source usually varies less than the whole, so that fewer of the bits can tell its rows apart.
_NARROWER_BITS = 0.5
# Networks leave a few dead dimensions that hold only rounding noise. Their spread must be tiny both
# beside the median feature's and in itself, so that a ratio beside large amounts is not dead.
_DEAD_SHARE, _DEAD_SPREAD = 1e-5, 1e-6
_FEATURES_FOR_EACH_DEAD = 32
# A few very wide rows are not searched for sentinels: every feature would need a closer look.
_FEW_ROWS, _MANY_FEATURES = 64, 4096


@dataclass(frozen=True)
class EffectiveBits:
    """Bits kept and allowed, for each feature or source. NaN where there is nothing to keep."""

    kept: Doubles
    allowed: Doubles
    # How many independent values the figure rests on.
    sample_sizes: Doubles

    def shortfall(self, share: float) -> Doubles:
        """How far `kept / allowed` falls below `share`, beyond what sampling could explain."""
        # The more there are, the further the unluckiest one falls.
        errors = max(_STANDARD_ERRORS, math.sqrt(2 * math.log(max(len(self.kept), 1))))
        at_best = self.kept + errors / np.sqrt(np.maximum(self.sample_sizes, 1))
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.asarray(np.fmax(share - at_best / self.allowed, 0))

    @property
    def lost(self) -> Bools:
        return self.shortfall(_LOST_SHARE) > 0


@dataclass(frozen=True)
class FeatureFidelity(EffectiveBits):
    """Judges a feature by its ordinary values: those that are neither sentinels nor frequent."""

    # Measured on all its values or on the ordinary ones, whichever is lower. Infinite if lossless.
    db: Doubles
    # Whether sentinels decode far from their values, or a sparse group's zeros as other numbers.
    inexact: Bools
    is_scalars: bool
    # How many of its sampled values are not the frequent one.
    infrequent: Doubles

    @property
    def lost(self) -> Bools:
        """One stray value in a constant feature is too little to call it lost."""
        sizes = np.minimum(self.sample_sizes, self.infrequent)
        allowed = np.minimum(self.allowed, np.log2(np.maximum(sizes, 1)))
        return EffectiveBits(self.kept, allowed, sizes).lost

    @classmethod
    def of(
        cls,
        original: Floats,
        decoded: Floats,
        weights: Doubles,
        errors: Doubles,
        variances: Doubles,
        bits: Doubles,
        is_scalars: bool,
    ) -> Self:
        """`errors` holds each feature's mean squared error, and then its mean rank error."""
        sample = OrderedSample.of(original)
        is_searched = is_scalars or len(original) >= _FEW_ROWS or len(bits) <= _MANY_FEATURES
        sentinels = Sentinels.of(OrderedSample(sample.values, sample.counts * is_searched))
        with np.errstate(divide="ignore", invalid="ignore"):
            signal, ratio = variances / errors[0], _ONE_LEVEL_RANK_ERROR / errors[1]
        sample_sizes, own_codes = sample.counts.astype(np.float64), np.zeros(len(bits))
        inexact, is_sparse = np.zeros(len(bits), bool), sentinels.is_sparse
        special = np.flatnonzero(sentinels.marked | (sentinels.frequent_share > 0))
        for part in slices(len(special), TILE_VALUES // max(len(original), 1)):
            at = special[part]
            own = Sentinels(*(each[at, None] for each in vars(sentinels).values()))
            found = _Ordinary.of(original.T[at], decoded.T[at], weights, own, bits[at], is_sparse)
            inexact[at], own_codes[at] = found.inexact, found.own_code
            ratio[at] = np.where(np.isnan(found.ratio), ratio[at], found.ratio)
            signal[at] = np.fmin(signal[at], found.signal)
            sample_sizes[at] = np.where(found.size > 0, found.size, sample_sizes[at])
        # A feature with such a code may also spend one on missing values.
        allowed = np.log2(np.maximum(2**bits - own_codes * (1 + (bits > 1)), 1))
        # A handful of values, in this sample or the fitted one, has only so many ranks to keep.
        allowed = np.minimum(allowed, np.log2(np.maximum(sample_sizes, 1)))
        first, last = sample.quantiles(np.array([0, 1])).T
        judged = (first < last) & (variances > 0) & (is_scalars or ~_dead(variances))
        if not is_scalars and len(bits) >= LEARNED_WIDTH:
            # The next layer uses such values by their size, and not by their order.
            judged &= ~sentinels.idle
            ratio = np.fmax(ratio, np.sqrt(signal))
        with np.errstate(divide="ignore", invalid="ignore"):
            kept = np.where(judged, np.log2(ratio).clip(0, _MOST_KEPT_BITS), np.nan)
            db = np.where(judged, 10 * np.log10(signal), np.nan)
        inexact &= judged & (bits > 0)
        infrequent = np.rint(sample.counts * (1 - sentinels.frequent_share))
        return cls(kept, allowed, sample_sizes, db, inexact, is_scalars, infrequent)

    def worst(self, label: Callable[[int], str]) -> WorstFeature | None:
        """Scalar columns are compared by their bits, and others by their decibels."""
        if np.isnan(self.kept).all():
            return None
        at = int(np.nanargmin(self.kept if self.is_scalars else np.minimum(self.db, FLOAT32_MAX)))
        db = round(float(self.db[at]), 3) if np.isfinite(self.db[at]) else None
        return WorstFeature(name=label(at), db=db, kept_bits=round(float(self.kept[at]), 3))


class _Ordinary(NamedTuple):
    """What features that have sentinels or a frequent value keep of their other values."""

    # As `_ratios` gives them, and how many values they rest on. NaN and 0 if those do not vary.
    ratio: Doubles
    signal: Doubles
    size: Counts
    # Whether the special values take a code, and whether they decode wrongly.
    own_code: Bools
    inexact: Bools

    @classmethod
    def of(
        cls,
        values: Floats,
        results: Floats,
        weights: Doubles,
        sentinels: Sentinels,
        bits: Doubles,
        is_sparse: bool,
    ) -> Self:
        """Takes `[features, rows]`, and `sentinels` as `[features, 1]`."""
        finite = np.isfinite(values) & np.isfinite(results)
        values, results = np.where(finite, values, 0), np.where(finite, results, 0)
        is_sentinel = finite & ((values < sentinels.low) | (values > sentinels.high))
        is_frequent = finite & (values == sentinels.frequent)
        is_marked = sentinels.sentinel_share[:, 0] >= RARE_SHARE
        with np.errstate(over="ignore"):
            distances = np.abs(values - values.clip(sentinels.low, sentinels.high))
            stays_apart = np.abs(values - results) < distances / 2
        inexact = np.zeros(len(values), bool)
        least = np.maximum(RARE_SHARE * finite.sum(axis=1), LEAST_REPEATS)
        for special, is_kept in (
            (is_sentinel & ~is_frequent & is_marked[:, None], stays_apart),
            (is_frequent & (is_sparse | is_sentinel), values == results),
        ):
            count = special.sum(axis=1)
            inexact |= (count >= least) & (2 * (special & is_kept).sum(axis=1) < count)
        real = finite & ~is_sentinel
        ordinary = real & ~(is_frequent & _varies(values, real & ~is_frequent)[:, None])
        varies = _varies(values, ordinary)
        own_code = varies & (is_marked | (is_frequent & ~ordinary).any(axis=1))
        ratio, signal = np.where(varies, _ratios(values, results, weights * ordinary), np.nan)
        # No code is left for the others, but they must still differ from the frequent one.
        if (full := (bits < 2) & own_code & ((sentinels.frequent[:, 0] == 0) | ~is_marked)).any():
            whole = _ratios(values[full], results[full], weights * finite[full])[0]
            ratio[full] = np.minimum(whole, 2 ** bits[full])
        return cls(ratio, signal, ordinary.sum(axis=1) * varies, own_code & ~full, inexact)


def _varies(values: Floats, counted: Bools) -> Bools:
    least = values.min(axis=1, where=counted, initial=np.inf)
    return np.asarray(least < values.max(axis=1, where=counted, initial=-np.inf))


def _dead(variances: Doubles) -> Bools:
    spreads = np.sqrt(variances)
    dead = (spreads > 0) & (spreads < min(float(np.median(spreads)) * _DEAD_SHARE, _DEAD_SPREAD))
    return np.asarray(dead & (dead.sum() * _FEATURES_FOR_EACH_DEAD <= len(variances)))


def _ratios(values: Floats, decoded: Floats, weights: Doubles) -> Doubles:
    """Returns how many times one level's rank error, and its squared error, exceed the codec's."""

    def total(each: Array) -> Doubles:
        return np.asarray(np.einsum("fr,fr->f", each, weights))

    wide = values.astype(np.float64)
    mean = total(wide) / np.maximum(weights.sum(axis=1), 1e-300)
    by_one_level, by_codec = (
        np.array([total(rank_errors(values, level, weights)), total(np.square(wide - exact))])
        for level, exact in ((weighted_medians(values, weights), mean[:, None]), (decoded, decoded))
    )
    ratios: Doubles = np.full_like(by_codec, np.inf)
    np.divide(by_one_level, by_codec, ratios, where=by_codec > 0)
    return ratios


def effective_bits_by_source(
    original: Floats, decoded: Floats, sources: Counts, features: EffectiveBits, count: int = 0
) -> EffectiveBits:
    """Judges each source, of at least `count`, by how well its rows can still be told apart."""
    judged = np.flatnonzero(np.isfinite(features.kept) & (features.allowed > 0))
    judged = judged[:: max(-(-len(judged) // _MOST_SOURCE_FEATURES), 1)]
    rows = np.bincount(sources, minlength=count)
    count = len(rows)
    kept, allowed, measured = np.zeros((3, count))
    for at in judged.tolist() if np.count_nonzero(rows) > 1 else ():
        finite = np.isfinite(original[:, at]) & np.isfinite(decoded[:, at])
        own = sources[finite]
        before, after = _own_ranks(original[finite, at], decoded[finite, at], own)
        sizes = np.bincount(own, minlength=count)
        means = np.bincount(own, before, count) / np.maximum(sizes, 1)
        spread = np.bincount(own, np.abs(before - means[own]), count)
        # At another source's scale a value is lost, however near the end of its own it ranked.
        strayed = _far_outside(original[finite, at], decoded[finite, at], own, count)
        error = np.bincount(own, np.where(strayed, sizes[own], np.abs(before - after)), count)
        counts = (spread > 0) & (sizes >= _LEAST_SOURCE_ROWS)
        with np.errstate(divide="ignore"):
            bits = np.log2(spread[counts] / error[counts])
        kept[counts] += bits.clip(0, features.allowed[at])
        allowed[counts] += features.allowed[at]
        measured += counts
    with np.errstate(invalid="ignore"):
        sample_sizes = np.minimum(measured, _INDEPENDENT_FEATURES) * rows.astype(np.float64)
        return EffectiveBits(
            kept / measured, np.maximum(allowed / measured - _NARROWER_BITS, 0), sample_sizes
        )


def _far_outside(values: Floats, decoded: Floats, sources: Counts, count: int) -> Bools:
    """Marks the decodings that lie beyond their source's values by more than their range."""
    low, high = np.full(count, np.inf), np.full(count, -np.inf)
    wide = values.astype(np.float64)
    np.minimum.at(low, sources, wide)
    np.maximum.at(high, sources, wide)
    low, high = low[sources], high[sources]
    return np.asarray((decoded < 2 * low - high) | (decoded > 2 * high - low))


def _own_ranks(values: Floats, decoded: Floats, sources: Counts) -> tuple[Array, Array]:
    """Returns twice the middle rank of each value, and of its source's value nearest its decoding.

    Ranks run through one source after another. Among all rows, a source that lies in both tails
    would seem well kept by its signs alone.
    """
    starts = sources.astype(np.int64) << 32
    keys, first, own, counts = np.unique(
        starts + sort_keys(values), return_index=True, return_inverse=True, return_counts=True
    )
    ranks, distinct = 2 * np.cumsum(counts) - counts, values[first].astype(np.float64)
    after = keys.searchsorted(starts + sort_keys(decoded))
    either = np.stack([after - 1, after]).clip(0, len(keys) - 1)
    distances = np.where(sources[first][either] == sources, abs(distinct[either] - decoded), np.inf)
    return ranks[own], ranks[np.where(distances[0] <= distances[1], *either)]

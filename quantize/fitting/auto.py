"""`scheme: auto`: which candidates the selector compares, for each kind of data."""

from dataclasses import replace
from functools import partial

import numpy as np

from packmix.kernels.arrays import Bools
from packmix.schemas.registry import SCHEMES

from ..codec import Codec
from ..quality.evaluation import round_trip
from ..schemes import columnwise, quantile, uniform
from ..schemes.buckets import Spacing
from ..schemes.fit_statistics import EvalSample, FitStatistics
from ..schemes.scheme import Scheme, scheme_named
from ..schemes.trellis import scheme as trellis
from ..schemes.trellis.design import WIDE
from ..summaries.outliers import OutlierBounds
from ..summaries.sentinels import (
    COMMON_SHARE,
    LEAST_REPEATS,
    MOST_SENTINELS_AT_AN_END,
    RARE_SHARE,
    SPARSE_SHARE,
)
from .selector import LEAST_ROWS_TO_COMPARE, Candidate, CodecSelector, FitResult

# These win a tie, as they are quicker to decode.
_SIMPLE = ("uniform", "quantile", "pca", "global")
_SIMPLE_MARGIN_DB = 0.05
# The most decibels to give up to keep rare sentinels, or rows of padding, exact.
_EXACTNESS_DB = 3.0
_LAST_RESORT_DB = 1000
# With fewer sampled rows for each distinct value, new rows are likely to bring new values.
_ROWS_PER_DISTINCT_VALUE = 4
# The bits of a float32 that float16 and bfloat16 lack.
_BEYOND_HALF_PRECISION = (1 << 13) - 1
_WHOLE_NUMBERS = "whole numbers that fit in its bits are lossless"


def select_codec(stats: FitStatistics) -> FitResult:
    if stats.weights is not None:
        return FitResult(_fit_named("columnwise", stats), "bits are shared by importance")
    is_scalars = stats.is_scalars or stats.width == 1
    candidates = [
        Candidate(name, partial(_fit_named, name), _SIMPLE_MARGIN_DB * (name in _SIMPLE))
        for name in dict.fromkeys([*_SIMPLE, *SCHEMES])
        if _competes(scheme_named(name), stats, is_scalars)
    ]
    if is_scalars and stats.missing == "auto" and stats.bits >= 2:
        # A null may first turn up in another split, so even a flag keeps a code for one.
        spare = stats.can_spare_a_code(np.full(stats.width, int(stats.bits)))
        stats = replace(stats, has_missing=stats.has_missing | spare)
    if not is_scalars:
        if lossless := _lossless(stats):
            return lossless
        if len(stats.sample) < _ROWS_PER_DISTINCT_VALUE * 2**stats.bits:
            stats = replace(stats, sketch=None)
    if len(stats.sample) < LEAST_ROWS_TO_COMPARE:
        return FitResult(candidates[0].fit(stats), "too few rows to compare schemes")
    if is_scalars:
        return _choose_for_scalars(stats, candidates)
    return with_lost_outliers(_choose_for_vectors(stats, candidates), stats, stats.ordinary_bounds)


def _competes(scheme: Scheme, stats: FitStatistics, is_scalars: bool) -> bool:
    if scheme.codec is None or not scheme.suits(stats):
        return False
    if scheme.codec.scheme == "pca" and stats.width > WIDE:
        # It takes up to a minute to fit, only to lose to `trellis`.
        return False
    if not is_scalars:
        # `_bucket_candidates` adds bucket schemes where needed. Here they only cover fractions.
        return not scheme.keeps_order or (scheme.fractional and bool(stats.bits % 1))
    # Scalar columns are used one by one, so flags must stay exact, and a later null needs a code.
    is_plain = not (stats.sentinels.marked | (stats.sentinels.frequent_share > 0)).any()
    is_plain = is_plain and bool(np.isinf(stats.distinct_counts[stats.varies]).all())
    return scheme.keeps_order or (is_plain and stats.missing == "impute")


def _fit_named(name: str, stats: FitStatistics) -> Codec:
    scheme = scheme_named(name)
    return scheme.fit_codec(scheme.with_own_sketch(stats))


def _choose_for_scalars(stats: FitStatistics, candidates: list[Candidate]) -> FitResult:
    limits = stats.limits
    if limits.min_db is None and limits.min_feature_db is None:
        return CodecSelector(stats, by_rank=True).choose(candidates)
    # Buckets of equal mass would miss a limit in decibels on a heavy tail, even at 8 bits.
    selector, buckets = CodecSelector(stats), partial(_scalar_buckets, stats)
    if limits.max_rank_error is not None or limits.min_feature_bits is not None:
        return selector.choose(buckets(Spacing.BLEND))
    fallbacks = [*buckets(Spacing.BLEND), *buckets(Spacing.NEAREST)]
    return selector.choose([*candidates, *buckets(Spacing.LEAST_ERROR)], fallbacks)


def _scalar_buckets(stats: FitStatistics, spacing: Spacing) -> list[Candidate]:
    varied = partial(columnwise.fit_columnwise, spacing=spacing)
    even = partial(quantile.fit_columns, spacing=spacing)
    candidates = [Candidate(f"columnwise with {spacing.value}", varied)]
    if quantile.SCHEME.takes(stats.bits):
        candidates.append(Candidate(f"quantile with {spacing.value}", even, _SIMPLE_MARGIN_DB))
    return candidates


def _choose_for_vectors(stats: FitStatistics, candidates: list[Candidate]) -> FitResult:
    """Picks among schemes that treat all values alike, unless some values must stay exact."""
    selector, (exact, *fallbacks) = CodecSelector(stats), _bucket_candidates(stats)
    favoured = exact._replace(margin_db=_EXACTNESS_DB)

    def balanced(noise: float) -> list[Candidate]:
        fit = partial(trellis.fit_trellis, noise=noise)
        return [Candidate("balanced trellis", fit)] * trellis.SCHEME.suits(stats)

    if _marks_whole_rows(stats):
        # Silence or padding is one point, which a rotation can keep apart without buckets.
        if stats.width > WIDE and _marked_rows(stats).mean() < COMMON_SHARE:
            # Wide rows have bits enough to give it a centre, and their buckets are slow to fit.
            return selector.choose(candidates, [exact, *fallbacks], balanced)
        return selector.choose([*candidates, favoured], fallbacks, balanced)
    if reason := _must_be_exact(stats):
        # Only far rows can outweigh that, if buckets would lose them.
        rivals = [each for each in candidates if scheme_named(each.name).holds_far_rows]
        rivals *= bool(len(stats.far_rows))
        last_resort = [each._replace(margin_db=-_LAST_RESORT_DB) for each in rivals]
        chosen = selector.choose([exact, *last_resort], fallbacks)
        is_exact = scheme_named(chosen.codec.scheme).keeps_order
        return chosen._replace(choice=reason) if is_exact else chosen

    def on_ordinary_values(each: Candidate) -> Candidate:
        bounds = stats.ordinary_bounds
        if scheme_named(each.name).holds_far_rows:
            return each
        return each._replace(fit=lambda train: each.fit(train.without_outliers(bounds)))

    # Only the bucket schemes, and one that gives rows a size, can hold sentinels and outliers.
    candidates = [on_ordinary_values(each) for each in candidates]
    if stats.ordinary_bounds.has_outliers.any() or stats.sentinels.is_sparse:
        candidates.append(favoured)
    else:
        fallbacks.insert(0, exact)
    return selector.choose(candidates, fallbacks, balanced)


def _bucket_candidates(stats: FitStatistics) -> list[Candidate]:
    """The codecs that give sentinels and frequent values codes of their own."""

    def fit(spacing: Spacing, each: FitStatistics) -> Codec:
        if each.bits % 1:
            return columnwise.fit_columnwise(each, spacing)
        return quantile.fit_quantile(each, each.reserved_in_vectors(), spacing)

    scheme = "columnwise" if stats.bits % 1 else "quantile"
    return [Candidate(f"{scheme} with {each.value}", partial(fit, each)) for each in Spacing]


def with_lost_outliers(fitted: FitResult, stats: FitStatistics, bounds: OutlierBounds) -> FitResult:
    """Marks the features whose values beyond the `bounds` decode as ordinary ones."""
    if not bounds.has_outliers.any():
        return fitted
    low, high = extremes = np.array(stats.extremes)
    if scheme_named(fitted.codec.scheme).keeps_order:
        least, most = round_trip(fitted.codec, stats, EvalSample(extremes))
        is_raised, is_lowered = least >= bounds.low, most <= bounds.high
    else:
        least, most = fitted.codec.bounds()
        is_raised, is_lowered = low < least, high > most
    is_lost = (low < bounds.low) & is_raised | (high > bounds.high) & is_lowered
    return fitted._replace(outliers=is_lost & (stats.sentinels.sentinel_share < RARE_SHARE))


def _marks_whole_rows(stats: FitStatistics) -> bool:
    """Tells whether the common sentinels belong to a cluster of rows, such as padding.

    A language model's first tokens are such a cluster. Their far values repeat because the rows
    do, or because half precision has few values there.
    """
    sentinels, sample = stats.sentinels, stats.sample
    if not (sentinels.sentinel_share >= RARE_SHARE).any():
        return False
    if not (sample.view(np.uint32) & _BEYOND_HALF_PRECISION).any() and (sample % 1 > 0).any():
        return True
    _, copies = np.unique(sample[_marked_rows(stats)], axis=0, return_counts=True)
    # Rows that differ, yet share a sentinel, show that it is one.
    are_few = len(copies) <= MOST_SENTINELS_AT_AN_END + RARE_SHARE * len(sample)
    return bool(are_few and copies.max() >= LEAST_REPEATS)


def _marked_rows(stats: FitStatistics) -> Bools:
    sample, sentinels = stats.sample, stats.sentinels
    return np.asarray(((sample < sentinels.low) | (sample > sentinels.high)).any(axis=1))


def _must_be_exact(stats: FitStatistics) -> str:
    sentinels = stats.sentinels
    if (sentinels.sentinel_share >= RARE_SHARE).any():
        return "sentinels, which lie far from the real values, keep codes of their own"
    if sentinels.is_sparse:
        # Rows of padding do not make the others sparse.
        is_frequent = stats.sample == sentinels.frequent
        others = is_frequent[~(is_frequent | ~stats.varies).all(axis=1)]
        if not len(others) or others.mean() >= SPARSE_SHARE / 2:
            return "frequent values, such as zeros, keep codes of their own"
    return ""


def _lossless(stats: FitStatistics) -> FitResult | None:
    """Finds a codec that holds every train value exactly, if there are few enough."""
    if stats.bits % 1:
        return None
    if stats.type_range and (codec := uniform.whole_numbers(stats)):
        return FitResult(codec, _WHOLE_NUMBERS)
    reserved = stats.reserved_in_vectors()
    exact = []
    for feature in range(stats.width):
        values = stats.distinct(feature)
        if values is None or len(values) + reserved[feature] > 2**stats.bits:
            return None
        exact.append(values)
    is_whole = all((values == np.rint(values)).all() for values in exact)
    if is_whole and (codec := uniform.whole_numbers(stats)):
        return FitResult(codec, _WHOLE_NUMBERS)
    if max(map(len, exact)) * _ROWS_PER_DISTINCT_VALUE > len(stats.sample):
        return None
    codec_of_values = quantile.fit_quantile(stats, reserved, Spacing.LEAST_ERROR)
    return FitResult(codec_of_values, "every distinct value has a code of its own")

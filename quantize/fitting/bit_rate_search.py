"""What each number of bits would keep of a group, and the fewest that meet its limits."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from packmix.kernels.arrays import Array, Doubles, Floats
from packmix.schemas.bit_rates import bits_for_bytes, bytes_in_row
from packmix.schemas.stored.metadata import RatePoint

from ..codec import Codec, NoMissingCodeError
from ..groups import FeatureGroup
from ..quality.evaluation import (
    RANK,
    Evaluation,
    Tail,
    decibels,
    evaluate_samples,
    round_trip,
    squared_distances,
)
from ..quality.large_rows import RowSizes, SplitTails
from ..quality.limits import limits_set
from ..schemes.fit_statistics import EvalSample, FitStatistics
from ..schemes.scheme import TooFewBitsError, scheme_named
from .selector import FitResult, hold_out

_USUAL_BITS = (0.5, 1, 1.5, 2, 3, 4, 5, 6, 7, 8)
# A search of wide rows stops at this precision, which is worth about a third of a decibel.
_STEPS_PER_BIT = 16
_LEAST_SEARCHED_BITS = 0.25
# A build measures other rows than these, so a figure must pass by this many standard errors, plus
# a fixed margin.
_STANDARD_ERRORS = 3
_MARGIN_DB = 0.1
_DB_PER_NEPER = 10 / math.log(10)
_SPLIT_VALUES = 1 << 20
_LEAST_SPLIT_ROWS = 1024
# Times the mean squared length.
_HUGE = 4


class BitRateSearch:
    """Fits a group at any bits on most of its sample, and measures that on the rest.

    Args:
        fit: Fits a finished codec to statistics.
        other_splits: The rows and blocks of each. Limits are checked on them, but none is fitted.
        tails: The largest rows of train and of those splits.
    """

    def __init__(
        self,
        group: FeatureGroup,
        stats: FitStatistics,
        fit: Callable[[FitStatistics], FitResult],
        other_splits: Sequence[tuple[Floats, Floats]],
        tails: SplitTails,
    ) -> None:
        self._tails = tails
        self._group, self._fit, self._scheme = group, fit, scheme_named(group.scheme)
        self._train, self._held_out = hold_out(stats)
        self._is_fractional = self._scheme.fractional or group.importance is not None
        rows = max(_SPLIT_VALUES // stats.width, _LEAST_SPLIT_ROWS)
        splits = (stats.sample, stats.blocks), *other_splits
        self._splits = [stats.eval_sample(own[:rows], blocks) for own, blocks in splits]
        missing = [stats.has_missing, *(np.isnan(own).any(axis=0) for own, _ in other_splits)]
        self._row_with_missing = np.where(np.any(missing, axis=0), np.nan, stats.ordered.centre)
        self._points: dict[float, RatePoint | None] = {}
        self._fewest: FitResult | None = None

    def curve(self) -> tuple[RatePoint, ...]:
        """Returns every point measured so far."""
        return tuple(point for _, point in sorted(self._points.items()) if point)

    def measure_usual_rates(self) -> None:
        for bits in self._rates(_USUAL_BITS):
            self._passes(bits)

    def fewest(self) -> FitResult | None:
        """Returns the codec with the fewest bytes that meets the group's limits, if any does."""
        wanted: Sequence[float] = range(1, 9)
        if self._is_fractional:
            steps = range(int(_LEAST_SEARCHED_BITS * _STEPS_PER_BIT), 8 * _STEPS_PER_BIT + 1)
            wanted = [step / _STEPS_PER_BIT for step in steps]
        rates = self._rates(wanted)
        # Whole bits come first, since more schemes take them.
        for options in ([bits for bits in rates if bits % 1 == 0], rates):
            bisect_left(options, True, *self._bracket(options), key=self._passes)
        return self._fewest

    def _bracket(self, options: Sequence[float]) -> tuple[int, int]:
        """Returns the range of options that the points measured so far leave open."""
        passing = [point.bits for point in self.curve() if point.passes]
        enough = min(passing, default=math.inf)
        too_few = max((bits for bits in self._points if bits < enough), default=0)
        return sum(bits <= too_few for bits in options), sum(bits < enough for bits in options)

    def _rates(self, wanted: Sequence[float]) -> list[float]:
        """Returns the most bits for each size of row, since the rest of a byte costs nothing."""
        width = self._train.width
        taken = [bits for bits in wanted if self._is_fractional or self._scheme.takes(bits)]
        by_size = {bytes_in_row(width, b): b for b in taken if b >= self._group.min_bits}
        if self._is_fractional:
            return [bits_for_bytes(width, size) for size in by_size]
        return list(by_size.values())

    def _passes(self, bits: float) -> bool:
        if bits not in self._points:
            self._points[bits] = self._measure(bits)
        return bool((point := self._points[bits]) and point.passes)

    def _measure(self, bits: float) -> RatePoint | None:
        """Returns None if the group does not fit in so few bits at all."""
        try:
            fitted = self._fit(self._scheme.with_own_sketch(replace(self._train, bits=bits)))
            codec = fitted.codec
            codec.encode_matrix(self._row_with_missing[None])
        except (TooFewBitsError, NoMissingCodeError):
            return None
        held_out, *splits = self._evaluations(codec)
        passes = None
        if self._group.quality.bound_precision:
            # A small held-out sample gets a narrower margin, as all of train is then checked too.
            scarcity = max(_LEAST_SPLIT_ROWS / max(len(held_out.original), 1), 1)
            passes = self._meets_limits(codec, held_out, _STANDARD_ERRORS / math.sqrt(scarcity))
            passes = passes and all(self._meets_limits(codec, each) for each in splits)
            if passes and (self._fewest is None or bits < self._fewest.codec.bits):
                self._fewest = fitted
        variance, squared_error, rank_error = np.nan_to_num(held_out.means()).tolist()
        db = decibels(variance, squared_error)
        return RatePoint(
            bits=codec.bits,
            row_bytes=codec.row_bytes,
            scheme=codec.scheme,
            db=round(db, 3) if math.isfinite(db) else None,
            by_row=held_out.row_loss(),
            squared_error=float(f"{squared_error:.5g}"),
            rank_error=float(f"{rank_error:.5g}"),
            worst_feature=held_out.features.worst(self._group.label),
            passes=passes,
        )

    def _evaluations(self, codec: Codec) -> list[Evaluation]:
        """Evaluates the held-out rows, and then each split's sample, with its largest rows."""
        found = evaluate_samples(codec, self._train, self._held_out, *self._splits)
        for at, split in enumerate([-1, *sorted({-1, *self._tails.rows})]):
            held, own = self._tails.large.held.get(split), found[at]
            if held is None or not len(own.original):
                continue
            rows = self._tails.rows[split]
            plain = len(own.original) / rows
            # Those rows may have been fitted on, so only huge ones stand in for held-out rows.
            least = plain if at else max(plain, _HUGE * self._tails.MOST / rows)
            if (used := (chances := held.chances(held.sizes)) > least).any():
                decoded = round_trip(codec, self._train, EvalSample(held.rows[used]))
                replaces = held.chances(RowSizes().exact(own.original)) > least
                tail = Tail(held.rows[used], decoded, chances[used], replaces)
                found[at] = replace(own, weights=own.weights / plain).with_tail(tail)
        return found

    def _meets_limits(
        self, codec: Codec, evaluation: Evaluation, standard_errors: float = _STANDARD_ERRORS
    ) -> bool:
        """Checks each figure that bits decide, made worse by its margin for sampling error."""

        if not len(rows := evaluation.original):
            return True

        def margin(terms: Doubles) -> float:
            """The share by which another sample's sum might differ. The tail's terms come last."""
            plain, large = np.split(terms, [len(rows)])
            variance = plain.var() * len(plain)
            if len(large) and evaluation.tail:
                variance += (np.square(large) * (1 - evaluation.tail.chances)).sum()
            spread = math.sqrt(variance) / terms.sum() if terms.any() else 0
            return float(standard_errors * spread) + _MARGIN_DB / _DB_PER_NEPER

        by_row, features = evaluation.by_row, evaluation.features
        variance, squared_error, rank_error = evaluation.means()
        original, decoded, weights = evaluation.summed_rows()
        ends = decoded, self._train.ordered.centre
        db_margin = math.hypot(*(margin(weights * squared_distances(original, x)) for x in ends))
        # One feature has far fewer values than the group. A lossless one needs no margin.
        feature_margin = standard_errors * np.sqrt(2 / np.maximum(features.sample_sizes, 1))
        feature_margin[features.db == np.inf] = 0
        low, high = codec.constraints.within(codec.bounds())
        saturated = ((rows < low) | (rows > high)).mean(axis=1, dtype=np.float64)
        saturated[codec.constraints.rescaled(rows)] = 1
        figures: dict[str, Array | float] = {
            "db": decibels(variance, squared_error) - _DB_PER_NEPER * math.log1p(db_margin),
            "ordinary_db": features.db - _DB_PER_NEPER * np.log1p(feature_margin),
            "kept_bits": features.kept - np.log2(1 + feature_margin / 2),
            "rank_error": rank_error * (1 + margin(by_row[RANK])),
            "saturated_share": saturated.mean() * (1 + margin(saturated)),
        }
        # The median of another sample might lie at this rank of this one.
        lower = max(0.5 - standard_errors / 2 / math.sqrt(len(rows)), 0)
        if (median := evaluation.row_quantiles([lower])) is not None:
            figures["median_db"] = median - _MARGIN_DB
        return not any(
            limit.figure in figures and limit.is_broken(figures[limit.figure], bound)
            for limit, bound in limits_set(self._group.quality)
        )

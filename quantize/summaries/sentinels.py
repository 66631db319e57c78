"""Values that mean something by themselves: a sentinel such as -999, or the zero of sparse data."""

from dataclasses import dataclass
from itertools import product
from typing import NamedTuple, Self

import numpy as np

from packmix.kernels.arrays import Bools, Counts, Doubles, Floats, as_float32

from .ordered import OrderedSample, pick

# A value is frequent if it has this share of its feature.
FREQUENT_SHARE = 0.25
# A group is sparse if frequent values are this share of all its values.
SPARSE_SHARE = 0.2
# A sentinel with less than this share of its feature may as well be an accident.
RARE_SHARE = 0.001
# With this share, it is worth one of only two codes.
COMMON_SHARE = 0.1
LEAST_REPEATS = 3
# A vector this wide is taken as a model's output.
LEARNED_WIDTH = 256
_IDLE_SHARE = 0.9

# Surveys code their kinds of no answer as -1 to -9, or 991 to 999.
MOST_SENTINELS_AT_AN_END, _MOST_AMONG_FEW = 9, 3
# How far a sentinel lies from the real values, in lengths of their range. Gaps are natural among a
# few distinct values, and before the last value of a heavy tail.
_GAP, _GAP_AMONG_FEW, _GAP_IF_LONE = 0.5, 8, 20
_FEW_VALUES = 16
_END_VALUES = MOST_SENTINELS_AT_AN_END + _FEW_VALUES + 1


def value_runs(ordered: Floats) -> Counts:
    """Distinct value `k` fills `ordered[runs[k] : runs[k + 1]]`."""
    return np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1], [True]]))


def _has_gap(ordered: Floats, runs: Counts) -> bool:
    """A quick test that spares most features the full one, which asks for a wider gap."""
    low, high = (
        ordered[runs[:_END_VALUES]].tolist(),
        ordered[runs[-2 : -2 - _END_VALUES : -1]].tolist(),
    )
    most = MOST_SENTINELS_AT_AN_END
    reach = _GAP * (high[most] - low[most])
    return any(
        abs(end[at + 1] - end[at]) > min(reach, abs(end[at + 1 + _FEW_VALUES] - end[at + 1]))
        for end in (low, high)
        for at in range(most)
    )


def real_span(ordered: Floats, runs: Counts) -> tuple[int, int]:
    """Returns the first distinct value that is no sentinel, and the one after the last."""
    distinct = len(runs) - 1
    if distinct > 2 * _END_VALUES and not _has_gap(ordered, runs):
        return 0, distinct

    def is_apart(sentinel: int, nearest: int, farthest: int) -> bool:
        value, near, far = (float(ordered[runs[at]]) for at in (sentinel, nearest, farthest))
        gap, reach = abs(value - near), abs(far - near)
        repeats = runs[sentinel + 1] - runs[sentinel] >= LEAST_REPEATS
        if abs(farthest - nearest) < _FEW_VALUES:
            is_one_of_few = (
                nearest if sentinel < nearest else distinct - sentinel
            ) <= _MOST_AMONG_FEW
            return bool(repeats and is_one_of_few and gap > reach * _GAP_AMONG_FEW)
        if not repeats:
            return gap > reach * _GAP_IF_LONE
        # A long tail at the other end must not hide a sentinel that lies far from the bulk.
        first, last = sorted((nearest, farthest))
        median = float(ordered[(runs[first] + runs[last + 1]) // 2])
        beyond_few = float(ordered[runs[nearest + (nearest - sentinel) * _FEW_VALUES]])
        return gap > min(reach * _GAP, max(abs(median - near), abs(beyond_few - near)))

    most, top = MOST_SENTINELS_AT_AN_END, distinct - 1
    below = above = list(range(1, min(most + 1, top)))
    if distinct > 2 * most + _FEW_VALUES:
        # A value that is not apart from the narrowest span of real values cannot be a sentinel.
        below = [count for count in below if is_apart(count - 1, count, top - most)]
        above = [count for count in above if is_apart(top - count + 1, top - count, most)]
    # The most sentinels first, since one sentinel hides the gap before another.
    for first, peeled in sorted(product([0, *below], [0, *above]), key=sum, reverse=True):
        last = top - peeled
        if (
            first < last
            and (not first or is_apart(first - 1, first, last))
            and (not peeled or is_apart(last + 1, last, first))
        ):
            return first, last + 1
    return 0, distinct


def with_extremes(ordered: Floats, low: np.float32, high: np.float32) -> Floats:
    """Adds the true extremes to sampled values, since a sample may miss what is rare."""
    before = [low] if not len(ordered) or low < ordered[0] else []
    after = [high] if not len(ordered) or high > ordered[-1] else []
    return np.concatenate([as_float32(before), ordered, as_float32(after)])


class _Found(NamedTuple):
    low: float = -np.inf
    high: float = np.inf
    sentinel_share: float = 0
    frequent: float = np.nan
    frequent_share: float = 0


@dataclass(frozen=True)
class Sentinels:
    """Each feature's sentinels, and its most frequent value."""

    # A value beyond these is a sentinel. They are infinite at an end that has none.
    low: Floats
    high: Floats
    # The share of its values that are sentinels, counting only those that repeat.
    sentinel_share: Doubles
    # NaN unless one value has `FREQUENT_SHARE` of a feature that varies.
    frequent: Floats
    frequent_share: Doubles

    @classmethod
    def of(cls, sample: OrderedSample, extremes: tuple[Floats, Floats] | None = None) -> Self:
        found = np.tile(_Found(), (len(sample.counts), 1))
        for feature in np.flatnonzero(_suspects(sample, extremes)).tolist():
            values = sample.values[feature, : sample.counts[feature]]
            if extremes is not None:
                values = with_extremes(values, extremes[0][feature], extremes[1][feature])
            found[feature] = _find(values)
        low, high, sentinel_share, frequent, frequent_share = found.T
        return cls(
            as_float32(low), as_float32(high), sentinel_share, as_float32(frequent), frequent_share
        )

    @property
    def marked(self) -> Bools:
        return np.asarray(np.isfinite(self.low) | np.isfinite(self.high))

    @property
    def idle(self) -> Bools:
        """Marks the features of a model's output that nearly always have one value."""
        return (self.frequent_share >= _IDLE_SHARE) & (len(self.frequent) >= LEARNED_WIDTH)

    @property
    def is_sparse(self) -> bool:
        return bool(self.frequent_share.mean() >= SPARSE_SHARE)


def _find(ordered: Floats) -> _Found:
    runs = value_runs(ordered)
    counts, values = np.diff(runs), ordered[runs[:-1]]
    if len(values) < 2:
        return _Found()
    first, stop = real_span(ordered, runs)
    sentinels = np.concatenate([counts[:first], counts[stop:]])
    share = counts.max() / len(ordered)
    is_frequent = share >= FREQUENT_SHARE and counts.max() >= LEAST_REPEATS
    # Halfway across the gap leaves room for real values that the sample missed.
    return _Found(
        float(values[first - 1]) / 2 + float(values[first]) / 2 if first else -np.inf,
        float(values[stop - 1]) / 2 + float(values[stop]) / 2 if stop < len(values) else np.inf,
        sentinels[sentinels >= LEAST_REPEATS].sum() / len(ordered),
        values[counts.argmax()] if is_frequent else np.nan,
        share * is_frequent,
    )


def _suspects(sample: OrderedSample, extremes: tuple[Floats, Floats] | None) -> Bools:
    """Marks the features that have ties or far values. The others need no closer look."""
    last = np.maximum(sample.counts - 1, 0)[:, None]
    steps = np.minimum(np.arange(MOST_SENTINELS_AT_AN_END * LEAST_REPEATS), last)
    eighths = sample.quantiles(np.linspace(0, 1, 9))
    ends = pick(sample.values, np.stack([steps, last - steps], axis=1)).astype(np.float64)
    ends[sample.counts == 0] = 0
    is_tied = (ends[..., LEAST_REPEATS - 1 :] == ends[..., : 1 - LEAST_REPEATS]).any(axis=(1, 2))
    is_tied |= (eighths[:, 1:] == eighths[:, :-1]).any(axis=1)
    low, high = ends[..., 0].T if extremes is None else np.array(extremes, np.float64)
    is_far = high - low > _GAP_IF_LONE * (ends[:, 1, -1] - ends[:, 0, -1])
    return np.asarray((is_tied | is_far) & (low < high))

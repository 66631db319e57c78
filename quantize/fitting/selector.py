"""Selects the codec with the least held-out error, among those that lose no feature or source."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from packmix.kernels.arrays import Bools, Floats, as_float32, squared_lengths
from packmix.schemas.units import count_of

from ..codec import Codec
from ..progress import report
from ..quality.evaluation import evaluate_samples, mean_errors, round_trip
from ..quality.fidelity import EffectiveBits, effective_bits_by_source
from ..schemes.fit_statistics import EvalSample, FitStatistics
from ..schemes.scheme import TooFewBitsError
from ..schemes.trellis.bases import equal_weights
from ..summaries.held_out import hold_out_rows

LEAST_ROWS_TO_COMPARE = 16
# From this size a rotation is slow to fit, and gains little from the last sixteenth of the rows.
_LARGE_SAMPLE_VALUES = 4_000_000
# A codec is acceptable if every feature and source keeps this share of what its bits allow, less
# the tolerance. If none is, all those within the tolerance of the closest one are.
_ACCEPTABLE_SHARE, _TOLERANCE = 0.6, 0.1
# That check may use train rows, since a codec that loses a feature loses it on those too.
_CHECKED_ROWS, _CHECKED_VALUES = (512, 4096), 1 << 17
_LOSSLESS_DB = 200
# For each bit, the share of a far row's squared length that its error may have.
_FAR_ERROR = 0.5


class FitResult(NamedTuple):
    codec: Codec
    # Why the codec's scheme was chosen, if the job left that open.
    choice: str = ""
    # The features whose outliers were left out of the fit.
    outliers: Bools | np.bool_ = np.False_


class Candidate(NamedTuple):
    # Its name in the reason that is given for the choice.
    name: str
    fit: Callable[[FitStatistics], Codec]
    # The decibels by which it may trail and still win.
    margin_db: float = 0

    def for_small_sources(self) -> "Candidate":
        name = f"{self.name} fitted evenly on the sources"
        return Candidate(name, lambda stats: self.fit(stats.with_even_sources()), self.margin_db)


@dataclass(frozen=True)
class _Trial:
    """A fitted candidate. Its shortfalls are slow to measure, and few trials are asked for them."""

    candidate: Candidate
    codec: Codec
    # On held-out rows. Only differences between trials mean anything.
    db: float
    stats: FitStatistics
    checked: EvalSample

    @cached_property
    def _shortfalls(self) -> dict[str, Floats]:
        (evaluation,) = evaluate_samples(self.codec, self.stats, self.checked)
        # A feature that the codec gives fewer bits is still judged against the group's.
        features = replace(evaluation, bits=np.full(self.stats.width, self.stats.bits)).features
        found: dict[str, EffectiveBits] = {"feature": features}
        if self.stats.by_source is not None:
            sources, rows = self.stats.by_source
            decoded = round_trip(self.codec, self.stats, EvalSample(rows))
            found["source"] = effective_bits_by_source(rows, decoded, sources, features)
        return {kind: as_float32(bits.shortfall(_ACCEPTABLE_SHARE)) for kind, bits in found.items()}

    @property
    def shortfall(self) -> float:
        """Adds the worst feature's to the worst source's. It is 0 for an acceptable codec."""
        worst = [float(each.max(initial=0)) for each in self._shortfalls.values()]
        return sum(each for each in worst if each > _TOLERANCE)

    @cached_property
    def keeps_far_rows(self) -> bool:
        """Whether the longer and the shorter ones both keep their direction and size."""
        rows = self.stats.far_rows.astype(np.float64)
        if self.stats.is_scalars or not len(rows):
            return True
        decoded = round_trip(self.codec, self.stats, EvalSample(self.stats.far_rows))
        squares = squared_lengths(rows)
        is_kept = squared_lengths(decoded - rows) < squares * _FAR_ERROR ** min(self.stats.bits, 4)
        is_long = squares > np.median(squared_lengths(self.checked.rows.astype(np.float64)))
        return all(2 * is_kept[side].sum() >= side.sum() for side in (is_long, ~is_long))

    def lost(self, kind: str) -> int:
        """Counts the features, or the sources, that keep too little."""
        return int(np.count_nonzero(self._shortfalls.get(kind, np.zeros(0)) > _TOLERANCE))


class CodecSelector:
    """`by_rank` compares rank errors, in decibels, for columns whose scales do not compare."""

    def __init__(self, stats: FitStatistics, *, by_rank: bool = False) -> None:
        self._stats, self._by_rank = stats, by_rank
        self._train, self._held_out = hold_out(stats)
        rows = int(np.clip(_CHECKED_VALUES // stats.width, *_CHECKED_ROWS))
        self._checked = stats.eval_sample(stats.sample[:rows], stats.blocks)

    def choose(
        self,
        candidates: list[Candidate],
        fallbacks: Sequence[Candidate] = (),
        balanced: Callable[[float], list[Candidate]] = lambda _: [],
    ) -> FitResult:
        """Returns the best acceptable codec. The others are tried only if the leader is not.

        `balanced` is given the leader's error in each value. `fallbacks` are the last resort.
        """
        ranked = self._rank(candidates)
        leader = ranked[0]
        if leader.shortfall and leader.db < np.inf:
            mended = balanced(10 ** (-leader.db / 20) / math.sqrt(self._held_out.rows.size))
            candidates, ranked = [*candidates, *mended], self._rank(mended, ranked)
        else:
            mended = []
        if leader.shortfall and not any(t.candidate in mended and not t.shortfall for t in ranked):
            ranked = self._rank(fallbacks, ranked)
            if ranked[0].lost("source"):
                again = [each.for_small_sources() for each in (*candidates, *fallbacks)]
                ranked = self._rank(again, ranked)
        acceptable = (each for each in ranked if not each.shortfall and each.keeps_far_rows)
        winner = next(acceptable, None) or next((e for e in ranked if not e.shortfall), None)
        if winner is None:
            least = min(each.shortfall for each in ranked)
            winner = next(each for each in ranked if each.shortfall <= least + _TOLERANCE)
        is_final = self._stats.held_out or self._stats.sample.size >= _LARGE_SAMPLE_VALUES
        codec = winner.codec if is_final else winner.candidate.fit(self._stats)
        return FitResult(codec, self._reason(winner, leader, ranked))

    def _rank(
        self, candidates: Sequence[Candidate], earlier: Sequence[_Trial] = ()
    ) -> list[_Trial]:
        trials, refusals = list(earlier), []
        for candidate in candidates:
            report(f"{candidate.name} at {count_of(self._stats.bits, 'bit')}")
            try:
                codec = candidate.fit(self._train)
                trials.append(_Trial(candidate, codec, self._db(codec), self._train, self._checked))
            except TooFewBitsError as refusal:
                refusals.append(refusal)
        if not trials:
            raise refusals[0]
        return sorted(trials, key=lambda trial: -(trial.db + trial.candidate.margin_db))

    def _db(self, codec: Codec) -> float:
        if self._by_rank:
            (evaluation,) = evaluate_samples(codec, self._train, self._held_out)
            error = np.nan_to_num(mean_errors(evaluation.by_feature)[1]).mean() ** 2
        else:
            # Only ordinary values count: the error of one sentinel would drown all the others.
            bounds, rows = self._stats.ordinary_bounds, self._held_out.rows
            counted = (bounds.low <= rows) & (rows <= bounds.high) & np.isfinite(rows)
            decoded = round_trip(codec, self._train, self._held_out)
            errors = np.subtract(decoded, np.where(counted, rows, 0), dtype=np.float64)
            # Nor may a few long rows decide for all.
            errors *= equal_weights(np.where(counted, rows - self._stats.ordered.centre, 0))
            error = np.square(errors).sum(where=counted & np.isfinite(errors))
        return float(-10 * np.log10(error)) if error else np.inf

    def _reason(self, winner: _Trial, leader: _Trial, ranked: Sequence[_Trial]) -> str:
        """The codec file stores this text, so a change here changes fingerprints."""
        name = winner.candidate.name
        if winner is not leader and leader.shortfall:
            lost = [count_of(n, kind) for kind in ("feature", "source") if (n := leader.lost(kind))]
            loser = leader.candidate.name
            return f"{name}, since plain {loser} kept too little of {' and '.join(lost)}"
        if winner is not leader and not leader.keeps_far_rows and winner.keeps_far_rows:
            return f"{name}, since {leader.candidate.name} lost the longest or shortest rows"
        rival = next((each for each in ranked if each is not winner), None)
        if rival is None:
            return ""
        if winner.db == np.inf:
            return f"{name} was lossless on held-out rows"
        gain, other = max(winner.db - rival.db, -_LOSSLESS_DB), rival.candidate.name
        if self._by_rank:
            ratio = 10 ** (-gain / 20)
            return f"{name} had {ratio:.2f} times the rank error of {other} on held-out rows"
        if gain < 0:
            return f"{name}, since {other} was only {-gain:.1f} dB better on held-out rows"
        return f"{name} was {gain:.1f} dB better than {other} on held-out rows"


def hold_out(stats: FitStatistics) -> tuple[FitStatistics, EvalSample]:
    """Sets some sampled rows aside, unless that is done. Too few to divide serve on both sides."""
    if stats.held_out:
        return stats, stats.held_out
    sample, blocks = stats.sample, stats.blocks
    if len(sample) < LEAST_ROWS_TO_COMPARE:
        held_out = stats.eval_sample(sample, blocks)
        return replace(stats, held_out=held_out), held_out
    share = 16 if sample.size >= _LARGE_SAMPLE_VALUES else 8
    held, rest = hold_out_rows(sample, max(len(sample) // share, LEAST_ROWS_TO_COMPARE // 4))
    held_blocks = None
    if blocks is not None:
        held_blocks, blocks = hold_out_rows(blocks, len(blocks) // share)
    held_out = stats.eval_sample(held, held_blocks)
    return stats.with_rows(rest, blocks=blocks, held_out=held_out), held_out
